"""How a description's effect on the next token is amplified, without making a reply loop or leave its subject."""

import torch
from torch import Tensor

from tenor.methods.layers.repeats import continues_run, is_recent, repeat_penalty
from tenor.methods.layers.targets import Targets, bucket_tokens, in_buckets, likeliest_under_either

# A description moves later tokens far less than the first. So the guidance starts at half, and rises at this pace.
_RISE_HALF_LIFE = 8
# A written token is evidence of the voice by the nats, past these, by which the description made it likelier.
_MARKED_NATS, _EVIDENCE_HALF_LIFE = 1.5, 128
# The guidance gives way as the evidence nears this many nats, down to this share of itself.
_ENOUGH_EVIDENCE, MIN_SHARE = 14.0, 0.12
# Only a token within this many nats of the prompted model's likeliest is raised further than the description raised it.
_PLAUSIBLE_NATS = 4.0
# The most that a token is raised by. The limit starts higher, since the first few tokens set the voice.
_MAX_RISE, _OPENING_RISE, _OPENING_HALF_LIFE = 2.5, 24.0, 1.5
# A token that would quote this many of the description's in a row is never raised.
_QUOTED_RUN = 3
# A token of the request's subject is raised by this much, unless it is among this many last tokens.
_SUBJECT_NATS, _SUBJECT_GAP = 2.0, 16


def guided_targets(
    reply: Tensor,
    prompted: Tensor,
    plain: Tensor,
    base: Tensor,
    guidance: float,
    subject: Tensor,
    description: Tensor,
    asides: Tensor,
) -> Targets:
    """What should have come at each token of `reply` [tokens].

    Args:
        prompted: The writer's log-probabilities [tokens, vocabulary] before each token, with the description.
        plain: The same without it.
        base: The same for the model to be steered, which is usually the writer.
        subject: The tokens of the request's subject.
        description: The description's tokens.
        asides: The tokens that open a stage direction or a quotation.
    """
    written = reply.to(prompted.device)[:, None]
    log_odds = (prompted.gather(1, written) - plain.gather(1, written))[:, 0].cpu()
    candidates = likeliest_under_either(prompted, base)
    prompted, plain, base = (in_buckets(each, candidates).cpu() for each in (prompted, plain, base))
    tokens = bucket_tokens(candidates.cpu())

    shift = _amplified(prompted, plain, base, guidance_along(log_odds, guidance))
    # A plain assistant hardly ever opens with these, so their contrast is huge. Amplified, they would turn every
    # persona into a script: "(sighing) Well…".
    shift = torch.where(torch.isin(tokens, asides), torch.minimum(shift, prompted - plain), shift)
    is_subject = torch.isin(tokens, subject)
    shift += _SUBJECT_NATS * (is_subject & ~is_recent(reply, tokens, _SUBJECT_GAP))
    penalty = repeat_penalty(reply, tokens, is_subject)
    is_copied = (penalty > 0) | continues_run(reply, tokens, _QUOTED_RUN, description)
    shift = torch.where(is_copied, shift.clamp(max=0), shift) - penalty
    return Targets(candidates.cpu(), base, (base + shift).log_softmax(1) - base)


def _amplified(prompted: Tensor, plain: Tensor, base: Tensor, guidance: Tensor) -> Tensor:
    """The description's effect on each bucket [tokens, buckets], times the `guidance` [tokens], within limits."""
    contrast = prompted - plain
    # Where both models are sure of one token, that is content and not voice.
    doubt = 1 - (prompted + base)[:, :-1].amax(1, keepdim=True).exp()
    shift = doubt * guidance[:, None] * contrast
    is_plausible = prompted > prompted.amax(1, keepdim=True) - _PLAUSIBLE_NATS
    is_plausible[:, -1] = False
    shift = torch.where(is_plausible, shift, torch.minimum(shift, contrast))
    ceiling = _MAX_RISE + _OPENING_RISE * 0.5 ** (torch.arange(len(shift)) / _OPENING_HALF_LIFE)
    return torch.minimum(shift, ceiling[:, None])


def guidance_along(log_odds: Tensor, most: float) -> Tensor:
    """The guidance before each token [tokens], from each token's `log_odds` of having been written under the prompt.

    It gives way once the reply has the voice, and returns when that is lost. A constant one would compound.
    """
    places = torch.arange(len(log_odds))
    age = places[:, None] - places
    weights = torch.where(age > 0, 0.5 ** (age.clamp(min=0) / _EVIDENCE_HALF_LIFE), 0)
    evidence = weights @ (log_odds - _MARKED_NATS).clamp(min=0)
    rise = 1 - 0.5 ** (1 + places / _RISE_HALF_LIFE)
    return most * rise * (1 - evidence / _ENOUGH_EVIDENCE).clamp(min=MIN_SHARE)
