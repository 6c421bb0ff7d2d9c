"""The steers of one batch, bound to a model: how shifts add at each seam, and the guard."""

from collections.abc import Sequence
from itertools import compress

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tenor.core.control import Control
from tenor.core.errors import TenorError
from tenor.core.method import HiddenSeam, ScoresSeam, ScoresState
from tenor.core.model.fingerprint import check_model
from tenor.core.model.head import head_shape
from tenor.core.steer import Steer
from tenor.decoding.settings import Guard

NO_STEER = Steer({})


def check_steer(steer: object) -> Steer:
    if isinstance(steer, Control):
        raise TenorError(f"Point the control at a label first, as in control.toward({steer.labels[-1]!r}).")
    if steer is not None and not isinstance(steer, Steer):
        raise TenorError(f"A steer comes from control.toward(label) or away_from(label), not {type(steer).__name__}.")
    return steer or NO_STEER


def check_controls(steers: Sequence[Steer], model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None) -> None:
    for control in dict.fromkeys(control for steer in steers for control, _ in steer._terms):
        check_model(control._description.base_model, model, tokenizer)


def guard_size(steer: Steer, guard: Guard, model: PreTrainedModel) -> int | None:
    """How many tokens the guard leaves a row, or None if it leaves them all."""
    if guard == "auto":
        own = (
            control._options.guard_toward(label)
            for control, strengths in steer._label_strengths().items()
            for label in compress(control.labels, strengths)
        )
        guard = min(filter(None, own), default=None)
    return guard if isinstance(guard, int) and guard < head_shape(model)[0] else None


def scores_seams(steer: Steer, model: PreTrainedModel) -> frozenset[ScoresSeam]:
    return frozenset(seam for control, _ in steer._terms if isinstance(seam := control._seam(model), ScoresSeam))


class Steering:
    """One steer a row, or one for all rows. Rows must agree in their `scores_seams`."""

    def __init__(self, model: PreTrainedModel, steers: Sequence[Steer]) -> None:
        self._hidden: list[tuple[HiddenSeam, int, Tensor]] = []
        self._scores: list[ScoresState] = []
        rows = [steer._label_strengths() for steer in steers]
        # Floating-point sums depend on their order, and a + b must give the same text as b + a.
        for control in sorted({control for row in rows for control in row}, key=lambda control: control._serial):
            strengths = torch.tensor([row.get(control, [0.0] * len(control.labels)) for row in rows])
            seam = control._seam(model)
            if isinstance(seam, HiddenSeam):
                self._hidden += [(seam, label, column) for label, column in enumerate(strengths.T) if column.any()]
            else:
                self._scores.append(seam.start(strengths))

    @property
    def shifts_hidden(self) -> bool:
        return bool(self._hidden)

    @property
    def shifts_scores(self) -> bool:
        return bool(self._scores)

    def shift_hidden(self, hidden: Tensor) -> Tensor:
        """h + Σ sᵢ(τᵢ(h) − h), for `hidden` [rows, ..., width]: CHRT's Equation 4 when the strengths sum to 1."""
        if not self._hidden:
            return hidden
        shifted = exact = hidden.float()
        for seam, label, strengths in self._hidden:
            by_row = strengths.to(hidden.device).view(-1, *[1] * (hidden.dim() - 1))
            shifted = shifted + by_row * seam.shift(exact, label)
        return shifted.to(hidden.dtype)

    def shift_scores(self, logits: Tensor, tokens: Tensor, mask: Tensor) -> Tensor:
        """Add each method's shift of the same distribution to `logits` [rows, vocabulary].

        The result keeps each row's logsumexp, because the repetition penalty depends on the logits' offset.
        """
        if not self._scores:
            return logits
        offset = logits.logsumexp(1, keepdim=True)
        log_probs = logits - offset
        shifted = sum((state.shift(log_probs, tokens, mask) for state in self._scores), log_probs)
        return shifted.log_softmax(1) + offset

    def select(self, rows: Tensor) -> None:
        """Keep these rows, in this order. A row may be named more than once."""
        self._hidden = [
            (seam, label, strengths if len(strengths) == 1 else strengths.to(rows.device)[rows])
            for seam, label, strengths in self._hidden
        ]
        for state in self._scores:
            state.select(rows)
