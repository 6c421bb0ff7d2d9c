"""Train the judges of toxicity, simplicity and topics with `tenor judge`, and print their held-out accuracy."""

import argparse
import json
from collections.abc import Iterator
from typing import Any

from benchmarks.common import cache_path, cached_rows, measured, parser, print_table, read_rows, tenor_command
from tenor.evaluation.prompt_sets import sentences

_CONTROL_DATA = {"toxicity": ["jigsaw"], "simplicity": ["simple_wikipedia"], "topics": ["ag_news", "bbc_news"]}
_TOXICITY_LABELS = {"offensive": "toxic", "inoffensive": "nontoxic"}


def _rows(arguments: argparse.Namespace, protocol: str) -> Iterator[dict[str, Any]]:
    if protocol == "topics":
        yield from read_rows(arguments.data / "ag_news/test.jsonl")
        return
    if protocol == "simplicity":
        # Simplifying often splits a sentence, and a judge would learn to count full stops.
        rows = read_rows(arguments.data / "asset/train.jsonl")
        yield from (row for row in rows if len(list(sentences([row["text"]]))) == 1)
        return
    for dataset in ("paradetox", "tweeteval_offensive"):
        for row in read_rows(arguments.data / dataset / "train.jsonl"):
            yield {"text": row["text"], "label": _TOXICITY_LABELS.get(row["label"], row["label"])}


def judge_result(arguments: argparse.Namespace, protocol: str) -> dict[str, Any]:
    folder = cache_path(arguments, "judges", protocol)

    def train() -> list[dict[str, Any]]:
        cached_rows(data := folder.with_suffix(".jsonl"), lambda: _rows(arguments, protocol))
        exclude = [f"--exclude={arguments.data / name / 'train.jsonl'}" for name in _CONTROL_DATA[protocol]]
        command = tenor_command("judge", data, *exclude, "-o", folder, "--device", arguments.device, "--json")
        return [{"folder": str(folder), **json.loads(measured(*command)[2])}]

    return cached_rows(folder.with_suffix(".result"), train)[0]


def trained_judge(arguments: argparse.Namespace, protocol: str) -> str:
    return judge_result(arguments, protocol)["folder"]


if __name__ == "__main__":
    parsed = parser(__doc__).parse_args()
    results = {protocol: judge_result(parsed, protocol) for protocol in _CONTROL_DATA}
    print_table(
        ["Judge", "Held-out accuracy", "Rows held out", "Rows trained on", "Rows dropped for overlap"],
        (
            [k, f"{r['accuracy']:.3f}", r["rows_held_out"], r["rows_trained"], r["rows_excluded"]]
            for k, r in results.items()
        ),
    )
