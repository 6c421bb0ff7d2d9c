"""Finding, in each layer of any architecture, the linear module whose output a LoRA should shift."""

import re
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from tenor.models.backbone import Backbone, unsupported_model

_ROUTED = re.compile(r"\.(experts|router)(\.|$)")


def layer_stack(model: PreTrainedModel) -> nn.ModuleList | None:
    """The decoder's layers, in order."""
    config = model.config.get_text_config()
    # LongCat counts each of its layers as two.
    counts = config.num_hidden_layers, getattr(config, "num_layers", None)
    # ModernBERT's `decoder` is its head.
    inside = [*model.get_decoder().modules(), *model.base_model.modules()]
    return next((each for each in inside if isinstance(each, nn.ModuleList) and len(each) in counts), None)


def linear_shape(module: nn.Module) -> tuple[int, int] | None:
    """The numbers of inputs and outputs, or None for a module that is not linear."""
    if isinstance(module, Conv1D):
        return module.nx, module.nf
    return (module.in_features, module.out_features) if isinstance(module, nn.Linear) else None


@torch.no_grad()
def output_projections(model: PreTrainedModel) -> list[str]:
    """The name of the last linear module that writes to the residual stream in each layer.

    That is the MLP's output. Experts see only some tokens, so in a mixture it is the attention's output. The modules
    are found by running a token, since architectures name and order them differently.
    """
    backbone = Backbone(model)
    hidden_size = model.config.get_text_config().hidden_size
    names = {module: name for name, module in backbone.model.named_modules()}
    last_in_layer: dict[int, str] = {}

    def record(index: int, module: nn.Module, inputs: object, output: Tensor) -> None:
        last_in_layer[index] = names[module]

    for index, layer in enumerate(layer_stack(backbone.model) or ()):
        for name, module in layer.named_modules():
            shape = linear_shape(module)
            if shape and shape[1] == hidden_size and not any(word in name for word in ("expert", "router")):
                module.register_forward_hook(partial(record, index))
    token = torch.zeros(1, 1, dtype=torch.long, device=model.device)
    backbone(input_ids=token, attention_mask=token + 1, use_cache=False)
    if not last_in_layer:
        raise unsupported_model(model, "the method layers found no linear module to shift in its layers")
    return [_outside_fused_kernel(model, name) for name in last_in_layer.values()]


def lora_targets(model: PreTrainedModel) -> list[str]:
    """The names of the text model's linear modules that every token passes through, and that PEFT can adapt."""
    inside = set(model.get_decoder().modules()) - {model.get_output_embeddings()}
    return [
        name
        for name, module in model.named_modules()
        if module in inside and linear_shape(module) and not (_ROUTED.search(name) or _is_in_fused_kernel(model, name))
    ]


def _outside_fused_kernel(model: PreTrainedModel, name: str) -> str:
    return name.removesuffix("out_proj") + "in_proj" if _is_in_fused_kernel(model, name) else name


def _is_in_fused_kernel(model: PreTrainedModel, name: str) -> bool:
    """Mamba's kernels read `out_proj`'s weight without calling it, so PEFT refuses a LoRA there."""
    mixer, _, own = name.rpartition(".")
    return own == "out_proj" and all(hasattr(model.get_submodule(mixer), part) for part in ("A_log", "in_proj"))
