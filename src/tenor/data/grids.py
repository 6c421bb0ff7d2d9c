"""Files of rows and cells: delimited text and spreadsheets. Finds the separator and the header."""

import csv
import re
import warnings
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain, islice
from typing import Any

from tenor.data.columns import Role, count_required_roles
from tenor.data.files import MAX_CELL, DataFile, too_long
from tenor.data.sheets import Sheet, SparseRow, open_sheets
from tenor.data.table import SPLITS, Row, Table, is_blank
from tenor.runtime.errors import TenorError, first_line, listed, shortened, warn
from tenor.runtime.logging import logger

NumberedCells = tuple[int, Sequence[Any]]

_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\x1f"
_ROWS_BEFORE_HEADER, _LINES_A_TRIAL = 50, 10_000


def read_delimited(file: DataFile, roles: Sequence[Role]) -> Table:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL))
    separators = "\t" + _SEPARATORS if file.kind == ".tsv" else _SEPARATORS
    scores = {candidate: _header(_opening(file, candidate), roles)[0] for candidate in separators}
    separator = max(scores, key=scores.__getitem__)
    if scores[separator] == (1, 1) == _header(_opening(file, _NO_SEPARATOR), roles)[0]:
        # Under a header of one name, a comma is only a comma.
        separator = _NO_SEPARATOR
    quoted = separator != "\t" or _tabs_are_quoted(file)
    return _table(str(file), _cells(file, separator, quoted), roles, separator)


def read_workbook(file: DataFile, roles: Sequence[Role]) -> Iterator[Table]:
    """Each visible sheet with as many of the needed columns as any has. Of the others, only the first rows are read."""
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        try:
            sheets, count = list(open_sheets(file, stack)), file.size_limit()
            if not (scored := [(_score(sheet, roles, count), sheet) for sheet in sheets if not sheet.is_hidden]):
                raise TenorError(f"{file} has no visible sheet. Show the one with the data, and save it.")
            best = max(score for score, _ in scored)
            alike = [sheet for score, sheet in scored if score == best][: None if best[0] else 1]
            held_out = SPLITS - {"train"} if any(sheet.name.lower() == "train" for sheet in alike) else set()
            read = [(sheet, _merged_rows(sheet, count)) for sheet in alike if sheet.name.lower() not in held_out]
        except (TenorError, MemoryError):
            raise
        # A damaged workbook surfaces as an error of the zip, XML or workbook library, whichever met it first.
        except Exception as error:
            raise TenorError(
                f"{file} cannot be read as a workbook ({first_line(error)}). Save it again as .xlsx or .csv."
            ) from error
    if len(sheets) > 1:
        names = [sheet.name for sheet, _ in read]
        others = [sheet.name + " (hidden)" * sheet.is_hidden for sheet in sheets if sheet.name not in names]
        logger.info(f"Reading the sheets {listed(names)} of {file}." + f" Skipped {listed(others)}." * bool(others))
    for sheet, rows in read:
        source = f"{file}, sheet {sheet.name!r}" if len(read) > 1 else str(file)
        visible = [row for row in rows if row[0] not in sheet.hidden_rows]
        used = {column for _, cells in rows[:_ROWS_BEFORE_HEADER] + visible[:_ROWS_BEFORE_HEADER] for column in cells}
        hidden = {"rows": len(rows) - len(visible), "columns": len(used & sheet.hidden_columns)}
        if any(hidden.values()):
            counts = " and ".join(f"{count:,} of the {what}" for what, count in hidden.items() if count)
            warn(f"Left out {counts} of {source}, as hidden or filtered out. To use them, show them and save it.")
        yield _table(source, _dense(visible, used - sheet.hidden_columns), roles, None)


def _score(sheet: Sheet, roles: Sequence[Role], count: Callable[[int], None]) -> tuple[int, bool]:
    """How many of the needed roles the sheet's header names, and whether it has any cells."""

    def filled(rows: Iterator[SparseRow]) -> Iterator[SparseRow]:
        for line, cells in rows:
            # A workbook stores a repeated text once, so its true size shows only here.
            count(sum(map(len, cells.values())))
            yield from [(line, cells)] * bool(cells)

    opening = list(islice(rest := filled(sheet.rows), _ROWS_BEFORE_HEADER))
    sheet.rows = chain(opening, rest)
    if not (rows := [(line, list(cells.values())) for line, cells in opening]):
        return 0, False
    (_, width), position = _header(rows, roles)
    return count_required_roles(rows[position][1], roles), width > 0


def _merged_rows(sheet: Sheet, count: Callable[[int], None]) -> list[SparseRow]:
    """A cell that is merged down several rows belongs to each."""
    rows = dict(sheet.rows)
    lines = sorted(rows)
    for column, first, last in sheet.merged:
        if text := rows.get(first, {}).get(column):
            for line in lines[bisect_right(lines, first) : bisect_right(lines, last)]:
                count(len(text) + len(rows[line]))
                rows[line] = rows[line] | {column: text}
    return list(rows.items())


