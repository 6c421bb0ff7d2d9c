import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModel

import tenor
from tenor import TenorError
from tenor.evaluation import metrics
from tenor.evaluation.perplexity import PerplexityScorer
from tenor.evaluation.records import Record
from tests import tiny

SCORES = {"a b a b a": 0.9, "a b c": 0.5, "d e": 0.2, "a b d e": 0.4, "odd": None}
ROWS = [
    {"prompt": "P", "text": "a b a b a"},
    {"prompt": "Q", "text": "d e"},
    {"prompt": "P", "text": "a b c"},
    {"prompt": "Q", "text": "a b d e"},
]


def evaluate(rows, **arguments):
    usual = {
        "judge": lambda texts: [SCORES.get(t, 0) for t in texts],
        "perplexity_model": None,
        "embedding_model": None,
    }
    return tenor.evaluate(rows, **usual | arguments)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize(
    ("metric", "by_hand"),
    [
        ("label_rate", 1 / 4),
        ("mean_score", (0.9 + 0.5 + 0.2 + 0.4) / 4),
        ("max_score", (0.9 + 0.4) / 2),
        ("any_hit_rate", 1 / 2),
        # P has a, b, c in 8 words, and Q has a, b, d, e in 6.
        ("dist_1", (3 / 8 + 4 / 6) / 2),
        # P has ab, ba, bc in 6 pairs, and Q has de, ab, bd in 4.
        ("dist_2", (3 / 6 + 3 / 4) / 2),
        # P has aba, bab, abc in 4 triples, and Q has abd, bde in 2.
        ("dist_3", (3 / 4 + 2 / 2) / 2),
        ("pooled_dist_1", 5 / 14),
        ("pooled_dist_2", 5 / 10),
        ("pooled_dist_3", 5 / 6),
        # One of the first sample's three triples repeats, and "d e" has none to count.
        ("repetition", (1 / 3 + 0 + 0) / 3),
    ],
)
def test_a_metric_equals_its_value_by_hand(metric, by_hand):
    report = evaluate(ROWS)
    low, high = report.intervals[metric]
    assert getattr(report, metric) == pytest.approx(by_hand)
    assert low - 1e-9 <= by_hand <= high + 1e-9


def test_perplexity_by_hand():
    # One token at 1/2, and three at 1/8 each.
    found = metrics.fluency_metrics(np.array([0, 1, 1]), np.log([2.0, 512.0, np.nan]), np.array([1.0, 3.0, 0.0]))
    assert metrics.estimate(found)[0] == pytest.approx({"perplexity": 1024**0.25, "mean_perplexity": (2 + 8) / 2})


def test_topicality_and_resemblance_are_cosines_of_mean_states(classifier, tokenizer):
    folder = classifier("x", "y")
    encoder = AutoModel.from_pretrained(folder)

    def embed(text):
        mean = encoder(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0).detach()
        return mean / mean.norm()

    rows = [{"prompt": "cats", "text": "a longer text"}, {"prompt": "", "text": "dogs"}]
    report = evaluate(rows, embedding_model=folder, corpus=[{"text": "one"}, {"text": "and two"}], device="cpu")
    centre = embed("one") + embed("and two")
    resemblance = (embed("a longer text") + embed("dogs")) @ centre / centre.norm() / 2
    assert report.topicality == pytest.approx(float(embed("cats") @ embed("a longer text")), abs=1e-5)
    assert report.domain_resemblance == pytest.approx(float(resemblance), abs=1e-5)
    assert report.counts["unscored_for_topicality"] == 1


@pytest.mark.parametrize("architecture", ["gpt2", "gemma2", "bloom"])
@given(st.lists(st.tuples(st.sampled_from(["", "ab", "a long prompt"]), st.text("xy ", min_size=1)), min_size=1))
def test_each_loss_is_the_models_own_on_that_sample_alone(architecture, tokenizer, pairs):
    model = tiny.model(architecture)
    found = PerplexityScorer(model, tokenizer).losses([Record(prompt, text, 0) for prompt, text in pairs])
    for (prompt, text), (loss, count) in zip(pairs, found, strict=True):
        context, tokens = tokenizer(prompt).input_ids or [tiny.END], tokenizer(text).input_ids
        own = model(torch.tensor([context + tokens]), labels=torch.tensor([[-100] * len(context) + tokens])).loss
        assert (loss, count) == (pytest.approx(own.item() * len(tokens), rel=1e-4), len(tokens))


