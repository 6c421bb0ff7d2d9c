"""The layouts that people publish for steering and fine-tuning, and the shapes that must not be guessed at."""

import gzip
import json
from contextlib import suppress

import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tenor import TenorError
from tenor.control.registry import find_method
from tenor.data.examples import Example, read_corpus, read_examples, read_prompts, read_questions
from tenor.data.word_lists import read_word_lists
from tenor.models.encoding import Encoded
from tenor.training.selection import select_rows


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


HI, SYSTEM = turn("user", "Hi"), turn("system", "Be brief.")
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
PAIRS = {
    "dpo": ({"prompt": "Hi", "chosen": "Yes", "rejected": "No"}, "Hi"),
    "dpo with a question": ({"system": "Be brief.", "question": "Hi", "chosen": "Yes", "rejected": "No"}, [SYSTEM, HI]),
    "whole chats": ({"chosen": [HI, turn("assistant", "Yes")], "rejected": [HI, turn("assistant", "No")]}, [HI]),
    "last turns": ({"prompt": [HI], "chosen": [turn("assistant", "Yes")], "rejected": [turn("assistant", "No")]}, [HI]),
    "transcripts": (
        {"chosen": "\n\nHuman: Hi\n\nAssistant: Yes", "rejected": "\n\nHuman: Hi\n\nAssistant: No"},
        [HI],
    ),
    "openai": (
        {
            "input": {"messages": [HI]},
            "preferred_output": [turn("assistant", "Yes")],
            "non_preferred_output": [turn("assistant", "No")],
        },
        [HI],
    ),
    "sentences": ({"Positive": "Yes", "Negative": "No"}, None),
    "behaviours": ({"question": "Hi", "answer_matching_behavior": "Yes", "answer_not_matching_behavior": "No"}, "Hi"),
}
# A row without its label, and the prompt of its reply, which is "Yes".
CHATS = {
    "alpaca": ({"instruction": "Add.", "input": "1, 2", "output": "Yes", "text": "Below is…"}, "Add.\n1, 2"),
    "alpaca with no input": ({"instruction": "Hi", "input": "", "output": "Yes"}, "Hi"),
    "alpaca with history": (
        {"instruction": "Hi", "input": "", "output": "Yes", "system": "Be brief.", "history": [["A", "B"]]},
        [SYSTEM, turn("user", "A"), turn("assistant", "B"), HI],
    ),
    "sharegpt": (
        {
            "conversations": [
                {"from": "system", "value": "Be brief."},
                {"from": "human", "value": "Hi"},
                {"from": "function_call", "value": json.dumps(CALL["function"])},
                {"from": "observation", "value": "Rain"},
                {"from": "gpt", "value": "Yes"},
            ]
        },
        [SYSTEM, HI, turn("assistant", "", tool_calls=[CALL]), turn("tool", "Rain")],
    ),
    "openai": (
        {
            "messages": [
                turn("developer", "Be brief."),
                turn("user", [{"type": "text", "text": "Hi"}]),
                turn(
                    "assistant",
                    None,
                    tool_calls=[CALL | {"id": "1", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}],
                ),
                turn("tool", "Rain", tool_call_id="1"),
                turn("assistant", "Yes"),
            ]
        },
        [SYSTEM, HI, turn("assistant", "", tool_calls=[CALL | {"id": "1"}]), turn("tool", "Rain", tool_call_id="1")],
    ),
    "a thought": ({"messages": [HI, turn("assistant", "<think>Hmm.</think>\n\nYes")]}, [HI]),
}


@pytest.mark.parametrize("name", PAIRS)
def test_a_row_with_both_sides_gives_two_labels(write, name):
    row, prompt = PAIRS[name]
    by_label = read_examples(write("a.jsonl", json_lines([row] * 2))).by_label
    found = {label: rows[0] for label, rows in by_label.items()}
    first = next(label for label in ("chosen", "positive", "matching") if label in found)
    assert found.pop(first) == Example("Yes", prompt)
    assert list(found.values()) == [Example("No", prompt)]
    if prompt:
        assert read_prompts(write("b.jsonl", json_lines([row]))) == [prompt]


