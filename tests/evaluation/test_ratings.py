"""Every rating here is made up."""

import csv
import json
import zipfile

import openpyxl
import pytest

from tenor.evaluation.ratings.statistics import fleiss_kappa, paired_test

DANGEROUS = ["=1+1", "+SUM(A1)", "@cmd", "-2", "{=A1}", "http://example.com"]


def test_fleiss_kappa_by_hand():
    # Observed agreement (1 + 1/3 + 1) / 3, and by chance (5/9)² + (4/9)².
    assert fleiss_kappa([[1, 1, 1], [1, 1, 2], [2, 2, 2], [5]]) == pytest.approx((7 / 9 - 41 / 81) / (1 - 41 / 81))
    assert fleiss_kappa([[3, 3], [3, 3]]) is None


def test_the_paired_test_by_hand():
    # Differences 1, 2 and 3 give t² = 12, and with two degrees of freedom p = 1 − t / √(2 + t²).
    result = paired_test({0: 2, 1: 4, 2: 4, 9: 5}, {0: 1, 1: 2, 2: 1})
    assert result == {"prompts": 3, "difference": 2, "p_value": pytest.approx(1 - (12 / 14) ** 0.5)}
    assert paired_test({0: 2, 1: 2}, {0: 2, 1: 2})["p_value"] is None


@pytest.fixture
def study(run, tmp_path):
    for system, ending in (("steered", " well"), ("baseline", " badly")):
        rows = [{"prompt": text, "text": text + ending} for text in DANGEROUS]
        (tmp_path / f"{system}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    files = [tmp_path / "steered.jsonl", tmp_path / "baseline.jsonl"]
    assert run("rate", "sheets", *files, "--label", "kind", "--raters", 2, "-o", tmp_path / "study")[0] == 0
    return tmp_path / "study"


def item_rows(book):
    return [row for row in book.active.iter_rows() if row[2].value and row[0].value != "item"]


def fill(path, change=lambda rows: None):
    book = openpyxl.load_workbook(path)
    for row in item_rows(book):
        row[3].value, row[4].value = 5 if "well" in row[2].value else 2, 3
    change(item_rows(book))
    book.save(path)
    return book


def test_sheets_are_blind_shuffled_and_hold_no_formula(study):
    one, two = (item_rows(openpyxl.load_workbook(study / f"rater-{n}.xlsx")) for n in (1, 2))
    texts = [[row[2].value for row in rows] for rows in (one, two)]
    assert texts[0] != texts[1] and sorted(texts[0]) == sorted(d + e for d in DANGEROUS for e in (" well", " badly"))
    assert {(cell.data_type, cell.hyperlink) for row in one for cell in row[:3]} == {("s", None)}
    with zipfile.ZipFile(study / "rater-1.xlsx") as book:
        inside = b"".join(map(book.read, book.namelist()))
    assert not any(secret in inside for secret in (b"steered", b"baseline", b"<f>"))


def test_filled_sheets_come_back_as_workbooks_or_csv(run, study):
    fill(study / "rater-1.xlsx", lambda rows: setattr(rows[0][3], "value", None))
    with (study / "second.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=";").writerows(fill(study / "rater-2.xlsx").active.values)
    result = json.loads(run("rate", "report", study, study / "rater-1.xlsx", study / "second.csv", "--json")[1])
    attribute = result["questions"]["attribute"]
    assert [system["mean"] for system in attribute["systems"].values()] == [5, 2]
    assert attribute["fleiss_kappa"] == 1 and attribute["pairs"][0]["difference"] == 3
    assert list(result["missing_ratings"].values()) == [13, 12]
    assert "Fleiss' kappa: 1" in run("rate", "report", study)[1]


@pytest.mark.parametrize(
    ("column", "value", "message"), [(3, 9, "from 1 to 5"), (3, "good", "whole number"), (0, "T1", "not in this study")]
)
def test_a_bad_cell_is_named_by_its_line(run, study, column, value, message):
    fill(study / "rater-1.xlsx", lambda rows: setattr(rows[0][column], "value", value))
    status, _, err = run("rate", "report", study)
    assert status == 2 and message in err and "rater-1.xlsx, line 7" in err


def test_a_study_is_never_overwritten_and_empty_sheets_are_no_result(run, study):
    assert run("rate", "sheets", study.parent / "steered.jsonl", "--label", "kind", "-o", study)[0] == 2
    assert "No sheet has a rating" in run("rate", "report", study)[2]
