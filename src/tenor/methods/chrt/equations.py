"""The equations of CHRT (Kumar et al. 2023). Equation 4 is `shift_hidden`, where all head shifts add."""

from torch import Tensor
from torch.linalg import vector_norm


def contrastive_loss(transformed: Tensor, positive: Tensor, negative: Tensor, margin: float) -> Tensor:
    """Equation 1: max(‖h′ − h⁺‖ − ‖h′ − h⁻‖ + δ, 0), averaged over states. Each argument is [states, hidden_size]."""
    gap = vector_norm(transformed - positive, dim=-1) - vector_norm(transformed - negative, dim=-1)
    return (gap + margin).clamp(min=0).mean()


def preservation_loss(transformed: Tensor, hidden: Tensor) -> Tensor:
    """Equation 2, as the mean squared error between h′ and h [states, hidden_size].

    The paper prints the plain L2 norm, whose optimum is the identity, which does not steer. Its code uses this.
    """
    return (transformed - hidden).square().mean()


def joint_loss(preservation: Tensor, contrastive: Tensor, weight: float) -> Tensor:
    """Equation 3: λ·Lp + (1 − λ)·Lc."""
    return weight * preservation + (1 - weight) * contrastive


def contrast_pair(guided: Tensor, label: int) -> tuple[Tensor, Tensor]:
    """h⁺ and h⁻ [states, hidden_size] from the guiders' [states, labels, hidden_size]. h⁻ is the others' mean."""
    others = [index for index in range(guided.shape[1]) if index != label]
    return guided[:, label], guided[:, others].mean(1)
