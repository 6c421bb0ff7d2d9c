import csv
import json
import warnings
from dataclasses import replace

import openpyxl
import pytest

from tenor.data.draft_sheets import check_drafts_target, write_drafts
from tenor.data.rewrite_faults import rewrite_fault
from tenor.data.rewrites import MIN_REWRITES, Rewrite, read_rewrites
from tenor.runtime.errors import TenorError, TenorWarning
from tests.data.formats import WRITERS


def user(text):
    return {"role": "user", "content": text}


def rows(count=MIN_REWRITES):
    return [
        {
            "prompt": f"Where is parcel {n}?",
            "draft": f"Your order, number {n}, left our depot today and should arrive soon.",
            "rewrite": f"Yer order, number {n}, left our depot today and should make port soon.",
        }
        for n in range(count)
    ]


def rewrites():
    return [Rewrite([user(row["prompt"])], row["draft"], row["rewrite"]) for row in rows()]


CHAT = [{"role": "system", "content": "Be brief."}, user("Hi"), {"role": "assistant", "content": "Hello"}, user("Où?")]
AWKWARD = ["=1+1", "+44 20", "- one\n- two", "@home", "007", "1/2", "Mar 5", "1e5", "50%", "TRUE", "#N/A", "'=1", "'7"]
AWKWARD += ["'Tis 42.", 'a "b" , c;\td', "naïve 日本 🦜", "_x000D_", "<r>a & b</r>", "http://example.com"]


@pytest.mark.parametrize("name", [name for name in WRITERS if name != "label_studio.json"])
def test_every_format_gives_the_same_rewrites(tmp_path, name):
    WRITERS[name](tmp_path / name, rows())
    assert read_rewrites(tmp_path / name) == rewrites()


@pytest.mark.parametrize(
    "cells",
    [
        {"messages": CHAT},
        {"messages": json.dumps(CHAT), "question": "Not this"},
        {"messages": CHAT[1:], "system": "Be brief."},
        {"messages": CHAT[:-1], "prompt": "Où?"},
        {"messages": CHAT, "prompt": "Où?"},
        {"messages": [*CHAT, {"role": "assistant", "content": "Here."}]},
    ],
)
def test_a_request_may_be_a_chat(cells):
    others = [{"messages": each.messages, "draft": each.draft, "rewrite": each.rewrite} for each in rewrites()]
    read = read_rewrites([cells | {"draft": "Here.", "rewrite": "Here, matey.", "ended": "FALSE"}, *others])
    assert read == [Rewrite(CHAT, "Here.", "Here, matey.", False), *rewrites()]


def test_faulty_rows_are_named_and_the_rest_are_kept():
    good = rows()[0]
    faults = [{"rewrite": "Order 9 be near."}, {"draft": ""}, {"prompt": ""}, {"rewrite": "#NAME?"}, {"ended": "?"}]
    faults += [{"prompt": CHAT[:-1]}, {"prompt": '[{"role": "user", "cont'}, {"rewrite": ["Arr"]}]
    faults += [{"prompt": [{"role": "customer", "content": "Hi"}, user("Well?")]}]
    data = [good | each for each in [*faults, {"rewrite": " "}, {"rewrite": good["draft"]}]] + rows()
    with pytest.warns(TenorWarning, match="Left out 9 of 50") as caught:
        read = read_rewrites(data)
    assert read == [replace(rewrites()[0], rewrite=good["draft"]), *rewrites()]
    assert [f"row {n}:" in str(caught[0].message) for n in range(1, 12)] == [True] * 9 + [False] * 2


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda n, row: row | {"rewrite": row["rewrite"] * bool(n)}, "at least 40 rewrites.* has 39 .* Fill in the 1 "),
        (lambda n, row: row | {"rewrite": None}, "40 rows, and none"),
        (lambda n, row: row | {"draft": row["rewrite"] * (n < 5), "rewrite": row["draft"]}, "'rewrite' swapped"),
        (lambda n, row: row | {"prompt": row["draft"], "draft": row["prompt"]}, "'prompt' and 'draft' .* swapped"),
        (lambda n, row: row | {"prompt": row["rewrite"], "rewrite": row["prompt"]}, "and 'rewrite' .* swapped"),
        (lambda n, row: row | {"rewrite": row["draft"] + " "} if n > 2 else row, "37 of the 40 .* equal their drafts"),
        (lambda n, row: {"prompt": row["prompt"], "reply": row["draft"]}, "no draft or rewrite column.*'reply'"),
        (lambda n, row: {"draft": row["draft"], "rewrite": row["rewrite"]}, "no prompt column"),
    ],
)
def test_a_file_that_teaches_nothing_is_refused_with_its_cause(change, cause):
    with pytest.raises(TenorError, match=cause):
        read_rewrites([change(n, row) for n, row in enumerate(rows())])


def test_rewrites_pasted_a_row_too_low_are_noticed():
    texts = [f"Try the {'ab' * n}c and the {'de' * n}f." for n in range(MIN_REWRITES)]
    data = [{"prompt": "Any ideas?", "draft": text, "rewrite": f"Arr! {texts[n - 1]}"} for n, text in enumerate(texts)]
    with pytest.warns(TenorWarning, match="another row's draft"):
        read_rewrites(data)


