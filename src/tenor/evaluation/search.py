"""The one search for a strength, over any scorers. A plan says which strengths to try."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tenor.control.binding import Guard
from tenor.control.steer import Steer
from tenor.evaluation.scorers.scorer import Objection, Score, Scorer
from tenor.evaluation.trial import BASE, Exchange, Setting, Trial
from tenor.runtime.logging import logger
from tenor.runtime.progress import progress

# A strength that does harm is multiplied by at most this.
_MAX_STEP = 0.7
# The share of the samples that can go wrong without a small check being sure of it.
_UNSEEN_LOSS = 1 / 6


@dataclass(frozen=True)
class Point:
    """One setting's scores, by the scorer's name. A scorer that does not apply to the model has none."""

    strength: float
    scores: dict[str, Score]
    # What it costs, and what it fails to give.
    harms: list[Objection] = field(default_factory=list)
    lacks: list[Objection] = field(default_factory=list)

    @property
    def objections(self) -> list[Objection]:
        return self.harms + self.lacks


# Given the points so far, the strengths to try next.
Plan = Callable[["Curve"], Sequence[float]]


@dataclass(frozen=True)
class Subject:
    """A steer at strength 1, and how to judge it."""

    name: str
    steer: Steer
    scorers: Sequence[Scorer]
    plan: Plan
    guard: Guard = "auto"

    def at(self, strength: float, system: str = "") -> Setting:
        return Setting(strength * self.steer, self.guard, system)


@dataclass(frozen=True)
class Curve:
    subject: Subject
    base: Point
    points: list[Point] = field(default_factory=list)

    @property
    def scorers(self) -> list[Scorer]:
        return [scorer for scorer in self.subject.scorers if scorer.name in self.base.scores]

    @property
    def recommended(self) -> Point | None:
        """Of the points with no objection, the one with most gain. Of equals, the nearest to strength 1."""
        gain = next((scorer for scorer in self.scorers if scorer.is_gain), None)

        def merit(point: Point) -> tuple[float, float]:
            return gain.gain(point.scores[gain.name]) if gain else 0, -abs(point.strength - 1)

        return max((point for point in self.points if not point.objections), key=merit, default=None)

    def measure(self, strength: float, exchanges: Sequence[Exchange]) -> Point:
        point = Point(strength, {scorer.name: scorer.score(exchanges) for scorer in self.scorers})
        for scorer in self.scorers:
            if objection := scorer.objection(point.scores[scorer.name], self.base.scores[scorer.name]):
                (point.lacks if scorer.is_gain else point.harms).append(objection)
        return point


def search(trial: Trial, subjects: Sequence[Subject], also: Sequence[Setting] = ()) -> list[Curve]:
    """Follow each subject's plan to its end. `also` are generated in the first batch, for the caller to read later."""
    trial.fit([BASE, *also, *(subject.at(1) for subject in subjects)])
    curves = [Curve(subject, Point(0, {})) for subject in subjects]
    while wanted := [(curve, strength) for curve in curves for strength in curve.subject.plan(curve)]:
        logger.info("Measuring " + ", ".join(f"{curve.subject.name} at {each:g}" for curve, each in wanted) + ".")
        base, *replies = trial.run([BASE, *(curve.subject.at(strength) for curve, strength in wanted), *also])
        with progress("Scoring", len(wanted)) as advance:
            for (curve, strength), exchanges in zip(wanted, replies, strict=False):
                if not curve.points:
                    scores = ((scorer, scorer.score(base)) for scorer in curve.subject.scorers)
                    curve.base.scores.update({scorer.name: own for scorer, own in scores if scorer.applies(own)})
                curve.points.append(curve.measure(strength, exchanges))
                advance(1)
    return curves


def grid(strengths: Sequence[float]) -> Plan:
    return lambda curve: [] if curve.points else strengths


def downwards(first: float, lowest: float) -> Plan:
    """Stops at the first strength that does no harm.

    More spoiled text takes a longer step. A short one would stop where the harm is real, but too small to be seen.
    """

    def plan(curve: Curve) -> list[float]:
        if not curve.points:
            return [first]
        if not (last := curve.points[-1]).harms or last.strength <= lowest:
            return []
        loss = (curve.base.scores["sound"].share or 0) - (last.scores["sound"].share or 0)
        return [max(lowest, round(last.strength * _UNSEEN_LOSS / max(loss, _UNSEEN_LOSS / _MAX_STEP), 3))]

    return plan
