"""`tenor.Sweep`: the public face of what a sweep found."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tenor.checking.display.figures import mix_figures, steer_figures
from tenor.checking.display.page import sweep_page
from tenor.checking.display.verdict import verdict
from tenor.checking.findings import Mix, SweptSteer
from tenor.runtime.atomic_files import replacing, user_path


@dataclass(frozen=True)
class Sweep:
    """The result of `tenor.sweep`. `print` gives its verdict."""

    steers: list[SweptSteer]
    trade_off: list[Mix]
    settings: Mapping[str, Any]

    @property
    def passed(self) -> bool:
        """Whether every steer, at strength 1, gives its gain and does no harm."""
        return all(steer.passed for steer in self.steers)

    @property
    def recommended_strength(self) -> float | None:
        """For the first steer. None if no strength that was tried will do."""
        return best.strength if (best := self.steers[0].curve.recommended) else None

    def __str__(self) -> str:
        return "\n".join(map(verdict, self.steers))

    def to_dict(self) -> dict[str, Any]:
        """What `tenor sweep --json` prints."""
        curves, mixes = map(steer_figures, self.steers), map(mix_figures, self.trade_off)
        return {"passed": self.passed, "curves": list(curves), "trade_off": list(mixes)}

    def save_page(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained HTML page, with charts and the replies behind every number."""
        with replacing(user_path(path)) as staged:
            staged.write_text(sweep_page(self.steers, self.trade_off, self.settings), encoding="utf-8")