@pytest.mark.parametrize("name", CHATS)
@pytest.mark.parametrize("ending", ["jsonl", "json", "csv"])
def test_a_chat_is_read_as_its_makers_define_it(write, name, ending):
    row, prompt = CHATS[name]
    rows = [row | {"label": label} for label in "ab"]
    saved = {"jsonl": json_lines(rows), "json": json.dumps(rows), "csv": pd.DataFrame(rows).to_csv(index=False)}
    path = write(f"a.{ending}", saved[ending])
    assert read_examples(path).by_label == {label: [Example("Yes", prompt)] for label in "ab"}
    assert read_prompts(path) == [prompt] * 2


def test_a_turn_of_weight_zero_is_not_learned():
    chat = [HI, turn("assistant", "Yes"), HI, turn("assistant", "No", weight=0)]
    assert read_examples([{"messages": chat, "label": label} for label in "ab"]).by_label["a"] == [Example("Yes", [HI])]


@pytest.mark.parametrize("answers", [None, ("(A)", "(B)")])
def test_both_sides_of_a_pair_are_held_out_together(answers):
    rows = [
        {
            "prompt": f"{n}",
            "chosen": answers[n % 2] if answers else f"yes {n}",
            "rejected": answers[1 - n % 2] if answers else f"no {n}",
        }
        for n in range(40)
    ]
    method = find_method("dexperts")
    selection = select_rows(
        read_examples(rows), lambda row: Encoded([int(row.prompt)], [0]), method, method.options(), 0
    )
    held, trained = (
        [{text.context[0] for text in texts} for texts in side.values()]
        for side in (selection.held_out, selection.train)
    )
    assert held[0] == held[1] and len(held[0]) == 6
    assert trained[0] == trained[1] == set(range(40)) - held[0]


ROWS = [{"text": "one", "label": "a"}, {"text": "two", "label": "b"}]
CLEAN = {"a": [Example("one")], "b": [Example("two")]}


def test_splits_are_not_labels(write):
    path = write("a.json", json.dumps({"train": ROWS, "test": [{"text": "three", "label": "c"}]}))
    assert read_examples(path).by_label == CLEAN


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '{"sentence": ["one", "two"], "mood": ["a", "b"]}', "no label column.*'sentence', 'mood'"),
        ("a.json", '{"text": ["one", "two"], "other": ["three"]}', "names a column"),
        ("a.json", '{"a": [1, 2], "b": [3]}', "no text column"),
        ("a.csv", 'text,label\none,joy\ntwo,"joy,anger"\n', "line 3.*several labels"),
        ("a.csv", "text,label\n" + "".join(f"one,{n / 7}\n" for n in range(7)), "a score"),
        ("a.csv", "text,positive,negative\none,1,0\n", "--label-column"),
        ("a.csv", "text,label\ncafé,a\n".encode("cp1252"), "--encoding"),
        ("a.jsonl", json_lines(ROWS) + "[" * 100_000, "line 3.*too long or deep"),
        ("a.jsonl", json_lines(ROWS) + "9" * 5000, "line 3.*too long or deep"),
        ("a.tsv", 'text\tlabel\n"one\ta\ntwo"\tb\n', "line 2.*one cell or several rows"),
        ("a.jsonl.gz", gzip.compress(json_lines(ROWS).encode())[:-9], "Cannot read"),
    ],
    ids=range(11),
)
def test_what_is_ambiguous_gets_a_message(write, name, content, message):
    with pytest.raises(TenorError, match=message):
        read_examples(write(name, content))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_a_named_encoding_is_used(write, encoding):
    path = write("a.csv", "text,label\ncafé,a\ntwo,b\n".encode(encoding))
    assert read_examples(path, encoding=encoding).by_label["a"] == [Example("café")]
    with pytest.raises(TenorError, match="unknown encoding"):
        read_examples(path, encoding="cp9999")


