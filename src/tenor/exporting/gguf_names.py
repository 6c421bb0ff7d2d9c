"""How llama.cpp names a model's architecture and tensors."""

from transformers import PreTrainedConfig

from tenor.exporting.weights import Lora
from tenor.runtime.errors import TenorError

# llama.cpp's name for each model_type. Its converter rescales or reorders the weights of some architectures, and an
# adapter would have to follow. So one is listed only once `benchmarks.engines architectures` finds it right.
ARCHITECTURES = {
    "bloom": "bloom",
    "cohere": "command-r",
    "falcon_h1": "falcon-h1",
    "gemma": "gemma",
    "gemma2": "gemma2",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gpt2": "gpt2",
    "gpt_neox": "gptneox",
    "gpt_oss": "gpt-oss",
    "granite": "granite",
    "granitemoehybrid": "granitehybrid",
    "lfm2": "lfm2",
    "llama": "llama",
    "llama4_text": "llama4",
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


def architecture_of(config: PreTrainedConfig) -> str:
    import gguf

    architecture = ARCHITECTURES.get(config.model_type)
    if architecture == "granitehybrid" and all(
        "full_attention" in kind or kind == "attention" for kind in config.layer_types
    ):
        architecture = "granitemoe" if config.num_local_experts else "granite"
    if architecture is None or architecture not in gguf.MODEL_ARCH_NAMES.values():
        raise _unknown_to_gguf(f"a {config.model_type} model")
    return architecture


def tensor_name(module: str, config: PreTrainedConfig) -> str | None:
    """The name of a module's weight."""
    import gguf

    if config.model_type == "granitemoehybrid" and not config.num_local_experts:
        # With no other experts, the shared one is stored as an ordinary MLP.
        module = module.replace("shared_mlp.output_linear", "mlp.down_proj")
    member = next(member for member, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture_of(config))
    names = gguf.get_tensor_name_map(member, config.num_hidden_layers)
    in_text_model = "model." + module.rpartition("language_model.")[2].removeprefix("model.")
    found = next(filter(None, map(names.get_name, (module, in_text_model, module.removeprefix("transformer.")))), None)
    return found and f"{found}.weight"


def converters_scale(config: PreTrainedConfig) -> float:
    """The converter folds Falcon-H1's multiplier of the MLP's output into its weight."""
    return config.mlp_multipliers[1] if config.model_type == "falcon_h1" else 1.0


def in_gguf_terms(lora: Lora, config: PreTrainedConfig) -> Lora:
    """The same LoRA, by the names of the tensors that it changes."""
    renamed = {}
    for module, (down, up) in lora.items():
        if not (name := tensor_name(module, config)):
            raise _unknown_to_gguf(module)
        renamed[name] = down, converters_scale(config) * up
    return renamed


def _unknown_to_gguf(what: str) -> TenorError:
    return TenorError(
        f"Tenor does not know how llama.cpp stores {what}. Export with --format peft and convert that with "
        "llama.cpp's convert_lora_to_gguf.py, or export a checkpoint."
    )
