"""The architectures that Tenor refuses, from their configuration alone, before any weight is loaded."""

from transformers import PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from tenor.runtime.errors import TenorError

# `python -m benchmarks.survey` finds these. Every other causal model of transformers passes it.
_REFUSED = {
    "it writes music, not text": ("musicgen", "musicgen_melody"),
    "it captions images": ("git",),
    "it reads patches of bytes, not tokens": ("blt",),
    "its tokens also see those that follow them": ("cpmant", "xlnet"),
    "it keeps one batch's state in its modules, where requests would mix": ("recurrent_gemma",),
    "it only drafts tokens for another model": ("gemma4_assistant", "gemma4_unified_assistant"),
}


def check_architecture(config: PreTrainedConfig, what: str) -> None:
    # BERT and its kin have a causal class too, which is only causal if they were trained as decoders.
    is_encoder = config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES or config.model_type == "bert-generation"
    if (is_encoder and not getattr(config, "is_decoder", False)) or config.is_encoder_decoder:
        raise not_causal(what)
    check_model_type(config.model_type, what)


def check_model_type(model_type: str, what: str) -> None:
    for reason, kinds in _REFUSED.items():
        if model_type in kinds:
            raise TenorError(f"Tenor cannot steer {what}: {reason}. Use another model.")


def not_causal(what: str) -> TenorError:
    return TenorError(f"{what} is not a causal language model. Use one that continues text, such as GPT-2 or Llama.")
