"""GRACE's equations (Wen et al. 2023, Section 3), as pure functions of tensors."""

import torch
from torch import Tensor

from tenor.interventions.protocols import RULED_OUT

# At 1 the model would have no say at all.
MAX_LAMBDA = 0.95
# The mean state of a set this small is half trusted. That of one or two items is mostly their own next word.
HALF_TRUSTED_ITEMS = 10


def confident_labels(attributes: Tensor, threshold: float) -> Tensor:
    """Section 3.2.2: whether the cosine of vᶜ [items, labels] to each label's one-hot vector exceeds p."""
    return torch.nn.functional.normalize(attributes.float(), dim=1) > threshold


def attribute_sets(confident: Tensor, strengths: Tensor) -> tuple[Tensor, Tensor]:
    """Section 3.2.2: each item's weight [items] in N⁺ and in N⁻, which is 0 outside them.

    N⁺ unites the sets of the labels with `strengths` [labels], weighted by those. N⁻ unites the other labels' sets.
    """
    return (confident * strengths).amax(1), (confident & (strengths == 0)).any(1).float()


def mean_distribution(tokens: Tensor, probabilities: Tensor, weights: Tensor, vocabulary: int) -> Tensor:
    """Section 3.3.1: P_kNN [vocabulary], the mean of the items' next-token distributions. Zeros for an empty set.

    Each item gives its `probabilities` [items, k] to its `tokens` [items, k], and has one of the `weights` [items].
    """
    members = weights.nonzero()[:, 0]
    shares = probabilities[members] * (weights[members] / weights.sum())[:, None]
    # The model's vocabulary may have been cut since the items were stored.
    return tokens[members].flatten().bincount(shares.flatten(), minlength=vocabulary)[:vocabulary].float()


def shrunk_shares(weights: Tensor) -> Tensor:
    """Each item's share [items] of a set's mean. They add up to nearly 1 for a large set, and less for a small one."""
    weights = weights / weights.max().clamp(min=1e-12)
    return weights / (weights.sum() + HALF_TRUSTED_ITEMS)


def scheduled_lambda(step: int, start: float, end: float, steps: int) -> float:
    """Section 3.3.2: λ(i), which falls from λ₀ to λ_min over I steps."""
    return start + (end - start) * min(step, steps) / steps


def fusion_shift(log_probs: Tensor, difference: Tensor, weight: float) -> Tensor:
    """Equation 2 as a shift [vocabulary] of log P_LM: log(λ·ΔP + (1 − λ)·P_LM) − log P_LM.

    A score at or below 0 rules its token out. If that leaves none, the shift is 0.
    """
    fused = weight * difference + (1 - weight) * log_probs.exp()
    shift = (fused.clamp(min=0).log() - log_probs).nan_to_num(RULED_OUT, RULED_OUT, RULED_OUT)
    return shift * (fused > 0).any()


def target_log_probability(logits: Tensor, strengths: Tensor) -> Tensor:
    """Section 3.4: log P(c | X) [...] from the discriminator's `logits` [..., labels], where c is any wanted label."""
    return logits.log_softmax(-1).masked_fill(strengths.to(logits.device) == 0, -torch.inf).logsumexp(-1)


def target_gradient(logits: Tensor, strengths: Tensor, weight: Tensor) -> Tensor:
    """The gradient [hidden_size] of log P(c | X) by the input of a classifier of `weight` [labels, hidden_size]."""
    return (logits.masked_fill(strengths == 0, -torch.inf).softmax(0) - logits.softmax(0)) @ weight


def descend(weight: Tensor, gradient: Tensor, rate: float) -> Tensor:
    """Section 3.4: Θ − ΔΘ, written over `gradient`. Adam's first step is its rate times the gradient's sign."""
    return torch.add(weight, gradient.sign_(), alpha=-rate, out=gradient)
