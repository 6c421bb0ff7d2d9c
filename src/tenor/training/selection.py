"""Choosing the rows to train on and to hold out, within the token budget."""

import random
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from tenor.control.manifest import DataSummary
from tenor.control.method import Method
from tenor.control.options import Options
from tenor.data.examples import Example, LabelledData
from tenor.models.encoding import Encoded
from tenor.runtime.errors import TenorError

_HELD_OUT_SHARE = 0.15
_MAX_HELD_OUT = 200


@dataclass(frozen=True)
class Selection:
    train: dict[str, list[Encoded]]
    held_out: dict[str, list[Encoded]]
    held_out_texts: set[str]
    summary: DataSummary


def select_rows(
    data: LabelledData, encode: Callable[[Example], Encoded], method: Method[Any], options: Options, seed: int
) -> Selection:
    """A random sample of each label. Only the chosen rows are tokenized, so a huge file costs no more than reading.

    No text stands on both sides, and no pair is parted, or the closing check would reward learning it by heart.
    """
    share = max(1, getattr(options, method.budget_option(options)) // len(data.by_label))
    shuffled = {label: random.Random(seed).sample(rows, len(rows)) for label, rows in data.by_label.items()}
    # Held out for every label alike, so that the check's chance level is what it says.
    identity = row_identity(data)
    fewest = min(len(set(map(identity, rows))) for rows in shuffled.values())
    wanted = min(int(fewest * _HELD_OUT_SHARE), _MAX_HELD_OUT // len(shuffled))
    held_out: dict[str, list[Example]] = {}
    held_rows, held_pairs = set[Hashable](), set[Hashable]()
    for label, rows in shuffled.items():
        # The other sides of what is held out already come first.
        in_order = sorted(rows, key=lambda row: _pair(row, identity) not in held_pairs)
        held_out[label] = _first_distinct(in_order, wanted, identity)
        held_rows |= set(map(identity, held_out[label]))
        held_pairs |= {_pair(row, identity) for row in held_out[label]} - {None}
    held_texts = {example.text for rows in held_out.values() for example in rows}
    train: dict[str, list[Encoded]] = {}
    rows_trained = 0
    for label, rows in shuffled.items():
        train[label], tokens = [], 0
        trainable = (row for row in rows if identity(row) not in held_rows and row.pair not in held_pairs)
        for encoded, joined in method.encode_rows(trainable, encode, options):
            train[label].append(encoded)
            rows_trained += joined
            if (tokens := tokens + len(encoded)) >= share:
                break
        if not train[label]:
            raise TenorError(f"Label {label!r} has no text of its own to train on. Add more, and more varied, rows.")
    held = {label: [text for text in map(encode, rows) if text.text] for label, rows in held_out.items()}
    trained = [text for texts in train.values() for text in texts]
    summary = DataSummary(
        rows_skipped=data.rows_skipped,
        rows_trained=rows_trained,
        rows_held_out=sum(map(len, held.values())),
        tokens_trained=sum(map(len, trained)),
        texts_cut=sum(text.was_cut for text in trained),
    )
    return Selection(train, held, held_texts, summary)


def row_identity(data: LabelledData) -> Callable[[Example], Hashable]:
    """What makes two rows the same. That is the text, unless the texts are a few answers such as (A) and (B)."""
    texts, prompts = (min(len(set(map(key, rows))) for rows in data.by_label.values()) for key in (_text, _prompt))
    return _prompt if prompts > 2 * texts else _text


def _text(row: Example) -> str:
    return row.text


def _prompt(row: Example) -> str:
    return str(row.prompt)


def _pair(row: Example, identity: Callable[[Example], Hashable]) -> Hashable:
    return _prompt(row) if identity is _prompt else row.pair


def _first_distinct(rows: list[Example], count: int, identity: Callable[[Example], Hashable]) -> list[Example]:
    found: dict[Hashable, Example] = {}
    for example in rows:
        if len(found) == count:
            break
        found.setdefault(identity(example), example)
    return list(found.values())
