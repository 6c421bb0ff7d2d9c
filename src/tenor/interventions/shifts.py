"""Adding the layer and head shifts, each row at its own strengths. Rows of different steers can share a batch."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from tenor.interventions.protocols import HeadIntervention, Intervention, LayerIntervention, Strengths

InterventionT = TypeVar("InterventionT", bound=Intervention)
# An intervention, and the number of one of its labels.
_Lora = tuple[LayerIntervention, int]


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

    The LoRAs that a batch uses stand side by side as one, so a layer costs the same few operations for any number.

    Args:
        current: Returns the strengths of the pass in progress. New strengths must come in a new mapping.
    """

    def __init__(self, twin: nn.Module, current: Callable[[], Strengths]) -> None:
        self._twin, self._current = twin, current
        self._hooked: set[str] = set()
        self._strengths: Strengths = {}
        # The LoRAs in use, each one's strengths [rows], and each layer's factors for all of them.
        self._loras: list[_Lora] = []
        self._by_row: list[Tensor] = []
        self._factors: dict[str, tuple[Tensor, Tensor]] = {}
        self._scales: dict[tuple[object, ...], Tensor | float] = {}

    def attach(self, intervention: Intervention) -> None:
        """Hook the layers that `intervention` shifts, unless they are hooked already."""
        if isinstance(intervention, LayerIntervention):
            for layer in intervention.factors.keys() - self._hooked:
                self._twin.get_submodule(layer).register_forward_hook(partial(self._shift, layer))
                self._hooked.add(layer)

    def _shift(self, layer: str, module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        self._follow_strengths()
        ranks = tuple(each.factors[layer][0].shape[1] if layer in each.factors else 0 for each, _ in self._loras)
        if not any(ranks):
            return output
        # Only a layer's input tells where the layer is, in a model spread over devices.
        device = inputs[0].device
        (down, up), scale = self._side_by_side(layer, device), self._scale(ranks, device)
        reduced = linear(inputs[0].to(down.dtype), down)
        if isinstance(scale, float):
            return output.add(linear(reduced, up).to(output.device), alpha=scale).to(output.dtype)
        # Some layers see rows and positions flattened into one dimension. 0 × infinity is NaN, so without the mask one
        # request's broken control would reach its neighbours' rows.
        scaled = (scale * reduced.view(len(scale), -1, sum(ranks))).masked_fill(scale == 0, 0).view(reduced.shape)
        return (output + linear(scaled, up).to(output.device)).to(output.dtype)

    def _follow_strengths(self) -> None:
        if (strengths := self._current()) is not self._strengths:
            terms = list(_terms(strengths, LayerIntervention))
            if (loras := [(intervention, label) for intervention, label, _ in terms]) != self._loras:
                self._loras, self._factors = loras, {}
            self._strengths, self._by_row, self._scales = strengths, [by_row for _, _, by_row in terms], {}

    def _side_by_side(self, layer: str, device: torch.device) -> tuple[Tensor, Tensor]:
        if layer not in self._factors or self._factors[layer][0].device != device:
            pairs = [each.placed(layer, label, device) for each, label in self._loras if layer in each.factors]
            with torch.inference_mode(False):
                downs, ups = zip(*pairs, strict=True)
                self._factors[layer] = pairs[0] if len(pairs) == 1 else (torch.cat(downs), torch.cat(ups, 1))
        return self._factors[layer]

    def _scale(self, ranks: tuple[int, ...], device: torch.device) -> Tensor | float:
        """The strengths [rows, 1, total rank]. If they are all one number, that number, which saves operations."""
        if (ranks, device) not in self._scales:
            scale = torch.stack(self._by_row, 1).repeat_interleave(torch.tensor(ranks), 1)[:, None]
            first = float(scale[0, 0, 0])
            self._scales[ranks, device] = first if (scale == first).all() else scale.to(device, non_blocking=True)
        return self._scales[ranks, device]


def _terms(strengths: Strengths, kind: type[InterventionT]) -> Iterator[tuple[InterventionT, int, Tensor]]:
    """Each intervention of this kind, with each label that some row is steered toward and its strengths [rows]."""
    for intervention, by_row in strengths.items():
        if isinstance(intervention, kind):
            for label in np.flatnonzero(by_row.numpy().any(0)).tolist():
                yield intervention, label, by_row[:, label]


def _scaled(shift: Tensor, strengths: Tensor) -> Tensor:
    """Each row of `shift` times its strength."""
    strengths = strengths.to(shift.device, non_blocking=True)[:, None]
    scaled = strengths * shift.reshape(len(strengths), -1)
    # 0 × NaN is NaN, so one request's broken control would otherwise reach its neighbours' rows.
    return scaled.masked_fill(strengths == 0, 0).view(shift.shape)
