"""Labelled rows from a judge, for those who have none: it reads a corpus, or what the model itself writes."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from itertools import cycle, islice

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tenor.data.examples import Example, LabelledData
from tenor.data.samples import Prompt
from tenor.engine.generate import generate
from tenor.judges.loading import Labeller
from tenor.methods.common.own_text import stand_in_prompts
from tenor.models.encoding import MAX_CHARACTERS_A_TOKEN, plain_tokens
from tenor.models.loading import context_length
from tenor.runtime.errors import TenorError, listed
from tenor.runtime.logging import logger
from tenor.runtime.progress import progress
from tenor.training.corpus import passage_rank, passages

# About a long sentence. A label then holds of all of a row, and not of a part that training might cut off.
_PASSAGE_CHARACTERS = 240
_SAMPLE_TOKENS = 32
_ROWS_AT_A_TIME = 128
# A label that is rarer than one text in this many gets less than its share of the token budget.
MAX_TEXT_FOR_BUDGET = 3
_MIN_ROWS = 10


def corpus_rows(corpus: Iterable[str], tokens: int, seed: int) -> Iterator[Example]:
    """Passages in random order, and no more than `tokens` could need, so that any size of corpus fits in memory."""
    pieces = (piece for text in corpus for piece in passages(text, _PASSAGE_CHARACTERS))
    return map(Example, dict.fromkeys(heapq.nsmallest(tokens, pieces, key=lambda piece: passage_rank(piece, seed))))


def sampled_rows(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, prompts: Sequence[Prompt] | None, chat: bool, seed: int
) -> Iterator[Example]:
    """The model's samples, without end: after `prompts` in turn, or else from the start of a text or a reply."""
    in_turn = cycle(prompts or stand_in_prompts(chat))
    length = min(_SAMPLE_TOKENS, (context_length(model) or 1 << 30) // 4)
    while True:
        batch, seed = list(islice(in_turn, _ROWS_AT_A_TIME)), seed + 1
        for sample in generate(
            model, tokenizer, batch, chat=chat, seed=seed, max_new_tokens=length, temperature=1.0, top_k=0, top_p=0.95
        ):
            yield Example(sample.text.strip(), sample.prompt or None)


def label_rows(
    rows: Iterator[Example], labeller: Labeller, tokenizer: PreTrainedTokenizerBase, budget: int, confidence: float
) -> LabelledData:
    """Judge rows until each label has its share of the `budget`, and keep those that the judge is confident of."""
    kept: dict[str, list[Example]] = {label: [] for label in labeller.labels}
    lacking = dict.fromkeys(kept, budget / len(kept))
    read = read_tokens = 0
    with progress("Labelling", budget) as advance:
        while max(lacking.values()) > 0 and read_tokens < MAX_TEXT_FOR_BUDGET * budget:
            if not (batch := list(islice(rows, _ROWS_AT_A_TIME))):
                break
            # An empty sample counts too, or a model that writes nothing would be asked for ever.
            read, read_tokens, batch = read + len(batch), read_tokens + len(batch), [row for row in batch if row.text]
            for row, scores in zip(batch, labeller.score([row.text for row in batch]) if batch else [], strict=True):
                tokens = len(plain_tokens(tokenizer, row.text[: _PASSAGE_CHARACTERS * MAX_CHARACTERS_A_TOKEN]))
                read_tokens += tokens
                if max(scores) >= confidence:
                    kept[label := labeller.labels[scores.index(max(scores))]].append(row)
                    advance(min(tokens, max(0, lacking[label])))
                    lacking[label] -= tokens
    return _checked(kept, read, labeller.name, confidence)


def _checked(kept: dict[str, list[Example]], read: int, judge: str, confidence: float) -> LabelledData:
    counts = ", ".join(f"{label} {len(rows):,}" for label, rows in kept.items())
    found = f"Of {read:,} texts, {judge} was at least {confidence:.0%} sure of: {counts}."
    enough = {label: rows for label, rows in sorted(kept.items()) if len(rows) >= _MIN_ROWS}
    if len(enough) < 2:
        raise TenorError(
            f"{found} Training needs {_MIN_ROWS} each of two labels. Lower --confidence, or give a corpus or "
            "--prompts where the rare label is common."
        )
    logger.info(found)
    if len(enough) < len(kept):
        logger.info(
            f"Left out {listed(label for label in kept if label not in enough)}, with fewer than {_MIN_ROWS} rows."
        )
    return LabelledData(enough, read - sum(map(len, enough.values())))
