"""A sweep as one self-contained HTML page."""

from collections.abc import Mapping
from importlib.resources import files
from typing import Any

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup

from tenor.evaluation import sweep_tables
from tenor.evaluation.chart import Mark, chart, estimate_of
from tenor.evaluation.sweep import Curve, Point, Sweep
from tenor.models.encoding import prompt_text
from tenor.runtime.logging import printable


def sweep_page(sweep: Sweep, settings: Mapping[str, Any]) -> str:
    environment = Environment(
        autoescape=True,
        undefined=StrictUndefined,
        finalize=lambda value: value if isinstance(value, Markup) else printable(str(value)),
    )
    template = environment.from_string(files(__package__).joinpath("sweep_page.html").read_text(encoding="utf-8"))
    by_attribute: dict[tuple[str, str], list[Curve]] = {}
    for curve in sweep.curves:
        by_attribute.setdefault((curve.subject.judge.name, curve.subject.judge.label), []).append(curve)
    report = sweep.curves[0].base.reports[0]
    measured_with = {name: report.settings[name] for name in ("perplexity_model", "embedding_model", "device", "dtype")}
    return template.render(
        sweep=sweep,
        tables=sweep_tables,
        prompt_text=prompt_text,
        groups=[(Markup(_curves_chart(curves)), curves) for curves in by_attribute.values()],
        trade_off_chart=Markup(trade_off_chart(sweep)) if sweep.trade_off else None,
        settings={**settings, "prompts": report.counts["prompts"], **measured_with, **report.versions},
    )


def trade_off_chart(sweep: Sweep) -> str:
    """CHRT's Figure 2."""
    first, second = sweep.curves
    base = Mark("base", *(estimate_of(curve.base.reports[0], "label_rate") for curve in sweep.curves))
    mixes = [
        Mark(f"α = {point.strength:g}", *(estimate_of(report, "label_rate") for report in point.reports))
        for point in sweep.trade_off
    ]
    series = {"Base model": [base], sweep_tables.trade_off_title(sweep): mixes}
    return chart(series, f"Share {first.subject.judge.label}", f"Share {second.subject.judge.label}")


def _curves_chart(curves: list[Curve]) -> str:
    def mark(caption: str, point: Point) -> Mark:
        return Mark(caption, estimate_of(point.reports[0], "perplexity"), estimate_of(point.reports[0], "label_rate"))

    first = curves[0]
    guarded = {c.subject.guard: mark(f"guard {c.subject.guard}", c.guarded_base) for c in curves if c.guarded_base}
    series = {"Base model": [mark("base", first.base), *guarded.values()]}
    series |= {curve.subject.name: [mark(f"{p.strength:g}", p) for p in curve.points] for curve in curves}
    if prompted := [mark(sweep_tables.prompted_title(point), point) for curve in curves for point in curve.prompted]:
        series["System prompt"] = prompted
    limit = first.budget * (first.base.reports[0].perplexity or 0)
    return chart(series, "Perplexity (lower is more fluent)", f"Share {first.subject.judge.label}", limit)
