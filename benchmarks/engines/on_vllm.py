"""Steers named in requests that reach vLLM together, and an exported adapter. Tenor must be installed beside vLLM."""

import argparse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tenor
from benchmarks.engines.servers import free_port, serving
from benchmarks.engines.shared import print_comparisons, version_of
from benchmarks.protocols import generator
from benchmarks.voice_systems import Voice
from tenor.exporting.engine_check import Comparison, compare_engine
from tenor.exporting.engine_client import EngineClient

_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    # For the CPU backend.
    "VLLM_USE_V2_MODEL_RUNNER": "0",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}


def run(arguments: argparse.Namespace, scratch: Path) -> None:
    (model, tokenizer), port = generator(arguments.model, "cpu"), free_port()
    voices = [Voice(typed, arguments) for typed in arguments.voices]
    (controls := scratch / "controls").mkdir()
    for voice in voices:
        (controls / voice.label).symlink_to(voice.trained[0].resolve())
    (one, first), (other, second) = ((voice.label, voice.steer) for voice in voices)
    tenor.export(model, tokenizer, first, scratch / "adapter", format="peft")
    # The last two should be unsteered. They are compared with a steer, since the check needs one.
    names = {f"@{one}=0.5": 0.5 * first, f"@{one}": first, f"@{one}=0.8,{other}": 0.8 * first + second}
    names |= {f"@{one}=0": first, "": first}
    steers = {"exported": first} | {arguments.model + name: steer for name, steer in names.items()}

    command = ["vllm", "serve", arguments.model, "--host", "127.0.0.1", "--port", port, "--enforce-eager"]
    command += ["--dtype", "float32", "--max-model-len", 256, "--enable-lora", "--max-loras", len(steers)]
    command += ["--max-lora-rank", 32, "--lora-modules", "exported=adapter"]
    with serving(command, port, scratch, _ENVIRONMENT | {"TENOR_CONTROLS": str(controls)}) as url:

        def compare(name: str) -> tuple[str, Comparison]:
            found = compare_engine(EngineClient(url, name), model, tokenizer, steers[name])
            return name.replace(arguments.model, "MODEL"), found

        with ThreadPoolExecutor(len(steers)) as pool:
            comparisons = list(pool.map(compare, steers))
    print_comparisons(f"vLLM {version_of('vllm', '--version')}", comparisons)
