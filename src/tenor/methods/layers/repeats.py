"""Finding the tokens that would repeat a text. A student's constant shift tends to loop, so teachers lower these."""

import torch
from torch import Tensor

# A token is lowered by this much for each length of run that it would repeat, up to this one.
_REPEAT_NATS, _LONGEST_RUN = 2.0, 4


def repeat_penalty(reply: Tensor, tokens: Tensor) -> Tensor:
    """The nats to take from each of `tokens` [places, k], at its place in `reply`."""
    runs = [continues_run(reply, tokens, length) for length in range(2, _LONGEST_RUN + 1)]
    return _REPEAT_NATS * torch.stack(runs).sum(0)


def continues_run(reply: Tensor, tokens: Tensor, length: int) -> Tensor:
    """Whether each of `tokens` [places, k], at its place in `reply`, would end a run of `length` found before it."""
    text, followers = reply.tolist(), dict[tuple[int, ...], list[int]]()
    found = torch.zeros_like(tokens, dtype=torch.bool)
    for place in range(length - 1, len(text)):
        if earlier := followers.setdefault(tuple(text[place - length + 1 : place]), []):
            found[place] = torch.isin(tokens[place], torch.tensor(earlier))
        earlier.append(text[place])
    return found
