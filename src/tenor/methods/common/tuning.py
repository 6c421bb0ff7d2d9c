"""Copies of the base model to fine-tune, in full or by LoRA. They share its frozen weights, and always its head."""

import math
import warnings
from collections.abc import Callable, Collection, Mapping
from itertools import takewhile
from typing import Literal

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tenor.models.layers import layer_stack, lora_targets
from tenor.models.twin import ModuleT, frozen_twin
from tenor.runtime.errors import TenorError

Tuning = Literal["auto", "full", "lora"]

MISMATCH = "The control's weights do not match its tenor.json. Copy it again, or train it."
# Full fine-tuning takes 16 bytes a weight. This admits the papers' GPT-2 medium.
_MAX_WEIGHTS_FOR_FULL = 400_000_000
# Saved controls have this in their weights' names.
_ADAPTER = "guider"


def choose_tuning(model: PreTrainedModel, wanted: Tuning, option: str) -> Tuning:
    """Resolve 'auto', and refuse what cannot be done to this model. `option` is the name that the user sets it by."""
    can_train_in_full = all(
        type(weight) is nn.Parameter and weight.is_floating_point() for weight in model.parameters()
    )
    small = model.num_parameters() <= _MAX_WEIGHTS_FOR_FULL
    kind: Tuning = wanted if wanted != "auto" else "full" if small and can_train_in_full else "lora"
    if kind == "full" and not can_train_in_full:
        raise TenorError(f"A quantised model cannot be fine-tuned in full. Set {option}=lora.")
    if kind == "lora" and getattr(model, "peft_config", None):
        raise TenorError("This model already has an adapter. Merge it first, with merge_and_unload().")
    check_not_offloaded(model)
    return kind


def check_not_offloaded(model: PreTrainedModel) -> None:
    if any(weight.is_meta for weight in model.parameters()):
        raise TenorError("Part of this model is offloaded, and cannot be trained through. Load all of it on devices.")


def tunable_twin(model: PreTrainedModel, kind: Tuning, lora_rank: int, layers: float = 1.0) -> PreTrainedModel:
    """The base model's equal, whose trainable weights are its own and in float32: small steps vanish in bfloat16.

    Args:
        layers: The share of the layers to train, from the top. The backward pass stops below them.
    """
    tuned = _unfrozen_twin(model, kind, lora_rank, layers)
    for weight in trainable_weights(tuned).values():
        weight.data = weight.data.to(torch.float32, copy=True)
    return tuned


def trainable_weights(tuned: PreTrainedModel) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in tuned.named_parameters() if weight.requires_grad}


def tuned_weights(tuned: PreTrainedModel) -> dict[str, Tensor]:
    """What differs from the base model."""
    return {name: weight.detach().cpu().contiguous() for name, weight in trainable_weights(tuned).items()}


def restore_tuned(
    model: PreTrainedModel, kind: Tuning, lora_rank: int, weights: Mapping[str, Tensor], layers: float = 1.0
) -> PreTrainedModel:
    # LoRA's random start is overwritten at once, and must not move the caller's generator.
    with torch.random.fork_rng(devices=[]):
        tuned = _unfrozen_twin(model, kind, lora_rank, layers, weights.keys())
    trainable, weights = trainable_weights(tuned), dict(weights)
    for name, weight in trainable.items():
        if weight is tuned.get_input_embeddings().weight and name in weights:
            # The vocabulary may have been resized since training. New tokens keep the base model's rows.
            weights[name] = torch.cat([weights[name], weight.detach()[len(weights[name]) :].cpu()])[: len(weight)]
    if {name: weight.shape for name, weight in trainable.items()} != {name: w.shape for name, w in weights.items()}:
        raise TenorError("The control's weights do not fit this model's layers. Use the model that it was trained for.")
    for name, weight in trainable.items():
        weight.data = weights[name].to(weight.device)
    return tuned.requires_grad_(False)


def restore_module(blank: Callable[[], ModuleT], weights: Mapping[str, Tensor]) -> ModuleT:
    """A method's own network, frozen, from a function that makes one of its shape."""
    # On the meta device, nothing is drawn from the caller's random generator.
    with torch.device("meta"):
        module = blank()
    try:
        module.load_state_dict(weights, assign=True)
    except RuntimeError as error:
        raise TenorError(MISMATCH) from error
    return module.eval().requires_grad_(False)


def with_prefix(weights: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {prefix + name: weight for name, weight in weights.items()}


def under_prefix(weights: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): weight for name, weight in weights.items() if name.startswith(prefix)}


def _unfrozen_twin(
    model: PreTrainedModel, kind: Tuning, lora_rank: int, layers: float, saved: Collection[str] = ()
) -> PreTrainedModel:
    tuned = frozen_twin(model)
    if kind == "lora":
        _add_lora(tuned, lora_rank, saved)
    else:
        # A tied head is the input embedding too, which so stays frozen.
        head = {id(weight) for weight in tuned.get_output_embeddings().parameters()}
        for weight in tuned.float().parameters():
            weight.requires_grad_(id(weight) not in head)
    if layers < 1:
        _freeze_lower_layers(tuned, layers)
    return tuned


def _freeze_lower_layers(tuned: PreTrainedModel, trained_share: float) -> None:
    if stack := layer_stack(tuned):
        lowest = next(stack[-math.ceil(trained_share * len(stack))].parameters())
        # The embeddings come before the layers, and are frozen with them.
        for weight in takewhile(lambda weight: weight is not lowest, tuned.parameters()):
            weight.requires_grad_(False)


def _add_lora(tuned: PreTrainedModel, rank: int, saved: Collection[str]) -> None:
    from peft import LoraConfig, inject_adapter_in_model

    targets = lora_targets(tuned)
    # A control may have been saved with PEFT's own choice, which takes in vision towers and routers.
    is_pefts = saved and {name.partition(".lora_")[0] for name in saved} - set(targets)
    # Full names, since PEFT takes a short one such as down_proj to mean the routed experts too.
    config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear" if is_pefts else targets)
    with warnings.catch_warnings():
        # PEFT corrects this setting for each layer by itself, and says so for GPT-2.
        warnings.filterwarnings("ignore", "fan_in_fan_out")
        inject_adapter_in_model(config, tuned, _ADAPTER)
