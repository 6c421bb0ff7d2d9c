"""Setting what strength 1 means, by how far it moves the next token's distribution."""

import torch
from torch import Tensor

from tenor.core.model.head import Head

# In nats. Chosen on sentiment: it turns most texts, and with the guard it keeps the base model's perplexity.
USUAL_DIVERGENCE = 0.54
# The divergence is measured at this many places in the training text, over the base model's likeliest tokens.
PLACES, _LIKELIEST_TOKENS = 2048, 200
# A shift that would need more than this has learned nothing, and scaling it would only amplify noise.
LARGEST_SCALE = 100.0
_WIDEST_SPREAD = 1.75


def likeliest(head: Head, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """The highest logits [places, tokens] after `hidden` [places, width], and their tokens."""
    found = [head(part).topk(min(_LIKELIEST_TOKENS, head.vocabulary)) for part in hidden.split(128)]
    return torch.cat([top.values for top in found]), torch.cat([top.indices for top in found])


def scale_for_divergence(logits: Tensor, shift: Tensor, nats: float) -> float:
    """The s at which KL(softmax(logits + s·shift) ‖ softmax(logits)) averages `nats`.

    `logits` is [places, tokens], and `shift` is that or [labels, places, tokens].
    """
    base = logits.log_softmax(-1)
    low, high = 0.0, LARGEST_SCALE
    for _ in range(24):
        middle = (low + high) / 2
        steered = (logits + middle * shift).log_softmax(-1)
        divergence = (steered.exp() * (steered - base)).sum(-1).mean()
        low, high = (middle, high) if divergence < nats else (low, middle)
    return high


def label_scales(needed: list[float]) -> tuple[list[float], list[bool]]:
    """Each label's scale, from the one `needed` to reach the divergence, and whether it is left gentle instead.

    A label that is mostly the absence of another, as nontoxic is, works by lowering tokens that were unlikely already.
    That barely moves the distribution, and scaling it until it does amplifies only the subject matter of its texts.
    Left gentle, it promotes no odd token, and a guard would cost it variety for nothing.
    """
    gentle = [scale > _WIDEST_SPREAD * min(needed) for scale in needed]
    return [min(needed) if spared else scale for scale, spared in zip(needed, gentle, strict=True)], gentle
