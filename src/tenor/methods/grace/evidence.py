"""What a retrieval says of a token, in words (Appendix C)."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from tenor.methods.grace.retrieval import Query, Retrieval

_WORDS = 10
_WORDS_WITH_SOURCES = 2


def evidence(
    retrieval: Retrieval, query: Query, token: int, tokenizer: PreTrainedTokenizerBase
) -> dict[str, list[Any]]:
    """N-BOW, P-BOW, the two ends of ΔP, and the passage that does most for the chosen token and for each end."""
    by_repository = [
        (owner.repository, items) for owner, items in zip(retrieval.retrievers, retrieval.items, strict=True)
    ]
    members = [(repository, item) for repository, items in by_repository for item in items.tolist()]
    next_tokens = torch.cat([repository.next_tokens[items] for repository, items in by_repository])
    difference = retrieval.difference(query)
    raised, lowered = _highest(difference), [(word, -value) for word, value in _highest(-difference)]

    def in_words(pairs: Sequence[tuple[int, float]]) -> list[list[Any]]:
        return [[tokenizer.decode([word]), value] for word, value in pairs]

    def sources(words: Sequence[int], weights: Tensor, effect: str) -> list[dict[str, str]]:
        found = []
        for word in words:
            support = retrieval.support(word) * weights
            if support.any():
                # A passage that really goes on with the word shows more than one that only might have.
                repository, item = members[int((support + (support > 0) * (next_tokens == word)).argmax())]
                before, after = tokenizer.batch_decode(repository.text_around(item), skip_special_tokens=True)
                found.append({"word": tokenizer.decode([word]), "effect": effect, "before": before, "after": after})
        return found

    of_chosen = (retrieval.wanted, "raises") if difference[token] > 0 else (retrieval.unwanted, "lowers")
    most_raised, most_lowered = (
        [word for word, _ in pairs[:_WORDS_WITH_SOURCES] if word != token] for pairs in (raised, lowered)
    )
    return {
        "next_words": in_words(Counter(next_tokens[retrieval.wanted > 0].tolist()).most_common(_WORDS)),
        "likeliest": in_words(_highest(retrieval.positive(query))),
        "raised": in_words(raised),
        "lowered": in_words(lowered),
        "sources": sources([token], *of_chosen)
        + sources(most_raised, retrieval.wanted, "raises")
        + sources(most_lowered, retrieval.unwanted, "lowers"),
    }


def _highest(values: Tensor) -> list[tuple[int, float]]:
    top = values.topk(min(_WORDS, len(values)))
    return [(word, value) for word, value in zip(top.indices.tolist(), top.values.tolist(), strict=True) if value > 0]
