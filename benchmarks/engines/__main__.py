"""Exports in other engines, beside the same steers in Tenor. Each engine runs on loopback, with its telemetry off.

llama-server, ollama and vllm are found on the path. Run `voice` on an idle machine, since it times the engine.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.common import parser
from benchmarks.engines import architectures, on_ctranslate2, on_llama_cpp, on_mlx, on_ollama, on_vllm

PARTS = {
    "architectures": architectures.run,
    "voice": on_llama_cpp.run,
    "ollama": on_ollama.run,
    "mlx": on_mlx.run,
    "vllm": on_vllm.run,
    "ctranslate2": on_ctranslate2.run,
}

flags = parser(__doc__)
flags.add_argument("parts", nargs="+", choices=list(PARTS))
flags.add_argument("--llama-source", type=Path, help="llama.cpp's source, for its converter")
flags.add_argument("--mlx-python", default="python", help="a Python that has mlx-lm")
flags.add_argument("--replies", type=Path, default=Path("replies"), help="the folder for the replies of `voice`")
flags.add_argument(
    "--voices", nargs=2, default=["pirate", "child"], help="as for benchmarks.voices. Only vllm uses the second"
)
flags.set_defaults(model="ibm-granite/granite-4.0-350m", dtype="auto")
arguments = flags.parse_args()
if not arguments.llama_source and {"architectures", "voice", "ollama"} & set(arguments.parts):
    flags.error("--llama-source is needed to convert the base model")
for wanted in arguments.parts:
    with TemporaryDirectory() as scratch:
        PARTS[wanted](arguments, Path(scratch))
