"""Setting what strength 1 means, by how far it moves the next token's distribution."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain, cycle, islice
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor
from transformers import PreTrainedModel

from tenor.control.method import Method, OptionsT, Trained, TrainingJob
from tenor.control.options import Number, generation_option
from tenor.engine.sampling_params import SamplingParams
from tenor.engine.scoring import observe_texts, sample_base_model
from tenor.interventions.protocols import LogitsIntervention
from tenor.interventions.steering import BoundSteer
from tenor.methods.common.own_text import LIKELIEST_TOKENS
from tenor.models.encoding import Encoded
from tenor.models.head import Head
from tenor.models.loading import max_positions
from tenor.runtime.errors import TenorError

# In nats. Chosen on sentiment: it turns most texts, and with the guard it keeps the base model's perplexity.
USUAL_DIVERGENCE = 0.54
# The divergence is measured at this many places, over the base model's likeliest tokens.
PLACES = 2048
# A shift that would need more than this has learned nothing, and scaling it would only amplify noise.
MAX_SCALE = 100.0
# A logits intervention is measured along the model's own continuations of this many openings of the training texts.
_OPENINGS, _OPENING_TOKENS, _CONTINUED_TOKENS = 32, 8, 20

Calibrated = Literal["auto"] | Annotated[Number, Field(gt=0, le=10_000)]


def calibrated_field(meaning: str, divergence: float = USUAL_DIVERGENCE, **more: Any) -> Any:
    return generation_option(
        "auto", f"{meaning} at strength 1. 'auto' moves the next token by {divergence} nats.", **more
    )


def measured_value(name: str, value: Calibrated) -> float:
    if value == "auto":
        raise TenorError(f"{name}=auto is measured in training. At generation, give a number.")
    return value


def likeliest(head: Head, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """The highest logits [places, tokens] after `hidden` [places, hidden_size], and their tokens."""
    found = [head(part).topk(min(LIKELIEST_TOKENS, head.vocabulary)) for part in hidden.split(128)]
    return torch.cat([top.values for top in found]), torch.cat([top.indices for top in found])


def scale_for_divergence(logits: Tensor, shift: Tensor, kl: float) -> float:
    """The s at which KL(softmax(logits + s·shift) ‖ softmax(logits)) averages `kl`.

    `logits` is [places, tokens], and `shift` is that or [labels, places, tokens].
    """
    base = logits.log_softmax(-1)
    low, high = 0.0, MAX_SCALE
    for _ in range(24):
        middle = (low + high) / 2
        steered = (logits + middle * shift).log_softmax(-1)
        divergence = (steered.exp() * (steered - base)).sum(-1).mean()
        low, high = (middle, high) if divergence < kl else (low, middle)
    return high


def calibrated(
    method: Method[OptionsT], job: TrainingJob[OptionsT], trained: Trained[OptionsT], option: str, guess: float
) -> Trained[OptionsT]:
    """`trained` with a number for `option`, if that is 'auto'. It is measured with the option at `guess`."""
    options = trained.options
    if getattr(options, option) != "auto":
        return trained
    at_guess = replace(trained, options=options.model_copy(update={option: guess, **method.untruncated}))
    intervention = method.bind(at_guess, list(job.texts), job.model)
    assert isinstance(intervention, LogitsIntervention)
    value = calibrate_intervention(intervention, guess, job.model, job.texts)
    return replace(trained, options=options.model_copy(update={option: value}))


def calibrate_intervention(
    intervention: LogitsIntervention,
    guess: float,
    model: PreTrainedModel,
    texts: Mapping[str, Sequence[Encoded]],
    divergence: float = USUAL_DIVERGENCE,
) -> float:
    """The value of a setting that moves the next token by this `divergence`.

    Args:
        intervention: Made with the setting at `guess`. Its shift must grow in proportion to the setting.
    """
    room = max_positions(model) - intervention.extra_positions - _CONTINUED_TOKENS
    labels_in_turn = chain.from_iterable(zip(*map(cycle, texts.values()), strict=True))
    openings = [(text.context + text.text[:_OPENING_TOKENS])[-room:] for text in islice(labels_in_turn, _OPENINGS)]
    ends = model.generation_config.eos_token_id
    params = SamplingParams(
        max_new_tokens=_CONTINUED_TOKENS, top_k=LIKELIEST_TOKENS, eos_token_id=[] if ends is None else ends
    )
    continuations = sample_base_model(model, openings, params)

    labels = len(texts)
    steers = [BoundSteer({intervention: one_hot}) for one_hot in torch.eye(labels).tolist()]
    # Each label's openings are steered toward every label in turn.
    steered_texts = [(text, steers[(row + row // labels) % labels]) for row, text in enumerate(continuations)]
    logits, shifts = [], []

    def keep_likeliest(sequences: object, base: Tensor, steered: Tensor) -> None:
        top = base.topk(min(LIKELIEST_TOKENS, base.shape[1]))
        logits.append(top.values)
        shifts.append(steered.gather(1, top.indices) - top.values)

    observe_texts("Calibrating", model, steered_texts, keep_likeliest)
    scale = scale_for_divergence(torch.cat(logits), torch.cat(shifts), divergence)
    return float(f"{guess * scale:.3g}")
