"""Matrix products, which are nearly all of a model's time on a processor.

torch gives float32 products to MKL, which leaves half of an AMD processor unused and divides thin products badly
among threads. oneDNN ships inside torch too, and does neither. The precision is the same.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

# Below this, calling oneDNN costs more than it saves.
MIN_WEIGHTS = 1 << 17
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """What `torch.nn.functional.linear` gives, up to rounding."""
    is_suited = inputs.is_cpu and inputs.dtype == weight.dtype == torch.float32 and weight.numel() >= MIN_WEIGHTS
    if not (is_suited and inputs.numel() and _HAS_ONEDNN and torch.backends.mkldnn.enabled):
        return nn.functional.linear(inputs, weight, bias)
    product = _Product.apply if torch.is_grad_enabled() else _product
    return product(inputs.reshape(-1, inputs.shape[-1]), weight, bias).view(*inputs.shape[:-1], -1)


def use_fast_matmul(model: nn.Module) -> None:
    """Rewire, in place, a model whose modules are Tenor's own: a twin, or one that it loaded."""
    for module in model.modules():
        if type(module) in _FAST and type(module.weight) is nn.Parameter and module.weight.numel() >= MIN_WEIGHTS:
            module.__class__ = _FAST[type(module)]


def is_plain_linear(module: nn.Module) -> bool:
    return type(module) in (nn.Linear, _Linear) and type(module.weight) is nn.Parameter


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(inputs, weight)
        return _product(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), (for_inputs, for_weight, for_bias) = context.saved_tensors, context.needs_input_grad
        gradient, of_weight = gradient.contiguous(), None
        # In the weight's own layout, which spares autograd a copy.
        if for_weight and weight.is_contiguous():
            of_weight = _product(gradient.T, inputs.contiguous().T, None)
        elif for_weight:
            of_weight = _product(inputs.T, gradient.T, None).T
        return (
            _product(gradient, weight.T, None) if for_inputs else None,
            of_weight,
            gradient.sum(0) if for_bias else None,
        )


class _Linear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        return linear(inputs, self.weight, self.bias)


class _Conv1D(Conv1D):
    def forward(self, inputs: Tensor) -> Tensor:
        return linear(inputs, self.weight.T, self.bias)


_FAST: dict[type, type] = {nn.Linear: _Linear, Conv1D: _Conv1D}
