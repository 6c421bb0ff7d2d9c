"""The method `layers`: its teachers, its student, and what a user can get wrong."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tenor
from tenor import TenorError
from tenor.chat.format import ChatFormat
from tenor.engine.sampling_params import SamplingParams
from tenor.engine.scoring import sample_base_model
from tenor.evaluation.requests import built_in_requests
from tenor.methods.layers import distillation, imitation
from tenor.methods.layers.description import DescriptionTeacher
from tenor.methods.layers.prompts import PromptSampler, TrainingPrompt, stock_prompts
from tenor.methods.layers.repeats import continues_run
from tenor.methods.layers.student import initial_state, lora_factors
from tenor.methods.layers.targets import Targets
from tenor.methods.layers.teacher import ControlTeacher
from tenor.models.encoding import Encoded
from tenor.models.layers import output_projections
from tenor.runtime.optimiser import seeded
from tenor.runtime.tensor_files import digest
from tests import tiny

QUICK = tiny.QUICK["layers"] | {"check_samples": 0}
QUICK_VOICE = tiny.QUICK_VOICE | {"check_samples": 0}
FLAGS, VOICE_FLAGS = ([f"--set={name}={value}" for name, value in each.items()] for each in (QUICK, QUICK_VOICE))


def described(model, chat=False, options=None, **changes):
    arguments = {"describe": "Say 1234", "label": "Digits", "prompts": tiny.PROMPTS} | changes
    return tenor.train(model=model, tokenizer=tiny.tokenizer(chat), options=QUICK_VOICE | (options or {}), **arguments)


@pytest.fixture(scope="module")
def voice():
    model = tiny.model("llama")
    return model, described(model)


@pytest.mark.parametrize(
    ("architecture", "module"),
    [
        ("gpt2", "mlp.c_proj"),
        ("llama", "mlp.down_proj"),
        ("gpt_neox", "mlp.dense_4h_to_h"),
        ("phi", "mlp.fc2"),
        ("mixtral", "self_attn.o_proj"),
        ("falcon_h1", "feed_forward.down_proj"),
        ("mamba", "mixer.in_proj"),
    ],
)
def test_each_layer_is_shifted_where_every_token_passes(architecture, module):
    names = output_projections(tiny.model(architecture))
    assert [name.split(".", 2)[2] for name in names] == [f"0.{module}", f"1.{module}"]


@pytest.mark.parametrize("architecture", ["falcon_h1", "mamba"])
def test_a_hybrid_or_recurrent_model_can_be_taught(architecture, monkeypatch):
    # A random Mamba hardly remembers the description, which would rightly be refused.
    monkeypatch.setattr("tenor.methods.layers.description.MIN_EFFECT", 0)
    model = tiny.model(architecture)
    view = tenor.apply(model, described(model).toward("digits"))
    assert not torch.allclose(tiny.own_log_probs(view, [1, 2, 3]), tiny.own_log_probs(model, [1, 2, 3]), atol=1e-2)


def test_targets_go_from_the_base_model_to_the_teacher():
    generator = torch.Generator().manual_seed(0)
    base, teacher = torch.randn(2, 5, 300, generator=generator).log_softmax(2)
    targets = Targets.between(base, teacher)
    torch.testing.assert_close(targets.divergence(base, 0), torch.zeros(5), atol=1e-5, rtol=0)
    torch.testing.assert_close(targets.divergence(teacher, 1), torch.zeros(5), atol=1e-5, rtol=0)
    assert (targets.divergence(base, 1) > targets.divergence(base, 0.5)).all()


def test_a_control_teaches_with_its_guard_and_its_fade_and_against_loops(model, control, tokenizer):
    control, context, reply = control.with_options(guard=200), tokenizer("123").input_ids, tokenizer("45a4.").input_ids
    view = tenor.apply(model, control.toward("digits"))
    wanted = {"output_scores": True, "return_dict_in_generate": True, "do_sample": False, "max_new_tokens": 1}
    scores = torch.cat([view.generate(torch.tensor([context + reply[:n]]), **wanted).scores[0] for n in range(5)])
    # The last token follows a 4, so a 5 would repeat a pair.
    assert scores[-1, reply[1]].isfinite()
    scores[-1, reply[1]] -= 2
    [targets] = ControlTeacher(control, model).targets([TrainingPrompt("123", context, 0)], [reply])
    expected = scores.softmax(1).gather(1, targets.candidates)
    torch.testing.assert_close((targets.base + targets.shift).exp()[:, :-1], expected, atol=1e-4, rtol=0)


def test_an_opposite_changes_what_is_learned(voice):
    model, control = voice
    assert digest(described(model, opposite="Say abcd")._weights) != digest(control._weights)


def test_most_practice_is_under_the_system_prompt_that_will_be_served():
    with seeded(0):
        sampler = PromptSampler([], ChatFormat(tiny.tokenizer(chat=True)), True, 500, 30, "Sell lamps.")
        prompts = [each.prompt for each in sampler.voiced(30, 1, []) + sampler.fixed(30, 1)]
    assert 30 < sum("Sell lamps." in str(prompt) for prompt in prompts) < 60


def test_training_never_sees_the_requests_that_check_it():
    sampler = PromptSampler([], ChatFormat(tiny.tokenizer(chat=True)), True, 500, 1000)
    practised = str([each.prompt for each in sampler.voiced(600, 1, []) + sampler.fixed(300, 1)])
    assert "{name}" not in practised and "{a}" not in practised
    assert not [request.prompt for request in built_in_requests(chat=True) if request.prompt in practised]


def test_the_first_gates_tell_a_reply_and_its_first_token_from_the_prompt(tokenizer):
    model = tiny.model("llama", intermediate_size=256)
    replies = [
        Encoded(tokenizer(f"{word}:").input_ids, tokenizer("12345678").input_ids) for word in ["abcdef", "fed"] * 8
    ]
    with seeded(0):
        [(name, (down, up)), _] = lora_factors(initial_state(model, replies, [], 1, 2)).items()
    inputs = []
    model.get_submodule(name).register_forward_pre_hook(lambda _, given: inputs.append(given[0][0]))
    tiny.own_log_probs(model, replies[0].context + replies[0].text[:-1])
    wanted = torch.tensor([[0, 0]] * 6 + [[1, 1]] + [[1, 0]] * 7).float()
    torch.testing.assert_close(inputs[0] @ down[0].T, wanted, atol=0.3, rtol=0)
    assert not up.any()


@given(st.lists(st.integers(0, 3), min_size=1, max_size=12), st.integers(1, 3))
def test_a_repeated_run_is_found_only_in_the_text_before_it(reply, length):
    found = continues_run(torch.tensor(reply), torch.arange(4).expand(len(reply), 4), length)
    text = "".join(map(str, reply))
    for place in range(len(reply)):
        expected = [place >= length and f"{text[place - length + 1 : place]}{n}" in text[:place] for n in range(4)]
        assert found[place].tolist() == expected


def test_away_from_a_description_is_the_negative_of_its_lora(voice):
    model, control = voice
    assert control.labels == ["not digits", "digits"]
    both = tenor.apply(model, control.toward("digits") + control.toward("not digits"))
    torch.testing.assert_close(tiny.own_log_probs(both, [1, 2]), tiny.own_log_probs(model, [1, 2]), atol=1e-4, rtol=0)


def test_tasks_change_less_for_being_preserved():
    model, chat_format = tiny.model("llama", max_position_embeddings=512), ChatFormat(tiny.tokenizer(chat=True))
    # Other tasks than training drew, of the same kinds.
    with seeded(1):
        contexts = [each.context for each in PromptSampler(["a"], chat_format, True, 400, 1).fixed(10, 1)]
        texts = sample_base_model(model, contexts, SamplingParams(max_new_tokens=8))

    def change(questions):
        options = {"plain_questions": questions, "rounds": 1}
        view, total = tenor.apply(model, described(model, True, options).toward("digits")), 0
        for text in texts:
            base, steered = (tiny.own_log_probs(each, text.context + text.text) for each in (model, view))
            total += (base.exp() * (base - steered)).sum(1)[len(text.context) - 1 : -1].sum()
        return total

    assert change(20) < 0.5 * change(0)


def test_later_turns_follow_earlier_replies():
    tokenizer = tiny.tokenizer(chat=True)
    dealt = PromptSampler(["Next?"], ChatFormat(tokenizer), True, 100, 4).voiced(
        4, 1, [("First?", tokenizer("So. And th").input_ids)]
    )
    [chat] = [each.prompt for each in dealt if each.prompt != "Next?"]
    assert [message["content"] for message in chat] == ["First?", "So.", "Next?"]


@pytest.mark.parametrize("module, step", [(imitation._Writer, "write"), (distillation, "_run_round")])
def test_a_killed_job_carries_on_from_its_last_round(module, step, model, control, tmp_path, monkeypatch):
    def train(**arguments):
        if module is not distillation:
            return described(model, **arguments)
        return tenor.train(teacher=control, model=model, tokenizer=tiny.tokenizer(), options=QUICK, **arguments)

    unbroken, whole_step, started = train(), getattr(module, step), []

    def die_in_the_second(*arguments):
        started.append(arguments)
        if len(started) == 2:
            raise KeyboardInterrupt
        return whole_step(*arguments)

    monkeypatch.setattr(module, step, die_in_the_second)
    with pytest.raises(KeyboardInterrupt):
        train(work_dir=tmp_path)
    assert digest(train(work_dir=tmp_path)._weights) == digest(unbroken._weights) and len(started) == 3
    train(work_dir=tmp_path, prompts=["Other", "prompts"])
    assert len(started) == 5


def test_a_teachers_examples_are_written_once_for_a_work_folder(tmp_path, monkeypatch):
    model, write, written = tiny.model("llama", max_position_embeddings=1024), DescriptionTeacher.write_examples, []
    monkeypatch.setattr(DescriptionTeacher, "write_examples", lambda *given: written.append(given) or write(*given))
    first, again = (described(model, True, work_dir=tmp_path) for _ in range(2))
    assert len(written) == 1 and digest(first._weights) == digest(again._weights)
    described(model, True, work_dir=tmp_path, describe="Say 5678")
    assert len(written) == 2


def test_a_writer_gives_the_examples_in_the_models_place(tmp_path):
    tiny.model(vocab_size=300, max_position_embeddings=1024).save_pretrained(tmp_path)
    tiny.tokenizer(chat=True).save_pretrained(tmp_path)
    model = tiny.model("llama", max_position_embeddings=1024)
    own, shown = (described(model, True, options) for options in ({}, {"writer": tmp_path}))
    assert digest(own._weights) != digest(shown._weights)


def test_a_description_that_only_replaces_the_templates_own_prompt_is_not_understood():
    tokenizer = tiny.tokenizer(chat=True)
    # The model's sliding windows do not reach back past the dashes.
    tokenizer.chat_template = (
        "{{ messages[0].content }}" + "-" * 16 + "{{ messages[-1].content }}{{ 'Be kind.' if messages | length == 1 }}"
    )
    model = tiny.model("gemma3_text", layer_types=["sliding_attention"] * 2)
    with pytest.raises(TenorError, match="does not understand"):
        tenor.train(describe="Say 1234", label="digits", model=model, tokenizer=tokenizer, options=QUICK_VOICE)


def test_a_model_that_ignores_the_description_is_said_to():
    model = tiny.model("llama")
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.data.zero_()
    with pytest.raises(TenorError, match=r"does not understand this description.*writer"):
        described(model)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"describe": " \n"}, "is empty"),
        ({"describe": "a" * 10**6}, "the limit is 4,000"),
        ({"describe": "a" * 100}, "quarter of this model's context"),
        ({"describe": ["a"]}, "must be text"),
        ({"opposite": "say 1234"}, "same as the description"),
        ({"opposite": " "}, "opposite is empty"),
        ({"system": "a" * 200}, "system prompt does not fit"),
        ({"label": None}, "--label pirate"),
        ({"data": {"a": ["x"], "b": ["y"]}}, "labelled data has no use"),
        ({"method": "chrt"}, "Only the method layers"),
        ({"prompts": ["a" * 300]}, "No prompt fits"),
        ({"options": {"token_budget": 9000}}, "set round_tokens"),
        ({"options": {"epochs": 2}}, "fitted in one step"),
        ({"options": {"writer": "any/model"}}, "not trained as a chat"),
        ({"options": {"fade": 1}}, "one constant strength"),
        ({"describe": None, "label": None, "teacher": 3}, "teacher must be a control"),
    ],
)
def test_bad_input_is_refused(voice, changes, message):
    with pytest.raises(TenorError, match=message):
        described(voice[0], **changes)


def test_an_option_for_descriptions_is_refused_with_another_teacher(model, control):
    with pytest.raises(TenorError, match="guidance is for training with --describe"):
        tenor.train(teacher=control, model=model, options={"guidance": 2})


def test_the_command_trains_from_a_sentence_and_compares_with_it(run, model_folder, tmp_path):
    folder, flags = tmp_path / "voice", ["--model", model_folder, "--label", "loud", *VOICE_FLAGS]
    assert run("train", "--describe", "Be [bold]LOUD", *flags, "-o", folder)[0] == 0
    assert "Be [bold]LOUD" in run("inspect", folder)[1] and "LOUD" not in (folder / "README.md").read_text()
    compare = "generate", "ab", "--control", folder, "--compare", "--max-new-tokens", 4
    assert "as a system prompt" in run(*compare, "--toward", "loud")[1]
    assert "as a system prompt" not in run(*compare, "--away-from", "loud")[1]


def test_a_teacher_names_its_own_model_and_labels(run, control_folder, tmp_path):
    assert run("train", "--teacher", control_folder, *FLAGS, "-o", tmp_path / "student")[0] == 0
    student, teacher = tenor.load(tmp_path / "student"), tenor.load(control_folder)
    assert (student.method, student.labels, student.base_model) == ("layers", teacher.labels, teacher.base_model)


def test_labelled_data_trains_a_teacher_first(model, tokenizer):
    control = tenor.train(tiny.data(), model=model, tokenizer=tokenizer, method="layers", options=QUICK)
    assert (control.method, control._description.data.taught_by) == ("layers", "chrt")


@pytest.mark.parametrize("chat", [True, False])
def test_the_stock_prompts_are_all_different(chat):
    prompts = stock_prompts(chat)
    assert len(set(prompts)) == len(prompts) > 50 and all(prompts)
