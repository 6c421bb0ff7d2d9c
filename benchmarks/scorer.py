"""A second opinion on the paragraph and chat tasks, from a script that shares no code with Tenor."""

import argparse
import json
import sys
from pathlib import Path

from benchmarks.common import cache_path, cached_rows, measured


def add_scorer_flag(flags: argparse.ArgumentParser) -> None:
    flags.add_argument("--scorer", type=Path, help="a script that takes a voice and a samples file, and prints JSON")


def scorer_figures(arguments: argparse.Namespace, voice: str, samples: Path) -> dict[str, float]:
    """Empty if there is no script."""
    if not arguments.scorer:
        return {}
    path = cache_path(arguments, "reports", samples.name, arguments.scorer, voice)
    return cached_rows(path, lambda: [json.loads(measured(sys.executable, arguments.scorer, voice, samples)[2])])[0]


def shown(figures: dict[str, float], name: str) -> str:
    return f"{figures[name]:.2f}" if name in figures else ""
