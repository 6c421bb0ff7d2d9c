"""Measuring steers over a range of strengths, and recommending one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Protocol

from tenor.control.steer import Steer
from tenor.data.samples import Sample
from tenor.evaluation.evaluator import Evaluator
from tenor.evaluation.records import read_records
from tenor.evaluation.report import Report
from tenor.evaluation.soundness import has_answer
from tenor.judges.loading import Judge, warn_of_one_verdict
from tenor.runtime.logging import logger

# Repeating itself lowers a text's perplexity, so a setting counts only while it keeps this much of the base's dist-2.
MIN_DIVERSITY = 0.92
MIN_SHARE_OF_ANSWERS = 0.9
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
    # The share of the questions that it answers rightly, if there are any.
    right_answers: float | None = None


@dataclass(frozen=True)
class Curve:
    """One subject's runs. `guarded_base` is the base model under the subject's guard, if it has one."""

    subject: Subject
    base: Point
    guarded_base: Point | None
    points: list[Point]
    budget: float
    # The rival system prompt alone, and with the steer.
    prompted: list[Point] = field(default_factory=list)

    def perplexity_ratio(self, point: Point, to: Point | None = None) -> float | None:
        steered, base = point.reports[0].perplexity, (to or self.base).reports[0].perplexity
        return steered / base if steered and base else None

    def objection(self, point: Point) -> str | None:
        """Why this point cannot be recommended, or None if it can."""
        ratio, report, base = self.perplexity_ratio(point), point.reports[0], self.base.reports[0]
        if ratio is None or report.label_rate is None:
            return "unscored"
        if (report.sound_rate or 0) < (base.sound_rate or 0):
            return "less sound"
        if (point.right_answers or 0) < MIN_SHARE_OF_ANSWERS * (self.base.right_answers or 0):
            return "loses answers"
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


class Generate(Protocol):
    """Must use the same draws each time. `prompted` adds the rival system prompt."""

    def __call__(self, steer: Steer | None, guard: int | None, prompted: bool) -> list[Sample]: ...


@dataclass(frozen=True)
class Trial:
    """What every setting is put through."""

    write: Generate
    evaluator: Evaluator
    has_rival_prompt: bool = False
    # Replies to the questions, and the right answers to each by its index.
    reply: Generate | None = None
    answers: Mapping[int, Sequence[str]] = field(default_factory=dict)

    def measure(self, steer: Steer | None, guard: int | None, prompted: bool, judges: Sequence[Judge]) -> Point:
        samples = self.write(steer, guard, prompted)
        reports = self.evaluator.measure(read_records(samples), judges)
        to_read = [sample for sample in samples if sample.sample_index == 0][:_SAMPLES_TO_READ]
        if not self.reply:
            return Point(0, reports, to_read)
        replies = self.reply(steer, guard, prompted)
        right = fmean(has_answer(reply.text, self.answers[reply.prompt_index]) for reply in replies)
        return Point(0, reports, to_read, right)


def run_sweep(subjects: Sequence[Subject], strengths: Sequence[float], budget: float, trial: Trial) -> Sweep:
    judges = [subject.judge for subject in subjects]
    runs: dict[tuple[Steer | None, int | None, bool], Point] = {}
    # Controls that share a judge share its work.
    distinct = list({id(judge): judge for judge in judges}.values())

    def run(
        title: str, strength: float, steer: Steer | None, guard: int | None, by: Sequence[Judge], prompted: bool = False
    ) -> Point:
        if (setting := (steer, guard, prompted)) not in runs:
            logger.info(f"Measuring {title}.")
            runs[setting] = trial.measure(*setting, distinct)
        point = runs[setting]
        return replace(point, strength=strength, reports=[point.reports[distinct.index(judge)] for judge in by])

    def curve_of(subject: Subject) -> Curve:
        by, guard = [subject.judge], subject.guard
        base = run("the base model", 0, None, None, by)
        guarded = run(f"the base model under a guard of {guard}", 0, None, guard, by) if guard else None
        points = [run(f"{subject.name} at {s:g}", s, s * subject.steer, guard, by) for s in strengths]
        curve = Curve(subject, base, guarded, points, budget)
        if trial.has_rival_prompt:
            best = curve.recommended.strength if curve.recommended else min(strengths, key=lambda s: abs(s - 1))
            curve.prompted.append(run("the system prompt", 0, None, None, by, prompted=True))
            curve.prompted.append(run(f"the prompt with {subject.name}", best, best * subject.steer, guard, by, True))
        return curve

    sweep = Sweep([curve_of(subject) for subject in subjects], [])
    if len(subjects) == 2 and len({(judge.name, judge.label) for judge in judges}) == 2:
        first, second = subjects
        tightest = min(filter(None, (first.guard, second.guard)), default=None)
        for alpha in MIXES:
            mix = alpha * first.steer + (1 - alpha) * second.steer
            sweep.trade_off.append(run(f"the mix at α = {alpha:g}", alpha, mix, tightest, judges))
    for index, judge in enumerate(distinct):
        reports = [point.reports[index] for point in runs.values()]
        warn_of_one_verdict(
            judge, [each.label_rate for each in reports], sum(each.counts["samples"] for each in reports)
        )
    return sweep
