"""The one shape that every kind of input is read into."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

from tenor.data.columns import Role, plain_name
from tenor.runtime.errors import TenorError, shortened

# Where the row stands, in words for a message, and its value in each column.
Row = tuple[str, Mapping[str, Any]]

_ROWS_FOR_COLUMNS = 1000


@dataclass(frozen=True)
class Table:
    """Rows that can be read once. `class_names` spells out the columns that store a class as its number."""

    source: str
    columns: list[str]
    rows: Iterator[Row]
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)


def is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def text_lines(path: Path) -> Iterator[str]:
    """Lines with their endings as they are. Unlike `str.splitlines`, this breaks at no other character."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            for line in file:
                if "\0" in line:
                    raise UnicodeError
                yield line
    except UnicodeError:
        raise TenorError(
            f"{path} is not UTF-8 text, or holds a NUL byte. Save it as UTF-8 (in Excel, 'CSV UTF-8')."
        ) from None
    except OSError as error:
        raise TenorError(f"Cannot read {path}: {error.strerror}.") from error


def from_records(source: str, records: Iterable[tuple[str, Any]], roles: Sequence[Role]) -> Table:
    """A table of dicts, whose keys may differ in case from row to row. A bare string is a value in the first role."""
    spellings: dict[str, str] = {}

    def rows() -> Iterator[Row]:
        for place, record in records:
            if isinstance(record, str) or record is None:
                record = {roles[0].chosen or roles[0].name: record}
            if not isinstance(record, Mapping):
                raise TenorError(
                    f'{source}, {place}: expected an object such as {{"{roles[0].name}": ...}}, '
                    f"not {shortened(repr(record))}."
                )
            row: dict[str, Any] = {}
            for key, value in record.items():
                usual = spellings.setdefault(plain_name(str(key)), str(key))
                row[str(key) if usual in record else usual] = value
            yield place, row

    remaining = rows()
    opening = list(islice(remaining, _ROWS_FOR_COLUMNS))
    if not opening:
        raise TenorError(f"{source} is empty.")
    return Table(source, list(dict.fromkeys(key for _, row in opening for key in row)), chain(opening, remaining))


def numbered(records: Iterable[Any], unit: str = "row") -> Iterator[tuple[str, Any]]:
    return ((f"{unit} {number}", record) for number, record in enumerate(records, start=1))


def from_mapping(source: str, mapping: Mapping[Any, Any], roles: Sequence[Role]) -> Table:
    """A dict of columns, a dict from each label to its texts, a dict around a list of rows, or one row."""
    lists = {key: _as_list(value) for key, value in mapping.items()}
    if any(map(roles[0].matches, mapping)) and all(value is not None for value in lists.values()):
        columns = [value or [] for value in lists.values()]
        # "review" may as well be a label. Columns are alike in length, and name every role that is needed.
        if len(set(map(len, columns))) == 1 and all(any(map(role.matches, mapping)) for role in roles[:2]):
            rows = (dict(zip(mapping, values, strict=True)) for values in zip(*columns, strict=True))
            return from_records(source, numbered(rows), roles)
    wrapped = [value for value in mapping.values() if isinstance(value, list) and value and isinstance(value[0], dict)]
    if len(wrapped) == 1 and not any(map(roles[0].matches, mapping)):
        return from_records(source, numbered(wrapped[0]), roles)
    if mapping and all(value is not None for value in lists.values()):
        if empty := [label for label, texts in lists.items() if not texts]:
            raise TenorError(f"{source} has no texts for {shortened(empty[0])!r}. Add some, or remove that label.")
        labelled = (
            (f"{shortened(label)!r}, {place}", {**(text if isinstance(text, dict) else {"text": text}), "label": label})
            for label, texts in lists.items()
            for place, text in numbered(texts or [], "item")
        )
        return from_records(source, labelled, roles)
    return from_records(source, numbered([mapping] if mapping else []), roles)


def _as_list(value: object) -> list[Any] | None:
    # pandas writes a column to JSON as an object from each row's number to its value.
    if isinstance(value, Mapping):
        return list(value.values())
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes) else None
