from dataclasses import replace

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import tenor
from tenor import TenorError, TenorWarning
from tenor.engine.grouping import split_into_groups
from tenor.engine.kv_cache import cache_traits
from tenor.engine.memory import Budget, Footprint
from tenor.engine.sampling_params import SamplingParams
from tenor.engine.sequence import Sequence
from tenor.interventions.steering import BoundSteer
from tests import tiny
from tests.exporting.steers import random_control
from tests.tiny import PROMPTS, texts


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES | tiny.ODD_ARCHITECTURES)
def test_greedy_text_in_a_batch_is_that_of_transformers_alone(tokenizer, architecture):
    model = tiny.model(architecture)
    arguments = {"max_new_tokens": 12, "repetition_penalty": 1.3, "do_sample": False}
    expected = [tiny.continuations(model, [prompt], use_cache=False, **arguments)[0] for prompt in PROMPTS]
    assert texts(tenor.generate(model, tokenizer, PROMPTS, n=2, **arguments))[1::2] == expected


@pytest.mark.parametrize("method", ["layers", "dexperts"])
def test_a_text_that_passes_long_ropes_switch_is_read_again_whatever_its_neighbours(tokenizer, method):
    model, control = tiny.trained(method, "phi3")
    prompts, steer = ["a" * (tiny.ROPE_SWITCH - 3), "b" * (tiny.ROPE_SWITCH - 8)], control.toward("digits", 0.2)
    arguments = {"max_new_tokens": 14, "min_new_tokens": 14, "repetition_penalty": 1.3, "do_sample": False}
    for steered, view in ((None, model), (steer, tenor.apply(model, steer))):
        expected = [tiny.continuations(view, [prompt], use_cache=False, **arguments)[0] for prompt in prompts]
        assert texts(tenor.generate(model, tokenizer, prompts, steered, **arguments)) == expected


def test_a_special_token_can_be_a_stop_string(model, tokenizer):
    turn, only = tokenizer.convert_tokens_to_ids("<|turn|>"), tokenizer.convert_tokens_to_ids("a")
    others = [token for token in range(tiny.VOCABULARY) if token not in (turn, only)]
    arguments = {"seed": 0, "max_new_tokens": 60, "suppress_tokens": others, "temperature": 50.0}
    (whole,) = tenor.generate(model, tokenizer, "b", **arguments)
    (stopped,) = tenor.generate(model, tokenizer, "b", stop_strings=["<|turn|>"], **arguments)
    assert stopped.finish_reason == "stop" and set(stopped.text) <= {"a"} and len(stopped.text) < len(whole.text)


def test_a_model_that_states_no_context_has_a_stated_limit(tokenizer):
    model = tiny.model("bloom", max_position_embeddings=None)
    for length in (20_000, 1_000_000):
        with pytest.raises(TenorError, match=r"too long.*16,384"):
            tenor.generate(model, tokenizer, "a" * length)


@pytest.mark.parametrize("architecture", [*tiny.HYBRIDS, "mamba"])
def test_a_recurrent_state_counts_toward_a_batchs_memory(architecture):
    if architecture in tiny.HYBRIDS and not tiny.returns_a_cache(tiny.model(architecture)):
        pytest.skip("this release of transformers keeps no state for it")
    hybrid, plain = (
        Footprint.of(tiny.model(each), BoundSteer(), SamplingParams()).fixed for each in (architecture, "llama")
    )
    assert hybrid - plain == cache_traits(tiny.model(architecture)).state_bytes > 0


@pytest.mark.parametrize("ban", ["no_repeat_ngram_size", "bad_words_ids", "suppress_tokens", "begin_suppress_tokens"])
def test_bans_are_those_of_transformers(model, tokenizer, ban):
    inputs = tokenizer(PROMPTS[1], return_tensors="pt")
    liked = model.generate(**inputs, max_new_tokens=4)[0, -4:].tolist()
    value = {"no_repeat_ngram_size": 2, "bad_words_ids": [liked[:2], liked[3:]]}.get(ban, liked)
    arguments = {"max_new_tokens": 20, "do_sample": False}
    expected = [tiny.continuations(model, [prompt], **arguments, **{ban: value})[0] for prompt in PROMPTS]
    assert texts(tenor.generate(model, tokenizer, PROMPTS, **arguments, **{ban: value})) == expected
    assert texts(tenor.generate(model, tokenizer, PROMPTS, **arguments)) != expected


def test_finished_rows_leave_without_changing_the_rest(model, tokenizer, control):
    arguments = {"n": 6, "seed": 0, "max_new_tokens": 12, "min_new_tokens": 2, "eos_token_id": list(range(0, 256, 9))}
    steers = [control.toward("digits", 0.3), None, control.toward("letters", 0.5), None]
    together = tenor.generate(model, tokenizer, PROMPTS, steers, guard=100, **arguments)
    assert together == tenor.generate(model, tokenizer, PROMPTS, steers, guard=100, batch_size=1, **arguments)
    assert {sample.finish_reason for sample in together} == {"stop", "length"}
    assert [(s.prompt_index, s.sample_index) for s in together] == [(p, k) for p in range(4) for k in range(6)]
    assert [sample.steer for sample in together[:7:6]] == [{"digits": 0.3}, {}]


