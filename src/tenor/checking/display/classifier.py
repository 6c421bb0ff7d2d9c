"""The tables and charts of a sweep that has a classifier or a perplexity budget."""

from collections.abc import Sequence

from tenor.checking.classifier import Classified, Fluency, perplexity_ratio, report_of
from tenor.checking.display.chart import Estimate, Mark, chart
from tenor.checking.display.tables import TextTable, titled_points
from tenor.checking.findings import Mix, SweptSteer
from tenor.checking.search import Point
from tenor.evaluation.report import Report, figure


def reports_table(steer: SweptSteer) -> TextTable | None:
    """The metrics of `evaluate`, where the sweep has them."""
    if not (base := report_of(steer.curve.base)):
        return None
    guarded = report_of(steer.guarded_base) if steer.guarded_base else None
    ratios = {"÷ base": base} | ({"÷ guarded": guarded} if guarded else {})
    rows = [
        [
            title,
            figure(report, "label_rate"),
            _plain(report.sound_rate),
            figure(report, "perplexity"),
            *(_plain(perplexity_ratio(report, other), "×") for other in ratios.values()),
            _plain(report.pooled_dist_2),
            _plain(report.topicality),
            _left_out(report),
        ]
        for title, point in titled_points(steer)
        if (report := report_of(point))
    ]
    return ["Strength", _share_title(steer), "Sound", "Perplexity", *ratios, "Dist-2", "Topicality", ""], rows


def _share_title(steer: SweptSteer) -> str:
    return next((f"Share {each.judge.label}" for each in steer.curve.scorers if isinstance(each, Classified)), "Label")


def trade_off_table(steers: Sequence[SweptSteer], mixes: Sequence[Mix]) -> TextTable:
    rows = []
    for mix in mixes:
        reports = [report for report in map(report_of, mix.points) if report]
        rows.append([f"{mix.alpha:g}", *(figure(r, "label_rate") for r in reports), figure(reports[0], "perplexity")])
    return ["α", *map(_share_title, steers), "Perplexity"], rows


def trade_off_title(steers: Sequence[SweptSteer]) -> str:
    first, second = (steer.curve.subject.name for steer in steers)
    return f"The mix α × ({first}) + (1 − α) × ({second})"


def _left_out(report: Report) -> str:
    kinds = ("empty", "unscored_by_judge", "unscored_for_perplexity")
    return ", ".join(f"{report.counts[kind]} {kind.replace('_', ' ')}" for kind in kinds if report.counts[kind])


def _plain(value: float | None, unit: str = "") -> str:
    return "none" if value is None else f"{value:.2f}{unit}"


def _metric(point: Point, name: str) -> Estimate | None:
    if not (report := report_of(point)) or (value := getattr(report, name)) is None:
        return None
    return (value, *report.intervals.get(name, (value, value)))


def perplexity_chart(steer: SweptSteer) -> str | None:
    if not any(isinstance(scorer, Classified) for scorer in steer.curve.scorers):
        return None
    series: dict[str, list[Mark]] = {}
    for title, point in titled_points(steer):
        name = "Base model" if "base" in title else "System prompt" if "prompt" in title else steer.curve.subject.name
        series.setdefault(name, []).append(Mark(title, _metric(point, "perplexity"), _metric(point, "label_rate")))
    budget = next(scorer.budget for scorer in steer.curve.scorers if isinstance(scorer, Fluency))
    base = _metric(steer.curve.base, "perplexity")
    return chart(series, "Perplexity (lower is more fluent)", _share_title(steer), base and budget * base[0])


def trade_off_chart(steers: Sequence[SweptSteer], mixes: Sequence[Mix]) -> str:
    base = Mark("base", *(_metric(steer.curve.base, "label_rate") for steer in steers))
    marks = [Mark(f"α = {mix.alpha:g}", *(_metric(p, "label_rate") for p in mix.points)) for mix in mixes]
    first, second = map(_share_title, steers)
    return chart({"Base model": [base], trade_off_title(steers): marks}, first, second)
