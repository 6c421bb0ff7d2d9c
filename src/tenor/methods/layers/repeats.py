"""Finding the tokens that would repeat a text. A student's constant shift tends to loop, so teachers lower these."""

import torch
from torch import Tensor

# A token is lowered by this much for each length of run that it would repeat, up to this one.
_REPEAT_NATS, _LONGEST_RUN = 2.0, 4


def repeat_penalty(reply: Tensor, tokens: Tensor, shortest: int = 2) -> Tensor:
    """The nats to take from each of `tokens` [places, k], at its place in `reply`."""
    return _REPEAT_NATS * torch.stack(
        [continues_run(reply, tokens, length) for length in range(shortest, _LONGEST_RUN + 1)]
    ).sum(0)


def continues_run(reply: Tensor, tokens: Tensor, length: int, source: Tensor | None = None) -> Tensor:
    """Whether each of `tokens` [places, k], at its place in `reply`, would end a run of `length` found in `source`.

    By default, the source is the reply before that place.
    """
    text = reply.tolist()
    known = text if source is None else source.tolist()
    endings: dict[tuple[int, ...], list[tuple[int, int]]] = {}
    for end in range(length - 1, len(known)):
        endings.setdefault(tuple(known[end - length + 1 : end]), []).append((end, known[end]))
    found = torch.zeros_like(tokens, dtype=torch.bool)
    for place in range(length - 1, len(text)):
        followers = endings.get(tuple(text[place - length + 1 : place]), [])
        if earlier := [token for end, token in followers if source is not None or end < place]:
            found[place] = torch.isin(tokens[place], torch.tensor(earlier))
    return found
