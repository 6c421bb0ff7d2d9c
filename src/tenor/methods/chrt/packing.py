"""Packing: joining short texts into longer sequences, so that the guiders see what follows the end of a sentence."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from statistics import fmean

from tenor.data.examples import Example
from tenor.models.encoding import Encoded

PACKED_TOKENS = 64
_SECOND_SENTENCE = re.compile(r"[.!?]\s")
_MIN_SHARE_OF_LONE_SENTENCES = 0.75
_MIN_LENGTH_RATIO = 1.25


def needs_packing(rows: Mapping[str, Sequence[Example]]) -> bool:
    """True for lone sentences whose length depends on the label.

    Such a steer moves where sentences end, so it must have seen what follows one. Any other is stronger unpacked.
    """
    lengths = [fmean(len(row.text) for row in label_rows) for label_rows in rows.values()]
    lone = fmean(not _SECOND_SENTENCE.search(row.text) for label_rows in rows.values() for row in label_rows)
    return lone >= _MIN_SHARE_OF_LONE_SENTENCES and max(lengths) >= _MIN_LENGTH_RATIO * min(lengths)


def pack(rows: Iterable[Example], encode: Callable[[Example], Encoded], tokens: int) -> Iterator[tuple[Encoded, int]]:
    """Sequences of about `tokens` tokens, each with the number of rows in it.

    Joining never causes a cut. A reply to a prompt stays by itself.
    """
    texts: list[str] = []
    sequence = None
    for row in rows:
        alone = encode(row)
        if not alone.text:
            continue
        if row.prompt:
            yield alone, 1
            continue
        if sequence is not None and len(sequence.text) < tokens:
            longer = encode(Example(" ".join([*texts, row.text])))
            if not longer.was_cut:
                texts, sequence = [*texts, row.text], longer
                continue
        if sequence is not None:
            yield sequence, len(texts)
        texts, sequence = [row.text], alone
    if sequence is not None:
        yield sequence, len(texts)
