"""Whether a count of right verdicts is more than luck."""

from scipy.special import bdtrc

_SIGNIFICANCE = 0.05


def beats_chance(right: int, trials: int, chance: float) -> bool:
    """A one-sided binomial test."""
    return right > 0 and bool(bdtrc(right - 1, trials, chance) <= _SIGNIFICANCE)
