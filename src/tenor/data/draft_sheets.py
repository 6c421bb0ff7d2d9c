"""Writing the sheet of drafts that a person or a model fills with rewrites."""

import csv
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain, count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tenor.data.rewrites import ROLES, Rewrite, has_rewrites
from tenor.data.sources import open_tables
from tenor.data.text_cells import MAX_CHARACTERS_A_CELL, escaped, text_sheet
from tenor.data.values import as_prompt, tidy
from tenor.runtime.atomic_files import check_output_file, replacing, user_path, write_json_lines
from tenor.runtime.errors import TenorError, warn

_SUFFIXES = (".csv", ".tsv", ".xlsx", ".jsonl")
_WIDTHS = {"system": 30, "messages": 45, "prompt": 45, "draft": 70, "rewrite": 70, "ended": 8}


def check_drafts_target(path: str | os.PathLike[str]) -> None:
    """Refuse a place where the sheet could not be written, or would replace someone's work."""
    check_output_file(target := drafts_path(path))
    if not target.exists() or not target.stat().st_size:
        return
    try:
        tables = [("draft" in table.columns, has_rewrites(table)) for table in open_tables(target, ROLES)]
    except TenorError:
        # A sheet that was saved in another encoding may be full of rewrites.
        tables = []
    if any(is_filled for _, is_filled in tables):
        raise TenorError(f"{target} already holds rewrites, and writing it would lose them. Name another file.")
    if not any(is_sheet for is_sheet, _ in tables):
        raise TenorError(f"{target} exists, and does not read as a sheet of drafts. Name another file, or remove it.")


def write_drafts(rows: Sequence[Rewrite], path: str | os.PathLike[str]) -> None:
    """In the format that the suffix names. It replaces any file there, so see `check_drafts_target`."""
    suffix = (target := drafts_path(path)).suffix.lower()
    records = [_record(row, is_typed=suffix in (".xlsx", ".jsonl")) for row in rows]
    if suffix == ".jsonl":
        write_json_lines(target, records)
        return
    columns = [name for name in _WIDTHS if name in ("draft", "rewrite") or any(name in each for each in records)]
    grid = [[_cell(record.get(name, "")) for name in columns] for record in records]
    with replacing(target) as staged:
        if suffix == ".xlsx":
            fitting = [cells for cells in grid if max(map(len, cells)) <= MAX_CHARACTERS_A_CELL]
            with text_sheet(staged, "Drafts", {name: _WIDTHS[name] for name in columns}, fitting):
                if left_out := len(grid) - len(fitting):
                    warn(f"Left out {left_out:,} rows that are too long for Excel's cells. A .jsonl file holds any.")
            return
        # Without the byte-order mark, Excel reads the file in the system's own code page.
        with staged.open("w", encoding="utf-8-sig", newline="") as file:
            writer = csv.writer(file, delimiter="," if suffix == ".csv" else "\t", quoting=csv.QUOTE_ALL)
            writer.writerows([columns, *grid])


def write_drafts_apart(rows: Sequence[Rewrite], path: Path) -> Path:
    """At `path`, or under a numbered name if another file is there, which the user may have corrected by hand."""
    with TemporaryDirectory() as scratch:
        write_drafts(rows, written := Path(scratch) / path.name)
        content = written.read_bytes()
    names = chain([path], (path.with_stem(f"{path.stem}-{number}") for number in count(2)))
    target = next(name for name in names if not name.exists() or name.read_bytes() == content)
    with replacing(target) as staged:
        staged.write_bytes(content)
    return target


def drafts_path(path: str | os.PathLike[str]) -> Path:
    if (target := user_path(path)).suffix.lower() not in _SUFFIXES:
        raise TenorError(f"Cannot tell what kind of file to write at {target}. End it in {', '.join(_SUFFIXES)}.")
    return target


def _record(row: Rewrite, is_typed: bool) -> dict[str, Any]:
    record = _request(row) | {"draft": row.draft, "rewrite": row.rewrite, "ended": row.ended}
    return {name: escaped(cell, is_typed=is_typed) if isinstance(cell, str) else cell for name, cell in record.items()}


def _request(row: Rewrite) -> dict[str, Any]:
    """Plain cells, where they read back as the same chat."""
    texts = [turn["content"] for turn in row.messages]
    if [turn["role"] for turn in row.messages] in (["user"], ["system", "user"]):
        with suppress(TenorError):
            if all(text and as_prompt(text, "") == text == tidy(text) for text in texts):
                return dict(zip(("system", "prompt")[-len(texts) :], texts, strict=True))
    return {"messages": row.messages}


def _cell(value: object) -> str:
    if isinstance(value, bool):
        # A spreadsheet program translates TRUE and FALSE into its own language.
        return "yes" if value else "no"
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text.encode(errors="replace").decode()
