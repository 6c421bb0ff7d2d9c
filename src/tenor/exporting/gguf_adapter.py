"""A steer as a LoRA adapter in GGUF, for llama.cpp."""

from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from tenor.control.steer import Steer
from tenor.exporting.card import export_card
from tenor.exporting.gguf_names import architecture_of, in_gguf_terms
from tenor.exporting.weights import Lora, mixed_lora, rank_of

ADAPTER_FILE = "adapter.gguf"


class _CheckedArray(np.ndarray):
    """gguf writes a tensor with `tofile`, and numpy's own loses the error of a write that it had buffered."""

    def tofile(self, file: Any, *_: Any, **__: Any) -> None:
        file.write(self.tobytes())


def write_gguf(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, steer: Steer, folder: Path) -> str:
    """Fill `folder`, and return its card."""
    save_gguf_adapter(mixed_lora(steer), model.config.get_text_config(), folder / ADAPTER_FILE)
    return export_card("gguf", model, steer)


def save_gguf_adapter(lora: Lora, config: PreTrainedConfig, path: Path) -> None:
    import gguf

    writer = gguf.GGUFWriter(path, architecture_of(config))
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    # Engines scale by alpha / rank, and the strengths are in B already.
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, rank_of(lora))
    for name, (down, up) in in_gguf_terms(lora, config).items():
        writer.add_tensor(f"{name}.lora_a", down.numpy().view(_CheckedArray))
        writer.add_tensor(f"{name}.lora_b", up.numpy().view(_CheckedArray))
    with closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