def _dense(rows: list[SparseRow], columns: set[int]) -> Iterator[NumberedCells]:
    ordered = sorted(columns)
    # Each row stops at its own last cell, since a header may run on for thousands of unused columns.
    for line, cells in rows:
        yield line, [cells.get(column) for column in ordered[: bisect_right(ordered, max(cells))]]


def _cells(file: DataFile, separator: str, quoted: bool = True, strict: bool = True) -> Iterator[NumberedCells]:
    # A trial of a separator reads only so far, since a quotation mark may be open to the end of the file.
    lines: Iterable[str] = islice(file.lines(), None if strict else _LINES_A_TRIAL)
    if quoted and separator != "\t":
        lines = _without_space_after_quotes(lines, separator)
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long(f"{file}, line {line}", advice='Shorten it, or add the " that should close it') from None
        raise TenorError(
            f'{file}, line {line}: a quotation mark is out of place ({error}). Put the whole cell in "quotes", '
            "and double each quotation mark inside it."
        ) from error


def _without_space_after_quotes(lines: Iterable[str], separator: str) -> Iterator[str]:
    """Typed files have `"text" , label`. An even run of quotation marks is inside a cell, and is left alone."""
    after_quote = re.compile(rf'(?<!")("(?:"")*) +(?={re.escape(separator)}|\r|$)')
    return (after_quote.sub(r"\1", line) if '" ' in line else line for line in lines)


def _opening(file: DataFile, separator: str) -> list[NumberedCells]:
    return list(islice(_cells(file, separator, strict=False), _ROWS_BEFORE_HEADER))


def _tabs_are_quoted(file: DataFile) -> bool:
    """Spreadsheets quote the cells of a TSV. In most published ones, a quotation mark is only text."""
    try:
        spanning = [line for line, cells in _cells(file, "\t") if any("\t" in cell and "\n" in cell for cell in cells)]
    except TenorError:
        return False
    # Two stray marks also enclose tabs and line ends, and then each line is a full row by itself.
    if spanning and len({sum(map(bool, cells)) for _, cells in _cells(file, "\t", quoted=False) if cells}) == 1:
        raise TenorError(
            f"{file}, line {spanning[0]}: quotation marks enclose what may be one cell or several rows. "
            "Remove them if they are strays, or save the file as CSV or JSON Lines."
        )
    return True


def _header(rows: Sequence[NumberedCells], roles: Sequence[Role]) -> tuple[tuple[int, int], int]:
    """How good the best header is (roles named, then cells), and its position among `rows`.

    Where no row names a role, it is the first of the usual width, so that the error can list its cells.
    """
    widths = [sum(not is_blank(cell) for cell in cells) for _, cells in rows]
    if not any(widths):
        return (0, 0), 0
    usual = Counter(filter(None, widths)).most_common(1)[0][0]
    named = [sum(any(map(role.matches, cells)) for role in roles) for _, cells in rows]
    first_full = next(index for index, width in enumerate(widths) if width >= usual)

    def may_follow_a_title(index: int) -> bool:
        """A data row may hold a cell such as "review", so a row below the first full one needs better evidence."""
        has_own_name = any(role.is_own_name(cell) for role in roles for cell in rows[index][1])
        if named[first_full] or usual == 1:
            return has_own_name and named[index] >= min(2, usual)
        return named[index] >= 2

    candidates = [index for index in range(len(rows)) if index <= first_full or may_follow_a_title(index)]
    best = max(candidates, key=lambda index: (named[index], widths[index] >= usual, -index))
    return (named[best], widths[best]), best


def _table(source: str, rows: Iterator[NumberedCells], roles: Sequence[Role], separator: str | None) -> Table:
    filled = (row for row in rows if not all(map(is_blank, row[1])))
    opening = list(islice(filled, _ROWS_BEFORE_HEADER))
    if not opening:
        raise TenorError(f"{source} is empty.")
    position = _header(opening, roles)[1]
    (header_line, names), *first_rows = opening[position:]
    if position:
        logger.info(f"Took line {header_line} of {source} as the header, and skipped {position} above it.")
    header = ["" if cell is None else str(cell).strip() for cell in names]
    for index, name in enumerate(header):
        if len(header) == 1 or not roles[0].matches(name) or roles[0].is_own_name(name):
            continue
        # A column of kinds, such as "question" and "request", under no header at all.
        below = [cells[index] for _, cells in first_rows if len(cells) > index and cells != names]
        if 2 * sum(map(roles[0].matches, below)) >= len(below) > 0:
            raise TenorError(
                f"{source}, line {header_line}: {shortened(name)!r} may be a column's name or one of its "
                f"values. Add a header row that calls the right column {roles[0].name!r}."
            )

    def records() -> Iterator[Row]:
        for line, cells in chain(first_rows, filled):
            if separator and not all(map(is_blank, cells[len(header) :])):
                raise TenorError(
                    f"{source}, line {line}: {len(cells)} cells under a header of {len(header)}. "
                    f'Put a text that contains {separator!r} in "quotes".'
                )
            # Files that were joined end to end repeat their header.
            if [str(cell or "").strip("\ufeff ") for cell in cells] != header:
                yield f"line {line}", dict(zip(header, cells, strict=False))

    return Table(source, [name for name in header if name], records())