def test_a_prompt_runs_once_and_finished_rows_stop_costing(tokenizer):
    model, shapes = tiny.model(), []
    model.transformer.wte.register_forward_hook(lambda _, inputs, output: shapes.append(tuple(inputs[0].shape)))
    tenor.generate(model, tokenizer, "abc", n=20, seed=0, max_new_tokens=9, eos_token_id=list(range(60)))
    steps = shapes[shapes.index((1, 3)) + 1 :]
    assert {length for _, length in steps} == {1}
    assert steps[0][0] > steps[-1][0]


def test_groups_keep_to_the_memory_budget_and_to_similar_lengths(model):
    steer, params = BoundSteer(), SamplingParams(max_new_tokens=10)
    sequences = [Sequence([1] * (100 if index < 3 else 5), steer, index) for index in range(40)]

    def sizes(memory):
        return [len(group) for group, _ in split_into_groups(model, sequences, params, Budget(64, 64, memory), False)]

    assert sizes(2**30) == [37, 3]
    assert sum(sizes(100_000)) == 40 and 1 < max(sizes(100_000)) < 15


@pytest.mark.parametrize("weights, free, batches", [(1, 64, 1), (8, 64, 4), (32, 6, 3), (32, 1, 1)])
def test_a_processors_batches_grow_with_the_model_while_memory_is_free(weights, free, batches, model, monkeypatch):
    """In GiB."""
    monkeypatch.setattr(model, "get_memory_footprint", lambda: weights << 30)
    monkeypatch.setattr("tenor.engine.memory._free_memory", lambda device: free << 30)
    assert Budget.for_bulk(model).memory == batches << 30


def test_seeds(model, tokenizer):
    def run(prompts, seed):
        return texts(tenor.generate(model, tokenizer, prompts, seed=seed, max_new_tokens=10))

    assert run(PROMPTS, 3) == run(PROMPTS[::-1], 3)[::-1] != run(PROMPTS, 4)
    assert run(PROMPTS[:2], [5, 6]) == run(PROMPTS[0], 5) + run(PROMPTS[1], 6)
    assert len(set(run(["a", "a"], 0))) == 2
    assert len(set(run(["a", "a"], [0, 0]))) == 1
    assert run(PROMPTS, None) != run(PROMPTS, None)


def test_dropout_is_off_and_the_model_keeps_its_mode(model, tokenizer):
    training = tiny.model().train()
    assert tenor.generate(training, tokenizer, PROMPTS, seed=0) == tenor.generate(model, tokenizer, PROMPTS, seed=0)
    assert all(module.training for module in training.modules())


def test_unset_arguments_follow_the_generation_config(tokenizer):
    model = tiny.model()
    greedy = texts(tenor.generate(model, tokenizer, "a", temperature=0, max_new_tokens=7))
    model.generation_config.top_k, model.generation_config.max_new_tokens = 1, 7
    assert texts(tenor.generate(model, tokenizer, "a")) == greedy
    model.generation_config.num_beams = 4
    with pytest.warns(TenorWarning, match="num_beams"):
        tenor.generate(model, tokenizer, "a")


def test_an_empty_prompt_starts_from_the_start_token(model, tokenizer):
    empty, started = tenor.generate(model, tokenizer, ["", "<|end|>"], temperature=0, max_new_tokens=5)
    assert empty.text == started.text != ""


def test_messages_go_through_the_chat_template(model):
    tokenizer, messages = tiny.tokenizer(chat=True), [{"role": "user", "content": "Hi"}]
    [typed] = tenor.generate(model, tokenizer, "<|turn|>user: Hi<|end|>\n<|turn|>assistant: ", seed=0)
    [chatted] = tenor.generate(model, tokenizer, messages, seed=0)
    [wrapped] = tenor.generate(model, tokenizer, "Hi", chat=True, seed=0)
    assert typed.text == chatted.text == wrapped.text
    assert (chatted.prompt, wrapped.prompt) == (messages, "Hi")


def test_a_stop_string_ends_a_sample(model, tokenizer, control):
    steer = control.toward("digits", 3)
    [whole] = tenor.generate(model, tokenizer, "1", steer, seed=0, min_new_tokens=50)
    stop = next(whole.text[i : i + 2] for i in range(3, 40) if whole.text[i : i + 2].isascii())
    [cut] = tenor.generate(model, tokenizer, "1", steer, seed=0, min_new_tokens=50, stop_strings=stop)
    assert (cut.text, cut.finish_reason) == (whole.text[: whole.text.index(stop) + 2], "stop")


