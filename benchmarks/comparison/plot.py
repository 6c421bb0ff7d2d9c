"""Each method's share positive against its perplexity, at the strengths tried on the tuning prompts."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from pathlib import Path

from benchmarks.comparison.strengths import Trial

# Told apart under the common kinds of colour blindness. Markers tell apart those that share a colour.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_MARKERS = "osD^vP<>Xph*d"
_RATIOS = (0.5, 0.7, 1, 1.5, 2, 3, 5, 10)


def draw(series: Mapping[str, Sequence[Trial]], path: Path) -> None:
    """The first series is the default method."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 5), layout="constrained")
    axes = figure.subplots()
    styles = [{"color": "black", "marker": "o", "linewidth": 2.5, "zorder": 3}]
    styles += [{"color": c, "marker": m, "linewidth": 1.2} for c, m in zip(cycle(_COLOURS), _MARKERS)]
    for (name, trials), style in zip(series.items(), styles, strict=False):
        axes.plot([trial.perplexity for trial in trials], [trial.share for trial in trials], label=name, **style)
    axes.axvline(1, color="#888", linestyle="--")
    axes.set(xscale="log", ylim=(0.1, 1), xlabel="Perplexity ÷ the unguarded base model's", ylabel="Share positive")
    low, high = axes.get_xlim()
    ticks = [tick for tick in _RATIOS if low <= tick <= high]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.minorticks_off()
    axes.grid(color="#e4e4e4")
    figure.legend(loc="outside right center", frameon=False)
    # Text stays text, and the file is the same for the same figures.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "tenor"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None, "Type": None, "Format": None})
