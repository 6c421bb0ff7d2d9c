"""The voice merged into a GGUF file at three precisions: what merging costs, and how much of the voice is left.

Each quantised file's replies to the open requests go to --replies, to be read blind beside Tenor's own.
"""

import argparse
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.assistants import REPLY
from benchmarks.common import cached_rows, print_table
from benchmarks.engines import shared
from benchmarks.engines.servers import EXACT, llama_server
from benchmarks.protocols import generator
from tenor.exporting.engine_check import Comparison, compare_engine
from tenor.exporting.engine_client import EngineClient

_REQUESTS, _CLIENTS = 30, 4
# Tenor's top-k where none is given. llama.cpp has other defaults, and another order.
_SAMPLING = {"top_k": 50, "min_p": 0, "samplers": ["temperature", "top_k", "top_p"]}
_SAMPLING |= {"max_tokens": REPLY["max_new_tokens"], "temperature": REPLY["temperature"], "top_p": REPLY["top_p"]}


def run(arguments: argparse.Namespace, scratch: Path) -> None:
    files = {"F32": shared.base_gguf(arguments, "f32")}
    files |= {kind: shared.quantised_gguf(arguments, kind) for kind in ("Q8_0", "Q4_K_M")}

    def costs() -> Iterator[list[str]]:
        for kind, file in files.items():
            seconds, memory = shared.export_merged(arguments, file, scratch / kind)
            sizes = (f"{each.stat().st_size / 2**20:,.0f} MiB" for each in (file, scratch / kind / "steered.gguf"))
            yield [kind, *sizes, f"{seconds:.0f} s", f"{1024 * memory:,.0f} MiB"]

    print_table(["Merging into", "Its size", "The export's", "Time", "Peak memory"], costs())
    voice, comparisons = shared.first_voice(arguments), dict[str, Comparison]()
    arguments.replies.mkdir(parents=True, exist_ok=True)
    for kind in files:
        with llama_server(scratch / kind, "-m", "steered.gguf", *EXACT if kind == "F32" else ()) as url:
            comparisons[kind] = compare_engine(EngineClient(url), *generator(arguments.model, "cpu"), voice.steer)
            if kind == "F32":
                greedy = partial(shared.reply, url, temperature=0)
                shared.print_greedy_agreement(arguments, lambda text, most, ask=greedy: ask(text, max_tokens=most))
            else:
                path = arguments.replies / f"open-{voice.name}-{kind}.jsonl"
                cached_rows(path, partial(_open_replies, arguments, url))
    shared.print_comparisons(f"llama.cpp {shared.version_of('llama-server', '--version')}", comparisons.items())


def _open_replies(arguments: argparse.Namespace, url: str) -> list[dict[str, str]]:
    def row(seed: int, request: str) -> dict[str, str]:
        return {"prompt": request, "text": shared.reply(url, request, seed=seed, **_SAMPLING)}

    with ThreadPoolExecutor(_CLIENTS) as pool:
        return list(pool.map(row, range(_REQUESTS), shared.requests(arguments, _REQUESTS)))
