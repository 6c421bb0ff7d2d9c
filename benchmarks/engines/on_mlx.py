"""mlx-lm: a random adapter on each architecture that the format admits, and then the voice's greedy replies."""

import argparse
import json
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import tenor
from benchmarks.common import print_table
from benchmarks.engines import shared
from benchmarks.engines.architectures import TOKENS, largest_differences, saved_with_steer
from benchmarks.protocols import generator
from tenor.exporting.mlx_adapter import ARCHITECTURES, save_mlx_adapter
from tenor.exporting.weights import mixed_lora


def run(arguments: argparse.Namespace, scratch: Path) -> None:
    command = [arguments.mlx_python, Path(__file__).with_name("mlx_worker.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as worker:

        def ask(**request: Any) -> Any:
            assert worker.stdin and worker.stdout
            print(json.dumps(request, default=str), file=worker.stdin, flush=True)
            return json.loads(worker.stdout.readline())

        def rows() -> Iterator[list[str]]:
            for kind in ARCHITECTURES:
                config, steer, (base, steered) = saved_with_steer(kind, folder := scratch / kind)
                if kind == "qwen3_5_text":
                    # mlx-lm knows it only as it is published, inside a multimodal model.
                    text = json.loads((path := folder / "config.json").read_text("utf-8"))
                    path.write_text(json.dumps({"model_type": "qwen3_5", "text_config": text}), "utf-8")
                (adapter := folder / "adapter").mkdir()
                save_mlx_adapter(mixed_lora(steer), config, adapter)
                without, adapted = map(torch.tensor, ask(model=folder, adapter=adapter, tokens=TOKENS))
                yield [kind, *largest_differences((without, base), (adapted, steered), (base, steered))]

        print_table(["Largest difference", "Unsteered", "With the adapter", "The steer's own effect"], rows())
        steer = shared.first_voice(arguments).steer
        tenor.export(*generator(arguments.model, "cpu"), steer, scratch / "voice", format="mlx")
        shared.print_greedy_agreement(
            arguments,
            lambda request, most: ask(model=arguments.model, adapter=scratch / "voice", request=request, most=most),
            count=3,
        )
