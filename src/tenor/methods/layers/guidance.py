"""What a description's teacher asks for at each token: the base model's choice, with the marks of the voice raised."""

import torch
from torch import Tensor
from torch.nn.functional import softshrink

from tenor.methods.layers.repeats import continues_run, repeat_penalty
from tenor.methods.layers.targets import Targets, bucket_tokens, in_buckets, likeliest_under_either

# A description moves a few tokens far, which is its voice, and all the others a little, which costs the answer its
# facts. So only what it moves a token by past this many nats counts.
MARKED_NATS = 1.0
# Guidance adds at most this, and only to a token that is within this of the prompted model's likeliest.
MAX_RISE, PLAUSIBLE_NATS = 3.0, 4.0
# Guidance gives way as the reply's marks add up to this, down to this share. Held constant, it leaves some replies
# plain and fills the others with the voice's words.
_ENOUGH_EVIDENCE, MIN_SHARE = 14.0, 0.15
# A token is never raised to repeat this many of the reply's, or to quote this many of the description's.
_REPEATED_RUN, _QUOTED_RUN = 2, 3


def guided_targets(
    reply: Tensor,
    prompted: Tensor,
    contrast: Tensor,
    base: Tensor,
    guidance: float,
    description: Tensor,
    voiced: Tensor,
    ends: Tensor,
) -> Targets:
    """What should have come at each token of `reply` [tokens]. The three readings are [tokens, vocabulary].

    Args:
        prompted: The log-probabilities before each token, with the description as the system prompt.
        contrast: The same without it, or with its opposite.
        base: The same for the model to be steered, with no description.
        description: The description's tokens.
        voiced: Whether each token [tokens] may have the voice. The others stay the base model's.
        ends: The tokens that end a reply. Raised, they would make every reply as short as the teacher's examples.
    """
    log_odds = (prompted - contrast).gather(1, reply.to(prompted.device)[:, None])[:, 0].cpu()
    candidates = likeliest_under_either(prompted, base)
    prompted, contrast, base = (in_buckets(each, candidates).cpu() for each in (prompted, contrast, base))
    tokens = bucket_tokens(candidates.cpu())

    marks = softshrink(prompted - contrast, MARKED_NATS)
    rise = ((guidance - 1) * share_of_guidance(log_odds)[:, None] * marks).clamp(max=MAX_RISE)
    is_plausible = (prompted > prompted.amax(1, keepdim=True) - PLAUSIBLE_NATS) & (tokens >= 0)
    shift = marks + torch.where(is_plausible, rise, rise.clamp(max=0))
    is_copy = continues_run(reply, tokens, _REPEATED_RUN) | continues_run(reply, tokens, _QUOTED_RUN, description)
    shift = torch.where(is_copy | torch.isin(tokens, ends), shift.clamp(max=0), shift)
    # A reply must be free to name its subject again, so a repeated pair is only not raised.
    shift -= repeat_penalty(reply, tokens, shortest=_REPEATED_RUN + 1)
    return Targets(candidates.cpu(), base, torch.where(voiced[:, None], (base + shift).log_softmax(1) - base, 0))


def share_of_guidance(log_odds: Tensor) -> Tensor:
    """Before each token [tokens], from each token's `log_odds` of having been written under the description."""
    marks = (log_odds - MARKED_NATS).clamp(min=0)
    return (1 - (marks.cumsum(0) - marks) / _ENOUGH_EVIDENCE).clamp(min=MIN_SHARE)
