"""A sweep's results as rows of text, the same in a terminal and on a page."""

from tenor.evaluation.report import Report, figure
from tenor.evaluation.sweep import Curve, Point, Sweep

Table = tuple[list[str], list[list[str]]]


def curve_table(curve: Curve) -> Table:
    has_questions = curve.base.right_answers is not None

    def row(title: str, point: Point, verdict: str) -> list[str]:
        report = point.reports[0]
        to_guarded = [_times(curve.perplexity_ratio(point, curve.guarded_base))] if curve.guarded_base else []
        return [
            title,
            figure(report, "label_rate"),
            _plain(report.sound_rate),
            *([_plain(point.right_answers)] if has_questions else []),
            figure(report, "perplexity"),
            _times(curve.perplexity_ratio(point)),
            *to_guarded,
            _plain(report.pooled_dist_2),
            _plain(report.topicality),
            ", ".join(filter(None, [verdict, _left_out(report)])),
        ]

    best = curve.recommended
    rows = [row("base", curve.base, "")]
    if curve.guarded_base:
        rows.append(row("guarded base", curve.guarded_base, ""))
    rows += [row(f"{p.strength:g}", p, "recommended" if p is best else curve.objection(p) or "") for p in curve.points]
    rows += [row(prompted_title(point), point, "") for point in curve.prompted]
    guarded = ["÷ guarded"] if curve.guarded_base else []
    return [
        "Strength",
        f"Share {curve.subject.judge.label}",
        "Sound",
        *(["Answers"] if has_questions else []),
        "Perplexity",
        "÷ base",
        *guarded,
        "Dist-2",
        "Topicality",
        "",
    ], rows


def prompted_title(point: Point) -> str:
    return f"prompt + {point.strength:g}" if point.strength else "prompt"


def trade_off_table(sweep: Sweep) -> Table:
    labels = [f"Share {curve.subject.judge.label}" for curve in sweep.curves]
    rows = [
        [f"{p.strength:g}", *(figure(report, "label_rate") for report in p.reports), figure(p.reports[0], "perplexity")]
        for p in sweep.trade_off
    ]
    return ["α", *labels, "Perplexity"], rows


def trade_off_title(sweep: Sweep) -> str:
    first, second = (curve.subject.name for curve in sweep.curves)
    return f"The mix α × ({first}) + (1 − α) × ({second})"


def recommendation(curve: Curve) -> str:
    if (best := curve.recommended) is None:
        return (
            f"No strength tried improves on the base model within {curve.budget:g}× its perplexity and without "
            "making the text less sound. Try other strengths, more samples (-n), or a larger budget."
        )
    higher = " A higher one may do better still." if best is curve.points[-1] else ""
    rival = f" The system prompt gives {_plain(curve.prompted[0].reports[0].label_rate)}." if curve.prompted else ""
    return (
        f"Use strength {best.strength:g}: the share {curve.subject.judge.label} goes from "
        f"{_plain(curve.base.reports[0].label_rate)} to {_plain(best.reports[0].label_rate)}, at "
        f"{_times(curve.perplexity_ratio(best))} the base perplexity (budget {curve.budget:g}×).{rival}{higher}"
    )


def _left_out(report: Report) -> str:
    kinds = ("empty", "unscored_by_judge", "unscored_for_perplexity")
    return ", ".join(f"{report.counts[kind]} {kind.replace('_', ' ')}" for kind in kinds if report.counts[kind])


def _plain(value: float | None) -> str:
    return "none" if value is None else f"{value:.2f}"


def _times(ratio: float | None) -> str:
    return "none" if ratio is None else f"{ratio:.2f}×"
