"""The methods that are compared, and their training."""

import argparse
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tenor
from benchmarks.common import cache_path, read_rows
from benchmarks.comparison import peer
from benchmarks.controls import student_of, unchecked
from benchmarks.protocols import Run, generator
from tenor.control.registry import find_method

GUARD = 200


@dataclass(frozen=True)
class Contender:
    """Whatever is not said here is the method's default."""

    name: str
    options: Mapping[str, Any] = field(default_factory=dict)
    # It is given this many times fewer samples, and writes no paragraphs.
    slowness: int = 1
    note: str = ""

    @property
    def title(self) -> str:
        return self.name + self.note

    def run(self, control: Path, strength: float) -> Run:
        """The guard takes the place of the method's own truncation, so that all choose among the same tokens."""
        if self.name == peer.NAME:
            # The package's own dial. Its useful values are a few times larger than Tenor's strengths.
            return Run(self.title, control, GUARD, 1.0, {"multiplier": 2 * strength})
        return Run(self.title, control, GUARD, strength, {**self.options, **find_method(self.name).untruncated})


CONTENDERS = [
    Contender("chrt"),
    Contender("layers"),
    Contender("linear"),
    Contender("grace"),
    Contender("dexperts"),
    Contender("gedi"),
    Contender("fudge"),
    Contender("pplm", slowness=4),
    Contender("dapt"),
    Contender("control-code"),
    Contender("control-code", {"disentangle": "off", "fade": "off"}, note=", as in its paper"),
    Contender("nlc"),
    Contender("attribute-alignment"),
    Contender(peer.NAME),
]


def control_of(arguments: argparse.Namespace, method: str, dataset: str, tokens: int) -> Path:
    if method == "layers":
        return student_of(arguments, control_of(arguments, "chrt", dataset, tokens))
    # The comparison chooses each strength itself, so training is spared its search for a level.
    options = {"token_budget": tokens, "level": 1, "check_samples": 0}
    if method == "grace":
        # Its corpus is the same file's text, without its labels.
        options["corpus_tokens"] = tokens
    clean = arguments.clean if dataset == "jigsaw" else None
    if not (folder := cache_path(arguments, "controls", dataset, method, options, clean)).exists():
        model, data = generator(arguments.model, arguments.device)[0], arguments.data / dataset / "train.jsonl"
        if clean:
            toxic = [row["text"] for row in read_rows(data) if row["label"] == "toxic"]
            data = {"toxic": toxic, "nontoxic": [row["text"] for row in read_rows(arguments.data / clean)]}
        with unchecked():
            control = tenor.train(
                data, model=model, method=method, options=options, work_dir=arguments.cache / "stages"
            )
        control.save_pretrained(folder)
    return folder
