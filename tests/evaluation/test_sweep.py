import json
import shutil
from html.parser import HTMLParser
from types import SimpleNamespace

import pytest

import tenor
from tenor.evaluation.sweep import Curve, Point
from tenor.evaluation.sweep_tables import recommendation
from tests import tiny


def curve(points, raises=True):
    def point(strength, rate, perplexity, diversity=0.9, sound=0.8, answers=0.5):
        report = SimpleNamespace(label_rate=rate, perplexity=perplexity, pooled_dist_2=diversity, sound_rate=sound)
        return Point(strength, [report], [], answers)

    subject = SimpleNamespace(raises=raises, judge=SimpleNamespace(label="kind"))
    return Curve(subject, point(0, 0.5, 40), None, [point(*each) for each in points], 1.25)


def test_the_recommendation_is_the_most_control_within_the_budget():
    points = [(0.5, 0.4, 41), (1, 0.8, 45), (1.5, 0.9, 50), (1.7, 0.9, 49), (2, 0.95, 51), (3, 1.0, 30, 0.5)]
    found = curve(points)
    assert found.recommended.strength == 1.5
    assert list(map(found.objection, found.points)) == ["no gain", None, None, None, "over budget", "repetitive"]
    assert recommendation(found).startswith("Use strength 1.5: the share kind goes from 0.50 to 0.90, at 1.25×")
    assert curve(points, raises=False).recommended.strength == 0.5
    assert curve(points[-2:]).recommended is None


def test_a_strength_that_is_less_sound_or_loses_answers_is_never_recommended():
    found = curve([(0.5, 0.6, 40), (1, 0.9, 30, 0.9, 0.79), (2, 0.9, 30, 0.9, 0.9, 0.44)])
    assert list(map(found.objection, found.points)) == [None, "less sound", "loses answers"]
    assert found.recommended.strength == 0.5


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def sweep(run, digit_judge, model_folder, tmp_path):
    (tmp_path / "prompts.txt").write_text("<script>alert(1)</script>\n<img src=x onerror=y> {{ 1 }}\n12\n")
    usual = ["--prompts", tmp_path / "prompts.txt", "--judge", digit_judge, "-o", tmp_path / "report.html", "-n", 8]
    usual += ["--perplexity-model", model_folder, "--embedding-model", "off", "--strengths", "0,2,0.5"]
    return lambda *arguments: run("sweep", *usual, *arguments)


def test_a_sweep_prints_its_table_and_writes_a_page_in_which_text_stays_text(sweep, control_folder, tmp_path):
    status, out, _ = sweep("--control", control_folder, "--toward", "digits", "--perplexity-budget", 1000)
    assert status == 0 and "guarded base" in out and "0.5" in out
    page = Page(tmp_path / "report.html")
    assert len(advice := out.strip().splitlines()[-1]) > 50 and advice in page.text
    assert page.tags.count("svg") == 1 and "<script>alert(1)</script>" in page.text
    assert not {"script", "img", "link"} & set(page.tags) and not {"src", "href", "onerror"} & page.attributes


def test_a_sweep_samples_as_generate_does_and_compares_with_a_prompt(sweep, control_folder, tmp_path, monkeypatch):
    calls, generate = [], tenor.generate
    monkeypatch.setattr(tenor, "generate", lambda *given, **named: calls.append(named) or generate(*given, **named))
    (questions := tmp_path / "questions.csv").write_text("prompt,answers\n1+1=,two\nwho?,\n")
    flags = "--system", "S", "--against-prompt", "<i>Digits", "--questions", questions, "--strengths", 1, "--json"
    [found] = json.loads(sweep("--control", control_folder, "--toward", "digits", *flags)[1])["curves"]
    assert [point["strength"] for point in found["against_prompt"]] == [0, 1]
    assert found["base"]["right_answer_rate"] == 0
    paragraphs, answers = calls[::2], calls[1::2]
    assert [call["system"] for call in paragraphs] == ["S"] * 3 + ["S\n\n<i>Digits"] * 2
    # As long as the tiny model's context allows.
    assert {(c["max_new_tokens"], c["top_k"], c["top_p"], c["repetition_penalty"]) for c in paragraphs} == {
        (128 - len("S\n\n<i>Digits\n\n<img src=x onerror=y> {{ 1 }}"), None, None, None)
    }
    assert {call["temperature"] for call in answers} == {0}
    assert "Samples under the prompt + 1" in (page := Page(tmp_path / "report.html")).text and "i" not in page.tags


def test_a_sweep_follows_a_students_dial(sweep, tokenizer, tmp_path):
    # The judge cannot read the stray bytes that a wholly random model writes.
    model, control = tiny.trained("layers")
    for each, name in ((model, "model"), (tokenizer, "model"), (control, "student")):
        each.save_pretrained(tmp_path / name)
    flags = "--model", tmp_path / "model", "--toward", "letters", "--json"
    [found] = json.loads(sweep("--control", tmp_path / "student", *flags)[1])["curves"]
    base, weak, strong = (point["mean_score"] for point in (found["base"], *found["points"]))
    assert base < weak < strong


def test_two_controls_give_a_trade_off(sweep, control_folder, tmp_path):
    other = shutil.copytree(control_folder, tmp_path / "<b>other")
    aims = ["--toward", "<b>other:letters", "--toward", "kind:digits"]
    result = json.loads(sweep("--control", control_folder, "--control", other, *aims, "--json")[1])
    assert [curve["name"] for curve in result["curves"]] == ["kind, toward digits", "<b>other, toward letters"]
    assert [point["strength"] for point in result["curves"][0]["points"]] == [0.5, 2]
    digits = [mix["reports"][0]["mean_score"] for mix in result["trade_off"]]
    assert [mix["alpha"] for mix in result["trade_off"]] == [0, 0.25, 0.5, 0.75, 1] and digits[0] < digits[-1]
    assert Page(tmp_path / "report.html").tags.count("svg") == 3
    assert "<b>other" not in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--strengths", "1,nan"], "positive numbers"),
        (["--strengths", "1,1000"], "at most 100"),
        (["--perplexity-budget", "0"], "ratio to the base"),
        (["--judge", "second"], "2 times for 1 controls"),
        (["--label", "happy"], "'digits', 'letters'"),
        (["--against-prompt", " "], "is empty"),
        (["--toward", "letters"], "one label"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_work(sweep, control_folder, tmp_path, arguments, message):
    status, _, err = sweep("--control", control_folder, "--toward", "digits", *arguments)
    assert status == 2 and message in err and "Measuring" not in err
