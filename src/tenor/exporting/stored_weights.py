"""A checkpoint's tensors, mapped from its files with no model built, for checking what another engine has loaded."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_NAME, WEIGHTS_NAME, cached_file

_READERS: dict[str, Callable[[Path], dict[str, Tensor]]] = {
    SAFE_WEIGHTS_NAME: load_file,
    WEIGHTS_NAME: partial(torch.load, map_location="cpu", mmap=True, weights_only=True),
}


def stored_weights(model: str, revision: str | None) -> dict[str, Tensor]:
    """From a folder or the Hub's cache. There are none if the files are missing or in another format."""

    def find(name: str) -> Path:
        if not (path := cached_file(model, name, revision=revision, local_files_only=True)):
            raise FileNotFoundError(name)
        return Path(path)

    for whole, read in _READERS.items():
        files = {whole}
        with suppress(OSError):
            files = set(json.loads(find(f"{whole}.index.json").read_bytes())["weight_map"].values())
        with suppress(OSError, RuntimeError, SafetensorError):
            return {name: tensor for file in files for name, tensor in read(find(file)).items()}
    return {}
