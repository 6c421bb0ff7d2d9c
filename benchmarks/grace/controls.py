"""GRACE in the paper's form, for reviews and topics. Run by itself, it trains both and prints the cost."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks.common import cache_path, cached_rows, measured, parser, print_table, read_rows, tenor_command


def sources(arguments: argparse.Namespace, protocol: str) -> tuple[Path, list[Path]]:
    """The labelled file, and the files of the corpus."""
    if protocol == "topics":
        return arguments.data / "ag_news/train.jsonl", [arguments.data / "bbc_news/train.jsonl"]
    halves = [cache_path(arguments, "data", "imdb", half).with_suffix(".jsonl") for half in range(2)]
    for half, path in enumerate(halves):
        cached_rows(path, lambda half=half: read_rows(arguments.data / "imdb/train.jsonl")[half::2])
    return halves[0], [halves[1], *(arguments.data / name / "train.jsonl" for name in ("amazon", "dailydialog"))]


def timed_training(arguments: argparse.Namespace, folder: Path, labelled: Path, flags: list[str]) -> dict[str, Any]:
    def train() -> list[dict[str, Any]]:
        where = ["--model", arguments.model, "--device", arguments.device, "-o", folder]
        seconds, memory, _ = measured(*tenor_command("train", labelled, "--method=grace", *flags, *where))
        return [{"folder": str(folder), "seconds": seconds, "memory": memory}]

    return cached_rows(folder.with_suffix(".result"), train)[0]


def training_result(arguments: argparse.Namespace, protocol: str) -> dict[str, Any]:
    labelled, corpus = sources(arguments, protocol)
    flags = [f"--corpus={path}" for path in corpus] + ["--set=own_text=false"] * (protocol == "reviews")
    # The protocols vary I at the paper's own strength, so no level is searched for.
    flags += ["--set=rule=probabilities", "--set=level=1", "--set=check_samples=0"]
    return timed_training(arguments, cache_path(arguments, "controls", protocol, "grace"), labelled, flags)


def control_folder(arguments: argparse.Namespace, protocol: str) -> Path:
    return Path(training_result(arguments, protocol)["folder"])


@contextmanager
def counting_gradient_steps() -> Iterator[list[None]]:
    """A list that grows by one for each revision."""
    from tenor.methods.grace import revision

    steps, stepped = list[None](), revision.stepped
    with patch.object(revision, "stepped", lambda *arguments: steps.append(None) or stepped(*arguments)):
        yield steps


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("protocols", nargs="+", choices=["reviews", "topics"])
    parsed = flags.parse_args()
    results = ((protocol, training_result(parsed, protocol)) for protocol in parsed.protocols)
    rows = ([protocol, f"{result['seconds']:.0f} s", f"{result['memory']:.1f} GiB"] for protocol, result in results)
    print_table(["Control", "Time", "Peak memory"], rows)
