"""Files of tensors that may be too large for memory, and their checksums."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from tenor.runtime.atomic_files import file_sha256


@dataclass(frozen=True, eq=False)
class TensorFile:
    """The tensors of one file that never changes, mapped into memory and read only as they are used."""

    tensors: Mapping[str, Tensor]
    sha256: str


def write_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path)


def map_tensor_file(path: Path, sha256: str | None = None) -> TensorFile:
    # The tensors outlive this call, so they must not be inference-only.
    with torch.inference_mode(False):
        return TensorFile(load_file(path), sha256 or file_sha256(path))


def digest(value: object) -> str:
    """A checksum of tensors, dataclasses and whatever JSON holds."""

    def plain(item: object) -> object:
        if isinstance(item, Tensor):
            raw = item.detach().cpu().contiguous().flatten().view(torch.uint8)
            return hashlib.sha256(raw.numpy().data).hexdigest()
        return vars(item)

    return hashlib.sha256(json.dumps(value, default=plain, sort_keys=True).encode()).hexdigest()
