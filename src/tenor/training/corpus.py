"""Choosing the passages of an unlabelled corpus that fit a budget, in one pass over it."""

import hashlib
import heapq
import re
from collections.abc import Callable, Iterable, Iterator

from tenor.control.manifest import CorpusSummary
from tenor.data.examples import Example
from tenor.models.encoding import Encoded
from tenor.runtime.logging import logger

# A little under English's average, so that few passages are cut.
_CHARACTERS_A_TOKEN = 3.5


def passages(text: str, most: int) -> list[str]:
    """The whole text, in pieces of at most `most` characters that end with a sentence, or else a word, if they can."""
    rest = max(0, most - 1)
    pattern = rf"\S.{{0,{rest}}}\Z|\S.{{0,{rest}}}(?<=[.!?])(?=\s)|\S.{{0,{rest}}}(?<=\S)(?=\s)|\S{{1,{most}}}"
    return re.findall(pattern, text, re.DOTALL)


def passage_rank(text: str, seed: int) -> int:
    return int.from_bytes(hashlib.blake2b(f"{seed} {text}".encode(errors="replace"), digest_size=8).digest())


def select_corpus(
    examples: Iterable[Example],
    encode: Callable[[Example], Encoded],
    max_length: int,
    budget: float,
    seed: int,
    leave_out: Iterable[Encoded] = (),
) -> list[Encoded]:
    """A random sample of about `budget` tokens, with no passage twice, and none that is in `leave_out`.

    Each passage is ranked by a hash of its text, and the best ranks are kept. So the order and division of the files
    do not matter, and most of a huge corpus is never tokenized.
    """
    taken = {hash(tuple(text.text)) for text in leave_out}
    kept: list[tuple[int, int, Encoded]] = []
    read = tokens = repeats = 0
    for read, passage in enumerate(_split(examples, int(_CHARACTERS_A_TOKEN * max_length)), start=1):
        rank = passage_rank(passage.text, seed)
        if tokens >= budget and rank < kept[0][0]:
            continue
        encoded = encode(passage)
        if not encoded.text or (key := hash(tuple(encoded.text))) in taken:
            repeats += 1
            continue
        taken.add(key)
        heapq.heappush(kept, (rank, read, encoded))
        tokens += len(encoded.text)
        while tokens - len(kept[0][2].text) >= budget:
            tokens -= len(heapq.heappop(kept)[2].text)
    corpus = [encoded for _, _, encoded in sorted(kept, reverse=True)]
    if len(corpus) + repeats < read:
        logger.info(
            f"Sampled {summarise(corpus)} from the corpus's {read:,} passages, to fit a budget of {budget:,} tokens."
        )
    else:
        logger.info(
            f"Read a corpus of {summarise(corpus)}" + f", and {repeats:,} that were not new" * bool(repeats) + "."
        )
    if cut := sum(text.was_cut for text in corpus):
        logger.info(f"Cut {cut:,} of the passages to {max_length} tokens (option max_length).")
    return corpus


def summarise(corpus: Iterable[Encoded]) -> CorpusSummary:
    lengths = [len(text.text) for text in corpus]
    return CorpusSummary(passages=len(lengths), tokens=sum(lengths))


def _split(examples: Iterable[Example], most: int) -> Iterator[Example]:
    return (Example(piece, example.prompt) for example in examples for piece in passages(example.text, most))
