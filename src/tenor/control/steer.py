"""Steers: controls pointed at labels, which scale and add."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import TYPE_CHECKING

from tenor.models.fingerprint import check_same_base
from tenor.runtime.errors import TenorError

if TYPE_CHECKING:
    from tenor.control.control import Control

# What 0.1 + 0.2 - 0.3 leaves behind. Kept, it would switch the guard on for a steer that has cancelled out.
_ROUNDING = 1e-12


class Steer:
    """One or more controls, each pointed at labels with a strength.

    Make one with `Control.toward` or `Control.away_from`, then combine with `+`, `-`, `*` and `/`.
    """

    def __init__(self, terms: Mapping[tuple[Control, str], float], controls: Iterable[Control] = ()) -> None:
        for (control, label), strength in terms.items():
            if not math.isfinite(strength):
                raise TenorError(f"The strength for {label!r} is {strength}. Give a finite number; 1 is recommended.")
            if abs(strength) > (most := control._method.max_strength):
                raise TenorError(
                    f"The strength for {label!r} is {strength:g}, and {control.method} takes at most {most:g} "
                    "either way. 1 is recommended."
                )
        self._terms = {term: strength for term, strength in terms.items() if abs(strength) > _ROUNDING}
        # With those at strength 0, which still say how the prompt is written.
        self._controls = tuple(dict.fromkeys([*controls, *(control for control, _ in terms)]))

    def __add__(self, other: Steer) -> Steer:
        if not isinstance(other, Steer):
            return NotImplemented
        terms = dict(self._terms)
        for (control, label), strength in other._terms.items():
            for present, _ in self._terms:
                check_same_base(present._description.base_model, control._description.base_model)
            terms[control, label] = terms.get((control, label), 0.0) + strength
        return Steer(terms, self._controls + other._controls)

    def __radd__(self, other: int) -> Steer:
        # The built-in sum() starts from 0.
        return self if other == 0 else NotImplemented

    def __mul__(self, factor: float) -> Steer:
        if not isinstance(factor, Real):
            return NotImplemented
        return Steer({term: strength * float(factor) for term, strength in self._terms.items()}, self._controls)

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> Steer:
        return self * (1 / divisor)

    def __neg__(self) -> Steer:
        return self * -1.0

    def __sub__(self, other: Steer) -> Steer:
        return self + -other

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Steer) and self._terms == other._terms

    def __hash__(self) -> int:
        return hash(frozenset(self._terms.items()))

    def __repr__(self) -> str:
        return f"Steer({self._named_strengths()})"

    def _named_strengths(self) -> dict[str, float]:
        """Each strength under its label, or under CONTROL:LABEL where two controls share the label."""
        uses = Counter(label for _, label in self._terms)
        named: dict[str, float] = {}
        for (control, label), strength in self._terms.items():
            name = label if uses[label] == 1 else f"{control._name}:{label}"
            while name in named:
                name += "'"
            named[name] = strength
        return named

    def _descriptions(self) -> list[str]:
        """The system prompts that were learned by the controls which this points toward their voices."""
        return [
            control._description.data.described_as
            for control, (absent, *present) in self._label_strengths().items()
            if control._description.data.described_as and sum(present) > absent
        ]

    def _label_strengths(self) -> dict[Control, list[float]]:
        """How hard each control steers toward each of its labels. Away from one is toward the others, equally."""
        strengths: dict[Control, list[float]] = {}
        for (control, label), strength in self._terms.items():
            row = strengths.setdefault(control, [0.0] * len(control.labels))
            targets = [index for index, name in enumerate(control.labels) if (name == label) == (strength > 0)]
            for index in targets:
                row[index] += abs(strength) / len(targets)
        return strengths
