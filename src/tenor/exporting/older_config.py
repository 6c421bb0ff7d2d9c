"""The config keys of transformers 4, which engines still read. Without them, one takes its own defaults in silence."""

import json
from pathlib import Path
from typing import Any

_NOT_SCALING = ("rope_theta", "partial_rotary_factor")
_GRANITE_LAYERS = {"full_attention": "attention", "linear_attention": "mamba"}


def add_older_keys(path: Path) -> None:
    config = json.loads(path.read_text("utf-8"))
    for section in filter(None, (config, config.get("text_config"))):
        # Some releases leave a stale default under an older key, beside the value that the model really uses.
        section.update(_older_keys(section))
    path.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def _older_keys(config: dict[str, Any]) -> dict[str, Any]:
    rope = config.get("rope_parameters") or {}
    # Gemma 3 and its kin have parameters for each kind of layer.
    local, rope = rope.get("sliding_attention") or {}, rope.get("full_attention") or rope
    keys = {name: rope.get(name) for name in _NOT_SCALING} | {
        "torch_dtype": config.get("dtype"),
        "rope_local_base_freq": local.get("rope_theta"),
        "sliding_window_pattern": config.get("_sliding_window_pattern"),
    }
    # One key cannot stand for a scaling of each kind of layer. Only Gemma 3 reads it as the full layers'.
    if rope.get("rope_type", "default") != "default" and (not local or config.get("model_type") == "gemma3_text"):
        keys["rope_scaling"] = {"type": rope["rope_type"]} | {k: v for k, v in rope.items() if k not in _NOT_SCALING}
    if config.get("model_type") == "gemma4_text":
        # Only its full layers have settings of their own.
        full = config | next(iter((config.get("per_layer_config") or {}).values()), {})
        keys |= {"global_head_dim": full.get("head_dim"), "num_global_key_value_heads": full.get("num_key_value_heads")}
    if config.get("model_type") == "granitemoehybrid":
        # llama.cpp's converter takes any name but "attention" for Mamba.
        keys["layer_types"] = [_GRANITE_LAYERS.get(kind, kind) for kind in config["layer_types"]]
    if config.get("model_type") == "qwen3_moe":
        keys["num_experts"] = config.get("num_local_experts")
    if config.get("model_type") == "gpt_neox":
        keys |= {"rotary_emb_base": rope.get("rope_theta"), "rotary_pct": rope.get("partial_rotary_factor")}
    return {name: value for name, value in keys.items() if value is not None}
