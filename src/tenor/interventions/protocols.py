"""The three kinds of intervention: inside the layers, before the output head, and on the logits.

Experimental: these may change in any release.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

# The shift of a token that a method rules out. Finite, so that a token is left when bans rule out all the others.
RULED_OUT = -1e4

# A schedule sees this many of each row's latest tokens, whether they are the prompt's or new.
SCHEDULE_WINDOW = 256
# Takes those tokens of each row, and how many tokens have been generated. Returns the factors [rows, labels] by which
# the strengths are multiplied for the next token. It runs on the host, and keeps no state between calls.
Schedule = Callable[[Sequence[Sequence[int]], int], Tensor]


class Intervention:
    """A control's way of changing one model's next token."""

    # None keeps the strengths constant.
    schedule: Schedule | None = None


# How hard each intervention steers each row toward each label [rows, labels]. On the CPU, and never negative.
Strengths = Mapping[Intervention, Tensor]


class LayerIntervention(Intervention):
    """A low-rank shift of some linear layers' outputs: a LoRA for each label.

    It changes the KV cache, so the base model's logits cost a second forward pass.

    Args:
        factors: For each layer's name, A [labels, rank, in_features] and B [labels, out_features, rank].
    """

    def __init__(self, factors: Mapping[str, tuple[Tensor, Tensor]]) -> None:
        self.factors = dict(factors)
        self._placed: dict[tuple[str, int], tuple[Tensor, Tensor]] = {}

    def placed(self, layer: str, label: int, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """One label's A and Bᵀ for a layer. With the rank first in both, a product reads each in long runs."""
        placed = self._placed.get((layer, label))
        if placed is None or placed[0].device != device or placed[0].dtype != dtype:
            with torch.inference_mode(False):
                down, up = (factor[label].to(device, dtype) for factor in self.factors[layer])
                up = up.T.contiguous()
            self._placed[layer, label] = placed = down, up
        return placed


class HeadIntervention(Intervention, ABC):
    """A stateless shift of the vector that enters the output head."""

    @abstractmethod
    def shift(self, hidden: Tensor, label: int) -> Tensor:
        """The shift [..., hidden_size] toward one label at strength 1, for float32 `hidden` [..., hidden_size]."""

    def matrix(self, label: int) -> Tensor | None:
        """M [hidden_size, hidden_size] if the shift is exactly `hidden @ M`, which lets it be folded into the head."""
        return None


@dataclass(frozen=True)
class Step:
    """What a logits intervention sees before a token is drawn."""

    # The base model's input to its head [rows, hidden_size], with no layer or head shift.
    hidden: Tensor
    # Of the next token [rows, vocabulary], after the layer and head shifts.
    log_probs: Tensor
    # Each row so far [rows, length], padded on the left. They grow by one token at each step.
    tokens: Tensor
    mask: Tensor
    # The strengths for this token.
    strengths: Strengths

    def select(self, rows: Tensor) -> "Step":
        tensors = (self.hidden, self.log_probs, self.tokens, self.mask)
        hidden, log_probs, tokens, mask = (tensor[rows.to(tensor.device)] for tensor in tensors)
        return Step(hidden, log_probs, tokens, mask, select_strengths(self.strengths, rows))


def select_strengths(strengths: Strengths, rows: Tensor) -> Strengths:
    rows = rows.cpu()
    return {intervention: by_row[rows] for intervention, by_row in strengths.items()}


# Draws a row's token again. Takes the row, another shift [vocabulary] for it, and the number of the attempt.
Resample = Callable[[int, Tensor, int], int]


class LogitsState(ABC):
    """What a logits intervention remembers about a group of rows, such as its helper models' caches."""

    @abstractmethod
    def shift(self, step: Step) -> Tensor:
        """A finite shift [rows, vocabulary] of the next token's log-probabilities. Ignored where the strength is 0."""

    def select(self, rows: Tensor) -> None:  # noqa: B027 (a state that holds nothing by row has nothing to do)
        """Keep these rows, in this order. A row may be named more than once."""

    def prefill(self, tokens: Tensor, mask: Tensor, length: int) -> None:  # noqa: B027 (it is optional)
        """Read the first `length` positions of long prompts [rows, prompt length], ahead of the first `shift`.

        The engine calls this after each chunk but the last, so that no one step has to read a whole prompt.
        """

    def revise(self, step: Step, drawn: Tensor, resample: Resample) -> Tensor:
        """The tokens [rows] to keep in place of those `drawn`. Needs the intervention's `revision_option`."""
        return drawn

    def explain(self, step: Step, row: int, token: int, tokenizer: PreTrainedTokenizerBase) -> dict[str, list[Any]]:
        """The evidence for a row's token: lists of [word, number], and under "sources" dicts of word, before, after."""
        return {}


class LogitsIntervention(Intervention, ABC):
    """A shift of the next token's log-probabilities, with state for each row."""

    # The models whose caches the scheduler must find room for, beside the base model's.
    helpers: Sequence[PreTrainedModel] = ()
    # The positions that a helper needs beyond the text's.
    extra_positions = 0
    # If it revises tokens after they are drawn, the option that turns that off when set to 0.
    revision_option: str | None = None

    @abstractmethod
    def start(self, strengths: Tensor) -> LogitsState:
        """Begin a group of rows. Their `strengths` [rows, labels] before any schedule show which labels each uses."""

    @classmethod
    def start_together(cls, strengths: Mapping[Self, Tensor]) -> list[tuple[LogitsState, list[Self]]]:
        """Begin for all of a steer's interventions of this class. Returns each state, with those that it acts for.

        By default each has its own state, and their shifts add. GRACE joins them instead.
        """
        return [(intervention.start(by_row), [intervention]) for intervention, by_row in strengths.items()]
