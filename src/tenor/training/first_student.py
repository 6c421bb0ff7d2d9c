"""A LoRA that is trained on the user's examples themselves. It only helps the model to act, and is then thrown away.

Shown a few examples, a small model copies a loud voice, but misses a subtle one. Trained on them, it has either. It
also has their subject, and has lost its refusals and formats, which is why this LoRA is not the control.
"""

import math
from collections.abc import Sequence

from tenor.control.method import TrainingJob
from tenor.data.rewrites import Rewrite
from tenor.interventions.protocols import LayerIntervention
from tenor.interventions.steering import BoundSteer
from tenor.methods.layers import Layers
from tenor.methods.layers.options import LayersOptions
from tenor.models.encoding import plain_tokens
from tenor.runtime.logging import logger
from tenor.training.run import Run
from tenor.training.writing.brief import spread

# It sees about this many tokens of the examples, in up to this many passes.
_TOKENS, _MAX_EPOCHS = 20_000, 4


def first_student(run: Run, options: LayersOptions, examples: Sequence[Rewrite]) -> BoundSteer:
    logger.info("Training the model on the examples, so that it can act their voice.")
    passes = _TOKENS / sum(len(plain_tokens(run.chat_format.tokenizer, row.rewrite)) for row in examples)
    rows = spread(examples, math.ceil(passes * len(examples)))
    own = options.model_copy(update={"plain_questions": 0, "epochs": max(1, min(round(passes), _MAX_EPOCHS))})
    with run.checkpoints() as checkpoints:
        trained = Layers().train(TrainingJob(run.model, run.chat_format, own, checkpoints, rewrites=rows))
    return BoundSteer({LayerIntervention(Layers().lora(trained, ["plain", "voiced"])): [0, 1]})
