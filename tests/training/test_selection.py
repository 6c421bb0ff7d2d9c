"""Which rows and passages are trained on."""

import math

from hypothesis import given
from hypothesis import strategies as st

from tenor.data.examples import Example, LabelledData
from tenor.methods.chrt import Chrt
from tenor.methods.chrt.options import ChrtOptions
from tenor.methods.chrt.recipe import resolve_guard
from tenor.models.encoding import Encoded
from tenor.training.corpus import passages, select_corpus
from tenor.training.selection import select_rows


def encode(example, most=30):
    tokens = list(example.text.encode())
    return Encoded([0, *(example.prompt or "").encode()], tokens[:most], len(tokens) > most)


def decoded(texts):
    return [bytes(text.text).decode() for text in texts]


@given(st.text("ab. \n", max_size=80), st.integers(1, 20))
def test_passages_lose_nothing_and_keep_to_their_length(text, most):
    pieces = passages(text.strip(), most)
    assert "".join("".join(pieces).split()) == "".join(text.split())
    assert all(len(piece) <= most and piece == piece.strip() for piece in pieces)


def test_a_passage_ends_with_a_sentence_or_else_a_word():
    assert passages("One. Two! Three four five six seven", 16) == ["One. Two!", "Three four five", "six seven"]


@given(st.permutations(range(40)), st.integers(1, 300))
def test_a_corpus_sample_meets_its_budget_whatever_the_order_and_repeats(order, budget):
    def chosen(numbers, budget):
        return decoded(select_corpus((Example(f"row {n}") for n in numbers), encode, 30, budget, 0))

    everything, sample = chosen(range(40), math.inf), chosen(order + order[:9], budget)
    assert sample == everything[: len(sample)] and len(set(everything)) == 40
    assert sum(map(len, sample[:-1])) < budget and (sum(map(len, sample)) >= budget or sample == everything)


def selected(rows, **options):
    data = LabelledData({"a": rows, "b": [Example("other")]}, 0)
    settings = ChrtOptions.parse({"chat": False, "packing": 64} | options).resolve_auto(data.by_label)
    return select_rows(data, encode, Chrt(), settings, 0)


def test_packing_joins_short_texts_without_cutting_or_losing_any():
    words = [f"w{'x' * (n % 13)}{n}" for n in range(50)]
    selection = selected([Example(word) for word in words], packing=20)
    joined = decoded(selection.train["a"])
    assert sorted(" ".join(joined).split()) == sorted(words) and len(joined) < 30
    assert (selection.summary.rows_trained, selection.summary.texts_cut) == (51, 0)


def test_replies_are_never_packed():
    plain, prompted = [Example(f"w{n}") for n in range(9)], [Example(f"w{n}", "Why?") for n in range(9)]
    assert [len(own.train["a"]) for own in (selected(plain, chat=True), selected(prompted), selected(plain))] == [
        9,
        9,
        1,
    ]


def test_only_lone_sentences_whose_length_depends_on_the_label_are_packed_unasked():
    def settled(*texts):
        options = ChrtOptions.parse({"chat": False}).resolve_auto({text: [Example(text)] for text in texts})
        return options.packing, resolve_guard(options, {"a": True, "b": True})

    assert settled("It is a cat.", "The animal in question is feline.") == (64, 400)
    assert (
        settled("It is a cat.", "It is a dog.") == settled("No. Go.", "The animal is feline. It sleeps.") == (None, 200)
    )
