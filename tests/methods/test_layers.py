"""The method `layers`: its teachers, its student, and what a user can get wrong."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tenor
from tenor import TenorError
from tenor.chat.format import ChatFormat
from tenor.control.method import Voice
from tenor.engine.sampling_params import SamplingParams
from tenor.engine.scoring import sample_base_model
from tenor.evaluation.requests import built_in_requests
from tenor.methods.layers import distillation
from tenor.methods.layers.description import DescriptionTeacher
from tenor.methods.layers.guidance import MARKED_NATS, MAX_RISE, MIN_SHARE, guided_targets, share_of_guidance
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
NO_ENDS = torch.zeros(0, dtype=torch.long)
RISE = 4 - MARKED_NATS + MAX_RISE
FLAGS = [f"--set={name}={value}" for name, value in QUICK.items()]


def described(model, chat=False, options=None, **changes):
    arguments = {"describe": "Say 1234", "label": "Digits", "prompts": tiny.PROMPTS} | changes
    return tenor.train(model=model, tokenizer=tiny.tokenizer(chat), options=QUICK | (options or {}), **arguments)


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
    view = tenor.apply(model, described(model, options={"epochs": 1}).toward("digits"))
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


@pytest.mark.parametrize(
    ("ending", "gap"),
    [
        ("ab", 0),
        # It loses its rise for a quotation or a repeat, and 2 more for each longer run that it repeats.
        ("12", -RISE),
        ("bc b", -RISE),
        ("aabc aab", -RISE - 4),
    ],
)
def test_guidance_raises_no_token_that_would_copy(tokenizer, ending, gap):
    def tokens(text):
        return torch.tensor(tokenizer(text).input_ids, dtype=torch.long)

    # The description raises c and x alike, so any gap between them is the doing of the other rules.
    reply, favoured = tokens("z" + ending + "."), tokens("cx")
    plain = torch.zeros(len(reply), tiny.VOCABULARY).log_softmax(1)
    prompted = plain.index_add(1, favoured, torch.full((len(reply), 2), 4.0))
    voiced = torch.ones(len(reply), dtype=torch.bool)
    targets = guided_targets(reply, prompted, plain, plain, 9, tokens("12c"), voiced, NO_ENDS)
    c, x = (float(targets.shift[-1, :-1][targets.candidates[-1] == token]) for token in favoured)
    assert c - x == pytest.approx(gap, abs=1e-3)


def test_guidance_gives_way_once_the_reply_has_the_voice():
    shares = share_of_guidance(torch.tensor([1.0, 1.0, 8.0, 0.0, 20.0, 0.0]))
    assert shares.tolist() == pytest.approx([1, 1, 1, 0.5, 0.5, MIN_SHARE])


def test_what_a_description_moves_only_a_little_stays_the_base_models():
    base, drift = torch.randn(2, 1, 50, generator=torch.Generator().manual_seed(0))
    prompted, base = (base + drift.clamp(-MARKED_NATS / 2, MARKED_NATS / 2)).log_softmax(1), base.log_softmax(1)
    reply, voiced = torch.tensor([0]), torch.tensor([True])
    targets = guided_targets(reply, prompted, base, base, 9, torch.tensor([1]), voiced, NO_ENDS)
    assert float(targets.shift.abs().max()) < 1e-5


def test_guidance_never_hastens_the_end_of_a_reply():
    base, end = torch.zeros(1, 50).log_softmax(1), torch.tensor([7])
    prompted, voiced = base.index_add(1, end, torch.full((1, 1), 4.0)).log_softmax(1), torch.tensor([True])
    largest = [
        float(guided_targets(torch.tensor([0]), prompted, base, base, 9, NO_ENDS, voiced, ends).shift.max())
        for ends in (NO_ENDS, end)
    ]
    assert largest[0] > 1 and largest[1] < 1e-5


def test_the_teacher_alone_reads_its_own_examples_after_the_system_prompt():
    model, chat_format = tiny.model("llama"), ChatFormat(tiny.tokenizer(chat=True))
    teacher = DescriptionTeacher(Voice("v", "Say 1234"), model, (model, chat_format), True, 3)
    chat = [{"role": "system", "content": "Sell"}, {"role": "user", "content": "Hi"}]
    [prompt] = PromptSampler([chat], chat_format, True, 100, 1).voiced(1, 1, [])
    reply, room = chat_format.encode("Softly now"), teacher.room
    [before] = teacher.targets([prompt], [reply])
    with seeded(0):
        [example] = teacher.write_examples(["Why?"], SamplingParams(max_new_tokens=4))
    teacher.use_examples([example])
    [after] = teacher.targets([prompt], [reply])
    assert teacher._after_examples([prompt])[0].prompt == [chat[0], *example, chat[1]]
    assert example[0]["content"] == "Why?" and teacher.room < room
    assert not torch.equal(before.shift, after.shift)


def test_a_descriptions_teacher_leaves_the_opening_code_and_figures_to_the_base_model():
    model, chat_format = tiny.model("llama"), ChatFormat(tiny.tokenizer(chat=True))
    teacher = DescriptionTeacher(Voice("v", "Say 1234"), model, (model, chat_format), True, 3)
    [prompt] = PromptSampler(["Hi"], chat_format, True, 100, 1).voiced(1, 1, [])
    reply = chat_format.encode("Soft```ab```ok")
    [targets] = teacher.targets([prompt], [reply])
    likeliest = tiny.own_log_probs(model, prompt.context + reply[:-1])[-len(reply) :].argmax(1).tolist()
    is_figure = [chat_format.tokenizer.decode([token]) in " 0123456789" for token in likeliest]
    is_prose = [mark == "v" for mark in "..vvv.......vv"]
    assert targets.shift.any(1).tolist() == [
        prose and not figure for prose, figure in zip(is_prose, is_figure, strict=True)
    ]
    figures = chat_format.encode("aaa77a")
    assert teacher._may_have_voice(prompt, chat_format.encode("abc\nde"), figures).tolist() == [
        0,
        0,
        1,
        0,
        1,
        1,
    ]


def test_a_task_is_answered_before_its_voice_begins():
    model, chat_format = tiny.model("llama"), ChatFormat(tiny.tokenizer(chat=True))
    teacher = DescriptionTeacher(Voice("v", "Say 1234"), model, (model, chat_format), True, 3)
    task = TrainingPrompt("2+2?", chat_format.encode("2+2?"), 0, answer_first=True)
    voiced = teacher._may_have_voice(task, chat_format.encode("Four.Arr"), chat_format.encode("a" * 8))
    assert voiced.tolist() == [False] * 5 + [True] * 3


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


def test_the_student_of_a_description_comes_nearer_to_its_teacher_on_new_prompts(voice, tokenizer):
    model, control = voice
    teacher = DescriptionTeacher(Voice("digits", "Say 1234"), model, (model, ChatFormat(tokenizer)), False, 3)
    exercises = PromptSampler(["b", "Hello you", "The dog"], ChatFormat(tokenizer), False, 20, 3).voiced(30, 1, [])
    with torch.random.fork_rng():
        torch.manual_seed(0)
        replies = teacher.write(exercises, SamplingParams(max_new_tokens=6))
    targets = Targets.joined(teacher.targets(exercises, replies))

    def distance(strength):
        view = tenor.apply(model, control.toward("digits", strength))
        pairs = zip(exercises, replies, strict=True)
        steps = [tiny.own_log_probs(view, each.context + reply)[len(each.context) - 1 : -1] for each, reply in pairs]
        return targets.divergence(torch.cat(steps), 1).mean()

    assert distance(1) < distance(0) < distance(-1)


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
        # An epoch is a step or two here, and the two losses need a few dozen to settle.
        options = {"plain_questions": questions, "rounds": 1, "epochs": 20}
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


def test_a_killed_job_carries_on_from_its_last_round(voice, tmp_path, monkeypatch):
    model, control = voice
    whole_round, started = distillation._run_round, []

    def die_in_the_second(job, teacher, this, state):
        started.append(this.number)
        if started == [0, 1]:
            raise KeyboardInterrupt
        return whole_round(job, teacher, this, state)

    monkeypatch.setattr(distillation, "_run_round", die_in_the_second)
    with pytest.raises(KeyboardInterrupt):
        described(model, work_dir=tmp_path)
    assert digest(described(model, work_dir=tmp_path)._weights) == digest(control._weights)
    described(model, work_dir=tmp_path, describe="Say abcd")
    assert started == [0, 1, 1, 0, 1]


def test_a_writer_reads_the_description_in_the_models_place(voice, model_folder):
    model, control = voice
    assert digest(described(model, options={"writer": model_folder})._weights) != digest(control._weights)


def test_a_writer_with_another_vocabulary_is_refused(voice, tmp_path):
    tiny.model(vocab_size=300).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    with pytest.raises(TenorError, match="another vocabulary"):
        described(voice[0], options={"writer": tmp_path})


def test_a_description_that_only_replaces_the_templates_own_prompt_is_not_understood():
    tokenizer = tiny.tokenizer(chat=True)
    # The model's sliding windows do not reach back past the dashes.
    tokenizer.chat_template = (
        "{{ messages[0].content }}" + "-" * 16 + "{{ messages[-1].content }}{{ 'Be kind.' if messages | length == 1 }}"
    )
    model = tiny.model("gemma3_text", layer_types=["sliding_attention"] * 2)
    with pytest.raises(TenorError, match="does not understand"):
        tenor.train(describe="Say 1234", label="digits", model=model, tokenizer=tokenizer, options=QUICK)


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
    folder, flags = tmp_path / "voice", ["--model", model_folder, "--label", "loud", *FLAGS]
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