def test_a_sentencepiece_continuation_keeps_its_first_space(model):
    core = Tokenizer(models.WordLevel({f"▁w{index}": index for index in range(tiny.VOCABULARY)}, "▁w0"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    [sample] = tenor.generate(model, PreTrainedTokenizerFast(tokenizer_object=core), "w1 w2", seed=0, max_new_tokens=2)
    assert sample.text.startswith(" w")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompts": ["a", "x" * 120], "max_new_tokens": 20}, "Prompt 2 is too long.*to 8 or less"),
        ({"prompts": "x" * 1_000_000}, "too long: 1,000,000 characters"),
        ({"prompts": [3]}, "expected text"),
        ({"prompts": [{"role": "user", "content": "a"}]}, "no chat template"),
        ({"steer": [None, None]}, "2 steers for 1 prompts"),
        ({"steer": "digits"}, "control.toward"),
        ({"seed": 1.5}, "whole number"),
        ({"n": 0}, "n must be"),
        ({"n": 10**9}, "Lower n"),
        ({"guard": 0}, "guard"),
        ({"top_p": 2}, "top_p cannot be 2"),
        ({"temperature": float("nan")}, "temperature"),
        ({"min_new_tokens": 9, "max_new_tokens": 3}, "more than max_new_tokens"),
        ({"num_beams": 2}, "tenor.apply"),
        ({"temprature": 1}, "Did you mean 'temperature'"),
    ],
)
def test_bad_arguments_are_named(model, tokenizer, arguments, message):
    with pytest.raises(TenorError, match=message):
        tenor.generate(model, tokenizer, **{"prompts": "a"} | arguments)


def test_the_guard_keeps_to_the_base_models_likeliest_among_the_allowed(model, tokenizer, control):
    with torch.no_grad():
        ranked = model(**tokenizer("a", return_tensors="pt")).logits[0, -1].argsort(descending=True).tolist()
    arguments = {"n": 300, "seed": 0, "max_new_tokens": 1, "top_k": 0, "temperature": 50.0}
    samples = tenor.generate(
        model, tokenizer, "a", control.toward("digits"), guard=5, suppress_tokens=ranked[:9], **arguments
    )
    assert set(texts(samples)) == {tokenizer.decode(token) for token in ranked[9:14]}


def test_the_automatic_guard_is_the_tightest_in_a_mix_and_none_without_a_steer(model, tokenizer, control):
    mix = control.toward("digits") + control.with_options(guard=3).toward("letters")
    automatic = tenor.generate(model, tokenizer, ["a", "b"], [mix, None], seed=0)
    assert automatic[0].text == tenor.generate(model, tokenizer, "a", mix, seed=0, guard=3)[0].text
    assert automatic[0].text != tenor.generate(model, tokenizer, "a", mix, seed=0, guard=200)[0].text
    assert automatic[1].text == tenor.generate(model, tokenizer, "b", seed=0, guard=None)[0].text


@pytest.mark.parametrize("method", ["chrt", "dexperts"])
def test_an_explanation_gives_each_tokens_base_and_steered_probability(method, tokenizer):
    model, control = tiny.trained(method)
    steer = control.toward("digits")
    [sample] = tenor.generate(model, tokenizer, "ab", steer, temperature=0, max_new_tokens=1, guard=None, explain=True)
    inputs = tokenizer("ab", return_tensors="pt")
    base, steered = (
        own.generate(**inputs, max_new_tokens=1, output_scores=True, return_dict_in_generate=True)
        .scores[0][0]
        .softmax(0)
        for own in (model, tenor.apply(model, steer, guard=None))
    )
    [token] = sample.explanation
    expected = float(base[steered.argmax()]), float(steered.max())
    assert (token["base_probability"], token["steered_probability"]) == pytest.approx(expected, rel=1e-3)


def test_a_system_prompt_is_a_system_message_or_else_an_opening(model):
    def written(prompt, chat, **arguments):
        [sample] = tenor.generate(model, tiny.tokenizer(chat), [prompt], seed=0, max_new_tokens=20, **arguments)
        assert sample.prompt == prompt
        return sample.text

    user, system = {"role": "user", "content": "Hi"}, {"role": "system", "content": "A"}
    assert written("Hi", True, system="A") == written([user], True, system="A") == written([system, user], True)
    assert written([system, user], True, system="B") == written([system | {"content": "B\n\nA"}, user], True)
    assert written("Hi", False, system="A") == written("A\n\nHi", False) != written("Hi", False)


@pytest.mark.parametrize("trained_in_chat", [False, True])
def test_a_string_goes_through_the_template_if_the_control_was_trained_through_it(trained_in_chat):
    model, tokenizer = tiny.model("llama"), tiny.tokenizer(chat=True)
    control = random_control(model)
    description = control.record.metadata.model_copy(update={"options": control.options | {"chat": trained_in_chat}})
    steer = tenor.Control(replace(control.record, metadata=description)).toward("pirate")

    def write(steers, **settings):
        return tiny.texts(tenor.generate(model, tokenizer, ["Hi"] * 2, steers, temperature=0, **settings))

    for steers in (steer, 0 * steer, [None, steer], [None, 0 * steer]):
        assert write(steers) == write(steers, chat=trained_in_chat) != write(steers, chat=not trained_in_chat)
