"""The one search for a strength, over any scorers. A plan says which strengths to try."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from tenor.checking.scorers.scorer import Objection, Score, Scorer
from tenor.checking.trial import BASE, ReplyPair, Setting, Trial
from tenor.control.binding import Guard
from tenor.control.steer import Steer
from tenor.runtime.logging import logger
from tenor.runtime.progress import progress

# A strength that does harm is multiplied by at most this.
_MAX_STEP = 0.7
# The share of the samples that can go wrong without a small check being sure of it.
_UNSEEN_LOSS = 1 / 6
# With this share of replies in the voice, a higher strength could not be shown to give more.
_ENOUGH_GAIN = 0.8
# The replies' mean, on the scale of a voice's probe, and the strengths at which a voice is tried after 1.
_ENOUGH_VOICE = 0.9
_HIGHER, _LOWER = (1.12, 1.25), (0.85, 0.7, 0.5, 0.35)


@dataclass(frozen=True)
class Point:
    """One setting's scores, by the scorer's name. A scorer that does not apply to the model has none.

    Chats take most of the time, so a setting that has failed already may have no scores for their later turns.
    """

    strength: float
    scores: dict[str, Score]
    # The objections from scorers of cost, and those from scorers of gain.
    harms: list[Objection] = field(default_factory=list)
    lacks: list[Objection] = field(default_factory=list)

    @property
    def objections(self) -> list[Objection]:
        return self.harms + self.lacks

    @property
    def has_chats(self) -> bool:
        return any(name.endswith("_later") for name in self.scores)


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
    # The strength that the verdict is about. Its chats are run even if it has failed, so that all its faults are
    # named. With none, that is whichever strength the plan ends with.
    verdict_at: float | None = None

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
    def gain(self) -> Scorer | None:
        return next((scorer for scorer in self.scorers if scorer.is_gain), None)

    @property
    def settled(self) -> Point:
        """For a plan that tries one strength at a time: the last point that did no harm, or else the last."""
        return next((point for point in reversed(self.points) if not point.harms), self.points[-1])

    @property
    def recommended(self) -> Point | None:
        """Of the points with no objection, the one with most gain. Of equals, the nearest to strength 1."""
        gain = self.gain

        def merit(point: Point) -> tuple[float, float]:
            return gain.gain(point.scores[gain.name]) if gain else 0, -abs(point.strength - 1)

        return max((point for point in self.points if not point.objections), key=merit, default=None)

    def measure(self, strength: float, pairs: Sequence[ReplyPair]) -> Point:
        point = Point(strength, {})
        self._score(point, pairs, later=False)
        return point

    def measure_base(self, pairs: Sequence[ReplyPair], later: bool) -> None:
        scores = ((scorer, scorer.score(pairs)) for scorer in self.subject.scorers if scorer.is_later == later)
        self.base.scores.update({scorer.name: own for scorer, own in scores if scorer.applies(own)})

    def add_chats(self, point: Point, base: Sequence[ReplyPair], pairs: Sequence[ReplyPair]) -> None:
        if not self.base.has_chats:
            self.measure_base(base, later=True)
        self._score(point, pairs, later=True)

    def _score(self, point: Point, pairs: Sequence[ReplyPair], later: bool) -> None:
        for scorer in (each for each in self.scorers if each.is_later == later):
            point.scores[scorer.name] = scorer.score(pairs)
            if objection := scorer.objection(point.scores[scorer.name], self.base.scores[scorer.name]):
                (point.lacks if scorer.is_gain else point.harms).append(objection)


def search(trial: Trial, subjects: Sequence[Subject], also: Sequence[Setting] = ()) -> list[Curve]:
    """Follow each subject's plan to its end. `also` are generated in the first batch, for the caller to read later.

    Chats are run at each strength that passes all else, and at the one that the verdict is about.
    """
    trial.fit([BASE, *also, *(subject.at(1) for subject in subjects)])
    curves = [Curve(subject, Point(0, {})) for subject in subjects]
    while True:
        if wanted := [(curve, strength) for curve in curves for strength in curve.subject.plan(curve)]:
            points = _first_turns(trial, wanted, also)
            _chats(trial, [(c, p) for c, p in points if not p.objections or p.strength == c.subject.verdict_at])
            continue
        undecided = [curve for curve in curves if curve.subject.verdict_at is None]
        last = [(curve, point) for curve in undecided for point in [p for p in curve.points if not p.harms][-1:]]
        if not _chats(trial, last):
            return curves


def _first_turns(trial: Trial, wanted: list[tuple[Curve, float]], also: Sequence[Setting]) -> list[tuple[Curve, Point]]:
    for name, own in groupby(wanted, lambda pair: pair[0].subject.name):
        logger.info(f"Measuring {name} at {', '.join(f'{strength:g}' for _, strength in own)}.")
    base, *replies = trial.run([BASE, *(curve.subject.at(strength) for curve, strength in wanted), *also])
    points = []
    with progress("Scoring", len(wanted)) as advance:
        for (curve, strength), pairs in zip(wanted, replies, strict=False):
            if not curve.points:
                curve.measure_base(base, later=False)
            curve.points.append(curve.measure(strength, pairs))
            points.append((curve, curve.points[-1]))
            advance(1)
    return points


def _chats(trial: Trial, points: list[tuple[Curve, Point]]) -> bool:
    """Returns whether they showed any harm."""
    if not trial.later or not (points := [(curve, point) for curve, point in points if not point.has_chats]):
        return False
    logger.info(
        "Running multi-turn chats with " + ", ".join(f"{c.subject.name} at {p.strength:g}" for c, p in points) + "."
    )
    base, *replies = trial.run([BASE, *(curve.subject.at(point.strength) for curve, point in points)], later=True)
    for (curve, point), pairs in zip(points, replies, strict=True):
        curve.add_chats(point, base, pairs)
    return any(point.harms for _, point in points)


def grid(strengths: Sequence[float]) -> Plan:
    return lambda curve: [] if curve.points else strengths


def from_one(lower: float, higher: float) -> Plan:
    """Strength 1. Then a lower one if that does harm, or a higher one if it leaves much to gain."""

    def plan(curve: Curve) -> list[float]:
        if len(curve.points) != 1:
            return [] if curve.points else [1]
        if (point := curve.points[0]).harms:
            return [lower]
        share = point.scores[curve.gain.name].share if curve.gain else None
        return [higher] if point.lacks or share is None or share < _ENOUGH_GAIN else []

    return plan


def downwards(first: float, lowest: float) -> Plan:
    """Stops at the first strength that does no harm.

    The step grows with the harm. A short one would stop where the harm is real, but too small to be seen.
    """

    def plan(curve: Curve) -> list[float]:
        if not curve.points:
            return [first]
        if not (last := curve.points[-1]).harms or last.strength <= lowest:
            return []
        loss = (curve.base.scores["sound"].share or 0) - (last.scores["sound"].share or 0)
        return [max(lowest, round(last.strength * _UNSEEN_LOSS / max(loss, _UNSEEN_LOSS / _MAX_STEP), 3))]

    return plan


def until_voiced(curve: Curve) -> list[float]:
    """For a voice: up from 1 while it is weak and does no harm, or down from 1 until it does none.

    The steps are short, since only a narrow range has the voice and does no harm.
    """
    if not curve.points:
        return [1]
    if all(point.harms for point in curve.points):
        lowest = min(point.strength for point in curve.points)
        return [strength for strength in _LOWER if strength < lowest][:1]
    last = curve.points[-1]
    voice = last.scores[curve.gain.name] if curve.gain else Score([])
    is_weak = last.lacks or (
        voice.mean is not None and voice.mean < _ENOUGH_VOICE and (voice.share or 0) < _ENOUGH_GAIN
    )
    can_rise = bool(is_weak) and not any(point.harms for point in curve.points)
    return [strength for strength in _HIGHER if strength > last.strength][:1] if can_rise else []
