"""Loading a model and its tokenizer by name, and refusing what is not a causal language model."""

import json
import os
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    BitsAndBytesConfig,
    GenerationConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)
from transformers.utils import cached_file

from tenor.models.adapters import merged, stored_adapter, was_trained_on_multimodal
from tenor.models.architectures import check_architecture, not_causal
from tenor.models.names import DTYPES, check_dtype, check_quantization, check_source, expanded
from tenor.models.onednn import is_bfloat16_faster
from tenor.runtime.errors import TenorError, first_line, is_out_of_memory

ModelName = str | os.PathLike[str]
# A name and a revision.
_Source = tuple[ModelName, str | None]

VIEW_MARK = "_tenor_steer"
_REVISION = "_tenor_revision"
_BALANCED = "balanced"
_WHOLE_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")
_PROCESSOR_TEMPLATES = ("chat_template.json", "processor_config.json")


def choose_device(name: str = "auto") -> torch.device:
    if name in ("auto", _BALANCED):
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        torch.zeros(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise TenorError(f"Device {name!r} cannot be used here ({first_line(error)}). Try 'auto' or 'cpu'.") from error
    return torch.device(name)


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    if name == "auto":
        return torch.bfloat16 if _has_bfloat16(device) else torch.float32
    check_dtype(name)
    return getattr(torch, name)


def fastest_dtype(name: str, device: str) -> str:
    """'auto' is bfloat16 on a GPU already. For work on a voice it is on a processor too, where that is faster.

    Any other control's shift is a small difference between two logits, which bfloat16 would swamp.
    """
    return "bfloat16" if name == "auto" and is_bfloat16_faster(choose_device(device)) else name


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "mps":
        return torch.backends.mps.is_macos_or_newer(14, 0)
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def from_pretrained(loader: Any, kind: str, name: ModelName, **arguments: Any) -> Any:
    check_source(name, kind)
    try:
        return loader.from_pretrained(expanded(name), trust_remote_code=False, **arguments)
    # A missing, gated or damaged model surfaces as an error of whichever library met it first.
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise TenorError(
            f"Cannot load the {kind} {name}: {first_line(error).rstrip('.')}. Name a Hugging Face model id or a "
            "model's folder, and run `hf auth login` if it is gated."
        ) from error


def load_weights(
    loader: Any,
    kind: str,
    name: ModelName,
    device: str = "auto",
    dtype: str = "auto",
    revision: str | None = None,
    quantize: str | None = None,
) -> Any:
    """Load a model in which no weight was left at random. Each goes straight to its device, not through the host."""
    place = choose_device(device)
    arguments: dict[str, Any] = {"dtype": choose_dtype(dtype, place)}
    arguments |= {"device_map": _BALANCED if device == _BALANCED else place}
    if quantize is not None:
        check_quantization(quantize)
        # The embeddings, the head and the norms stay in `dtype`, and products are computed in it.
        arguments["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type=quantize, bnb_4bit_compute_dtype=arguments["dtype"]
        )
    model, report = from_pretrained(loader, kind, name, output_loading_info=True, revision=revision, **arguments)
    if missing := sorted(report["missing_keys"]):
        raise TenorError(f"{name} is not a trained {kind}: it has no weights for {missing[0]}. Name one that is.")
    for module in model.modules():
        # On some CPUs, bitsandbytes repacks a weight at its first use, in a form that no gradient passes through.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            vars(module)["support_avx512bf16_for_cpu"] = False
    for weight in model.parameters():
        # Weights are mapped from their file at any offset. Products are faster from the start of a cache line.
        if weight.is_cpu and type(weight) is torch.nn.Parameter and weight.data_ptr() % 64:
            weight.data = weight.data.clone()
    return model.eval()


def load_model(
    name: ModelName, device: str = "auto", dtype: str = "auto", revision: str | None = None, quantize: str | None = None
) -> PreTrainedModel:
    """A multimodal checkpoint loads too, and so does a PEFT adapter, merged into its base model."""
    config, base = _config_and_base(name, revision)
    loader = _loader_for(config, name, revision, bool(base))
    if quantize and (base or hasattr(config, "quantization_config")):
        raise TenorError(f"{name} is {'an adapter' if base else 'quantised already'}. Leave --quantize out.")
    if dtype == "auto" and (place := choose_device(device)).type in ("cuda", "mps") and config.dtype == torch.float16:
        # Weights that were published in it do not overflow in it, and it suits a card without bfloat16 too.
        dtype = "auto" if _has_bfloat16(place) else "float16"
    source, at = base or (name, revision)
    model = load_weights(loader, "causal language model", source, device, dtype, at, quantize)
    if base:
        model = _named(merged(model, expanded(name), revision), name, revision)
    vars(model)[_REVISION] = revision
    return model


def load_without_weights(name: ModelName, revision: str | None = None) -> PreTrainedModel:
    """The model's modules and settings, on the meta device. No weight is downloaded or read."""
    config, base = _config_and_base(name, revision)
    loader = _loader_for(config, name, revision, bool(base))
    with torch.device("meta"):
        return _named(loader.from_config(config), name, revision)


def _named(model: PreTrainedModel, name: ModelName, revision: str | None) -> PreTrainedModel:
    """Give it that name, and any generation settings that are stored under it."""
    with suppress(OSError):
        model.generation_config = GenerationConfig.from_pretrained(expanded(name), revision=revision)
    model.name_or_path, vars(model)[_REVISION] = expanded(name), revision
    return model


def _loader_for(config: Any, name: ModelName, revision: str | None, is_adapter: bool) -> Any:
    check_architecture(config, f"{name} (a {config.model_type} model)")
    is_multimodal = config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    if is_multimodal and is_adapter and was_trained_on_multimodal(stored_adapter(expanded(name), revision)):
        return AutoModelForImageTextToText
    if config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return AutoModelForCausalLM
    if is_multimodal:
        return AutoModelForImageTextToText
    raise not_causal(f"{name} (a {config.model_type} model)")


def _config_and_base(name: ModelName, revision: str | None) -> tuple[Any, _Source | None]:
    """The model's config. For an adapter, that of its base model, and where that model is."""
    if not (base := _adapters_base(name, revision)):
        return from_pretrained(AutoConfig, "model", name, revision=revision), None
    return from_pretrained(AutoConfig, f"base model of the adapter {name},", base[0], revision=base[1]), base


def _adapters_base(name: ModelName, revision: str | None) -> _Source | None:
    """An adapter may be saved with its base model's config, but a folder with a whole model's weights is a model."""
    if any((Path(expanded(name)) / file).exists() for file in _WHOLE_WEIGHTS):
        return None
    config = _stored_json(name, revision, "adapter_config.json")
    return (base, config.get("revision")) if (base := config.get("base_model_name_or_path")) else None


def _stored_json(name: ModelName, revision: str | None, file: str) -> dict[str, Any]:
    """One of the model's files, or nothing if it has no such file."""
    try:
        path = cached_file(expanded(name), file, revision=revision)
    except (OSError, ValueError):
        return {}
    with suppress(ValueError):
        if isinstance(found := json.loads(Path(path).read_bytes()) if path else {}, dict):
            return found
    raise TenorError(f"The {file} of {name} is damaged: it is not a JSON object.")


def load_tokenizer(name: ModelName, revision: str | None = None) -> PreTrainedTokenizerBase:
    """An adapter that was saved without one has its base model's."""
    base = _adapters_base(name, revision)
    own = base if base and not _stored_json(name, revision, "tokenizer_config.json") else (name, revision)
    tokenizer = from_pretrained(AutoTokenizer, "tokenizer of", own[0], revision=own[1])
    # For a folder with no tokenizer files, transformers builds an empty tokenizer and says nothing.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise TenorError(f"{own[0]} has no tokenizer. Save the model's tokenizer in the same folder.")
    # A multimodal checkpoint may have its chat template with its processor alone.
    for source, file in product(filter(None, [(name, revision), base]), _PROCESSOR_TEMPLATES):
        tokenizer.chat_template = tokenizer.chat_template or _stored_json(*source, file).get("chat_template")
    return tokenizer


def base_model(model: Any) -> PreTrainedModel:
    """The causal language model inside whatever the caller passed: a compiled model or a PEFT model wraps one."""
    model = getattr(model, "_orig_mod", model)
    if hasattr(model, VIEW_MARK):
        raise TenorError("This model is already a steered view. Pass the base model, and add the steers together.")
    if hasattr(model, "get_base_model"):
        if model.active_peft_config.is_prompt_learning:
            raise TenorError("A prompt-tuned PEFT model cannot be steered. Pass its base model, or use LoRA.")
        model = model.get_base_model()
    if not isinstance(model, PreTrainedModel):
        raise TenorError(f"model must be a loaded transformers model, not {type(model).__name__}.")
    check_architecture(model.config, type(model).__name__)
    if not model.can_generate() or model.get_output_embeddings() is None:
        raise not_causal(type(model).__name__)
    return model


def check_tokenizer(tokenizer: object) -> PreTrainedTokenizerBase:
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise TenorError(f"The second argument must be the model's tokenizer, not {type(tokenizer).__name__}.")
    return tokenizer


def stored_dtype(name: ModelName, revision: str | None = None) -> str:
    """The dtype of a checkpoint's own weights."""
    dtype = str(_config_and_base(name, revision)[0].dtype).removeprefix("torch.")
    return dtype if dtype in DTYPES else "float32"


def model_name(model: PreTrainedModel) -> str | None:
    """A name that finds the model again from any working folder."""
    name = model.name_or_path
    return str(Path(name).resolve()) if name and Path(name).is_dir() else name or None


def model_revision(model: PreTrainedModel) -> str | None:
    """The branch, tag or commit that Tenor was asked to load it at."""
    return vars(model).get(_REVISION)


def whole_model_config(model: PreTrainedModel) -> Any:
    """The config of the multimodal checkpoint that `model` is only the text part of, or None if it is the whole."""
    if not model.name_or_path or model.config.get_text_config() is not model.config:
        return None
    try:
        stored, _ = _config_and_base(model.name_or_path, model_revision(model))
    except TenorError:
        # A loaded model may have outlived its folder.
        return None
    return None if stored.get_text_config() is stored else stored


def context_length(model: PreTrainedModel) -> int | None:
    length = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return length if isinstance(length, int) and length > 0 else None


def max_positions(model: PreTrainedModel) -> int:
    """The context's length, or more than any text has if the model states none."""
    return context_length(model) or 1 << 30
