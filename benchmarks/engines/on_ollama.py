"""An adapter and a checkpoint in Ollama, each from its own Modelfile."""

import argparse
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

import tenor
from benchmarks.engines.servers import free_port, serving
from benchmarks.engines.shared import base_gguf, convert, print_comparisons, version_of, voice_control
from benchmarks.protocols import generator
from tenor.exporting.engine_check import Comparison, compare_engine
from tenor.exporting.engine_client import EngineClient
from tenor.models.loading import load_model


def run(arguments: argparse.Namespace, scratch: Path) -> None:
    (model, tokenizer), port = generator(arguments.model, "cpu"), free_port()
    steer = voice_control(arguments, "pirate").toward("pirate", 0.8) + voice_control(arguments, "child").toward("child")
    tenor.export(model, tokenizer, steer, scratch / "adapter", format="gguf")
    (scratch / "adapter/base.gguf").symlink_to(base_gguf(arguments, "f32"))
    for dtype in ("float32", "bfloat16"):
        tenor.export(load_model(arguments.model, "cpu", dtype), tokenizer, steer, scratch / f"checkpoint-{dtype}")
        convert(arguments, scratch / f"checkpoint-{dtype}", "f32", scratch / f"checkpoint-{dtype}/steered.gguf")
    tenor.export(model, tokenizer, steer, scratch / "own-import")
    modelfile = scratch / "own-import/Modelfile"
    modelfile.write_text(modelfile.read_text("utf-8").replace("FROM ./steered.gguf", "FROM ."), "utf-8")
    environment = {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1", "HOME": str(scratch)}

    def comparisons(url: str) -> Iterator[tuple[str, Comparison]]:
        for name in ("adapter", "checkpoint-float32", "checkpoint-bfloat16", "own-import"):
            create = ["ollama", "create", name, "-f", "Modelfile"]
            subprocess.run(create, cwd=scratch / name, env=os.environ | environment, check=True, capture_output=True)
            yield name, compare_engine(EngineClient(url, name), model, tokenizer, steer)

    with serving(["ollama", "serve"], port, scratch, environment) as url:
        title = version_of("env", f"OLLAMA_HOST={environment['OLLAMA_HOST']}", "ollama", "--version")
        print_comparisons(title, comparisons(url))
