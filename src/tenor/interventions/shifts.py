"""Adding the layer and head shifts, each row at its own strengths. Rows of different steers can share a batch."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from tenor.interventions.protocols import HeadIntervention, Intervention, LayerIntervention, Strengths

InterventionT = TypeVar("InterventionT", bound=Intervention)
_LayerTerm = tuple[LayerIntervention, int, Tensor | float]


def cat_strengths(parts: Sequence[Strengths], rows: Sequence[int]) -> Strengths:
    """The strengths of several groups, with these numbers of `rows`, as one batch's. What a group lacks is 0."""
    if len(parts) == 1:
        return parts[0]
    labels = {intervention: by_row.shape[1] for part in parts for intervention, by_row in part.items()}
    joined = {intervention: torch.zeros(sum(rows), count) for intervention, count in labels.items()}
    start = 0
    for part, count in zip(parts, rows, strict=True):
        for intervention, by_row in part.items():
            joined[intervention][start : start + count] = by_row
        start += count
    return joined


def shift_hidden(hidden: Tensor, strengths: Strengths) -> Tensor:
    """h + Σ sᵢ(τᵢ(h) − h), for `hidden` [rows, ..., hidden_size]: CHRT's Equation 4 when the strengths sum to 1."""
    shifted = exact = hidden.float()
    for intervention, label, by_row in _terms(strengths, HeadIntervention):  # type: ignore[type-abstract]
        shifted = shifted + _scaled(intervention.shift(exact, label), by_row)
    return shifted.to(hidden.dtype)


class LayerHooks:
    """Adds the layer shifts to a twin's forward pass.

    Args:
        current: Returns the strengths of the pass in progress. New strengths must come in a new mapping.
    """

    def __init__(self, twin: nn.Module, current: Callable[[], Strengths]) -> None:
        self._twin, self._current = twin, current
        self._hooked: set[str] = set()
        # The strengths last seen, and their terms. Every layer of a pass needs the same ones.
        self._latest: tuple[Strengths, list[_LayerTerm]] = {}, []

    def attach(self, intervention: Intervention) -> None:
        """Hook the layers that `intervention` shifts, unless they are hooked already."""
        if isinstance(intervention, LayerIntervention):
            for layer in intervention.factors.keys() - self._hooked:
                self._twin.get_submodule(layer).register_forward_hook(partial(self._shift, layer))
                self._hooked.add(layer)

    def _shift(self, layer: str, module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        shifted = output
        for intervention, label, strengths in self._current_terms():
            if layer not in intervention.factors:
                continue
            shift = intervention.shift(layer, inputs[0], label).to(output.device)
            if isinstance(strengths, float):
                shifted = shifted.add(shift, alpha=strengths)
            else:
                shifted = shifted + _scaled(shift, strengths)
        return shifted.to(output.dtype)

    def _current_terms(self) -> list[_LayerTerm]:
        """Where all rows have one strength it is given as a number, which saves several operations in each layer."""
        strengths, (seen, terms) = self._current(), self._latest
        if strengths is not seen:
            terms = [
                (intervention, label, float(by_row[0]) if (by_row == by_row[0]).all() else by_row)
                for intervention, label, by_row in _terms(strengths, LayerIntervention)
            ]
            self._latest = strengths, terms
        return terms


def _terms(strengths: Strengths, kind: type[InterventionT]) -> Iterator[tuple[InterventionT, int, Tensor]]:
    """Each intervention of this kind, with each label that some row is steered toward and its strengths [rows]."""
    for intervention, by_row in strengths.items():
        if isinstance(intervention, kind):
            for label in np.flatnonzero(by_row.numpy().any(0)).tolist():
                yield intervention, label, by_row[:, label]


def _scaled(shift: Tensor, strengths: Tensor) -> Tensor:
    """Each row of `shift` times its strength. Some layers see rows and positions flattened into one dimension."""
    strengths = strengths.to(shift.device, non_blocking=True)[:, None]
    scaled = strengths * shift.reshape(len(strengths), -1)
    # 0 × NaN is NaN, so one request's broken control would otherwise reach its neighbours' rows.
    return scaled.masked_fill(strengths == 0, 0).view(shift.shape)
