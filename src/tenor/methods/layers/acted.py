"""Learning a voice from the model's own acting: what it would write after a description, or after a few examples.

A small model acts a voice faintly, and answers worse while it does. Its text is therefore a poor target. Instead, the
target at each place is the base model's distribution, plus those tokens that acting makes several times likelier.
Those are the voice's. Everything else that acting changes is left out.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from scipy.optimize import brentq
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tenor.chat.encoding import encode_prompt
from tenor.control.method import TrainingJob
from tenor.data.rewrites import Rewrite
from tenor.data.samples import Prompt
from tenor.interventions.protocols import LayerIntervention
from tenor.interventions.shifts import LayerHooks
from tenor.interventions.steering import BoundSteer, stack_steers
from tenor.methods.common.reading import read_each
from tenor.methods.layers.options import LayersOptions
from tenor.methods.layers.repeats import continues_run
from tenor.methods.layers.stages import Taught, stage_of_targets
from tenor.methods.layers.targets import Targets, bucket_tokens
from tenor.methods.layers.turns import OPENING_TOKENS, Turn, encode_reply, hold_opening
from tenor.models.encoding import Encoded, plain_tokens
from tenor.models.head import Head, head_shape
from tenor.models.twin import inference_twin

# At one place, a token is the voice's by as much as acting makes it more than this many times likelier.
_TIMES_LIKELIER = 3
# It counts in full if acting makes it this many times commoner over all the texts.
_TIMES_COMMONER = 4
# The voice's tokens are amplified until they have this share of the targets' probability. Past the limit on that
# factor, they are put where they make no sense.
_VOICE_SHARE, _MAX_GAIN = 0.2, 64.0
# A place that is all the voice's counts this many times.
_VOICE_WEIGHT = 3.0


@dataclass(frozen=True)
class Acted(Rewrite):
    """A reply that the model wrote itself after `acting_prompt` and under `steer`, going on from the draft's `opening`.

    The rewrite may be the draft itself. Along that, a plain reply learns to take up the voice.
    """

    acting_prompt: Prompt = ""
    opening: str = ""
    # The same for all the rows of a job.
    steer: BoundSteer = field(default_factory=BoundSteer)


def lora_weights(steer: BoundSteer) -> list[object]:
    """So that a killed job never resumes under another actor."""
    return [each.factors for each in steer.strengths if isinstance(each, LayerIntervention)]


def acted_turns(job: TrainingJob[LayersOptions], rows: Sequence[Acted], room: int) -> list[Turn]:
    if not rows:
        return []
    texts = [encode_reply(job, row.messages, row.rewrite, row.ended, room) for row in rows]
    acting = [encode_prompt(job.chat_format, row.acting_prompt, bool(job.options.chat)) for row in rows]
    pairs, steer = list(zip(texts, acting, strict=True)), rows[0].steer
    found = stage_of_targets(job, "acted", pairs, partial(_read, job, steer), lora_weights(steer))
    readings = [reading for _, reading in found]
    typical = _how_typical(Targets.joined(readings), head_shape(job.model)[0])
    openings = [plain_tokens(job.tokenizer, row.opening) for row in rows]
    voices = [
        _voice_part(reading, typical, text.text, len(opening))
        for reading, text, opening in zip(readings, texts, openings, strict=True)
    ]
    gain = _gain(torch.cat([voice.sum(1) for voice in voices]))
    return [
        _turn(row, text, reading, gain * voice, job.tokenizer)
        for row, text, reading, voice in zip(rows, texts, readings, voices, strict=True)
    ]


@torch.no_grad()
def _read(
    job: TrainingJob[LayersOptions], steer: BoundSteer, texts: Sequence[tuple[Encoded, list[int]]]
) -> list[Taught]:
    """Each text after its own prompt, and after the one that makes the model act."""
    head, actor, plain = Head(job.model), _under(steer, job.model), [text for text, _ in texts]
    acting = [Encoded(context, text.text) for text, context in texts]
    return [
        (text.text, Targets.between(head(base).log_softmax(1), head(acted).log_softmax(1)))
        for text, base, acted in zip(plain, read_each(job.model, plain), read_each(actor, acting), strict=True)
    ]


def _under(steer: BoundSteer, model: PreTrainedModel) -> PreTrainedModel:
    twin, strengths = inference_twin(model), stack_steers([steer])
    hooks = LayerHooks(twin, lambda: strengths)
    for lora in strengths:
        hooks.attach(lora)
    return twin


def _how_typical(readings: Targets, vocabulary: int) -> Tensor:
    """For each token [vocabulary], from 0 to 1, by how much commoner acting makes it.

    Acting also changes what is said, but in another way in each text, and that averages out.
    """
    plain, acted = (
        readings.candidates.flatten().bincount(log_probs[:, :-1].exp().flatten(), vocabulary) + 1
        for log_probs in (readings.base, readings.base + readings.shift)
    )
    return (acted / plain / _TIMES_COMMONER).clamp(max=1).square()


def _voice_part(reading: Targets, typical: Tensor, reply: list[int], opening: int) -> Tensor:
    """The probability [places, buckets] that the voice adds to each token, after the `opening` places."""
    tokens = bucket_tokens(reading.candidates)
    added = ((reading.base + reading.shift).exp() - _TIMES_LIKELIER * reading.base.exp()).clamp(min=0)
    # Amplifying a pair of tokens that the reply has already would teach a loop.
    added[(tokens < 0) | continues_run(torch.tensor(reply), tokens, 2)] = 0
    added[:opening] = 0
    return added * typical[tokens]


def _gain(added: Tensor) -> float:
    """The factor at which `added` [places] is on average `_VOICE_SHARE` of a target."""

    def shortfall(gain: float) -> float:
        return _VOICE_SHARE - float((gain * added / (1 + gain * added)).mean())

    return _MAX_GAIN if shortfall(_MAX_GAIN) >= 0 else brentq(shortfall, 0, _MAX_GAIN)


def _turn(row: Acted, text: Encoded, reading: Targets, voice: Tensor, tokenizer: PreTrainedTokenizerBase) -> Turn:
    total = 1 + voice.sum(1)
    targets = Targets.of_probabilities(reading.candidates, (reading.base.exp() + voice) / total[:, None])
    weights, anchored = 1 + (_VOICE_WEIGHT - 1) * (1 - 1 / total), torch.zeros(len(total), dtype=torch.bool)
    turn = Turn(row.messages, text, targets, weights, anchored, opens_chat=len(row.messages) > 1)
    if row.opening:
        hold_opening(turn, OPENING_TOKENS, tokenizer)
    return turn
