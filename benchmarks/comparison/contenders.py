"""The methods that are compared, their settings, and their training."""

import argparse
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tenor
from benchmarks.common import cache_path, cached_rows, measured, tenor_command
from benchmarks.comparison import peer
from benchmarks.controls import CONSTANT, unchecked
from benchmarks.protocols import Run, generator
from tenor.control.registry import find_method


@dataclass(frozen=True)
class Contender:
    """Whatever is not said here is the method's default."""

    name: str
    strengths: tuple[float, ...]
    options: Mapping[str, Any] = field(default_factory=dict)
    # It is given this many times fewer samples.
    slowness: int = 1

    @property
    def recommended(self) -> float:
        """The strength for the protocols that have no curve."""
        return 1 if 1 in self.strengths else self.strengths[1]

    def run(self, control: Path, strength: float, guard: int | None) -> Run:
        """With the guard off, the method's own truncation is off too, since that would be a guard by another name."""
        if self.name == peer.NAME:
            return Run(self.name, control, guard, 1.0, {**self.options, "multiplier": strength})
        untruncated = {} if guard else find_method(self.name).untruncated
        return Run(self.name, control, guard, strength, {**self.options, **untruncated})


CONTENDERS = [
    Contender("chrt", (0.6, 1, 1.4)),
    Contender("linear", (0.6, 1, 1.4)),
    Contender("grace", (0.75, 1, 1.15), {"steps": 25, "revisions": 0}),
    Contender("dexperts", (0.6, 1, 1.6)),
    Contender("gedi", (0.5, 1, 1.6)),
    Contender("fudge", (0.6, 1, 1.8)),
    Contender("pplm", (0.5, 1, 2), slowness=4),
    Contender("dapt", (0.5, 1, 1.5)),
    Contender("control-code", (0.5, 1, 1.5)),
    Contender("nlc", (0.5, 0.9, 1)),
    Contender("attribute-alignment", (0.5, 1, 1.5)),
    Contender(peer.NAME, (1.5, 3, 4.5), {"layer": 3}),
]

# CHRT at its best for 25 tokens. In a paragraph, focus and sharpness cause loops.
_FOR_SHORT_TEXT = {
    "focus": 0.3,
    "sharpness": 0.1,
    "divergence": 0.7,
    "own_tokens": 14_000,
    "state_tokens": 16_000,
    "guider_layers": 1,
}


def _training_options(method: str, tokens: int) -> dict[str, Any]:
    options = {"token_budget": tokens} | CONSTANT
    if method == "grace":
        # Its corpus is the same file's text, without its labels.
        return options | {"corpus_tokens": min(2 * tokens, 48_000)}
    return options | (_FOR_SHORT_TEXT if method in ("chrt", "linear") else {})


def timed_control(arguments: argparse.Namespace, method: str, dataset: str, tokens: int) -> tuple[Path, float]:
    """A control, and the seconds that the whole `tenor train` command took."""
    options = _training_options(method, tokens)
    folder = cache_path(arguments, "controls", dataset, method, options, "timed")

    def train() -> list[dict[str, Any]]:
        program = [sys.executable, "-m", peer.__name__] if method == peer.NAME else tenor_command()
        flags = [f"--set={name}={value}" for name, value in options.items()]
        flags += [f"--method={method}", f"--model={arguments.model}", f"--device={arguments.device}"]
        seconds, memory, _ = measured(*program, "train", arguments.data / dataset / "train.jsonl", *flags, "-o", folder)
        return [{"seconds": seconds, "memory": memory}]

    return folder, cached_rows(folder.with_suffix(".result"), train)[0]["seconds"]


def quick_control(arguments: argparse.Namespace, method: str, dataset: str, tokens: int) -> Path:
    options = _training_options(method, tokens)
    if not (folder := cache_path(arguments, "controls", dataset, method, options)).exists():
        model, data = generator(arguments.model, arguments.device)[0], arguments.data / dataset / "train.jsonl"
        with unchecked():
            tenor.train(data, model=model, method=method, options=options).save_pretrained(folder)
    return folder


def generate(model: Any, tokenizer: Any, prompts: list[str], steer: Any, **settings: Any) -> list[tenor.Sample]:
    """`tenor.generate`, but that the peer runs as its own users run it wherever no guard is wanted."""
    if not isinstance(steer, tenor.Steer) or settings["guard"]:
        return tenor.generate(model, tokenizer, prompts, steer, **settings)
    [(control, label)] = steer._terms
    if control.method == peer.NAME:
        model, steer = peer.patched(model, control._trained(), control.labels.index(label)), None
    return tenor.generate(model, tokenizer, prompts, steer, **settings)


def with_fewer_samples(arguments: argparse.Namespace, slowness: int, samples: int) -> argparse.Namespace:
    """First fewer samples a prompt, and then fewer prompts."""
    kept = max(1, samples // slowness)
    changes = {"samples": kept, "prompts": max(1, arguments.prompts * samples // (slowness * kept))}
    return argparse.Namespace(**vars(arguments) | changes)
