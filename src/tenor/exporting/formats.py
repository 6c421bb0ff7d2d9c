"""The formats of an export. Nothing here imports torch, so a mistake is found at once."""

import os

from tenor.runtime.atomic_files import user_path
from tenor.runtime.errors import TenorError, require_extra, unknown
from tenor.runtime.hub import hub_file

FORMATS = ("checkpoint", "peft", "gguf", "mlx")


def check_format(name: object, base_gguf: str | os.PathLike[str] | None = None) -> None:
    if not isinstance(name, str) or name not in FORMATS:
        raise unknown("format", name, FORMATS)
    if name == "gguf":
        require_extra("The format gguf", "gguf", "gguf")
    if base_gguf is not None and name != "gguf":
        raise TenorError("A base GGUF goes with the format gguf. Add --format gguf.")
    if base_gguf is not None and not (hub_file(base_gguf) or user_path(base_gguf).is_file()):
        raise TenorError(
            f"There is no file {base_gguf}. Name the base model's GGUF file, or one on the Hub as hf://OWNER/NAME/FILE."
        )
