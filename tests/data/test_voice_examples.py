import pytest

from tenor import TenorError, TenorWarning
from tenor.data.documents import pieces_of
from tenor.data.examples import read_examples
from tenor.data.voice_examples import VoiceExample, read_scrubbed_examples, read_voice_examples
from tests.data.formats import WRITERS
from tests.data.test_misreads import ASK, SYSTEM, WAIT, YES, lines, turn

CHAT = [SYSTEM, ASK, *WAIT, YES]
EVERY_TURN = [VoiceExample([SYSTEM, ASK], "Which?"), VoiceExample(CHAT[:-1], "Yes")]
SPEAKERS = {"system": "system", "user": "human", "assistant": "gpt"}


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": CHAT}, EVERY_TURN),
        ({"messages": [*CHAT, turn("user", "Bye")], "label": "a"}, EVERY_TURN),
        ({"messages": CHAT, "text": "<u>Well?<a>Which?<u>That.<a>Yes"}, EVERY_TURN),
        ({"conversations": [{"from": SPEAKERS[t["role"]], "value": t["content"]} for t in CHAT]}, EVERY_TURN),
        (
            {"system": "Be brief.", "history": [["Well?", "Which?"]], "instruction": "That.", "output": "Yes"},
            EVERY_TURN,
        ),
        ({"messages": [SYSTEM, ASK, WAIT[0] | {"weight": 0}, WAIT[1], YES]}, EVERY_TURN[1:]),
        ({"messages": CHAT[:-1], "draft": "No", "rewrite": "Yes"}, EVERY_TURN[1:]),
        ({"chosen": CHAT, "rejected": [*CHAT[:-1], turn("assistant", "No")]}, EVERY_TURN[1:]),
        ({"question": "Well?", "answer": "<think>Hm</think>Yes"}, [VoiceExample([ASK], "Yes")]),
        ({"body": "Yes"}, [VoiceExample([], "Yes")]),
        (
            {"messages": [SYSTEM, turn("assistant", "Hello"), ASK, WAIT[0], YES]},
            [VoiceExample([], "Hello")]
            + [VoiceExample([SYSTEM, turn("assistant", "Hello"), ASK], text) for text in ("Which?", "Yes")],
        ),
    ],
)
def test_each_text_in_the_voice_comes_once_with_what_it_answers(row, expected):
    assert read_voice_examples([row, row]) == expected


@pytest.mark.parametrize("name", [name for name in WRITERS if name != "label_studio.json"])
def test_every_format_gives_the_same_examples(tmp_path, name):
    WRITERS[name](tmp_path / name, [{"messages": CHAT, "id": "1"}, {"messages": [ASK, YES], "id": "2"}])
    assert read_voice_examples(tmp_path / name) == [*EVERY_TURN, VoiceExample([ASK], "Yes")]


def test_documents_lose_their_front_matter_and_other_files_are_named(write, tmp_path, capsys):
    first = write("posts/a.md", b"---\r\ntitle: One\r\ntags: [x]\r\n---\r\nFirst post.\r\n\r\nIts end.\r\n")
    write("posts/2024/b.txt", '+++\ntitle = "Two"\n+++\nSecond post.'), write("posts/empty.md", "")
    write("posts/c.md", "---\nA rule, and then another.\n---\nThird post.")
    write("posts/package.json", '{"description": "My blog"}'), write("posts/README.md", "How to build")
    texts = ["Second post.", "First post.\n\nIts end.", "---\nA rule, and then another.\n---\nThird post."]
    assert read_voice_examples(tmp_path / "posts") == [VoiceExample([], text) for text in texts]
    assert "'README.md', 'package.json'" in capsys.readouterr().err
    both = [first, write("chats.jsonl", lines([{"messages": CHAT}]))]
    assert read_voice_examples(both) == [VoiceExample([], texts[1]), *EVERY_TURN]


def test_a_long_document_is_split_between_paragraphs_and_loses_no_word():
    paragraph, code = "Four words go here. " * 15, "```\n" + "x = 1\n\n" * 70 + "```"
    text = "\n\n".join([paragraph, paragraph, "## Next", paragraph, paragraph, code, paragraph * 6, "Bye."])
    pieces = pieces_of(text)
    assert " ".join(pieces).split() == text.split()
    assert pieces[1].startswith("## Next") and pieces[2] == code
    assert [len(piece.split()) for piece in pieces] == [120, 122, 212, 120, 120, 121]
    # Each sentence counts as four words: one for the run, and three for its six characters.
    assert pieces_of("这是一个句子。" * 90) == ["这是一个句子。" * 30] * 3


def test_data_with_no_text_in_the_voice_is_refused(write):
    with pytest.raises(TenorError, match=r"a\.jsonl has no text.*'assistant'"):
        read_voice_examples(write("a.jsonl", lines([{"messages": [ASK, turn("clerk", "Yes")]}])))
    with pytest.raises(TenorError, match=r"no text column.*'id', 'story'"):
        read_voice_examples(path := write("a.csv", "id,story\n1,Once"))
    assert read_voice_examples(path, text_column="story") == [VoiceExample([], "Once")]


def test_the_minimum_is_of_the_examples_given_so_long_as_half_outlast_the_scrubbing():
    def examples(plain):
        texts = [f"Happy to help with step {n}!" if n < plain else f"Order {77100 + n} has shipped." for n in range(40)]
        return [{"text": text} for text in texts]

    assert len(read_scrubbed_examples(examples(20), 40)) == 20
    with pytest.raises(TenorError, match="Only 19 of the 40 examples can be used"):
        read_scrubbed_examples(examples(19), 40)


def test_unlabelled_texts_given_as_plain_data_are_pointed_to_examples(write, tmp_path):
    for number in range(5):
        write(f"md/{number}.md", "A post."), write(f"txt/{number}.txt", "A post.")
    for source in (
        write("a.jsonl", lines([{"messages": CHAT}])),
        *(tmp_path / n for n in ("md", "md/0.md", "txt/0.txt")),
    ):
        with pytest.raises(TenorError, match="--examples"):
            read_examples(source)
    with pytest.warns(TenorWarning, match="is a label.*--examples"):
        read_examples(tmp_path / "txt")
