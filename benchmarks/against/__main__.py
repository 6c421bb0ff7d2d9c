"""The engine's speed and memory on the CPU, beside an earlier commit's. The sides take turns. Run it idle."""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import torch

from benchmarks.common import NUCLEUS, cache_path, measured, median_seconds, parser, print_table, read_rows
from benchmarks.servers import Server, environment, llama_server, steered_request, tenor_server
from tenor.models.loading import load_tokenizer

LONG_PROMPT_TOKENS = 900
Rows = Iterator[list[str]]


def source_of(commit: str) -> Path:
    if not (folder := cache_path(arguments, "commits", commit)).exists():
        archive = subprocess.run(["git", "archive", commit, "src"], capture_output=True, check=True).stdout
        folder.mkdir()
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder / "src"


def earlier_control() -> Path:
    """Trained by the earlier commit, so that both sides can open it."""
    if not (folder := cache_path(arguments, "controls", arguments.commit)).exists():
        train = sys.executable, "-m", "tenor", "train", arguments.data / "sst2/train.jsonl", "--model", arguments.model
        measured("env", f"PYTHONPATH={sources[arguments.commit]}", *train, "-o", folder)
    return folder


def on_fresh_servers(measure: Callable[[Server], float]) -> list[float]:
    """Each side's median. A process keeps memory that it has freed, so no server is measured twice."""
    figures: dict[str, list[float]] = {side: [] for side in sources}
    for _ in range(arguments.server_repeats):
        for side, source in sources.items():
            with tenor_server("--control", earlier_control(), "--device", "cpu", source=source) as server:
                server.post(request(0, 8))
                figures[side].append(measure(server))
    return [median(found) for found in figures.values()]


def long_request(prompt_count: int) -> dict[str, object]:
    tokenizer = load_tokenizer(arguments.model)
    tokens = tokenizer(" ".join(prompts)).input_ids
    texts = [tokenizer.decode(tokens[start : start + LONG_PROMPT_TOKENS]) for start in range(prompt_count)]
    return request(0, 16, prompt=texts)


def longest_gap(server: Server) -> float:
    """Between two tokens of any of 4 streams, over the median gap before the long request was sent."""
    long = long_request(2)
    with ThreadPoolExecutor(4) as pool:
        streams = pool.map(server.post, [request(number, 200) for number in range(4)])
        time.sleep(2)
        answer = server.post(long)
        arrivals = [np.array(stream.arrivals) for stream in streams]
    assert answer.status == 200 and all(times[-1] > answer.arrivals[0] for times in arrivals)
    usual = np.median(np.concatenate([np.diff(times[times < answer.sent]) for times in arrivals]))
    return max(np.diff(times).max() for times in arrivals) / usual


def added_memory(server: Server) -> float:
    """The peak with a long prompt among 24 streams, less the peak of the same streams without it."""
    peaks = []
    for long in (None, long_request(1)):
        with ThreadPoolExecutor(25) as pool:
            answers = [pool.submit(server.post, request(number, 64)) for number in range(24)]
            if long:
                time.sleep(1.5)
                answers.append(pool.submit(server.post, long))
            peaks.append(0.0)
            while not all(answer.done() for answer in answers):
                peaks[-1] = max(peaks[-1], server.mebibytes())
                time.sleep(0.01)
        assert all(answer.result().status == 200 for answer in answers)
    return peaks[1] - peaks[0]


def long_prompt() -> Rows:
    yield [
        "Longest gap ÷ usual, two long prompts among 4 streams",
        *map("{:.1f}×".format, on_fresh_servers(longest_gap)),
    ]
    yield ["Memory added by a long prompt among 24 streams", *map("{:.0f} MiB".format, on_fresh_servers(added_memory))]


def clients() -> Rows:
    def load(server: Server, count: int, requests: int) -> None:
        with ThreadPoolExecutor(count) as pool:
            assert all(answer.status == 200 for answer in pool.map(server.post, map(short, range(requests))))

    short, requests = partial(request, tokens=32), {1: 9, 16: 64}
    with ExitStack() as stack:
        start = partial(tenor_server, "--control", earlier_control(), "--device", "cpu")
        servers = {side: stack.enter_context(start(source=source)) for side, source in sources.items()}
        runs = {(side, n): partial(load, servers[side], n, requests[n]) for side in servers for n in requests}
        median_seconds(runs, 1)
        rates = {key: 32 * requests[key[1]] / time for key, time in median_seconds(runs, arguments.repeats).items()}
    yield ["Tokens a second, one client", *(f"{rates[side, 1]:.0f}" for side in sources)]
    yield ["16 clients", *(f"{rates[side, 16]:.0f} ({rates[side, 16] / rates[side, 1]:.1f}×)" for side in sources)]


