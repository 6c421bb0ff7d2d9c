"""The sheets of .xlsx, .xls and .ods files, with each cell as the text that it shows."""

import io
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import IO, Any
from xml.etree.ElementTree import Element, iterparse
from zipfile import ZipFile

from tenor.data.files import MAX_CELL, DataFile, too_long
from tenor.data.number_formats import shown
from tenor.data.table import UNCALCULATED
from tenor.runtime.errors import TenorError

MAX_ROWS, MAX_COLUMNS, MAX_CELLS = 1_048_576, 16_384, 20_000_000
# A row's number, and its cells by their column's number. Empty cells are absent, so a far one costs nothing.
SparseRow = tuple[int, dict[int, str]]
_ODS = "{urn:oasis:names:tc:opendocument:xmlns:%s:1.0}"
_OFFICE, _TABLE, _TEXT, _STYLE = (_ODS % name for name in ("office", "table", "text", "style"))


@dataclass
class Sheet:
    """Rows and columns count from 1. The other fields are complete once `rows` has been read to its end."""

    name: str
    rows: Iterator[SparseRow] = field(default_factory=lambda: iter(()))
    is_hidden: bool = False
    hidden_rows: set[int] = field(default_factory=set)
    hidden_columns: set[int] = field(default_factory=set)
    # The column, first row and last row of each merged cell.
    merged: list[tuple[int, int, int]] = field(default_factory=list)


def open_sheets(file: DataFile, stack: ExitStack) -> Iterator[Sheet]:
    if file.kind == ".xls":
        return _xls_sheets(file, stack)
    archive = stack.enter_context(ZipFile(file.path))
    file.size_limit()(sum(part.file_size for part in archive.infolist()))
    if file.kind == ".ods":
        return _ods_sheets(file, stack.enter_context(archive.open("content.xml")))
    return _xlsx_sheets(file, stack)


def _xlsx_sheets(file: DataFile, stack: ExitStack) -> Iterator[Sheet]:
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.cell.text import Text
    from openpyxl.reader.excel import ExcelReader
    from openpyxl.utils.datetime import MAC_EPOCH, to_excel

    # openpyxl's public readers either fill in every empty cell, or lose hidden rows and merged cells.
    from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser
    from openpyxl.xml.constants import SHARED_STRINGS

    class Reader(ExcelReader):
        def read_strings(self) -> None:
            """openpyxl's own would make a typed "_x000D_" look like an escaped line end."""
            if part := self.package.find(SHARED_STRINGS):
                for _, node in iterparse(self.archive.open(part.PartName[1:])):
                    if node.tag.endswith("}si"):
                        self.shared_strings.append(Text.from_tree(node).content)
                        node.clear()

    class Parser(WorkSheetParser):
        def parse_cell(self, element: Element) -> dict[str, Any]:
            cell = super().parse_cell(element)
            is_number_formula = element.find(FORMULA_TAG) is not None and cell["data_type"] == "n"
            return cell | {"value": UNCALCULATED} if is_number_formula and cell["value"] in placeholders else cell

    def text(cell: Any) -> str:
        if isinstance(cell.value, str):
            return re.sub("_x([0-9A-Fa-f]{4})_", lambda escape: chr(int(escape[1], 16)), cell.value)
        if isinstance(cell.value, bool):
            return str(cell.value).upper()
        number = to_excel(cell.value, reader.wb.epoch) if cell.data_type == "d" else cell.value
        return shown(number, cell.number_format, reader.wb.epoch == MAC_EPOCH)

    def rows(source: Any, sheet: Sheet) -> Iterator[SparseRow]:
        parser = Parser(stack.enter_context(source._get_source()), reader.shared_strings, data_only=True)
        for line, cells in parser.parse():
            if parser.row_dimensions.pop(str(line), {}).get("hidden") in ("1", "true"):
                sheet.hidden_rows.add(line)
            yield line, {c["column"]: text(ReadOnlyCell(source, **c)) for c in cells if c["value"] is not None}
        for each in parser.column_dimensions.values():
            if each.get("hidden") in ("1", "true"):
                sheet.hidden_columns.update(range(int(each["min"]), min(int(each["max"]), MAX_COLUMNS) + 1))
        sheet.merged += [(m.min_col, m.min_row, m.max_row) for m in getattr(parser.merged_cells, "mergeCell", ())]

    reader = Reader(file.path, read_only=True, data_only=True, keep_links=False)
    stack.enter_context(reader.archive)
    reader.read()
    # XlsxWriter stores 0 for every formula, and asks the spreadsheet program to calculate them on opening.
    is_stale = b'fullCalcOnLoad="1"' in reader.archive.read(reader.parser.workbook_part_name)
    placeholders = (None, 0) if is_stale else (None,)
    for source in reader.wb.worksheets:
        sheet = Sheet(source.title, is_hidden=source.sheet_state != "visible")
        sheet.rows = rows(source, sheet)
        yield sheet


