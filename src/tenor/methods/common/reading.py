"""Reading whole texts in one pass, as training and scoring do."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tenor.engine.kv_cache import (
    KeysAndValues,
    cache_argument,
    cache_from_tensors,
    cache_traits,
    prefix_inputs,
    tensors_of,
)
from tenor.engine.model_runner import reads_in_chunks, rope_switch
from tenor.models.backbone import Backbone
from tenor.models.encoding import Encoded, by_length, shared_length
from tenor.models.head import Head
from tenor.runtime.progress import progress

_TOKENS_A_PASS = 1024
# A second pass costs about as much as reading this many tokens.
_MIN_TOKENS_SAVED = 48
# Enough to tell one system prompt from another, and one first exchange from another after the same system prompt.
_SYSTEM_TOKENS, _EXCHANGE_TOKENS = 16, 64


def read_texts(backbone: Backbone, texts: Sequence[Encoded], prefix: KeysAndValues = ()) -> tuple[Tensor, Tensor]:
    """The head's input [tokens, hidden_size] before each token of each text in turn, and those tokens [tokens].

    Padding goes on the right, where a causal model never looks, and has no part in the result. A `prefix` stands in
    for the keys and values of each text's first tokens.
    """
    length = max(map(len, texts))
    if (switch := rope_switch(backbone.model)) and min(map(len, texts)) - 1 <= switch < length - 1:
        # A long text would change LongRoPE's frequencies for the short ones too.
        apart = [read_texts(backbone, [text], [each[row, None] for each in prefix]) for row, text in enumerate(texts)]
        return torch.cat([hidden for hidden, _ in apart]), torch.cat([tokens for _, tokens in apart])
    device = backbone.model.device
    tokens = torch.tensor([text.context + text.text + [0] * (length - len(text)) for text in texts], device=device)
    bounds = torch.tensor([[len(text.context), len(text)] for text in texts], device=device)
    shared = 0 if prefix else _shared_opening(backbone.model, texts)
    positions = torch.arange(shared + 1, length, device=device)
    wanted = (positions >= bounds[:, :1]) & (positions < bounds[:, 1:])
    mask = torch.ones_like(tokens[:, :-1])
    if shared:
        caching = _opening_inputs(backbone, tokens[:1, :shared], len(texts))
    else:
        caching = prefix_inputs(backbone.model, prefix, mask) if prefix else {"use_cache": False}
    hidden, _ = backbone(input_ids=tokens[:, shared:-1], attention_mask=mask, **caching)
    return hidden[wanted.to(hidden.device)], tokens[:, shared + 1 :][wanted].to(hidden.device)


def _shared_opening(model: PreTrainedModel, texts: Sequence[Encoded]) -> int:
    """How many first tokens to read once for all the texts. A chat template's can be a third of each."""
    shared = _shared_length(texts)
    is_worthwhile = shared * (len(texts) - 1) >= _MIN_TOKENS_SAVED
    return shared if is_worthwhile and reads_in_chunks(model) and cache_traits(model).is_attention_only else 0


def _shared_length(texts: Sequence[Encoded]) -> int:
    # The state after a context's last token is wanted, so that token is never shared.
    return shared_length(*(text.context[:-1] for text in texts))


def _opening_inputs(backbone: Backbone, opening: Tensor, rows: int) -> dict[str, Any]:
    """Inputs for a pass whose `rows` all follow `opening` [1, positions]. Gradients flow back through it."""
    argument, cache = cache_argument(backbone.model), cache_from_tensors(())
    backbone(input_ids=opening, use_cache=True, **{argument: cache})
    past = [states.expand(rows, -1, -1, -1) for states in tensors_of(cache)]
    return {argument: cache_from_tensors(past), "use_cache": True}


def read_prefixes(backbone: Backbone, texts: Sequence[Encoded]) -> tuple[Tensor, Tensor]:
    """The head's input [tokens, hidden_size] before each token of each text in turn, and that after each."""
    hidden, _ = read_texts(backbone, [Encoded(text.context, [*text.text, 0]) for text in texts])
    by_text = hidden.split([len(text.text) + 1 for text in texts])
    return torch.cat([states[:-1] for states in by_text]), torch.cat([states[1:] for states in by_text])


def _by_opening(texts: Sequence[Encoded], sizes: Sequence[int]) -> dict[tuple[int, ...], list[int]]:
    """Places in `texts`, under the first opening of these `sizes` that each text shares with another, or under ()."""
    openings = [[tuple(text.context[:size]) for size in sizes if len(text.context) > size] for text in texts]
    counts, groups = Counter(chain.from_iterable(openings)), dict[tuple[int, ...], list[int]]()
    for place, own in enumerate(openings):
        groups.setdefault(next((each for each in own if counts[each] > 1), ()), []).append(place)
    return groups


def similar_batches(texts: Sequence[Encoded], max_tokens: int) -> Iterator[list[int]]:
    """Places in `texts`, by length. Chats under one system prompt go together, so that it is read once for a batch."""
    for places in _by_opening(texts, [_SYSTEM_TOKENS]).values():
        for batch in by_length([len(texts[place]) for place in places], max_tokens):
            yield [places[index] for index in batch]


def cheapest_batches(texts: Sequence[Encoded]) -> Iterator[list[int]]:
    """Like `similar_batches`, but a batch also ends where its padding would cost more than another pass."""
    for places in _by_opening(texts, [_EXCHANGE_TOKENS, _SYSTEM_TOKENS]).values():
        batch, shared = list[int](), _shared_length([texts[place] for place in places])
        for place in sorted(places, key=lambda place: len(texts[place])):
            length = len(texts[place])
            padding = sum(length - len(texts[other]) for other in batch)
            is_full = (len(batch) + 1) * (length - shared) > _TOKENS_A_PASS
            if batch and (is_full or padding > shared + _MIN_TOKENS_SAVED):
                yield batch
                batch = []
            batch.append(place)
        yield batch


def batches_to_read(texts: Sequence[Encoded]) -> Iterator[list[Encoded]]:
    """Batches of similar length, shortest first. Texts that are in that order already stay in it."""
    return ([texts[index] for index in batch] for batch in by_length(list(map(len, texts)), _TOKENS_A_PASS))


@torch.no_grad()
def read_states(model: PreTrainedModel, texts: Sequence[Encoded]) -> Iterator[Tensor]:
    """The head's input [tokens, hidden_size] over all the texts, a batch at a time, in one order for any model."""
    backbone = Backbone(model)
    for batch in batches_to_read(texts):
        yield read_texts(backbone, batch)[0]


@torch.no_grad()
def read_each(model: PreTrainedModel, texts: Sequence[Encoded]) -> list[Tensor]:
    """For each text in its own order, the head's input [tokens, hidden_size] before each of its tokens."""
    backbone, states = Backbone(model), dict[int, Tensor]()
    with progress("Reading", len(texts)) as advance:
        for places in cheapest_batches(texts):
            hidden, _ = read_texts(backbone, [texts[place] for place in places])
            states.update(zip(places, hidden.split([len(texts[place].text) for place in places]), strict=True))
            advance(len(places))
    return [states[place] for place in range(len(texts))]


@torch.no_grad()
def token_log_probs(model: PreTrainedModel, texts: Sequence[Encoded]) -> list[Tensor]:
    """For each text, the log-probability [tokens] of each of its tokens, on the host."""
    head, pairs = Head(model), zip(texts, read_each(model, texts), strict=True)
    return [-head.losses(hidden, torch.tensor(text.text, device=hidden.device)).cpu() for text, hidden in pairs]