def generators(stack: ExitStack, *model_and_control: object) -> dict[str, Callable[[dict[str, object]], None]]:
    """For each side, a function that runs `tenor.generate` with the given arguments, in a process that stays up."""

    def run(process: subprocess.Popen[str], work: dict[str, object]) -> None:
        print(json.dumps(work), file=process.stdin, flush=True)
        float(process.stdout.readline())

    command = [sys.executable, Path(__file__).with_name("generator.py"), *model_and_control]
    start = partial(subprocess.Popen, command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    return {side: partial(run, stack.enter_context(start(env=environment(source)))) for side, source in sources.items()}


def generate() -> Rows:
    single = {"prompts": prompts[:1], "max_new_tokens": 80, "min_new_tokens": 80}
    with ExitStack() as stack:
        sides = generators(stack, arguments.model, earlier_control())
        for name, work in {"200 samples": {"prompts": prompts[:8], "n": 25}, "One sample": single}.items():
            runs = {side: partial(run, NUCLEUS | work) for side, run in sides.items()}
            median_seconds(runs, 1)
            yield [name, *map("{:.2f} s".format, median_seconds(runs, arguments.repeats).values())]


def llama_cpp() -> Rows:
    def stream(server: Server, **more: object) -> None:
        body = {"prompt": prompts[0], "stream": True, "max_tokens": tokens}
        assert server.post(body | sampling | more).status == 200

    tokens, sampling = 128, {"temperature": 0.7, "top_p": 0.9, "seed": 0}
    work = sampling | {"prompts": prompts[0], "max_new_tokens": tokens, "min_new_tokens": tokens}
    with ExitStack() as stack:
        runs = {
            ("`generate`", side): partial(run, work) for side, run in generators(stack, arguments.chat_model).items()
        }
        for side, source in sources.items():
            server = tenor_server(
                "--model", arguments.chat_model, "--dtype", "float32", "--device", "cpu", source=source
            )
            runs["the server", side] = partial(stream, stack.enter_context(server), min_tokens=tokens)
        peer = stack.enter_context(llama_server(arguments.llama_server, arguments.gguf, torch.get_num_threads()))
        runs["peer"] = partial(stream, peer, ignore_eos=True, cache_prompt=False)
        median_seconds(runs, 1)
        each = {key: 1000 * seconds / tokens for key, seconds in median_seconds(runs, arguments.repeats).items()}
    for path in ("`generate`", "the server"):
        cells = [f"{each[path, side]:.1f} ms ({each[path, side] / each['peer']:.2f}×)" for side in sources]
        yield [f"A token through {path}, where llama.cpp takes {each['peer']:.1f} ms", *cells]


PARTS = {"long-prompt": long_prompt, "clients": clients, "generate": generate, "llama.cpp": llama_cpp}

if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("commit", help="the one to compare with")
    flags.add_argument("parts", nargs="+", choices=PARTS)
    flags.add_argument("--repeats", type=int, default=5, help="timed runs of each side")
    flags.add_argument("--server-repeats", type=int, default=3, help="the same, for runs that each start a server")
    flags.add_argument("--chat-model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for the llama.cpp part")
    flags.add_argument("--gguf", type=Path, help="that model in F32")
    flags.add_argument("--llama-server", type=Path, default="llama-server", help="llama.cpp's server")
    arguments = flags.parse_args()
    if "llama.cpp" in arguments.parts and not arguments.gguf:
        flags.error("the llama.cpp part needs --gguf")
    sources = {arguments.commit: source_of(arguments.commit), "This checkout": None}
    prompts = [row["prompt"] for row in read_rows(arguments.data / "prompts_sentiment/negative.jsonl", 100)]
    request = partial(steered_request, prompts)
    print_table(["", *sources], (row for part in arguments.parts for row in PARTS[part]()))
