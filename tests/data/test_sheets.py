"""A cell is read as the spreadsheet shows it."""

import openpyxl
import pytest
import xlsxwriter
import xlwt

from tenor import TenorError, TenorWarning
from tenor.data.examples import read_corpus, read_examples
from tenor.data.number_formats import shown
from tests.data.formats import ods_cell, ods_row, write_ods

SHOWN = [
    (0.125, "0%", "13%"),
    (2012, "General", "2012"),
    (0.1 + 0.2, "General", "0.3"),
    (7, "000", "007"),
    (2.675, "0.00", "2.68"),
    (-1234.5, '"$"#,##0.00', "-$1,234.50"),
    (-1234.5, "#,##0_);[Red](#,##0)", "(1,235)"),
    (0, '0;-0;"none"', "none"),
    (12, "0.0 [$€-407]", "12.0 €"),
    (2_500_000, '0.0,,"M"', "2.5M"),
    (12345, "0.00E+00", "1.23E+04"),
    (1.5, "# ?/?", "1 1/2"),
    (5551234, "[<=9999999]###-####;(###) ###-####", "555-1234"),
    (45356, "d mmm yyyy", "5 Mar 2024"),
    (45356, "dddd, dd/mm/yy", "Tuesday, 05/03/24"),
    (45356.5875, "yyyy-mm-dd hh:mm", "2024-03-05 14:06"),
    (0.5875, "h:mm AM/PM", "2:06 PM"),
    (1.25, "[h]:mm:ss", "30:00:00"),
    (90.5 / 86400, "mm:ss.0", "01:30.5"),
    (True, "General", "TRUE"),
]


def texts(path):
    return {label: [row.text for row in rows] for label, rows in read_examples(path).by_label.items()}


def test_numbers_and_dates_are_read_as_shown(tmp_path):
    old = (old_book := xlwt.Workbook()).add_sheet("Rows")
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        new = book.add_worksheet()
        for line, (value, number_format, _) in enumerate([("text", "General", ""), *SHOWN]):
            new.write(line, 0, value, book.add_format({"num_format": number_format}))
            old.write(line, 0, value, xlwt.easyxf(num_format_str=number_format))
    old_book.save(tmp_path / "a.xls")
    for name in ("a.xlsx", "a.xls"):
        assert list(read_corpus(tmp_path / name)) == [text for *_, text in SHOWN]
    assert shown(0, "mm-dd-yy", is_1904=True) == "1904-01-01"


def _xlsx(path):
    with xlsxwriter.Workbook(path) as book:
        sheet = book.add_worksheet()
        sheet.merge_range("B2:B3", "warm")
        sheet.write_column("A1", ["Review", "one", "two", "hidden", "three", "failed"])
        sheet.write_column("C1", ["text", *"vwxyz"])
        for cell, label in {"B1": "label", "B4": "cold", "B5": "cold"}.items():
            sheet.write(cell, label)
        sheet.write_formula("B6", "=1/0", None, "#DIV/0!")
        sheet.set_row(3, options={"hidden": True})
        sheet.set_column(2, 2, options={"hidden": True})


def _xls(path):
    sheet = (book := xlwt.Workbook()).add_sheet("Rows")
    sheet.write_merge(1, 2, 1, 1, "warm")
    for line, text in enumerate(["Review", "one", "two", "hidden", "three", "failed"]):
        sheet.write(line, 0, text), sheet.write(line, 2, "x" if line else "text")
    for line, label in {0: "label", 3: "cold", 4: "cold"}.items():
        sheet.write(line, 1, label)
    sheet.row(5).set_cell_error(1, "#DIV/0!")
    sheet.row(3).hidden = sheet.col(2).hidden = True
    book.save(path)


def _ods(path):
    rows = [
        '<table:table-column table:number-columns-repeated="2"/><table:table-column table:visibility="collapse"/>',
        ods_row(["Review", "label", "text"]),
        ods_row(["one", ods_cell("warm", 'table:number-rows-spanned="2"'), "x"]),
        ods_row(["two", "<table:covered-table-cell/>", "x"]),
        ods_row(["hidden", "cold", "x"], 'table:visibility="filter"'),
        ods_row(
            ["three", ods_cell("cold").replace("><", "><office:annotation><text:p>?</text:p></office:annotation><", 1)]
        ),
        ods_row(["failed", "Err:502"]),
        ods_row(["<table:table-cell/>"], 'table:number-rows-repeated="1000000"'),
        ods_row(['<table:table-cell table:number-columns-repeated="16000"/>', "far"]),
    ]
    style = '<style:style style:name="off"><style:table-properties table:display="false"/></style:style>'
    hidden = ('table:style-name="off"', ods_row(["text", "label"]) + ods_row(["old", "warm"]))
    write_ods(path, hidden, ("", "".join(rows)), styles=style)


@pytest.mark.parametrize(("name", "make"), [("a.xlsx", _xlsx), ("a.xls", _xls), ("a.ods", _ods)])
def test_merged_hidden_and_failed_cells(tmp_path, name, make):
    make(tmp_path / name)
    with pytest.warns(TenorWarning, match="1 of the rows and 1 of the columns"):
        assert texts(tmp_path / name) == {"cold": ["three"], "warm": ["one", "two"]}


def test_a_reply_whose_prompt_is_an_error_value_is_skipped(write):
    path = write("a.csv", "prompt,reply,label\nA?,one,a\n#REF!,two,a\nB?,three,b\nC?,four,#N/A\n")
    assert texts(path) == {"a": ["one"], "b": ["three"]}


def save(path, **sheets):
    book = openpyxl.Workbook(write_only=True)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in [["text", "label", "length"], *rows]:
            sheet.append(row)
    book.save(path)
    return path


def test_a_formula_that_was_never_calculated_matters_only_in_a_used_column(tmp_path):
    assert texts(save(tmp_path / "a.xlsx", rows=[["x", "a", "=LEN(A2)"], ["y", "b"]])) == {"a": ["x"], "b": ["y"]}
    with xlsxwriter.Workbook(tmp_path / "b.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_column("A1", ["text", "x", "y"]), sheet.write_column("B1", ["label", "a", "=B2"])
    for path in (tmp_path / "b.xlsx", save(tmp_path / "c.xlsx", rows=[["x", "a"], ["=A2", "b"]])):
        with pytest.raises(TenorError, match="line 3: a formula has no stored result"):
            read_examples(path)


def test_every_sheet_of_data_is_read_but_the_held_out_ones(tmp_path):
    first, second = [["x", "a"], ["y", "b"]], [["z", "a"]]
    assert texts(save(tmp_path / "a.xlsx", May=first, June=second)) == {"a": ["x", "z"], "b": ["y"]}
    assert texts(save(tmp_path / "b.xlsx", Test=second, Train=first)) == {"a": ["x"], "b": ["y"]}
