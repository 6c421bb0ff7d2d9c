"""The formats of an export. Nothing here imports torch, so a mistake is found at once."""

from importlib.util import find_spec

from tenor.runtime.errors import TenorError, unknown

# The methods whose steers each format can hold.
METHODS_OF = {"checkpoint": ("layers", "linear"), "peft": ("layers",), "gguf": ("layers",)}


def check_format(name: object) -> None:
    if not isinstance(name, str) or name not in METHODS_OF:
        raise unknown("format", name, METHODS_OF)
    if name == "gguf" and not find_spec("gguf"):
        raise TenorError('The format gguf needs the gguf extra. In Tenor\'s folder, run: pip install ".[gguf]"')