def _xls_sheets(file: DataFile, stack: ExitStack) -> Iterator[Sheet]:
    import xlrd

    def text(cell: Any) -> str:
        if cell.ctype in (xlrd.XL_CELL_NUMBER, xlrd.XL_CELL_DATE):
            key = book.xf_list[cell.xf_index].format_key
            number_format = "mm-dd-yy" if key == 14 else book.format_map[key].format_str
            return shown(cell.value, number_format or "", bool(book.datemode))
        if cell.ctype == xlrd.XL_CELL_BOOLEAN:
            return "TRUE" if cell.value else "FALSE"
        return xlrd.error_text_from_code[cell.value] if cell.ctype == xlrd.XL_CELL_ERROR else cell.value

    def rows(source: Any) -> Iterator[SparseRow]:
        for line, cells in enumerate(source.get_rows(), start=1):
            yield line, {column: text(cell) for column, cell in enumerate(cells, start=1) if cell.value != ""}

    book = stack.enter_context(xlrd.open_workbook(file.path, io.StringIO(), formatting_info=True, ragged_rows=True))
    for source in book.sheets():
        hidden = [{n + 1 for n, it in m.items() if it.hidden} for m in (source.rowinfo_map, source.colinfo_map)]
        merged = [(column + 1, first + 1, last) for first, last, column, _ in source.merged_cells]
        yield Sheet(source.name, rows(source), bool(source.visibility), hidden[0], hidden[1], merged)


def _ods_sheets(file: DataFile, content: IO[bytes]) -> Iterator[Sheet]:
    """Read as XML: the .ods libraries expand each run of empty cells, which can be billions."""
    sheet, hidden_styles, line, column, count = Sheet(""), set(), 1, 1, 0
    rows: list[SparseRow] = []
    count_spaces = file.size_limit()
    for _, node in iterparse(content):
        is_hidden = node.get(_TABLE + "visibility", "visible") != "visible"
        if node.tag == _STYLE + "style" and any(each.get(_TABLE + "display") == "false" for each in node):
            hidden_styles.add(node.get(_STYLE + "name"))
        elif node.tag == _TABLE + "table-column":
            first, column = column, column + _times(node, _TABLE + "number-columns-repeated")
            sheet.hidden_columns.update(range(first, min(column, MAX_COLUMNS + 1)) if is_hidden else ())
        elif node.tag == _TABLE + "table-row":
            first, line = line, line + _times(node, _TABLE + "number-rows-repeated")
            if cells := _ods_cells(node, sheet, first, f"{file}, line {first}", count_spaces):
                if (count := count + len(cells) * (line - first)) > MAX_CELLS or line > MAX_ROWS + 1:
                    raise TenorError(
                        f"{file}, line {first}: over the limit of {MAX_ROWS:,} rows or {MAX_CELLS:,} filled cells. "
                        "Save the data as CSV."
                    )
                rows += ((number, cells) for number in range(first, line))
                sheet.hidden_rows.update(range(first, line) if is_hidden else ())
            node.clear()
        elif node.tag == _TABLE + "table":
            sheet.name, sheet.rows = node.get(_TABLE + "name", ""), iter(rows)
            sheet.is_hidden = node.get(_TABLE + "style-name", "") in hidden_styles
            yield sheet
            sheet, rows, line, column = Sheet(""), [], 1, 1
            node.clear()


def _ods_cells(row: Element, sheet: Sheet, line: int, where: str, count: Callable[[int], None]) -> dict[int, str]:
    cells: dict[int, str] = {}
    column = 1
    for cell in row:
        first, column = column, column + _times(cell, _TABLE + "number-columns-repeated")
        # A run of spaces is stored as its length, so it is counted before it is made.
        if (spaces := sum(_times(run, _TEXT + "c") for run in cell.iter(_TEXT + "s"))) > MAX_CELL:
            raise too_long(where)
        count(spaces)
        # A cell's paragraphs are its value as it was shown. Some programs store only the value.
        text = "\n".join(map(_ods_text, cell.findall(_TEXT + "p")))
        if not text and cell.find(_TEXT + "p") is None:
            stored = (cell.get(f"{_OFFICE}{kind}value") for kind in ("", "string-", "date-", "time-", "boolean-"))
            is_uncalculated = _TABLE + "formula" in cell.attrib and _OFFICE + "value-type" not in cell.attrib
            text = next(filter(None, stored), UNCALCULATED if is_uncalculated else "")
        if text and cell.tag == _TABLE + "table-cell":
            cells.update(dict.fromkeys(range(first, min(column, MAX_COLUMNS + 1)), text))
            if (height := _times(cell, _TABLE + "number-rows-spanned")) > 1:
                sheet.merged += [(each, line, line + height - 1) for each in range(first, min(column, MAX_COLUMNS + 1))]
    return cells


def _ods_text(node: Element) -> str:
    if node.tag == _TEXT + "s":
        return " " * _times(node, _TEXT + "c")
    space = {_TEXT + "tab": "\t", _TEXT + "line-break": "\n"}.get(node.tag)
    return space or (node.text or "") + "".join(_ods_text(each) + (each.tail or "") for each in node)


def _times(node: Element, attribute: str) -> int:
    return max(1, int(node.get(attribute, 1)))
