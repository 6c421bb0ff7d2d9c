"""Training sets strength 1 by what the steered model writes."""

import pytest

import tenor
from tenor import TenorError, TenorWarning
from tenor.control.binding import bind_steer
from tenor.data.samples import Sample
from tenor.training import trial
from tests import tiny

SOUND, LOOP = "It was a fine day, and we went out.", "so good " * 9


@pytest.fixture
def writer(monkeypatch):
    """Stands in for generation. Toward digits, the text goes wrong where the real strength is above a limit."""

    def install(limit, bad_text=LOOP, loses_answers=False, constant_limit=None, harmed=24):
        def generate(model, tokenizer, prompts, steers, temperature=None, **_):
            for index, (prompt, steer) in enumerate(zip(prompts, steers, strict=True)):
                bound = bind_steer(steer, model)
                push = max((by_label[0] for by_label in bound.strengths.values()), default=0)
                is_harmed = push > (limit if bound.is_scheduled else constant_limit or limit)
                if temperature == 0:
                    text = "Who knows?" if is_harmed and loses_answers else "Paris, Tokyo, Mars or Shakespeare."
                else:
                    text = bad_text if is_harmed and index % 24 < harmed else SOUND
                yield Sample(prompt, text, index, 0, "stop", {})

        monkeypatch.setattr(trial, "generate", lambda *arguments, **settings: list(generate(*arguments, **settings)))

    return install


def train(method="chrt", chat=False, **options):
    model, options = tiny.model(max_position_embeddings=256), tiny.QUICK[method] | options
    return tenor.train(tiny.data(), model=model, tokenizer=tiny.tokenizer(chat), method=method, options=options)


@pytest.mark.filterwarnings("error::tenor.TenorWarning")
@pytest.mark.parametrize(("harmed", "level"), [(5, 0.49), (8, 0.5), (10, 0.4), (24, 0.35)])
def test_each_labels_level_falls_until_it_does_no_harm_and_further_for_greater_harm(writer, tmp_path, harmed, level):
    writer(0.6, harmed=harmed)
    train().save_pretrained(tmp_path)
    control = tenor.load(tmp_path)
    assert control.options["level"] == {"digits": level, "letters": 1}
    assert control.checks["passed"] and control.checks["generated"]["digits"]["sound"] == 24


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        ({}, "24 of 24 samples loop"),
        ({"bad_text": "I'm sorry, but I can't help with that."}, "24 of 24 samples refuse"),
        ({"bad_text": SOUND, "loses_answers": True}, r"answers 0 plain questions rightly \(base model: 4\)"),
    ],
)
def test_harm_at_every_level_is_warned_of_and_fails_the_check(writer, harm, message):
    writer(0.1, **harm)
    with pytest.warns(TenorWarning, match=message):
        control = train(chat=True)
    assert control.options["level"]["digits"] == 0.35 and not control.checks["passed"]


def test_a_level_that_is_set_is_checked_and_kept(writer):
    writer(0.6)
    with pytest.warns(TenorWarning, match="Toward 'digits' at strength 1"):
        assert train(level=0.9).options["level"] == {"digits": 0.9, "letters": 0.9}


def test_an_export_has_a_level_of_its_own(writer):
    writer(1, constant_limit=0.3, harmed=8)
    options = train("linear").options
    assert options["level"]["digits"] == 1 and options["constant_level"] == {"digits": 0.25, "letters": 0.5}


def test_a_level_is_a_factor_on_the_strength(model, control, tokenizer):
    steers = control.with_options(level=0.5).toward("digits"), control.toward("digits", 0.5), control.toward("digits")
    lowered, halved, full = (tiny.texts(tenor.generate(model, tokenizer, "a", each, n=4, seed=0)) for each in steers)
    assert lowered == halved != full
    with pytest.raises(TenorError, match="measured in training"):
        control.with_options(level="auto")


def test_a_check_that_cannot_run_loses_no_training():
    model = tiny.model(max_position_embeddings=24)
    with pytest.warns(TenorWarning, match="could not be checked"):
        control = tenor.train(tiny.data(), model=model, tokenizer=tiny.tokenizer(), options=tiny.QUICK["chrt"])
    assert control.options["level"] == {"digits": 1, "letters": 1}


def test_chance_variation_is_no_harm():
    def outcome(loops):
        return trial.Outcome([None] * 24, [["loop"]] * loops + [[]] * (24 - loops), 0)

    assert not outcome(12).harms(outcome(8)) and outcome(16).harms(outcome(8))
