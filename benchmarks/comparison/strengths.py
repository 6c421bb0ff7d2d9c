"""The one rule that chooses every method's strength."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

# Repetition lowers perplexity, so text must also keep this share of the base model's distinct word pairs.
_MIN_VARIETY = 0.92


@dataclass(frozen=True)
class Trial:
    """A strength on the tuning prompts. `perplexity` and `variety` are multiples of the unguarded base model's."""

    strength: float
    share: float
    perplexity: float
    variety: float

    @property
    def is_fluent(self) -> bool:
        return self.perplexity <= 1 and self.variety >= _MIN_VARIETY


def search(try_out: Callable[[float], Trial], tries: int, most: float) -> list[Trial]:
    """From strength 1, double or halve until fluency is lost or found, and then bisect."""
    trials, strength = list[Trial](), 1.0
    while len(trials) < tries and all(trial.strength != strength for trial in trials):
        trials.append(try_out(strength))
        low = max((trial.strength for trial in trials if trial.is_fluent), default=None)
        high = min((trial.strength for trial in trials if not trial.is_fluent), default=None)
        if low and high:
            strength = float(f"{math.sqrt(low * high):.2g}")
        else:
            strength = strength / 2 if high else min(2 * strength, most)
    return sorted(trials, key=lambda trial: trial.strength)


def chosen(trials: Sequence[Trial]) -> float:
    """The fluent strength that gives the most of the attribute, or the weakest if none is fluent."""
    fluent = [trial for trial in trials if trial.is_fluent]
    return max(fluent, key=lambda trial: trial.share).strength if fluent else trials[0].strength
