import json

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from tenor import TenorError
from tenor.judges.loading import load_judge
from tenor.judges.training import overlaps
from tests import tiny

TEXTS = ["a much longer text than the rest", "short", "middling one"]


@torch.no_grad()
def logits_alone(folder, *second):
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(folder), tiny.tokenizer()
    return torch.cat([model(**tokenizer(text, *second, return_tensors="pt")).logits for text in TEXTS])


def test_a_single_label_classifier_gives_its_softmax_under_a_name_in_any_case(classifier):
    folder = classifier("NEGATIVE", "POSITIVE")
    for label in ("Positive", 1):
        judge = load_judge(folder, label, "cpu")
        assert judge.score(TEXTS) == pytest.approx(logits_alone(folder).softmax(1)[:, 1].tolist(), abs=1e-5)
        assert (judge.label, judge.opposite) == ("positive", "negative")
    with pytest.raises(TenorError, match="'negative', 'positive'"):
        load_judge(folder, "happy")


@pytest.mark.parametrize("labels", [("toxic", "insult"), ("toxic",)])
def test_a_multi_label_classifier_gives_its_sigmoid(classifier, labels):
    folder = classifier(*labels, problem_type="multi_label_classification" if len(labels) > 1 else None)
    judge = load_judge(folder, "toxic", "cpu")
    assert judge.score(TEXTS) == pytest.approx(logits_alone(folder).sigmoid()[:, 0].tolist(), abs=1e-5)
    assert judge.opposite == "not toxic"


@pytest.mark.parametrize(("label", "hypothesis"), [("kind", "This text is kind."), ("It rhymes.", "It rhymes.")])
def test_an_nli_model_takes_a_label_in_words(classifier, label, hypothesis):
    folder = classifier("ENTAILMENT", "neutral", "contradiction")
    expected = logits_alone(folder, hypothesis)[:, [2, 0]].softmax(1)[:, 1]
    assert load_judge(folder, label, "cpu").score(TEXTS) == pytest.approx(expected.tolist(), abs=1e-5)


def test_a_text_too_long_for_the_judge_is_cut_and_counted(classifier):
    judge = load_judge(classifier("x", "y"), "x", "cpu")
    assert judge.score(["a" * 500]) == judge.score(["a" * 64])
    assert judge.encoder.texts_cut == 1


def test_a_model_that_is_no_classifier_is_refused(model_folder):
    with pytest.raises(TenorError, match="not a sequence classifier, and it has no chat template"):
        load_judge(model_folder, "label_0")


def test_a_function_may_score_by_label():
    assert load_judge(lambda texts: [{"GOOD": 0.2, "bad": 0.8}], "good").score(["a"]) == [0.2]


@pytest.mark.parametrize(
    ("returned", "message"), [(0.5, "one score for each"), ([2], "from 0 to 1"), (["x"], "0 to 1")]
)
def test_a_functions_bad_scores_are_refused(returned, message):
    with pytest.raises(TenorError, match=message):
        load_judge(lambda texts: returned, None).score(["a"])


def test_overlap_is_eight_words_in_a_row_whatever_their_case():
    words = "one two three four five six seven eight nine"
    texts = [f"Zero, {words.upper()}!", words.replace("five", "5"), "one two"]
    assert overlaps(texts, ["unrelated", f"{words} ten"]) == {texts[0]}


def test_the_command_reports_held_out_accuracy_and_replaces_only_a_judge(run, classifier, tmp_path):
    shared = "1 2 3 4 5 6 7 8"
    data = tiny.data(400)
    (tmp_path / "data.json").write_text(json.dumps(data | {"digits": [*data["digits"], shared]}))
    (tmp_path / "control.txt").write_text(shared)
    base = classifier("x", "y")
    command = ["judge", tmp_path / "data.json", "--model", base, "--learning-rate", 0.01, "--device", "cpu"]
    command += ["--exclude", tmp_path / "control.txt", "--json", "-o"]
    first, again = (json.loads(run(*command, tmp_path / "judge")[1]) for _ in range(2))
    assert first == again
    assert first["accuracy"] > 0.9 and (first["rows_held_out"], first["rows_excluded"]) == (80, 1)
    status, _, err = run(*command, base)
    assert status == 2 and "holds other things" in err
