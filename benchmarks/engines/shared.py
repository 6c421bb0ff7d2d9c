"""What the engines' benchmarks share: the controls, the base model as GGUF, and a table of differences."""

import argparse
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

import tenor
from benchmarks.common import cache_path, measured, print_table, read_rows, tenor_command
from benchmarks.engines.servers import post
from benchmarks.protocols import generator
from benchmarks.voice_systems import Voice
from tenor.exporting.engine_check import Comparison

_GREEDY_TOKENS = 32


def first_voice(arguments: argparse.Namespace) -> Voice:
    return Voice(arguments.voices[0], arguments)


def convert(arguments: argparse.Namespace, source: Path, precision: str, target: Path) -> None:
    command = [sys.executable, arguments.llama_source / "convert_hf_to_gguf.py", source, "--outtype", precision]
    subprocess.run([*command, "--outfile", target], check=True)


def base_gguf(arguments: argparse.Namespace, precision: str) -> Path:
    if not (path := cache_path(arguments, "gguf", precision).with_suffix(".gguf")).exists():
        source = snapshot_download(arguments.model, allow_patterns=["*.json", "model*.safetensors", "tokenizer.model"])
        convert(arguments, Path(source), precision, unfinished := path.with_suffix(".part"))
        unfinished.rename(path)
    return path


def quantised_gguf(arguments: argparse.Namespace, kind: str) -> Path:
    if not (path := cache_path(arguments, "gguf", kind).with_suffix(".gguf")).exists():
        command = ["llama-quantize", base_gguf(arguments, "f32"), unfinished := path.with_suffix(".part"), kind]
        subprocess.run(command, check=True, capture_output=True)
        unfinished.rename(path)
    return path


def export_merged(arguments: argparse.Namespace, base: Path, folder: Path) -> tuple[float, float]:
    """The voice merged into `base` by the command. Returns its seconds and its peak memory in GiB."""
    voice = first_voice(arguments)
    steer = "--control", voice.trained[0], "--toward", voice.label
    return measured(*tenor_command("export", *steer, "--format", "gguf", "--base-gguf", base, "-o", folder))[:2]


def reply(url: str, request: str, **settings: Any) -> str:
    body = {"messages": [{"role": "user", "content": request}], **settings}
    return post(f"{url}/v1/chat/completions", body)["choices"][0]["message"]["content"]


def requests(arguments: argparse.Namespace, count: int) -> list[str]:
    return [row["prompt"] for row in read_rows(arguments.data / "chat/requests.jsonl", count)]


def print_greedy_agreement(arguments: argparse.Namespace, ask: Callable[[str, int], str], count: int = 6) -> None:
    """`ask` gives the engine's greedy reply to a request, of at most so many tokens, in the voice."""
    asked, steer = requests(arguments, count), first_voice(arguments).steer
    settings = {"chat": True, "temperature": 0, "max_new_tokens": _GREEDY_TOKENS}
    own = tenor.generate(*generator(arguments.model, "cpu"), asked, steer, **settings)
    same = sum(ask(sample.prompt, _GREEDY_TOKENS).strip() == sample.text.strip() for sample in own)
    print(f"\n{same} of {count} greedy replies of up to {_GREEDY_TOKENS} tokens are the same as Tenor's.")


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
