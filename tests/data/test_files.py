import csv
import io
import json

import datasets
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tenor import TenorError, TenorWarning
from tenor.data.examples import Example, read_corpus, read_examples, read_prompts
from tenor.data.labels import normal_label

ROWS = [
    ('"Great", she said; twice', "positive"),
    ("NA", "negative"),
    ("Café, très bon", "positive"),
    ("None", "negative"),
    ("2012", "positive"),
]
CLEAN = {label: [Example(text) for text, own in ROWS if own == label] for label in ("negative", "positive")}
RECORDS = [{"text": text, "label": label} for text, label in ROWS]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)


def delimited(rows=ROWS, header=("text", "label"), **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows([header, *rows])
    return out.getvalue()


SAVED_FORMS = {
    "plain.csv": delimited(),
    "semicolons.csv": delimited(delimiter=";"),
    "pipes.csv": delimited(delimiter="|"),
    "tabs.csv": delimited(delimiter="\t"),
    "quoted.tsv": delimited(delimiter="\t"),
    "unquoted.tsv": "text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in ROWS),
    "excel_tabs.txt": delimited(delimiter="\t"),
    "bom.CSV": "\ufeff" + delimited(),
    "old_mac.csv": delimited(lineterminator="\r"),
    "separator_hint.csv": "sep=;\n" + delimited(delimiter=";"),
    "title.csv": "Reviews, March\nReview\n\n" + delimited(),
    "padded_title.csv": "Customer reviews;\n;\n" + delimited(delimiter=";"),
    "empty_rows.csv": "\n" + delimited().replace("\r\n", "\n,\n\n"),
    "usual_names.csv": delimited(header=(" Review ", "SENTIMENT")),
    "label_case.csv": delimited(
        [(text, f" {label.upper()}\xa0" if i % 2 else label) for i, (text, label) in enumerate(ROWS)]
    ),
    "label_marks.csv": delimited().replace("positive", "ｐｏｓｉｔｉｖｅ", 1).replace("negative", "Negative.", 1),
    "no_break_spaces.csv": delimited().replace(" ", "\xa0"),
    "typed_spaces.csv": "text , label\n" + "".join(f'"{t.replace(chr(34), chr(34) * 2)}" , {k}\n' for t, k in ROWS),
    "trailing_separator.csv": delimited().replace("\r\n", ",\n"),
    "joined.csv": delimited(ROWS[:2]) + "\ufeff" + delimited(ROWS[2:]),
    "lines.jsonl": LINES,
    "bom_and_gaps.jsonl": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "key_case.jsonl": LINES.replace('"text"', '"Text"', 2),
    "lines.json": LINES,
    "array.json": json.dumps(RECORDS),
    "array.jsonl": json.dumps(RECORDS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "by_label.json": json.dumps({label: [row.text for row in rows] for label, rows in CLEAN.items()}, indent=1),
    "pandas.json": pd.DataFrame(RECORDS).to_json(),
}


@pytest.mark.parametrize("name", SAVED_FORMS)
def test_a_file_as_users_save_it_gives_the_clean_result(write, name):
    assert read_examples(write(name, SAVED_FORMS[name])).by_label == CLEAN


@given(
    st.lists(st.text(st.sampled_from("ab ,;|'\"\n\u2028é=")).map(lambda text: f"x{text}x"), min_size=2, max_size=6),
    st.sampled_from(",;|\t"),
)
def test_any_text_survives_a_spreadsheets_quoting(write, texts, separator):
    rows = [(text, "ab"[index % 2]) for index, text in enumerate(texts)]
    read = read_examples(write("data.csv", delimited(rows, delimiter=separator))).by_label
    assert read == {"a": list(map(Example, texts[::2])), "b": list(map(Example, texts[1::2]))}


def test_a_workbook_with_a_cover_sheet_and_a_title(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet("Data")
    for row in [["Reviews"], [], [None, "Text", "Label"], *([None, 2012 if t == "2012" else t, k] for t, k in ROWS)]:
        sheet.append(row)
    book.save(tmp_path / "data.xlsx")
    assert read_examples(tmp_path / "data.xlsx").by_label == CLEAN


def test_objects_and_parquet(tmp_path):
    dataset = datasets.Dataset.from_list(RECORDS).class_encode_column("label")
    dataset.to_parquet(tmp_path / "numbered.parquet")
    pd.DataFrame(RECORDS).to_parquet(tmp_path / "plain.parquet")
    by_label = {label: [row.text for row in rows] for label, rows in CLEAN.items()}
    splits = datasets.DatasetDict(train=dataset, test=dataset.select([0]))
    for source in (dataset, splits, pd.DataFrame(RECORDS), RECORDS, by_label, *tmp_path.glob("*.parquet")):
        assert read_examples(source).by_label == CLEAN


def test_a_hub_dataset_is_asked_for_by_name_configuration_and_split(monkeypatch):
    asked = []
    monkeypatch.setattr(
        datasets, "load_dataset", lambda *a, split: asked.append((*a, split)) or datasets.Dataset.from_list(RECORDS)
    )
    assert read_examples("owner/set:small@test").by_label == CLEAN
    assert asked == [("owner/set", "small", "test")]


def test_a_folder_or_a_text_file_a_label(write, tmp_path):
    for number, (text, label) in enumerate(ROWS):
        write(f"folders/{label}/{number}.txt", text + "\n")
    write("folders/positive/.DS_Store", b"\0\1")
    files = [write(f"files/{label}.txt", "\n\n".join(row.text for row in rows)) for label, rows in CLEAN.items()]
    write("files/README.txt", "About this data")
    for source in (tmp_path / "folders", tmp_path / "files", files):
        assert read_examples(source).by_label == CLEAN


def test_numeric_labels_are_one_label_however_they_are_stored(write):
    assert read_examples(write("a.csv", "text,label\na,0e+00\nb,1.0\nc,1\nd,-1\n")).counts == {"-1": 1, "0": 1, "1": 2}
    assert read_examples(pd.DataFrame({"text": list("abc"), "label": [0, 1, None]})).counts == {"0": 1, "1": 1}
    assert read_examples({0: ["a"], 1: ["b"]}).counts == {"0": 1, "1": 1}


def test_a_total_row_is_no_label(write):
    with pytest.warns(TenorWarning, match="'20'.*line 42"):
        read = read_examples(write("a.csv", "text,label\n" + "a,0\nb,1\n" * 20 + "Total,20\n"))
    assert (read.counts, read.rows_skipped) == ({"0": 20, "1": 20}, 1)


@given(st.text("aA ßİ.,e10-+１\xa0"))
def test_a_stored_label_is_found_under_its_own_name(typed):
    assert normal_label(normal_label(typed)) == normal_label(typed)


def test_a_label_may_be_called_like_a_column(write):
    assert read_examples({"review": ["a"], "news": ["b"]}).counts == {"news": 1, "review": 1}
    assert read_examples(write("a.csv", "line,kind\na,review\nb,topic\n"), "line", "kind").counts == {
        "review": 1,
        "topic": 1,
    }


def test_skipped_rows_are_counted_aloud(write, capsys):
    read = read_examples(write("a.csv", "text,label\na,x\n,x\nb,\nc\nd,y\n"))
    said = capsys.readouterr().err
    assert (read.counts, read.rows_skipped) == ({"x": 1, "y": 1}, 3)
    assert "1 row with no text" in said and "2 rows with no label" in said and "line 4" in said


def test_prompts_and_chat_messages_come_with_their_response(write):
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    pairs = read_examples(write("a.csv", "Prompt,Response,label\nHi,Hello,x\n,Go away,y\n")).by_label
    chats = read_examples([{"messages": turns, "label": label} for label in "xy"]).by_label
    in_cells = read_examples(write("b.csv", delimited([(json.dumps(turns), k) for k in "xy"], ("messages", "label"))))
    assert pairs == {"x": [Example("Hello", "Hi")], "y": [Example("Go away")]}
    assert chats["x"] == in_cells.by_label["x"] == [Example("Hello", turns[:1])]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,label\na,x\nb,X\n", "only one label, 'x'"),
        ("a.csv", "foo,label\na,x\n", "no text column. Its columns are: 'foo', 'label'"),
        ("a.csv", "text,bar\na,x\n", "no label column"),
        ("a.csv", "a fine day,x\na poor day,y\n", "add a header row"),
        ("a.csv", "review,comment,label\na,b,x\n", "more than one text column"),
        ("a.csv", "text,text,label\na,b,x\n", "Rename one"),
        ("a.csv", "text,label\na,x\nwell, no,y\n", "line 3: 3 cells"),
        ("a.csv", 'text,label\na,x\n"open,y\nb,x\n', "line 3: a quotation mark"),
        ("a.csv", "text,label\n" + "".join(f"a,{n}\n" for n in range(99)), "more than 64 labels"),
        ("a.csv", "text,label\ncafé,x\n".encode("cp1252"), "not UTF-8"),
        ("a.csv", "text,label\n".encode("utf-16-le"), "not UTF-8"),
        ("a.csv", "\n\n", "is empty"),
        ("a.json", "", "is empty"),
        ("a.jsonl", LINES + '{"text": "cut', "line 6"),
        ("a.jsonl", LINES + "[1]", "line 6: expected an object"),
        ("a.jsonl", '{"text": "a", "label": ["x", "y"]}\n' * 2, "one label"),
        ("a.json", '{"x": ["a"], "y": []}', "no texts for 'y'"),
        ("a.xlsx", "text,label", "cannot be read as a workbook"),
        ("a.parquet", "text,label", "cannot be read as Parquet"),
        ("a.pdf", "", "what kind of file"),
    ],
)
def test_a_bad_file_gets_a_message_that_names_the_cause(write, name, content, message):
    with pytest.raises(TenorError, match=message):
        read_examples(write(name, content))


def test_a_missing_file_is_named():
    with pytest.raises(TenorError, match=r"no file or folder data/missing\.csv"):
        read_examples("data/missing.csv")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", "\ufeffOnce, long ago \r\n\r\nNA\r\n"),
        ("p.csv", 'Prompt\n"Once, long ago"\nNA\n'),
        ("p.csv", "prompt\nOnce, long ago\nNA\n"),
        ("p.csv", "id;prompt;text\n1;Once, long ago;x\n2;NA;y\n"),
        ("p.json", '["Once, long ago", "NA"]'),
        ("p.jsonl", '{"prompt": {"text": "Once, long ago"}}\n{"prompt": null}\n{"prompt": "NA"}'),
    ],
)
def test_prompts_in_any_form(write, name, content):
    assert read_prompts(write(name, content)) == ["Once, long ago", "NA"]


def test_a_corpus_needs_no_labels(write):
    assert list(read_corpus([write("a.txt", "one\n\ntwo"), write("b.jsonl", '{"text": "three"}')])) == [
        "one",
        "two",
        "three",
    ]


def test_a_corpus_beside_labelled_data_has_the_named_column_or_a_usual_one(write):
    files = [write("a.csv", "id,story,text\n1,one,no"), write("b.csv", "id,body\n2,two"), write("c.txt", "three")]
    assert list(read_corpus(files, "story", or_usual=True)) == ["one", "two", "three"]
    assert list(read_corpus({"text": ["four"]}, "story", or_usual=True)) == ["four"]


def test_texts_given_in_place_of_paths_get_the_right_form_named():
    with pytest.raises(TenorError, match=r'{"text": \[texts\]}'):
        list(read_corpus(["This is a sentence."]))
