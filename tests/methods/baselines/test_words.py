import pytest

from tenor import TenorError
from tenor.methods.baselines.words import WordOptions
from tests import tiny

ROWS = tiny.examples({"bad": ["x"], "good": ["y"]})
LISTS = {"bad": ["awful", "let down"], "good": ["naïve", "fine"]}


@pytest.mark.parametrize(
    "files",
    [
        {"w.csv": "word,label\nawful,bad\nlet down,bad\nnaïve,good\nfine,good\n"},
        {"w.csv": "\ufeffLabel;Words\r\nBad;awful, let  down\r\n;\r\nGood ;naïve\r\ngood;fine, naïve\r\n"},
        {"w.json": '{"bad": ["awful", "let down"], "good": ["naïve", "fine"]}'},
        {"w/bad.txt": "awful\n\n let down \n", "w/good.txt": "naïve, fine,"},
    ],
)
def test_word_lists_are_read_as_people_type_them(files, tmp_path):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(text.encode())
    [source] = tmp_path.iterdir()
    assert WordOptions.parse({"words": source}).resolve_auto(ROWS).words == LISTS


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ({"bad": ["a"]}, "data's labels are 'bad', 'good'"),
        ({"bad": ["a"], "good": [" "]}, "There are words for 'bad', but"),
        ({"bad": ["a"], "good": list(map(str, range(10_001)))}, "the limit"),
        ("missing.csv", "no file or folder"),
    ],
)
def test_lists_that_do_not_fit_are_refused(words, message):
    with pytest.raises(TenorError, match=message):
        WordOptions.parse({"words": words}).resolve_auto(ROWS)
