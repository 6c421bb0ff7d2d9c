"""What the engines' benchmarks share: the controls, the base model as GGUF, and a table of differences."""

import argparse
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from huggingface_hub import snapshot_download

import tenor
from benchmarks.common import cache_path, print_table
from benchmarks.controls import described
from tenor.exporting.engine_check import Comparison


def voice_control(arguments: argparse.Namespace, voice: str) -> tenor.Control:
    return tenor.load(described(arguments, voice)[0])


def convert(arguments: argparse.Namespace, source: Path, precision: str, target: Path) -> None:
    command = [sys.executable, arguments.llama_source / "convert_hf_to_gguf.py", source, "--outtype", precision]
    subprocess.run([*command, "--outfile", target], check=True)


def base_gguf(arguments: argparse.Namespace, precision: str) -> Path:
    if not (path := cache_path(arguments, "gguf", precision).with_suffix(".gguf")).exists():
        source = snapshot_download(arguments.model, allow_patterns=["*.json", "model*.safetensors", "tokenizer.model"])
        convert(arguments, Path(source), precision, unfinished := path.with_suffix(".part"))
        unfinished.rename(path)
    return path


def version_of(*command: str) -> str:
    found = subprocess.run(command, capture_output=True, text=True, check=True)
    return (found.stdout or found.stderr).splitlines()[0]


def print_comparisons(title: str, comparisons: Iterable[tuple[str, Comparison]]) -> None:
    rows = (
        [
            name,
            f"{each.largest_difference:.2g}",
            f"{each.largest_difference_from_base:.2g}",
            f"{each.share:.2f}",
            f"{each.rest:.2f}",
            each.verdict().partition(".")[0],
        ]
        for name, each in comparisons
    )
    print_table([title, "From Tenor", "From the base model", "Share of the steer", "Rest", "Check"], rows)