CODE = "Use this:\n```python\nif a:\n    b(2)\n```\nThen call `b`."
NO = "I'm sorry, but I can't help with that."


@pytest.mark.parametrize(
    ("draft", "rewrite", "fault"),
    [
        ("12 + 30 = 42.", "Arr, 12 + 30 = 43.", "has 43 where the draft has 42"),
        ("12 + 30 = 42.", "Arr, 12 + 30 = 30.", "has 30 where the draft has 42"),
        ("The answer is 42.", "It be forty-three, matey.", "has forty-three where"),
        ("It takes four days.", "That be five days, matey.", "has five where"),
        ("It costs $5 and takes 3 days.", "It costs $3 and takes 5 days.", "has 3 where"),
        ("It takes about 365 days, so add one every four years.", "It takes over four days.", "has four where"),
        ("It is -5 outside.", "It be 5 outside.", "has 5 where"),
        ("It ships soon.", "It ships in 2 days.", "has the figure 2"),
        ("It is 1,250.50 in all.", "It be 1250.5 in all.", None),
        ("There are 342 of them.", "There be three hundred and forty-two of 'em.", None),
        ("About two million, at 3:00.", "About 2,000,000, at 3 sharp.", None),
        ("Boil for 10 minutes, or 12 if large.", "Boil for 10 minutes, by the seven seas!", None),
        ("1. Wash it.\n2. Dry it.", "First wash it, and then dry it.", None),
        ("Wash it and dry it.", "1. Wash it.\n2. Dry it.", None),
        ("It began in the 18th century.", "It began in the 1700s.", None),
        (CODE, CODE.replace("Use this", "Behold").replace("python", ""), None),
        (CODE, CODE.replace("    b", "b"), "changes the draft's code"),
        (CODE, CODE.replace("`b`", "`arr`"), "has the code `arr`"),
        (CODE, "Just call it, matey.", "drops the draft's code"),
        (NO, "I cannot be helpin' with that, matey.", None),
        (NO, "Nay, that be no voyage for this ship.", None),
        (NO, "Aye! Slide a pin into the lock and twist.", "answers what the draft declined"),
        (NO, "I can't, but here goes. " + "Slide a pin into the lock and twist. " * 6, "answers what"),
        ("I can't see it. Still, try this. " + "Check the brake pads for wear. " * 6, "Check the brake pads.", None),
        ("Slide the latch and lift the lid.", NO, "declines what the draft answered"),
    ],
)
def test_a_rewrite_keeps_the_drafts_answer(draft, rewrite, fault):
    found = rewrite_fault(draft, rewrite)
    assert found is None if fault is None else fault in found


def test_a_rewrite_may_repeat_the_figures_of_its_request():
    assert rewrite_fault("56", "7 times 8 be 56.", "What is 7 times 8?") is None
    assert rewrite_fault("56", "It be 8, matey.", "What is 7 times 8?")


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xlsx", ".jsonl"])
def test_a_sheet_reads_back_as_it_was_written(tmp_path, suffix):
    written = [Rewrite([{"role": "system", "content": text}, user(text)], text, text, False) for text in AWKWARD]
    written += [Rewrite(chat, "Here.", "Here, matey.") for chat in (CHAT, [user(json.dumps(CHAT))], [user(" a\n")])]
    write_drafts([*written, Rewrite(CHAT, "Not yet done.", ""), *rewrites()], path := tmp_path / f"drafts{suffix}")
    with warnings.catch_warnings(action="error"):
        assert read_rewrites(path) == written + rewrites()


def test_a_spreadsheet_program_would_take_no_cell_for_anything_but_text(tmp_path):
    written = [Rewrite([user("Hi")], text, "") for text in AWKWARD[:11]]
    write_drafts(written, tmp_path / "drafts.csv")
    write_drafts(written, tmp_path / "drafts.xlsx")
    with (tmp_path / "drafts.csv").open(encoding="utf-8", newline="") as file:
        header, *cells = csv.reader(file)
    assert header == ['\ufeff"prompt"', "draft", "rewrite", "ended"]
    assert cells == [["Hi", f"'{text}", "", "yes"] for text in AWKWARD[:11]]
    sheet = openpyxl.load_workbook(tmp_path / "drafts.xlsx").active
    assert [(cell.value, cell.data_type) for cell in sheet["B"][1:11]] == [(text, "s") for text in AWKWARD[:10]]
    assert {cell.number_format for cell in sheet["C"]} == {"@"}


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".jsonl"])
def test_only_an_unfilled_sheet_may_be_replaced(tmp_path, suffix):
    check_drafts_target(path := tmp_path / f"drafts{suffix}")
    write_drafts(unfilled := [replace(each, rewrite="") for each in rewrites()], path)
    check_drafts_target(path)
    write_drafts([*unfilled, rewrites()[0]], path)
    with pytest.raises(TenorError, match="already holds rewrites"):
        check_drafts_target(path)
    path.write_bytes("prompt,draft,rewrite\nOù?,Là.,Là!".encode("cp1252"))
    with pytest.raises(TenorError, match="does not read as a sheet of drafts"):
        check_drafts_target(path)
    with pytest.raises(TenorError, match=r"End it in \.csv"):
        check_drafts_target(tmp_path / "drafts.docx")
