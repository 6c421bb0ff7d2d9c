import pytest
import torch

import tenor
from tenor.control.binding import bind_steer
from tenor.engine.model_runner import reads_in_chunks
from tenor.engine.scoring import observe_texts
from tenor.models.encoding import Encoded
from tests import tiny
from tests.engine.steers import control_of, count_passes, random_lora, under_peft
from tests.saved_controls import id_tokenizer

STRENGTHS = [(1.0, 0.0), (0.0, 0.0), (0.3, 0.8), (0.0, 2.0)]


def steer_at(control, strengths):
    return control.toward("digits", strengths[0]) + control.toward("letters", strengths[1])


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_rows_of_different_steers_in_one_batch_are_each_what_peft_gives(architecture):
    model = tiny.model(architecture)
    control = control_of(model, lora := random_lora(model))
    texts = [Encoded(list(range(row, 2 * row + 2)), [7, 40, 3, 99]) for row in range(len(STRENGTHS))]
    seen, shapes = [[] for _ in texts], count_passes(model)
    steers = [bind_steer(steer_at(control, strengths), model) for strengths in STRENGTHS]

    def keep(sequences, base, steered):
        for row, sequence in enumerate(sequences):
            seen[sequence.prompt_index].append(torch.stack([base[row], steered[row]]).log_softmax(1))

    observe_texts("", model, zip(texts, steers, strict=True), keep)
    # Where caches cannot be joined, the unsteered row is a batch of its own.
    together = len(texts) - (not reads_in_chunks(model))
    assert any(rows == together and (read == 1 or not tiny.returns_a_cache(model)) for rows, read in list(shapes))
    base, steered = torch.stack([torch.stack(steps, 1) for steps in seen], 1)
    for row, (text, strengths) in enumerate(zip(texts, STRENGTHS, strict=True)):
        tokens, places = text.context + text.text, slice(len(text.context) - 1, -1)
        expected = tiny.own_log_probs(under_peft(model, lora, strengths), tokens)[places]
        torch.testing.assert_close(steered[row], expected, atol=1e-4, rtol=0)
        torch.testing.assert_close(base[row], tiny.own_log_probs(model, tokens)[places], atol=1e-4, rtol=0)
        assert torch.allclose(steered[row], base[row], atol=1e-3) == (not any(strengths))


@pytest.mark.parametrize("mode", [{"do_sample": False}, {"num_beams": 3}])
def test_a_view_generates_what_peft_does_and_leaves_the_model_alone(mode):
    model = tiny.model("llama")
    control, settings = control_of(model, lora := random_lora(model)), mode | {"max_new_tokens": 10}
    before = tiny.continuations(model, tiny.PROMPTS, **settings)
    steered = tiny.continuations(tenor.apply(model, steer_at(control, (0.3, 0.8))), tiny.PROMPTS, **settings)
    assert steered == tiny.continuations(under_peft(model, lora, (0.3, 0.8)), tiny.PROMPTS, **settings) != before
    assert tiny.continuations(model, tiny.PROMPTS, **settings) == before


@pytest.mark.parametrize(("wants", "passes"), [({}, 1), ({"guard": 5}, 2), ({"explain": True}, 2)])
def test_the_base_model_runs_only_for_a_step_that_needs_it(tokenizer, wants, passes):
    model = tiny.model("llama")
    steer, shapes = control_of(model, random_lora(model)).toward("digits"), count_passes(model)
    tenor.generate(model, tokenizer, "abc", steer, n=2, min_new_tokens=6, max_new_tokens=6, **wants)
    assert (shapes.count((1, 3)), shapes.count((2, 1))) == (passes, 5 * passes)


def test_the_guard_keeps_to_the_base_models_tokens():
    model, tokenizer, settings = tiny.model("llama"), id_tokenizer(), {"max_new_tokens": 10, "do_sample": False}
    steer = control_of(model, random_lora(model)).toward("digits", 3)
    base, guarded, free = (
        tiny.texts(tenor.generate(model, tokenizer, tiny.PROMPTS, each, guard=guard, **settings))
        for each, guard in ((None, None), (steer, 1), (steer, None))
    )
    assert guarded == base != free
    through_view = tiny.continuations(tenor.apply(model, steer, guard=1), tiny.PROMPTS, **settings)
    assert through_view == tiny.continuations(model, tiny.PROMPTS, **settings)
