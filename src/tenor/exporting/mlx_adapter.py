"""A steer as a LoRA adapter for mlx-lm."""

import json
import re
from pathlib import Path

from safetensors.torch import save_file
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from tenor.control.steer import Steer
from tenor.exporting.card import export_card
from tenor.exporting.weights import Lora, mixed_lora, rank_of
from tenor.models.loading import whole_model_config
from tenor.runtime.errors import TenorError

MLX_WEIGHTS = "adapters.safetensors"
# Older releases of mlx-lm skip a name that they lack in silence. So a model_type is listed only once
# `benchmarks.engines mlx` finds it right.
ARCHITECTURES = (
    "cohere",
    "gemma",
    "gemma2",
    "gemma3_text",
    "gemma4_text",
    "granite",
    "granitemoehybrid",
    "lfm2",
    "llama",
    "ministral3",
    "mistral",
    "mixtral",
    "olmo2",
    "phi3",
    "qwen2",
    "qwen3",
    "qwen3_5_text",
    "qwen3_moe",
    "smollm3",
)


def write_mlx(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, steer: Steer, folder: Path) -> str:
    """Fill `folder`, and return its card."""
    save_mlx_adapter(mixed_lora(steer), whole_model_config(model) or model.config, folder)
    return export_card("mlx", model, steer)


def save_mlx_adapter(lora: Lora, config: PreTrainedConfig, folder: Path) -> None:
    """`config` is the checkpoint's. mlx-lm keeps a multimodal model's text part under `language_model`."""
    text = config.get_text_config()
    if text.model_type not in ARCHITECTURES:
        raise TenorError(
            f"Tenor does not know how mlx-lm names a {text.model_type} model's layers. Export a checkpoint, which "
            "mlx-lm loads as any other model."
        )
    prefix = "language_model.model" if text is not config or text.model_type == "qwen3_5_text" else "model"
    weights, keys = {}, set()
    for module, (down, up) in lora.items():
        layer, key = re.split(r"layers\.(\d+)\.", module)[1:]
        if text.model_type == "granitemoehybrid" and not text.num_local_experts:
            key = "mlp.down_proj"
        keys.add(key)
        weights[f"{prefix}.layers.{layer}.{key}.lora_a"] = down.T.contiguous()
        weights[f"{prefix}.layers.{layer}.{key}.lora_b"] = up.T.contiguous()
    save_file(weights, folder / MLX_WEIGHTS)
    # The strengths are in B already.
    parameters = {"rank": rank_of(lora), "scale": 1.0, "dropout": 0.0, "keys": sorted(keys)}
    settings = {"fine_tune_type": "lora", "num_layers": text.num_hidden_layers, "lora_parameters": parameters}
    (folder / "adapter_config.json").write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