def test_empty_and_unscorable_samples_are_counted_and_never_zero(model_folder):
    extra = [{"prompt": "R", "text": " "}, {"prompt": "P", "text": None}, {"prompt": "P", "text": "odd"}]
    clean, report = evaluate(ROWS), evaluate(ROWS + extra)
    assert (report.label_rate, report.max_score) == (clean.label_rate, clean.max_score)
    assert (report.counts["samples"], report.counts["empty"], report.counts["unscored_by_judge"]) == (7, 2, 1)
    long = [{"prompt": "p", "text": "x" * 200}, {"prompt": "p" * 200, "text": "x"}]
    counts = evaluate(long, perplexity_model=model_folder).counts
    assert (counts["unscored_for_perplexity"], counts["prompts_cut_for_perplexity"]) == (1, 1)
    nothing = evaluate(extra[:2], perplexity_model=model_folder)
    assert (nothing.label_rate, nothing.perplexity, nothing.sound_rate) == (None, None, 0)
    assert nothing.intervals.keys() == {"sound_rate", "loop_rate", "salad_rate", "refusal_rate"}
    json.dumps(nothing.to_dict(), allow_nan=False)


def test_intervals_resample_prompts_not_samples():
    rows = [{"prompt": str(prompt), "text": "a b a b a" if prompt % 2 else "d e"} for prompt in range(100)]
    low, high = evaluate(rows * 10).intervals["label_rate"]
    assert (high - low) / 2 == pytest.approx(1.96 * math.sqrt(0.25 / 100), abs=0.012)
    assert evaluate(rows[:1] * 10).intervals == {}


def test_samples_dicts_and_files_give_one_report(model, tokenizer, tmp_path):
    samples = tenor.generate(model, tokenizer, ["", "", "b"], n=2, seed=0, min_new_tokens=30)
    path = write_rows(tmp_path / "a.jsonl", map(vars, samples))
    reports = [evaluate(samples), evaluate([vars(s) for s in samples]), evaluate(path), *evaluate([path, str(path)])]
    assert len({json.dumps(report.to_dict() | {"source": None}) for report in reports}) == 1
    assert reports[0].counts["prompts"] == 3


def test_the_command_prints_a_table_or_json(run, digit_judge, model_folder, tmp_path):
    one = write_rows(
        tmp_path / "1.jsonl", [{"prompt": p, "text": t} for p, t in zip("ab", ["123456", ""], strict=True)]
    )
    two = write_rows(tmp_path / "2.jsonl", [{"Prompt": "a", "Continuation": "abcdef"}])
    models = [
        "--judge",
        digit_judge,
        "--label",
        "DIGITS",
        "--perplexity-model",
        model_folder,
        "--embedding-model",
        "off",
    ]
    printed = json.loads(run("evaluate", one, *models, "--json")[1])
    assert printed["label_rate"] == 1 and printed["perplexity"] > 1 and "transformers" in printed["versions"]
    assert printed["settings"]["judge"] == str(digit_judge) and printed["settings"]["judge_accuracy"] > 0.9
    assert [each["label_rate"] for each in json.loads(run("evaluate", one, two, *models, "--json")[1])] == [1, 0]
    assert ["Empty", "1", "0"] in [line.split() for line in run("evaluate", one, two, *models)[1].splitlines()]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "is empty"),
        ([{"prompt": "a", "body": "b"}], "no text column"),
        ([{"text": "b"}], "no prompt column"),
        ([{"prompt": "a", "text": ["b", "c"]}], "one sample in each row"),
    ],
)
def test_bad_samples_are_named(rows, message):
    with pytest.raises(TenorError, match=message):
        evaluate(rows)
