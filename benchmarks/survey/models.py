"""A tiny random model of any architecture, made by shrinking its default configuration."""

from copy import deepcopy
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.tiny import END, VOCABULARY

ARCHITECTURES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
_MAX_WEIGHTS = 30_000_000
_LAYERS = 4
# Each value goes to whichever of these settings a configuration has. Windows are short enough for a test to cross.
_SIZES = {
    VOCABULARY: "vocab_size unpadded_vocab_size vocab_size_per_layer_input",
    32: "hidden_size hidden_size_global adapter_in_dim adapter_out_dim adapter_input_size d_model n_embd "
    "emb_dim dim embed_dim word_embed_proj_dim embedding_size embedding_dim attention_hidden_size lru_width",
    64: "mamba_d_ssm",
    48: "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim n_inner d_inner dff ffn_hidden_size "
    "first_dense_intermediate_size shared_experts_intermediate_size intermediate_size_mlp "
    "dense_intermediate_size",
    16: "head_dim global_head_dim d_head kv_channels v_head_dim moe_intermediate_size shared_intermediate_size "
    "shared_expert_intermediate_size moe_shared_expert_intermediate_size expert_ffn_hidden_size "
    "kv_lora_rank q_lora_rank mamba_d_head mamba_head_dim linear_head_dim linear_key_head_dim "
    "linear_value_head_dim index_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim hidden_size_per_layer_input state_size mamba_d_state "
    "ssm_state_size mamba_chunk_size chunk_size laurel_rank sliding_window attention_chunk_size window_size "
    "attention_window_size floor_scale",
    4: "mamba_n_heads mamba_num_heads n_mamba_heads num_experts num_local_experts n_routed_experts moe_num_experts",
    2: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads "
    "encoder_attention_heads num_key_value_heads num_experts_per_token num_experts_per_tok moe_topk moe_k "
    "linear_num_heads linear_num_key_heads linear_num_value_heads index_n_heads",
    1: "n_group num_expert_group n_shared_experts topk_group first_k_dense_replace n_groups mamba_n_groups",
    512: "max_position_embeddings n_positions max_seq_len max_target_positions",
    0.2: "initializer_range init_std",
}
_SMALL = {name: value for value, names in _SIZES.items() for name in names.split()}
_SMALL |= dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], END)
_SMALL |= dict.fromkeys(
    ["num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers"], _LAYERS
)
_SET_EVEN_IF_NONE = ("_token_id", "value_heads", "head_dim", "_experts", "_per_tok", "_group")
_MIXED = {"layer_types": ["linear_attention", "full_attention"] * 2}
_SHARED_CACHE = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
_ZAMBA = {"attention_hidden_size": 64, "attention_head_dim": 32, "n_mamba_heads": 2}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_compress_ratio": 2}
_PARTICULAR: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "blt": {"encoder_hash_byte_group_vocab": 64},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_theta": 1e4, "mrope_section": [2, 2, 4]}}},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 48},
    },
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "dots3_note_text": {"per_layer_config": {}, "head_dim": 16},
    "gemma3n_text": _SHARED_CACHE,
    "gemma4_text": _SHARED_CACHE | {"global_head_dim": 32},
    "granitemoehybrid": _MIXED,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8, "qk_head_dim": 16},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    # With a budget that leaves tokens out, ties among so few heads make transformers differ from itself.
    "qwen4_exp_text": _INDEXER | {"indexer_budget": 64},
    "xlstm": {"qk_dim_factor": 1.0, "hidden_size": 128, "embedding_dim": 128, "num_blocks": _LAYERS},
    "zamba": _ZAMBA,
    # transformers applies the least time step to a prompt, and not to a new token.
    "zamba2": _ZAMBA | {"mamba_headdim": 32, "time_step_min": 1e-8},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_config(architecture: str) -> PreTrainedConfig:
    return CONFIG_MAPPING[architecture](**_shrunk(CONFIG_MAPPING[architecture]()))


def tiny_model(architecture: str) -> PreTrainedModel:
    # Gemma 3n's vision part needs timm.
    config = tiny_config("gemma3n_text" if architecture == "gemma3n" else architecture)
    with torch.device("meta"):
        if (size := AutoModelForCausalLM.from_config(deepcopy(config)).num_parameters()) > _MAX_WEIGHTS:
            raise ValueError(f"It still has {size:,} weights.")
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    for weight in model.parameters():
        # Biases and some gates start at 0, where they would hide what padding does.
        if not weight.any():
            weight.data.normal_(std=0.1)
    return model


def _shrunk(default: PreTrainedConfig) -> dict[str, Any]:
    settings, layers = dict[str, Any](), getattr(default, "num_hidden_layers", None)
    for name, value in (vars(default)).items():
        if isinstance(value, PreTrainedConfig):
            settings[name] = _shrunk(value) | {"model_type": value.model_type}
        elif isinstance(value, list) and len(value) == layers:
            # Something for each layer. Every kind of layer is kept.
            kinds = [_SMALL[name]] if name in _SMALL else list(dict.fromkeys(value))
            settings[name] = (kinds * _LAYERS)[:_LAYERS]
        elif name in _SMALL and (isinstance(value, int | float) or name.endswith(_SET_EVEN_IF_NONE)):
            settings[name] = _SMALL[name]
    if "qk_rope_head_dim" in settings:
        # Latent attention works its own out.
        settings.pop("head_dim", None)
    return settings | deepcopy(_PARTICULAR.get(default.model_type, {}))
