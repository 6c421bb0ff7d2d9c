"""Files of rows and cells: delimited text and spreadsheets. Finds the separator and the header."""

import csv
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import chain, islice
from typing import Any

from tenor.data.columns import Role
from tenor.data.table import DataFile, Row, Table, is_blank
from tenor.runtime.errors import TenorError, listed
from tenor.runtime.logging import logger

NumberedCells = tuple[int, Sequence[Any]]

_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\x1f"
_ROWS_BEFORE_HEADER = 50
_MAX_CHARACTERS_A_CELL = 10_000_000


def read_delimited(file: DataFile, roles: Sequence[Role]) -> Table:
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CHARACTERS_A_CELL))
    separators = "\t" + _SEPARATORS if file.kind == ".tsv" else _SEPARATORS
    scores = {candidate: _header(_opening(file, candidate), roles)[0] for candidate in separators}
    separator = max(scores, key=scores.__getitem__)
    if scores[separator] == (1, 1) == _header(_opening(file, _NO_SEPARATOR), roles)[0]:
        # Under a header of one name, a comma is only a comma.
        separator = _NO_SEPARATOR
    quoted = separator != "\t" or _tabs_are_quoted(file)
    return _table(str(file), _cells(file, separator, quoted), roles, separator)


def read_workbook(file: DataFile, roles: Sequence[Role]) -> Table:
    """The visible sheet with the best header. Of the others, only the first rows are read."""
    with ExitStack() as stack:
        try:
            sheets = {name: enumerate(rows, start=1) for name, rows in _visible_sheets(file, stack)}
            openings = {name: list(islice(rows, _ROWS_BEFORE_HEADER)) for name, rows in sheets.items()}
            named = {name: _header(rows, roles)[0] for name, rows in openings.items()}
            best = max(named, key=lambda name: (named[name][0], named[name][1] > 0))
            rows = [row for row in chain(openings[best], sheets[best]) if not all(map(is_blank, row[1]))]
        # A damaged workbook surfaces as an error of the zip, XML or workbook library, whichever met it first.
        except Exception as error:
            raise TenorError(
                f"{file} cannot be read as a workbook ({error}). Save it again as .xlsx or .csv."
            ) from error
    if alike := [name for name in named if name != best and named[name][0] == named[best][0] > 0]:
        logger.info(
            f"Read sheet {best!r} of {file} and not {listed(alike)}. To use those too, save each as its own file."
        )
    return _table(str(file), iter(rows), roles, None)


def _visible_sheets(file: DataFile, stack: ExitStack) -> Iterator[tuple[str, Iterable[Sequence[Any]]]]:
    import openpyxl
    from python_calamine import CalamineWorkbook, SheetVisibleEnum

    if file.kind in (".xls", ".ods"):
        book = stack.enter_context(CalamineWorkbook.from_path(file.path))
        names = [sheet.name for sheet in book.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
        yield from ((name, book.get_sheet_by_name(name).to_python(skip_empty_area=False)) for name in names)
        return
    # calamine would hold every cell up to a sheet's farthest, which can be billions. openpyxl reads a row at a time.
    stack.enter_context(warnings.catch_warnings(action="ignore"))
    for sheet in stack.enter_context(closing(openpyxl.load_workbook(file.path, True, data_only=True))).worksheets:
        sheet.reset_dimensions()
        if sheet.sheet_state == "visible":
            yield sheet.title, sheet.values


def _cells(file: DataFile, separator: str, quoted: bool = True, strict: bool = True) -> Iterator[NumberedCells]:
    lines: Iterable[str] = file.lines()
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
        raise TenorError(
            f'{file}, line {line}: a quotation mark is out of place ({error}). Put the whole cell in "quotes", '
            "and double each quotation mark inside it."
        ) from error


def _without_space_after_quotes(lines: Iterable[str], separator: str) -> Iterator[str]:
    """Typed files have `"text" , label`. An even run of quotation marks is inside a cell, and is left alone."""
    after_quote = re.compile(rf'(?<!")("(?:"")*) +(?={re.escape(separator)}|\r|$)')
    return (after_quote.sub(r"\1", line) for line in lines)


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
    # A data row may hold a cell such as "review", so a row below the first full one needs two names.
    first_full = next(index for index, width in enumerate(widths) if width >= usual)
    candidates = [index for index in range(len(rows)) if index <= first_full or named[index] >= min(2, len(roles))]
    best = max(candidates, key=lambda index: (named[index], widths[index] >= usual, -index))
    return (named[best], widths[best]), best


def _table(source: str, rows: Iterator[NumberedCells], roles: Sequence[Role], separator: str | None) -> Table:
    filled = (row for row in rows if not all(map(is_blank, row[1])))
    opening = list(islice(filled, _ROWS_BEFORE_HEADER))
    if not opening:
        raise TenorError(f"{source} is empty.")
    position = _header(opening, roles)[1]
    if position:
        logger.info(f"Took line {opening[position][0]} of {source} as the header, and passed over {position} above it.")
    header = ["" if cell is None else str(cell).strip() for cell in opening[position][1]]

    def records() -> Iterator[Row]:
        for line, cells in chain(opening[position + 1 :], filled):
            if separator and not all(map(is_blank, cells[len(header) :])):
                raise TenorError(
                    f"{source}, line {line}: {len(cells)} cells under a header of {len(header)}. "
                    f'Put a text that contains {separator!r} in "quotes".'
                )
            # Files that were joined end to end repeat their header.
            if [str(cell or "").strip("\ufeff ") for cell in cells] != header:
                yield f"line {line}", dict(zip(header, cells, strict=False))

    return Table(source, [name for name in header if name], records())
