"""The pirate voice in the chat task on llama.cpp at Q8_0, its speed, and what the check says of quantised engines."""

import argparse
import subprocess
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import tenor
from benchmarks.assistants import REPLY, Assistant
from benchmarks.common import cache_path, cached_rows, median_seconds, print_table, read_rows
from benchmarks.controls import described
from benchmarks.engines.servers import NO_PROMPT_CACHE, llama_server, post
from benchmarks.engines.shared import base_gguf, print_comparisons, version_of
from benchmarks.protocols import Run, generator
from benchmarks.scorer import scorer_figures
from tenor.exporting.engine_check import Comparison, compare_engine
from tenor.exporting.engine_client import EngineClient

_TIMED_TOKENS, _REPEATS = 64, 9
# Tenor's top-k where none is given. llama.cpp has other defaults, and another order.
_SAMPLING = {"top_k": 50, "min_p": 0, "samplers": ["temperature", "top_k", "top_p"]}


def _reply(url: str, request: str, **settings: Any) -> str:
    body = {"messages": [{"role": "user", "content": request}], **settings}
    return post(f"{url}/v1/chat/completions", body)["choices"][0]["message"]["content"]


def run(arguments: argparse.Namespace, scratch: Path) -> None:
    (model, tokenizer), control = generator(arguments.model, "cpu"), described(arguments, "pirate")[0]
    steer = tenor.load(control).toward("pirate")
    tenor.export(model, tokenizer, steer, scratch / "adapter", format="gguf")
    base, adapter = base_gguf(arguments, "q8_0"), ("--lora", "adapter/adapter.gguf", *NO_PROMPT_CACHE)
    quantise = ["llama-quantize", base_gguf(arguments, "f32"), scratch / "q4.gguf", "Q4_K_M"]
    subprocess.run(quantise, check=True, capture_output=True)
    print(f"\nllama.cpp {version_of('llama-server', '--version')}")

    def comparisons() -> Iterator[tuple[str, Comparison]]:
        for precision, file in (("Q8_0", base), ("Q4_K_M", "q4.gguf")):
            with llama_server(scratch, "-m", file, *adapter) as url:
                for scale in (1, 0.5, 0):
                    engine = EngineClient(url, extra_body={"lora": [{"id": 0, "scale": scale}]})
                    yield f"{precision}, scale {scale}", compare_engine(engine, model, tokenizer, steer)

    print_comparisons("Checked against strength 1", comparisons())
    with (
        llama_server(scratch, "-m", base, *adapter) as steered,
        llama_server(scratch, "-m", base, *NO_PROMPT_CACHE) as plain,
    ):
        _score_voice(arguments, steered, control)
        timed = partial(_reply, request="Why is the sky blue?", max_tokens=_TIMED_TOKENS, ignore_eos=True)
        seconds = median_seconds({"No adapter": partial(timed, plain), "Steered": partial(timed, steered)}, _REPEATS)
    print_table(["Q8_0", "Tokens a second"], ([name, f"{_TIMED_TOKENS / each:.0f}"] for name, each in seconds.items()))


def _score_voice(arguments: argparse.Namespace, url: str, control: Path) -> None:
    own = Assistant(arguments, "Steer", ((Run("pirate", control, strength=1.0), "pirate"),)).first_turns()
    sampling = {"max_tokens": REPLY["max_new_tokens"], "temperature": REPLY["temperature"], "top_p": REPLY["top_p"]}
    replies = cache_path(arguments, "samples", "llama.cpp", own.name).with_suffix(".jsonl")
    cached_rows(
        replies,
        lambda: (
            row | {"text": _reply(url, row["prompt"], seed=index, **sampling, **_SAMPLING)}
            for index, row in enumerate(read_rows(own))
        ),
    )
    figures = {name: scorer_figures(arguments, "pirate", path) for name, path in (("Tenor", own), ("Q8_0", replies))}
    rows = ([name, *(f"{found[key]:.2f}" for key in ("hit", "sound", "success"))] for name, found in figures.items())
    print_table(["Pirate", "Has the voice", "Sound", "Success"], rows)
    shown = read_rows(replies, arguments.show)
    print_table(["Request", "Q8_0"], ([each["prompt"], " ".join(each["text"].split())] for each in shown))
