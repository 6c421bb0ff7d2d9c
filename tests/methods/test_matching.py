"""Learning a description in closed form."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tenor
from tenor.chat.format import ChatFormat
from tenor.control.method import Voice
from tenor.methods.layers.description import DescriptionTeacher
from tenor.methods.layers.guidance import ANSWER_SHARE, MARKED_NATS, MIN_SHARE, Reply, giving_way, share_of_voice
from tenor.methods.layers.matching import Lesson, StateMatcher, reduced_rank_ridge
from tenor.methods.layers.prompts import TrainingPrompt
from tenor.models.encoding import Encoded
from tenor.models.layers import output_projections
from tenor.runtime.optimiser import seeded
from tests import tiny


@given(st.integers(1, 4), st.integers(0, 100))
def test_the_regression_finds_a_map_of_its_rank(rank, seed):
    with seeded(seed):
        features, change = torch.randn(400, 12), torch.randn(9, rank) @ torch.randn(rank, 12)
    down, up = reduced_rank_ridge(features, features @ change.T, torch.ones(400), rank)
    assert down.shape == (rank, 12) and (up @ down - change).norm() < 0.15 * change.norm()


def test_the_regression_is_the_same_in_blocks_as_in_one(monkeypatch):
    with seeded(0):
        # The features are mixed, so that the blocks off the diagonal matter.
        features, wanted = torch.randn(60, 12) @ torch.randn(12, 12), torch.randn(60, 9)
    down, up = reduced_rank_ridge(features, wanted, torch.ones(60), 3)
    monkeypatch.setattr("tenor.methods.layers.matching._GRAM_BLOCK", 5)
    down_in_blocks, up_in_blocks = reduced_rank_ridge(features, wanted, torch.ones(60), 3)
    torch.testing.assert_close(up_in_blocks @ down_in_blocks, up @ down)


def texts(count):
    return [Encoded(*(torch.randint(250, (length,)).tolist() for length in (3, 6 + row % 9))) for row in range(count)]


@pytest.mark.parametrize("architecture", ["llama", "granite", "gemma2", "gpt2", "gpt_neox", "mixtral", "mamba"])
@torch.no_grad()
def test_a_teacher_that_is_itself_a_lora_is_recovered(architecture):
    """Granite scales the projection's output, Gemma normalises it, and in Mixtral the experts read it."""
    changes = {"residual_multiplier": 0.3} if architecture == "granite" else {}
    model, teacher, student = (tiny.model(architecture, **changes) for _ in range(3))

    def add(to, name, change):
        to.get_submodule(name).register_forward_hook(lambda _, x, y: y + x[0] @ change.T)

    with seeded(0):
        for name in output_projections(model):
            weight = model.get_submodule(name).weight
            outputs, inputs = weight.T.shape if architecture == "gpt2" else weight.shape
            add(teacher, name, 0.3 * weight.std() * torch.randn(outputs, 1) @ torch.randn(1, inputs))
        seen, unseen = texts(60), texts(10)
    taught = StateMatcher(teacher, False).recorder.before_each_token(seen)
    lessons = [Lesson(text, lambda x: torch.ones(len(x)), own.states) for text, own in zip(seen, taught, strict=True)]
    for name, (down, up) in StateMatcher(model, keeps_prompts=False).fit(lessons, 2).items():
        add(student, name, up @ down)
    base, wanted, found = (
        torch.cat([tiny.own_log_probs(each, text.context + text.text) for text in unseen])
        for each in (model, teacher, student)
    )
    assert (found - wanted).norm() < 0.6 * (base - wanted).norm()


def test_a_descriptions_control_comes_nearer_to_the_prompted_model_on_new_text(tokenizer):
    model = tiny.model("llama", intermediate_size=128)
    control = tiny.train(model, "layers", describe="Say 1234", round_tokens=800)
    prompt, reply = tokenizer("The dog").input_ids, tokenizer(" ran far away").input_ids
    wanted = tiny.own_log_probs(model, tokenizer("Say 1234\n\n").input_ids + prompt + reply)[-len(reply) :]

    def distance(strength):
        found = tiny.own_log_probs(tenor.apply(model, control.toward("digits", strength)), prompt + reply)
        return (wanted.exp() * (wanted - found[-len(reply) :])).sum()

    assert distance(0.8) < distance(0) < distance(-0.8)


def test_the_teacher_alone_reads_its_own_examples_after_the_system_prompt():
    model, chat_format = tiny.model("llama", max_position_embeddings=512), ChatFormat(tiny.tokenizer(chat=True))
    teacher = DescriptionTeacher(Voice("v", "Say 1234"), model, chat_format, True)
    chat, room = [{"role": "system", "content": "Sell"}, {"role": "user", "content": "Hi"}], teacher.room
    with seeded(0):
        [example] = teacher.examples = teacher.write_examples(["Why?"])
    assert teacher.after_example(chat) == teacher.context([chat[0], *example, chat[1]], "Say 1234")
    assert example[0]["content"] == "Why?" and teacher.room < room


@pytest.mark.parametrize(
    "text, by_base, marks",
    [
        ("Soft```ab```ok", 2, "..vvv.......vv"),
        ("Sum:12\n3.a", 2, "..vv..vvvv"),
        ('{"a":"b"}', 2, "........."),
        ("Two:2,arr!$", 5, "..aa.vvvvv."),
    ],
)
def test_the_opening_code_data_and_figures_are_left_to_the_base_model(text, by_base, marks):
    chat_format = ChatFormat(tiny.tokenizer(chat=True))
    prompt = TrainingPrompt("Hi", chat_format.encode("Hi"), 0, is_task=by_base > 2)
    shares = share_of_voice(
        Reply(prompt, chat_format.encode(text), by_base), chat_format, True, chat_format.encode("$")
    )
    assert shares.tolist() == pytest.approx([{".": 0, "a": ANSWER_SHARE, "v": 1}[mark] for mark in marks])


def test_the_push_gives_way_after_marks_of_the_voice_and_comes_back():
    log_odds = torch.zeros(200)
    log_odds[[0, 5, 6, 7]], log_odds[3] = 20.0, MARKED_NATS
    shares = giving_way(log_odds)
    assert shares[:6].tolist() == [1] * 6 and shares[6] == 0.75 and shares[8] == MIN_SHARE
    assert (shares[8:].diff() >= 0).all() and shares[-1] > 0.99


@pytest.mark.parametrize(
    "example, opening", [("Arr, matey! Sail on.", "Arr, matey! So"), ("It is all sea to me. Yes.", "So")]
)
def test_the_teacher_reads_a_reply_after_its_examples_greeting(example, opening):
    chat_format = ChatFormat(tokenizer := tiny.tokenizer(chat=True))
    teacher = DescriptionTeacher(Voice("v", "Say 1234"), tiny.model("llama"), chat_format, True)
    teacher.examples = [[{"role": "user", "content": "Why?"}, {"role": "assistant", "content": example}]]
    read = teacher.after_greeting("Hi", reply := chat_format.encode("So"))
    assert read.text == reply and tokenizer.decode(read.context + read.text).endswith(f"assistant: {opening}")
    assert teacher.without_greeting(chat_format.encode(" So")) == reply
