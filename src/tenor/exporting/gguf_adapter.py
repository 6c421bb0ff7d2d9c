"""A steer as a LoRA adapter in GGUF, for llama.cpp and Ollama."""

from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from tenor.control.steer import Steer
from tenor.exporting.card import export_card
from tenor.exporting.ollama import write_modelfile
from tenor.exporting.weights import Lora, mixed_lora, rank_of
from tenor.runtime.errors import TenorError

ADAPTER_FILE = "adapter.gguf"
# llama.cpp's name for each model_type. Its converter rescales or reorders the weights of some architectures, and an
# adapter would have to follow. So one is listed only once `benchmarks.engines architectures` finds it right.
ARCHITECTURES = {
    "bloom": "bloom",
    "cohere": "command-r",
    "falcon_h1": "falcon-h1",
    "gemma": "gemma",
    "gemma2": "gemma2",
    "gemma3_text": "gemma3",
    "gpt2": "gpt2",
    "gpt_neox": "gptneox",
    "gpt_oss": "gpt-oss",
    "granite": "granite",
    "lfm2": "lfm2",
    "llama": "llama",
    "mamba": "mamba",
    "ministral3": "mistral3",
    "mistral": "llama",
    "mixtral": "llama",
    "olmo2": "olmo2",
    "phi": "phi2",
    "phi3": "phi3",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_5_text": "qwen35",
    "qwen3_moe": "qwen3moe",
    "smollm3": "smollm3",
}


class _CheckedArray(np.ndarray):
    """gguf writes a tensor with `tofile`, and numpy's own loses the error of a write that it had buffered."""

    def tofile(self, file: Any, *_: Any, **__: Any) -> None:
        file.write(self.tobytes())


def write_gguf(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, steer: Steer, folder: Path) -> str:
    """Fill `folder`, and return its card."""
    save_gguf_adapter(mixed_lora(steer), model.config.get_text_config(), folder / ADAPTER_FILE)
    write_modelfile(folder, ["FROM ./base.gguf", f"ADAPTER ./{ADAPTER_FILE}"], model, tokenizer, steer)
    return export_card("gguf", model, steer)


def save_gguf_adapter(lora: Lora, config: PreTrainedConfig, path: Path) -> None:
    import gguf

    architecture = ARCHITECTURES.get(config.model_type)
    known = {name: member for member, name in gguf.MODEL_ARCH_NAMES.items()}
    if architecture not in known:
        raise _unknown_to_gguf(f"a {config.model_type} model")
    tensor_names = gguf.get_tensor_name_map(known[architecture], config.num_hidden_layers)
    # The converter folds Falcon-H1's multiplier of the MLP's output into its weight.
    scale = config.mlp_multipliers[1] if architecture == "falcon-h1" else 1.0

    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    # Engines scale by alpha / rank, and the strengths are in B already.
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, rank_of(lora))
    for module, (down, up) in lora.items():
        in_text_model = "model." + module.rpartition("language_model.")[2].removeprefix("model.")
        spellings = module, in_text_model, module.removeprefix("transformer.")
        if not (name := next(filter(None, map(tensor_names.get_name, spellings)), None)):
            raise _unknown_to_gguf(module)
        writer.add_tensor(f"{name}.weight.lora_a", down.numpy().view(_CheckedArray))
        writer.add_tensor(f"{name}.weight.lora_b", (scale * up).numpy().view(_CheckedArray))
    with closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def _unknown_to_gguf(what: str) -> TenorError:
    return TenorError(
        f"Tenor does not know how llama.cpp stores {what}. Export with --format peft and convert that with "
        "llama.cpp's convert_lora_to_gguf.py, or export a checkpoint."
    )
