"""The formats of an export. Nothing here imports torch, so a mistake is found at once."""

from importlib.util import find_spec

from tenor.runtime.errors import TenorError, unknown

FORMATS = ("checkpoint", "peft", "gguf")


def check_format(name: object) -> None:
    if not isinstance(name, str) or name not in FORMATS:
        raise unknown("format", name, FORMATS)
    if name == "gguf" and not find_spec("gguf"):
        raise TenorError('The format gguf needs the gguf extra. In Tenor\'s folder, run: pip install ".[gguf]"')
