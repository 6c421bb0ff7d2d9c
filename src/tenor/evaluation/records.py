"""Generated text to measure, whatever made it."""

import json
import os
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from tenor.data.columns import PROMPT_NAMES, RESPONSE_NAMES, Role
from tenor.data.samples import Prompt, Sample
from tenor.data.sources import open_tables
from tenor.data.table import from_records, numbered
from tenor.data.values import answers_in, as_prompt, as_text
from tenor.runtime.errors import TenorError

_TEXT = Role("text", (*RESPONSE_NAMES, "generation", "generated text"), has_flag=False)
_PROMPT = Role("prompt", PROMPT_NAMES, has_flag=False)


@dataclass(frozen=True, slots=True)
class Record:
    """A continuation. `group` numbers its prompt, from 0 in order of first appearance."""

    prompt: Prompt
    text: str
    group: int
    # A right text holds one of these.
    answers: tuple[str, ...] = ()

    @property
    def is_empty(self) -> bool:
        return not self.text.strip()


def read_records(samples: Any, encoding: str | None = None) -> list[Record]:
    """From samples, dicts, a DataFrame, a Dataset or a file. Prompts are the same if their text and index are."""
    if isinstance(samples, Sample | Mapping):
        samples = [samples]
    if isinstance(samples, str | os.PathLike) or hasattr(samples, "itertuples") or not isinstance(samples, Iterable):
        tables = open_tables(samples, [_TEXT, _PROMPT], encoding)
    else:
        rows = (vars(sample) if isinstance(sample, Sample) else sample for sample in samples)
        tables = iter([from_records("the list of samples", numbered(rows), [_TEXT, _PROMPT])])
    groups: dict[Hashable, int] = {}
    records = []
    for table in tables:
        text_column, prompt_column = (role.require(table.columns, table.source) for role in (_TEXT, _PROMPT))
        for place, row in table.rows:
            where, text = f"{table.source}, {place}", row.get(text_column)
            if isinstance(text, list | dict):
                raise TenorError(f"{where}: {text_column!r} is not text. Put one sample in each row.")
            prompt = as_prompt(row.get(prompt_column), where)
            group = groups.setdefault((json.dumps(prompt), as_text(row.get("prompt_index"))), len(groups))
            records.append(Record(prompt, as_text(text), group, answers_in(row, where)))
    if not records:
        raise TenorError(f"{samples if isinstance(samples, str | os.PathLike) else 'The data'} has no samples.")
    return records
