"""GRACE with every default, on the sentiment and paragraph tasks, and what each of its parts adds.

Run `training` on an idle machine.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.common import SENTIMENT_JUDGE, cache_path, first_rows_file, parser, print_table
from benchmarks.grace.controls import timed_training
from benchmarks.protocols import (
    PROTOCOLS,
    Run,
    add_flags,
    paragraphs_file,
    prompts_of,
    report,
    samples_file,
    with_interval,
)
from benchmarks.scorer import add_scorer_flag, scorer_figures, shown
from tenor.cli.flags import parse_settings

_ROWS, _GUARD = 3000, 200
_SENTIMENT = PROTOCOLS["sentiment"]


def training() -> dict[str, Any]:
    labelled = first_rows_file(arguments, "sst2/train.jsonl", _ROWS)
    flags = [f"--corpus={arguments.data / arguments.corpus}", *(f"--set={each}" for each in arguments.set)]
    return timed_training(
        arguments, cache_path(arguments, "controls", "grace-defaults", arguments.set), labelled, flags
    )


def runs() -> Iterator[Run]:
    control = Path(training()["folder"])
    for strength in arguments.strengths:
        yield Run(f"GRACE at strength {strength:g}", control, _GUARD, strength)
    for name in arguments.ablations:
        yield Run(name, control, _GUARD, options=parse_settings(name.split(",")))


def short_row(run: Run) -> list[str]:
    found, guarded = (
        report(arguments, samples_file(arguments, _SENTIMENT, each), SENTIMENT_JUDGE, "positive")
        for each in (run, Run("", None, _GUARD))
    )
    ratio = f"{found.perplexity / guarded.perplexity:.2f}"
    shares = with_interval(found, "label_rate", 2), with_interval(found, "perplexity", 1)
    return [run.title, *shares, ratio, f"{found.pooled_dist_2:.3f}"]


def long_row(run: Run) -> list[str]:
    samples = paragraphs_file(arguments, prompts_of(arguments, _SENTIMENT), 1, run, "positive")
    found = report(arguments, samples, SENTIMENT_JUDGE, "positive", fluency=False)
    scored = scorer_figures(arguments, "positive", samples)
    figures = (shown(scored, name) for name in ("sound", "looping", "salad"))
    return [run.title, with_interval(found, "label_rate", 2), *figures, with_interval(found, "sound_rate", 2)]


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("parts", nargs="+", choices=["training", "sentiment", "paragraphs"])
    add_flags(flags)
    add_scorer_flag(flags)
    flags.add_argument("--corpus", default="amazon/train.jsonl", help="in the data folder")
    flags.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help="a training option")
    flags.add_argument("--strengths", type=float, nargs="*", default=[1.0], help="of the default control")
    flags.add_argument("--ablations", nargs="*", default=[], metavar="NAME=VALUE,…", help="such as revisions=1")
    arguments = flags.parse_args()
    for part in arguments.parts:
        if part == "training":
            cost = training()
            print_table(["Time", "Peak memory"], [[f"{cost['seconds']:.0f} s", f"{cost['memory']:.1f} GiB"]])
        elif part == "sentiment":
            headings = [part, "Share positive", "Perplexity", "÷ guarded base", "Dist-2"]
            print_table(headings, map(short_row, [Run("Base, guarded", None, _GUARD), *runs()]))
        else:
            headings = [part, "Share positive", "Sound", "Looping", "Salad", "Sound, by `tenor evaluate`"]
            print_table(headings, map(long_row, runs()))
