"""The closing check: does the control tell the labels apart, on rows that it never saw?"""

import math
from collections.abc import Mapping
from itertools import product
from warnings import catch_warnings

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tenor.control.binding import bind_steer
from tenor.control.control import Control
from tenor.control.manifest import Checks
from tenor.control.steer import Steer
from tenor.engine.scoring import observe_texts
from tenor.engine.sequence import Sequence
from tenor.models.encoding import Encoded
from tenor.runtime.errors import TenorWarning

_SIGNIFICANCE = 0.05
_MIN_DIVERGENCE = 0.005
# One token that a steer rules out must not outweigh all the rest of a text.
_MIN_GAIN = -20.0


def check_control(control: Control, model: PreTrainedModel, held_out: Mapping[str, list[Encoded]]) -> Checks:
    """Give each row the label whose steer makes it likeliest, and test the share that is right against chance."""
    chance = 1 / len(held_out)
    length = control._method.checked_tokens
    texts = [Encoded(text.context, text.text[:length]) for rows in held_out.values() for text in rows]
    if not texts:
        return Checks(accuracy=None, chance=chance, divergence=None, passed=False, warnings=[])
    untruncated = control.with_options(**control._method.untruncated)
    steers = [untruncated.toward(label) for label in held_out]
    # What an intervention warns of as it starts, training reports once by itself.
    with catch_warnings(action="ignore", category=TenorWarning):
        gains, divergence = _score(model, steers, texts)
    truth = torch.tensor([label for label, rows in enumerate(held_out.values()) for _ in rows])
    # A steer that makes every text less likely should not lose every row for it.
    right = int(((gains - gains.mean(0)).argmax(1) == truth).sum())
    warnings = []
    if divergence < _MIN_DIVERGENCE:
        warnings.append("The control does nothing: it barely changes the model. Add data, or undo changed options.")
    elif chance_of_at_least(right, len(texts), chance) > _SIGNIFICANCE:
        warnings.append(
            f"The control may do nothing useful: it told {right} of {len(texts)} held-out rows apart, which chance "
            "could do. Check the labels, and add more rows or more clear-cut ones."
        )
    accuracy = right / len(texts)
    return Checks(accuracy=accuracy, chance=chance, divergence=divergence, passed=not warnings, warnings=warnings)


def chance_of_at_least(successes: int, trials: int, rate: float) -> float:
    return sum(math.comb(trials, k) * rate**k * (1 - rate) ** (trials - k) for k in range(successes, trials + 1))


def _score(model: PreTrainedModel, steers: list[Steer], texts: list[Encoded]) -> tuple[Tensor, float]:
    """Each steer's gain in log-probability a token on each text [texts, steers], and their mean KL from the base model.

    The engine steps through the texts as if it were generating them, so this works for every method.
    """
    bound = [bind_steer(steer, model, guard=None) for steer in steers]
    pairs = list(product(texts, bound))
    gains, divergences = [0.0] * len(pairs), []

    def score_step(sequences: list[Sequence], base: Tensor, steered: Tensor) -> None:
        steered = steered.log_softmax(1)
        gain = steered - base.log_softmax(1)
        divergences.append(float(steered.exp_().mul_(gain).sum()))
        actual = [pairs[sequence.prompt_index][0].text[len(sequence.tokens)] for sequence in sequences]
        of_actual = gain[range(len(actual)), actual].clamp(min=_MIN_GAIN)
        for sequence, value in zip(sequences, of_actual.tolist(), strict=True):
            gains[sequence.prompt_index] += value

    observe_texts("Checking on held-out rows", model, pairs, score_step)
    lengths = torch.tensor([len(text.text) for text, _ in pairs])
    return (torch.tensor(gains) / lengths).view(len(texts), len(steers)), sum(divergences) / int(lengths.sum())
