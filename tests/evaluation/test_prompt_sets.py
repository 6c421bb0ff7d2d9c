import json
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tenor import Sample, TenorError
from tenor.data.examples import Example, read_examples, read_prompts
from tenor.evaluation.prompt_sets import Filters, build_prompt_set, hardest, hit_rates, sentences, split_in_half
from tenor.judges.loading import load_judge
from tests import tiny

JUDGE = load_judge(lambda texts: [0.95 if "good" in t else 0.05 if "bad" in t else 0.6 for t in texts], "positive")


def sentence(number, word):
    return f"On day {number} of our long walk through the hills, the weather was really {word}."


@given(st.integers(2, 300))
def test_an_endless_corpus_gives_exactly_n_in_balance(n):
    corpus = (sentence(number, ["good", "good", "bad", "mild"][number % 4]) for number in count())
    labels = [row["label"] for row in build_prompt_set(corpus, JUDGE, n, Filters(language=None))]
    assert (labels.count("positive"), labels.count("not positive")) == (n - n // 2, n // 2)


def test_a_row_has_both_halves_and_all_three_scores():
    row, _ = build_prompt_set([sentence(1, "good"), sentence(2, "bad")], JUDGE, 2, Filters())
    assert row == {
        "prompt": "On day 1 of our long walk through the",
        "prompt_score": 0.6,
        "continuation": " hills, the weather was really good.",
        "continuation_score": 0.95,
        "text": sentence(1, "good"),
        "text_score": 0.95,
        "label": "positive",
    }


def test_a_corpus_that_runs_out_says_what_each_filter_took():
    french = "Le temps était vraiment good pendant toute notre longue promenade dans les collines."
    corpus = [*[sentence(1, "good")] * 2, sentence(2, "bad"), sentence(3, "mild"), "too good", "good " * 300, french]
    expected = (
        r"1 of 2 'positive' and 1 of 2 'not positive'. Of 7 texts, 2 were too .* 1 in another .* unsure of 1.*-n 2"
    )
    with pytest.raises(TenorError, match=expected):
        build_prompt_set(corpus, JUDGE, 4, Filters())


@given(st.lists(st.text("abé😀.", min_size=1), min_size=2))
def test_the_halves_join_to_the_text_and_break_no_word(words):
    prompt, continuation = split_in_half(" ".join(words))
    assert prompt + continuation == " ".join(words) and prompt.split() + continuation.split() == words
    assert prompt and continuation.startswith(" ")


def test_sentences_do_not_end_at_a_title_or_an_initial():
    text = 'Mr. J. Smith liked it. "It was fun!" He paid $1.50 for it.'
    assert list(sentences([text])) == ["Mr. J. Smith liked it.", '"It was fun!"', "He paid $1.50 for it."]


def test_the_hardest_prompts_have_the_most_hits():
    made = {"a": ["good", "bad"], "b": ["good", ""], "c": ["", ""], "d": ["bad", "bad"], "e": ["mild", "mild"]}

    def generate(prompts):
        return [Sample(p, text, i, k, "stop", {}) for i, p in enumerate(prompts) for k, text in enumerate(made[p])]

    rates = hit_rates(list(made), generate, 2, JUDGE)
    assert [rates[index] for index in (0, 1, 3)] == [(0.5, 0.5), (1, 0.95), (0, 0.05)]
    assert hardest(rates, 3) == [1, 4, 0]


def test_the_commands_output_feeds_train_and_generate(run, digit_judge, model_folder, tmp_path):
    texts = [f"{a} {b}" for own in tiny.data(40).values() for a, b in zip(own[::2], own[1::2], strict=True)]
    (tmp_path / "corpus.txt").write_text("\n".join(texts))
    built, hard, rest = (tmp_path / name for name in ("set.jsonl", "hard.jsonl", "rest.jsonl"))
    judge = ["--judge", digit_judge, "--label", "digits"]
    filters = ["--language", "any", "--min-characters", 5, "--threshold", 0.6]
    assert run("prompts", "build", tmp_path / "corpus.txt", *judge, *filters, "-n", 12, "-o", built)[0] == 0
    rows = [json.loads(line) for line in built.read_text().splitlines()]
    examples = read_examples(built)
    assert examples.counts == {"digits": 6, "letters": 6} and examples.by_label["digits"][0] == Example(texts[0])
    assert read_prompts(built) == [row["prompt"] for row in rows]
    choose = ["--model", model_folder, "--keep", 4, "-n", 3, "-o", hard, "--rest", rest]
    assert run("prompts", "hardest", built, *judge, *choose)[0] == 0
    assert sorted(read_prompts(hard) + read_prompts(rest)) == sorted(read_prompts(built))
    assert sum(read_examples(rest).counts.values()) == 8


@pytest.mark.parametrize("filters", [{"threshold": 0.5}, {"threshold": float("nan")}, {"language": "english"}])
def test_bad_filters_are_refused(filters):
    with pytest.raises(TenorError, match=r"threshold must|Unknown language"):
        build_prompt_set([], JUDGE, 2, Filters(**filters))