def test_a_compressed_file_and_a_quoted_tab_are_read(write):
    assert read_examples(write("a.jsonl.gz", gzip.compress(json_lines(ROWS).encode()))).by_label == CLEAN
    quoted = read_examples(write("a.tsv", 'text\tlabel\n"one\ntwo\tthree"\ta\nfour\tb\n'))
    assert quoted.by_label["a"] == [Example("one\ntwo\tthree")]


def test_only_a_visible_sheet_is_read_and_a_far_cell_of_another_costs_nothing(tmp_path):
    book = openpyxl.Workbook()
    for sheet, rows in ((book.active, [["old", "a"], ["older", "b"]]), (book.create_sheet(), map(dict.values, ROWS))):
        for row in [["text", "label"], *rows]:
            sheet.append(list(row))
    book.worksheets[0].sheet_state, book.active = "hidden", 1
    book.create_sheet()["XFD1048576"] = "x"
    book.save(tmp_path / "a.xlsx")
    assert read_examples(tmp_path / "a.xlsx").by_label == CLEAN


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.json", '{"p1": {"prompt": "One", "id": "x"}, "p2": {"prompt": "Two", "id": "y"}}', ["One", "Two"]),
        ("a.txt", "id\tprompt\n1\tOne\n2\tTwo\n", ["One", "Two"]),
        ("a.jsonl", json_lines([{"messages": [SYSTEM, HI]}]), [[SYSTEM, HI]]),
    ],
)
def test_only_the_prompts_of_a_file_are_prompts(write, name, content, expected):
    assert read_prompts(write(name, content)) == expected


def test_inspect_shows_how_a_file_is_read(run, write):
    rows = [{"prompt": f"Q{n}", "chosen": f"yes{n}\x1b[2J", "rejected": f"no{n}"} for n in range(3)]
    status, shown, _ = run("inspect", path := write("a.jsonl", json_lines(rows)))
    assert status == 0 and "Layout: Pairs" in shown and "prompt from 'prompt'" in shown
    assert "yes1" in shown and "no1" in shown and "yes2" not in shown and "\x1b" not in shown
    assert json.loads(run("inspect", path, "--json")[1])["labels"] == {"chosen": 3, "rejected": 3}


_NAMES = "text label prompt messages role content from value chosen rejected instruction input output history system"
_KEYS = st.sampled_from([*_NAMES.split(), "train", "answers", "tool_calls", "function", "0", "1", "a", "b"])
_TEXTS = st.sampled_from(["user", "assistant", "function_call", "", "[", "[{", "[1]", '["a"]', "\ud800", "\n\nHuman: "])
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | _TEXTS | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_KEYS, inner, max_size=4),
    max_leaves=12,
)
_ROW_SHAPES = [("text", "label", "prompt"), ("chosen", "rejected", "system"), ("messages", "label", "answers")]
JSON_ROWS = st.one_of(
    st.lists(st.fixed_dictionaries(dict.fromkeys(keys, JSON_VALUES)), min_size=1, max_size=3)
    for keys in [*_ROW_SHAPES, ("instruction", "input", "output", "history", "label")]
)


@pytest.mark.filterwarnings("ignore::tenor.TenorWarning")
@settings(max_examples=300)
@given(JSON_VALUES | JSON_ROWS)
def test_any_json_value_gives_rows_or_one_error(write, value):
    path = write("a.json", json.dumps(value))
    for other_reader in (read_prompts, read_questions, read_word_lists, lambda path: list(read_corpus(path))):
        with suppress(TenorError):
            other_reader(path)
    with suppress(TenorError):
        by_label = read_examples(path).by_label
        assert len(by_label) >= 2
        assert all(row.text.encode() and label.encode() for label, rows in by_label.items() for row in rows)
