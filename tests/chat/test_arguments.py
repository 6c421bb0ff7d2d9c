"""Chat templates that think, take arguments, open with a long system prompt, or print the date."""

import json

import pytest

import tenor
from tenor import TenorError, TenorWarning
from tenor.chat.encoding import encode_example
from tenor.chat.format import ChatFormat
from tenor.engine.prompts import PromptEncoder
from tenor.methods.common.own_text import sample_own_text
from tenor.training.run import Run
from tests import tiny

HI = [{"role": "user", "content": "Hi"}]
OPENING = "<|turn|>user: Hi<|end|>\n<|turn|>assistant: "
EMPTY_THOUGHT = "<think>\n\n</think>\n\n"


def opening_with(text, condition="true"):
    return (
        tiny.CHAT_TEMPLATE + "{% if add_generation_prompt and " + condition + " %}{{ " + repr(text) + " }}{% endif %}"
    )


# Each template, and what comes before the reply once thinking is off.
THINKERS = {
    "a switch that closes the thought": (opening_with(EMPTY_THOUGHT, "enable_thinking is false"), EMPTY_THOUGHT),
    "a switch that does not open it": (opening_with("<think>", "enable_thinking is not false"), ""),
    "a switch of another name": (opening_with("<think>", "thinking is not false"), ""),
    "no switch": (opening_with("<think>\n"), EMPTY_THOUGHT),
}


def with_template(template):
    (tokenizer := tiny.tokenizer()).chat_template = template
    return tokenizer


def train(model, tokenizer, data=None, **arguments):
    with tiny.unchecked():
        options = {"check_samples": 0}
        return tenor.train(
            data or tiny.data_for("nlc"), model=model, tokenizer=tokenizer, method="nlc", options=options, **arguments
        )


@pytest.fixture
def prompts_read(monkeypatch):
    """The text of each prompt that generation encodes."""
    seen, whole = [], PromptEncoder.sequences

    def sequences(encoder, index, tokens, *more):
        seen.append(tiny.tokenizer().decode(tokens))
        return whole(encoder, index, tokens, *more)

    monkeypatch.setattr(PromptEncoder, "sequences", sequences)
    return seen


@pytest.mark.parametrize("name", THINKERS)
def test_the_reply_is_what_is_learned_and_steered(name, model, prompts_read, tmp_path):
    template, before_reply = THINKERS[name]
    for_training = Run.start(model, tokenizer := with_template(template), {}, 0, None).chat_format
    example = encode_example(for_training, "Yes", "Hi", True, 100)
    assert tokenizer.batch_decode([example.context, example.text]) == [OPENING + before_reply, "Yes<|end|>"]

    train(model, tokenizer).save_pretrained(tmp_path)
    steer = tenor.load(tmp_path).toward("digits")
    for each in (steer, 0 * steer, steer - steer):
        tenor.generate(model, tokenizer, "Hi", each, chat=True, max_new_tokens=1)
        assert prompts_read[-1] == OPENING + before_reply


def test_a_callers_arguments_replace_a_controls_own(model, prompts_read):
    tokenizer = with_template("{{ mood }} " + THINKERS["a switch of another name"][0])
    steer = train(model, tokenizer, chat_template_kwargs={"mood": "calm"}).toward("digits")
    for given in (None, {"mood": "glad", "thinking": True}):
        tenor.generate(model, tokenizer, "Hi", steer, chat=True, max_new_tokens=1, chat_template_kwargs=given)
    assert prompts_read[-2:] == [f"calm {OPENING}", f"glad {OPENING}<think>"]

    other = train(model, tokenizer, chat_template_kwargs={"mood": "sad"}).toward("letters")
    with pytest.raises(TenorError, match="different values of the template argument mood"):
        tenor.generate(model, tokenizer, "Hi", steer + other, chat=True)
    with pytest.raises(TenorError, match="not a variable"):
        tenor.generate(model, tokenizer, "Hi", chat=True, chat_template_kwargs={"chat_template": "x"})


def test_the_commands_pass_arguments_on(run, prompts_read, digit_judge, tmp_path):
    tiny.model().save_pretrained(model := tmp_path / "model")
    with_template("{{ mood }} " + THINKERS["a switch that does not open it"][0]).save_pretrained(model)
    (data := tmp_path / "data.json").write_text(json.dumps(tiny.data_for("nlc")))
    flags = "--method", "nlc", "--set", "check_samples=0", "--template-argument", "mood=calm"
    assert run("train", data, "--model", model, *flags, "-o", tmp_path / "c")[0] == 0
    assert tenor.load(tmp_path / "c").chat_template_kwargs == {"enable_thinking": False, "mood": "calm"}
    generate = "generate", "Hi", "--control", tmp_path / "c", "--toward", "digits", "--max-new-tokens", 1
    assert run(*generate, "--compare", "--template-argument", "enable_thinking=True")[0] == 0
    assert prompts_read[-2:] == [f"calm {OPENING}<think>"] * 2
    assert run(*generate, "-o", tmp_path / "samples.jsonl")[0] == 0
    assert prompts_read[-1] == f"calm {OPENING}"

    prompts_read.clear()
    (prompts := tmp_path / "prompts.txt").write_text("Hi")
    sweep = "sweep", *generate[2:], "--prompts", prompts, "--judge", digit_judge, "--embedding-model", "off"
    sweep += "-o", tmp_path / "sweep.html"
    status, _, errors = run(*sweep, "--perplexity-model", model, "--template-argument", "mood=glad", "--strengths", 1)
    assert status == 0, errors
    assert f"glad {OPENING}" in prompts_read and all(each.startswith("glad ") for each in prompts_read)


def test_trainings_own_samples_stop_at_any_of_the_models_end_tokens(tokenizer):
    (model := tiny.model()).generation_config.eos_token_id = ends = [tiny.END, *range(0, 256, 4)]
    samples = sample_own_text(model, ChatFormat(tokenizer), chat=False, tokens=400)
    assert not {token for sample in samples for token in sample.text[:-1]} & set(ends)
    assert {sample.text[-1] for sample in samples} & set(ends[1:])


def test_a_templates_long_opening_is_kept():
    tokenizer = with_template("Rules. " * 8 + tiny.CHAT_TEMPLATE)
    context = tokenizer.decode(encode_example(ChatFormat(tokenizer), "Yes", "x" * 50 + "Hi", True, 32).context)
    assert context.startswith("Rules. " * 8 + "<|turn|>user: x") and context.endswith("xHi<|end|>\n<|turn|>assistant: ")
    assert "x" * 50 not in context


def test_a_job_keeps_the_date_on_which_it_began(model, tmp_path):
    tokenizer = with_template("{{ strftime_now('%f') }}" + tiny.CHAT_TEMPLATE)
    first, again = (Run.start(model, tokenizer, {}, 0, tmp_path).chat_format.open_reply(HI) for _ in range(2))
    assert first == again != ChatFormat(tokenizer).open_reply(HI)


def test_texts_that_already_hold_the_template_are_warned_of(model):
    data = {label: [f"<|turn|>assistant: {text}" for text in texts] for label, texts in tiny.data_for("nlc").items()}
    with pytest.warns(TenorWarning, match="template's own markup"):
        train(model, tiny.tokenizer(chat=True), data)
