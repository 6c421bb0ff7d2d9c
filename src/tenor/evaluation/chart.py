"""A scatter plot with intervals on both axes, as one SVG that needs no script, font or style sheet."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape

from tenor.evaluation.report import Report
from tenor.runtime.errors import shortened
from tenor.runtime.logging import printable

_WIDTH, _HEIGHT = 640, 380
_LEFT, _RIGHT, _TOP, _BOTTOM = 60, 40, 20, 50
_LEGEND_ROW = 20
# Told apart under the common kinds of colour blindness.
_COLOURS = ("#555555", "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00")

# A value, and the two ends of its interval.
Estimate = tuple[float, float, float]


@dataclass(frozen=True)
class Mark:
    caption: str
    x: Estimate | None
    y: Estimate | None


def estimate_of(report: Report, metric: str) -> Estimate | None:
    value = getattr(report, metric)
    return None if value is None else (value, *report.intervals.get(metric, (value, value)))


def chart(series: Mapping[str, Sequence[Mark]], x_title: str, y_title: str, x_limit: float | None = None) -> str:
    """Each series is joined by a line, except the first, which is the grey reference. `x_limit` draws the budget."""
    drawn = {name: [(m.caption, m.x, m.y) for m in marks if m.x and m.y] for name, marks in series.items()}
    x_ticks = _ticks([v for marks in drawn.values() for _, x, _ in marks for v in x] + ([x_limit] if x_limit else []))
    y_ticks = _ticks([v for marks in drawn.values() for _, _, y in marks for v in y])
    right, bottom = _WIDTH - _RIGHT, _HEIGHT - _BOTTOM

    def across(value: float) -> float:
        return round(_LEFT + (value - x_ticks[0]) / (x_ticks[-1] - x_ticks[0]) * (right - _LEFT), 1)

    def down(value: float) -> float:
        return round(bottom - (value - y_ticks[0]) / (y_ticks[-1] - y_ticks[0]) * (bottom - _TOP), 1)

    parts = []
    for tick in x_ticks:
        parts += [_line(f"M{across(tick)} {_TOP}V{bottom}"), _text(across(tick), bottom + 18, f"{tick:g}", "middle")]
    for tick in y_ticks:
        parts += [_line(f"M{_LEFT} {down(tick)}H{right}"), _text(_LEFT - 8, down(tick) + 4, f"{tick:g}", "end")]
    parts.append(_text((_LEFT + right) / 2, _HEIGHT - 10, x_title, "middle"))
    parts.append(f'<g transform="rotate(-90)">{_text(-(_TOP + bottom) / 2, 16, y_title, "middle")}</g>')
    if x_limit:
        parts.append(_line(f"M{across(x_limit)} {_TOP}V{bottom}", "#222", 'stroke-dasharray="5 4"'))
        parts.append(_text(across(x_limit), _TOP - 6, "budget", "middle"))
    for index, (name, marks) in enumerate(drawn.items()):
        colour = _COLOURS[index and 1 + (index - 1) % (len(_COLOURS) - 1)]
        if index and marks:
            parts.append(_line("M" + "L".join(f"{across(x[0])} {down(y[0])}" for _, x, y in marks), colour))
        for caption, x, y in marks:
            centre_x, centre_y = across(x[0]), down(y[0])
            bars = f"M{across(x[1])} {centre_y}H{across(x[2])}M{centre_x} {down(y[1])}V{down(y[2])}"
            parts += [_line(bars, colour, 'opacity="0.4"'), _dot(centre_x, centre_y, colour)]
            parts.append(_text(centre_x + 7, centre_y - 7, caption, "start", colour))
        row = _HEIGHT + index * _LEGEND_ROW + 8
        parts += [_dot(_LEFT, row, colour), _text(_LEFT + 12, row + 4, name, "start")]
    height = _HEIGHT + len(drawn) * _LEGEND_ROW + 4
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" width="{_WIDTH}" role="img" '
        f'font-family="sans-serif" font-size="13"><title>{_safe(y_title)} against {_safe(x_title)}</title>\n'
        '<rect width="100%" height="100%" fill="#fff"/>\n' + "\n".join(parts) + "\n</svg>\n"
    )


def _ticks(values: Sequence[float]) -> list[float]:
    """Round numbers that span `values`."""
    low, high = min(values, default=0.0), max(values, default=1.0)
    span = high - low or abs(high) or 1.0
    power = 10 ** math.floor(math.log10(span / 6))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= span / 6)
    first = math.floor(low / step)
    return [round(step * index, 10) for index in range(first, max(first + 1, math.ceil(high / step)) + 1)]


def _safe(text: str) -> str:
    return escape(printable(shortened(text, 80)))


def _line(path: str, colour: str = "#e4e4e4", extra: str = "") -> str:
    return f'<path d="{path}" fill="none" stroke="{colour}" stroke-width="1.5" {extra}/>'


def _dot(x: float, y: float, colour: str) -> str:
    return f'<circle cx="{x}" cy="{y}" r="4.5" fill="{colour}"/>'


def _text(x: float, y: float, text: str, anchor: str, colour: str = "#222") -> str:
    return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}" fill="{colour}">{_safe(text)}</text>'
