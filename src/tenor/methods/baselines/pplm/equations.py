"""The equations of PPLM (Dathathri et al. 2020)."""

from torch import Tensor
from torch.linalg import vector_norm

_NO_GRADIENT = 1e-12


def descent_step(gradient: Tensor, step_size: Tensor) -> Tensor:
    """−α·∇/‖∇‖, for one layer's keys or values [rows, heads, positions, width] and α [rows]."""
    norm = vector_norm(gradient, dim=(1, 2, 3), keepdim=True)
    return -step_size[:, None, None, None] * gradient / (norm + _NO_GRADIENT)


def bag_log_probability(log_probs: Tensor, bag: Tensor) -> Tensor:
    """log Σ p(w) [rows] over the tokens in `bag`, from `log_probs` [rows, vocabulary]."""
    return log_probs[:, bag].logsumexp(1)


def divergence(perturbed: Tensor, unperturbed: Tensor) -> Tensor:
    """KL(p̃ ‖ p) [rows], from log-probabilities [rows, vocabulary]."""
    return (perturbed.exp() * (perturbed - unperturbed)).sum(1)


def fusion_shift(perturbed: Tensor, unperturbed: Tensor, weight: float) -> Tensor:
    """What log p gains in the geometric mean p̃^γ · p^(1 − γ)."""
    return weight * (perturbed - unperturbed)
