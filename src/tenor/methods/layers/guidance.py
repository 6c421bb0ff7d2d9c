"""What a description's teacher asks for at each token: the prompted model's choice, made stronger by guidance."""

import torch
from torch import Tensor

from tenor.methods.layers.repeats import continues_run
from tenor.methods.layers.targets import Targets, bucket_tokens, in_buckets, likeliest_under_either

# Guidance raises a token by at most this, and only one that is within this of the prompted model's likeliest.
# With looser limits, replies lose their facts and talk about the voice.
MAX_RISE, PLAUSIBLE_NATS = 4.0, 5.0
# A written token is evidence of the voice by the nats, past these, by which the description made it likelier. Guidance
# gives way as the evidence nears this much, down to this share. Held constant, it leaves some replies plain and fills
# the others with the voice's words.
_MARKED_NATS, _ENOUGH_EVIDENCE, MIN_SHARE = 1.5, 10.0, 0.15
# Guidance never raises a token that would repeat this many of the reply's, or quote this many of the description's.
_REPEATED_RUN, _QUOTED_RUN = 2, 3
# A token that would repeat a run this long is lowered by this much. A constant shift tends to loop.
_LOOP_RUN, _LOOP_NATS = 4, 2.0


def guided_targets(
    reply: Tensor,
    prompted: Tensor,
    contrast: Tensor,
    base: Tensor,
    guidance: float,
    description: Tensor,
    voiced: Tensor,
) -> Targets:
    """What should have come at each token of `reply` [tokens]. The three readings are [tokens, vocabulary].

    Args:
        prompted: The log-probabilities before each token, with the description as the system prompt.
        contrast: The same without it, or with its opposite.
        base: The same for the model to be steered, with no description.
        description: The description's tokens.
        voiced: Whether each token [tokens] may have the voice. The others stay the base model's.
    """
    log_odds = (prompted - contrast).gather(1, reply.to(prompted.device)[:, None])[:, 0].cpu()
    candidates = likeliest_under_either(prompted, base)
    prompted, contrast, base = (in_buckets(each, candidates).cpu() for each in (prompted, contrast, base))
    tokens = bucket_tokens(candidates.cpu())

    rise = ((guidance - 1) * share_of_guidance(log_odds)[:, None] * (prompted - contrast)).clamp(max=MAX_RISE)
    may_rise = (prompted > prompted.amax(1, keepdim=True) - PLAUSIBLE_NATS) & (tokens >= 0)
    may_rise &= ~(continues_run(reply, tokens, _REPEATED_RUN) | continues_run(reply, tokens, _QUOTED_RUN, description))
    wanted = prompted + torch.where(may_rise, rise, rise.clamp(max=0))
    wanted -= _LOOP_NATS * continues_run(reply, tokens, _LOOP_RUN)
    return Targets(candidates.cpu(), base, torch.where(voiced[:, None], wanted.log_softmax(1) - base, 0))


def share_of_guidance(log_odds: Tensor) -> Tensor:
    """Before each token [tokens], from each token's `log_odds` of having been written under the description."""
    marks = (log_odds - _MARKED_NATS).clamp(min=0)
    return (1 - (marks.cumsum(0) - marks) / _ENOUGH_EVIDENCE).clamp(min=MIN_SHARE)
