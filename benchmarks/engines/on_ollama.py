"""The voice merged into an unquantised GGUF file, in Ollama, from the export's own Modelfile."""

import argparse
import os
import subprocess
from pathlib import Path

from benchmarks.engines import shared
from benchmarks.engines.servers import free_port, serving
from benchmarks.protocols import generator
from tenor.exporting.engine_check import compare_engine
from tenor.exporting.engine_client import EngineClient


def run(arguments: argparse.Namespace, scratch: Path) -> None:
    shared.export_merged(arguments, shared.base_gguf(arguments, "f32"), scratch / "voice")
    steer, port = shared.first_voice(arguments).steer, free_port()
    environment = {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1", "HOME": str(scratch)}
    with serving(["ollama", "serve"], port, scratch, environment) as url:
        create = ["ollama", "create", "voice", "-f", "Modelfile"]
        subprocess.run(create, cwd=scratch / "voice", env=os.environ | environment, check=True, capture_output=True)
        title = shared.version_of("env", f"OLLAMA_HOST={environment['OLLAMA_HOST']}", "ollama", "--version")
        comparison = compare_engine(EngineClient(url, "voice"), *generator(arguments.model, "cpu"), steer)
        shared.print_comparisons(title, [("Merged", comparison)])
        shared.print_greedy_agreement(
            arguments, lambda request, most: shared.reply(url, request, model="voice", temperature=0, max_tokens=most)
        )
