import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from peft import LoraConfig, get_peft_model
from transformers import TextIteratorStreamer, pipeline

import tenor
from tenor import TenorError
from tests import tiny
from tests.tiny import PROMPTS, continuations, texts

GREEDY = {"max_new_tokens": 10, "do_sample": False}
TOKENS = torch.arange(12).view(2, 6)


@pytest.fixture(params=["chrt", "dexperts"])
def steer(request):
    return tiny.trained(request.param)[1].toward("digits", 2)


def test_a_view_shares_the_weights_and_leaves_the_model_alone(model, steer):
    before = continuations(model, PROMPTS, **GREEDY)
    view = tenor.apply(model, steer)
    assert continuations(view, PROMPTS, **GREEDY) != before == continuations(model, PROMPTS, **GREEDY)
    view.generation_config.top_k = 7
    assert model.generation_config.top_k != 7
    assert type(view) is type(model) and view.state_dict().keys() == model.state_dict().keys()
    assert all(one is other for one, other in zip(view.parameters(), model.parameters(), strict=True))


def test_pipeline_and_streaming_are_steered(model, tokenizer, steer):
    view = tenor.apply(model, steer)
    [expected] = texts(tenor.generate(model, tokenizer, "12", steer, **GREEDY))
    piped = pipeline("text-generation", model=view, tokenizer=tokenizer, device="cpu")
    streamer = TextIteratorStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True, timeout=60)
    arguments = {**tokenizer("12", return_tensors="pt"), **GREEDY, "streamer": streamer}
    threading.Thread(target=view.generate, kwargs=arguments).start()
    assert "".join(streamer) == expected
    assert piped("12", return_full_text=False, **GREEDY)[0]["generated_text"] == expected


@pytest.mark.parametrize("guard", [None, 50])
def test_each_beams_score_is_that_of_its_own_history(model, tokenizer, steer, guard):
    view = tenor.apply(model, steer, guard=guard)
    inputs = tokenizer(["12", "Hello there"], return_tensors="pt", padding=True)
    extra = {"output_scores": True, "return_dict_in_generate": True, "repetition_penalty": 1.0}
    beams = view.generate(
        **inputs, max_new_tokens=6, num_beams=3, length_penalty=0.0, suppress_tokens=[tiny.END], **extra
    )
    unguarded, total = tenor.apply(model, steer, guard=None), torch.zeros(2)
    for end in range(inputs.input_ids.shape[1], beams.sequences.shape[1]):
        mask = torch.nn.functional.pad(inputs.attention_mask, (0, end - inputs.input_ids.shape[1]), value=1)
        step = unguarded.generate(beams.sequences[:, :end], attention_mask=mask, max_new_tokens=1, **extra)
        total += step.scores[0].log_softmax(1).gather(1, beams.sequences[:, end, None])[:, 0]
    torch.testing.assert_close(beams.sequences_scores, total, atol=1e-3, rtol=1e-3)


def test_two_views_on_several_threads_do_not_mix(model, steer):
    views = [tenor.apply(model, steer), tenor.apply(model, -steer), model]
    jobs = [(view, prompt) for view in views for prompt in PROMPTS[:2]]
    expected = [continuations(view, [prompt], **GREEDY) for view, prompt in jobs]
    together = threading.Barrier(len(jobs), timeout=60)

    def in_step(tokens, scores):
        together.wait()
        return scores

    def run(job):
        return continuations(job[0], [job[1]], logits_processor=[in_step], **GREEDY)

    with ThreadPoolExecutor(len(jobs)) as pool:
        assert list(pool.map(run, jobs)) == expected
    assert len({expected[index][0] for index in (0, 2, 4)}) == 3


def test_the_guard_comes_after_a_grammar(model, tokenizer, steer):
    allowed = tokenizer("XYZ").input_ids
    view = tenor.apply(model, steer, guard=2)
    made = continuations(view, PROMPTS, prefix_allowed_tokens_fn=lambda *_: allowed, max_new_tokens=8, do_sample=True)
    assert set("".join(made)) <= set("XYZ") and {len(text) for text in made} == {8}


def test_the_shortlist_gives_the_scores_of_a_full_second_pass(model, tokenizer, control):
    view, inputs = (
        tenor.apply(model, control.toward("digits"), guard=10),
        tokenizer(PROMPTS, return_tensors="pt", padding=True),
    )
    arguments = {**GREEDY, "repetition_penalty": 1.4, "min_new_tokens": 10, "output_scores": True}
    short = view.generate(**inputs, **arguments, return_dict_in_generate=True)
    full = view.generate(**inputs, **arguments, return_dict_in_generate=True, logits_processor=[lambda _, s: s])
    torch.testing.assert_close(short.scores, full.scores)
    assert torch.stack(short.scores).isfinite().sum(2).unique().tolist() == [10]


def test_a_forward_pass_is_steered_and_unguarded(model, control):
    loss = tenor.apply(model, control.toward("digits"), guard=1)(TOKENS, labels=TOKENS).loss
    assert loss.isfinite() and loss != model(TOKENS, labels=TOKENS).loss


def test_prompt_lookup_works_without_the_guard(model, control):
    view = tenor.apply(model, control.with_options(fade="off").toward("digits"), guard=None)
    looked_up = continuations(view, ["121212"], prompt_lookup_num_tokens=3, **GREEDY)
    assert looked_up == continuations(view, ["121212"], **GREEDY) != continuations(model, ["121212"], **GREEDY)


def dispatched(model):
    for module in (model, model.transformer, model.lm_head):
        add_hook_to_module(module, AlignDevicesHook("cpu"))
    return model


def compiled_in_place(model):
    model.compile(backend="eager")
    return model


def with_compiled_forward(model):
    model.forward = torch.compile(model.forward, backend="eager")
    return model


def with_adapter(model):
    return get_peft_model(model, LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True)).eval()


@pytest.mark.parametrize(
    "wrap",
    [dispatched, compiled_in_place, with_compiled_forward, lambda m: torch.compile(m, backend="eager"), with_adapter],
)
def test_a_wrapped_model_is_still_steered(model, tokenizer, control, wrap):
    steer, wrapped = control.toward("digits"), wrap(tiny.model())
    assert torch.equal(tenor.apply(wrapped, steer)(TOKENS).logits, tenor.apply(model, steer)(TOKENS).logits)
    assert tenor.generate(wrapped, tokenizer, "a", steer, seed=0) == tenor.generate(
        model, tokenizer, "a", steer, seed=0
    )


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda view: view.save_pretrained("unused"), "Save the control"),
        (lambda view: view.push_to_hub("unused"), "Save the control"),
        (lambda view: view.generate_batch([[1]]), "Continuous batching"),
        (lambda view: view.generate(TOKENS, cache_implementation="paged"), "paged"),
        (lambda view: view.generate(TOKENS, prompt_lookup_num_tokens=2), "prompt_lookup_num_tokens"),
        (lambda view: view.generate(TOKENS, guidance_scale=2.0), "guidance_scale"),
        (lambda view: tenor.apply(view, None), "already a steered view"),
        (copy.deepcopy, "cannot be copied"),
    ],
)
def test_what_cannot_be_steered_raises(model, steer, use, message):
    with pytest.raises(TenorError, match=message):
        use(tenor.apply(model, steer))


def test_a_scores_method_refuses_a_plain_forward_pass(model):
    with pytest.raises(TenorError, match="generate"):
        tenor.apply(model, tiny.trained("dexperts")[1].toward("digits"))(TOKENS)
