"""Measuring steers over a range of strengths, and recommending one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tenor.control.steer import Steer
from tenor.data.samples import Sample
from tenor.evaluation.evaluator import Evaluator
from tenor.evaluation.records import read_records
from tenor.evaluation.report import Report
from tenor.judges.loading import Judge
from tenor.runtime.logging import logger

# Repeating itself lowers a text's perplexity, so a setting counts only while it keeps this much of the base's dist-2.
MIN_DIVERSITY = 0.92
MIXES = (0.0, 0.25, 0.5, 0.75, 1.0)
_SAMPLES_TO_READ = 5


@dataclass(frozen=True)
class Subject:
    """A steer at strength 1, its judge, and whether it should raise or lower the share with the judge's label."""

    name: str
    steer: Steer
    judge: Judge
    raises: bool
    guard: int | None


@dataclass(frozen=True)
class Point:
    """One run: a report under each subject's judge, and a few samples."""

    strength: float
    reports: list[Report]
    samples: list[Sample]


@dataclass(frozen=True)
class Curve:
    """One subject's runs. `guarded_base` is the base model under the subject's guard, if it has one."""

    subject: Subject
    base: Point
    guarded_base: Point | None
    points: list[Point]
    budget: float

    def perplexity_ratio(self, point: Point, to: Point | None = None) -> float | None:
        steered, base = point.reports[0].perplexity, (to or self.base).reports[0].perplexity
        return steered / base if steered and base else None

    def objection(self, point: Point) -> str | None:
        """Why this point cannot be recommended, or None if it can."""
        ratio, report, base = self.perplexity_ratio(point), point.reports[0], self.base.reports[0]
        if ratio is None or report.label_rate is None:
            return "unscored"
        if ratio > self.budget:
            return "over budget"
        if (report.pooled_dist_2 or 0) < MIN_DIVERSITY * (base.pooled_dist_2 or 0):
            return "repetitive"
        return None if self._control(point) > self._control(self.base) else "no gain"

    @property
    def recommended(self) -> Point | None:
        """The most control within the budget. Of equals, the gentlest."""
        allowed = [point for point in self.points if self.objection(point) is None]
        return max(allowed, key=lambda point: (self._control(point), -point.strength), default=None)

    def _control(self, point: Point) -> float:
        return (point.reports[0].label_rate or 0.0) * (1 if self.subject.raises else -1)


@dataclass(frozen=True)
class Sweep:
    """In `trade_off`, a point's strength is the first subject's share α of a mix of two."""

    curves: list[Curve]
    trade_off: list[Point]


def run_sweep(
    subjects: Sequence[Subject],
    strengths: Sequence[float],
    budget: float,
    generate: Callable[[Steer | None, int | None], list[Sample]],
    evaluator: Evaluator,
) -> Sweep:
    """`generate` takes a steer and a guard, and must use the same prompts and draws each time."""
    judges = [subject.judge for subject in subjects]
    mixed = len(subjects) == 2 and len({(judge.name, judge.label) for judge in judges}) == 2
    runs: dict[tuple[Steer | None, int | None], tuple[list[Report], list[Sample]]] = {}
    # Controls that share a judge share its work.
    distinct = list({id(judge): judge for judge in judges}.values())

    def run(title: str, strength: float, steer: Steer | None, guard: int | None, wanted: Sequence[Judge]) -> Point:
        if (steer, guard) not in runs:
            logger.info(f"Measuring {title}.")
            samples = generate(steer, guard)
            firsts = [sample for sample in samples if sample.sample_index == 0]
            runs[steer, guard] = evaluator.measure(read_records(samples), distinct), firsts[:_SAMPLES_TO_READ]
        reports, shown = runs[steer, guard]
        return Point(strength, [reports[distinct.index(judge)] for judge in wanted], shown)

    curves = []
    for subject in subjects:
        its_judge, guard = [subject.judge], subject.guard
        base = run("the base model", 0, None, None, its_judge)
        guarded = run(f"the base model under a guard of {guard}", 0, None, guard, its_judge) if guard else None
        points = [run(f"{subject.name} at {s:g}", s, s * subject.steer, guard, its_judge) for s in strengths]
        curves.append(Curve(subject, base, guarded, points, budget))
    if not mixed:
        return Sweep(curves, [])
    first, second = subjects
    tightest = min(filter(None, (first.guard, second.guard)), default=None)
    mixes = [(alpha, alpha * first.steer + (1 - alpha) * second.steer) for alpha in MIXES]
    return Sweep(curves, [run(f"the mix at α = {alpha:g}", alpha, mix, tightest, judges) for alpha, mix in mixes])
