"""A model spread over two emulated GPUs, with its tied head on the first and its last layer on the second."""

import pytest
import torch
from accelerate import dispatch_model

import tenor
from tenor.control.registry import method_names
from tenor.evaluation.perplexity import PerplexityScorer
from tenor.evaluation.records import read_records
from tests import tiny
from tests.devices.emulation import emulated_gpus

FIRST = ("model.embed_tokens", "model.rotary_emb", "model.layers.0", "lm_head")
DEVICE_MAP = dict.fromkeys(FIRST, 0) | {"model.layers.1": 1, "model.norm": 1}
GREEDY = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "repetition_penalty": 1.3}
USUAL = ("chrt", "layers", "grace")


def spread_model():
    return dispatch_model(tiny.model("qwen3"), dict(DEVICE_MAP))


def test_the_emulation_refuses_what_cuda_refuses():
    with emulated_gpus():
        first, second = torch.ones(2, device="cuda:0"), torch.ones(2).to(1)
        assert (first[:1] + second.to(first)).device == torch.device("cuda:0")
        for mixed in (lambda: first + second, lambda: first @ torch.ones(2), lambda: torch.ones(2)[first.long()]):
            with pytest.raises(RuntimeError, match="was given tensors on"):
                mixed()


@pytest.mark.parametrize(
    "method", [pytest.param(name, marks=() if name in USUAL else pytest.mark.exhaustive) for name in method_names()]
)
def test_it_trains_there_and_steers_as_on_one_device(method, tokenizer):
    texts = {label: rows[: 45 if method == "grace" else 12] for label, rows in tiny.data_for(method).items()}
    prompts = tiny.PROMPTS[:2]
    with emulated_gpus():
        control = tiny.train(model := spread_model(), method, texts, checked=True)
        steer = control.toward("digits")
        found = tiny.texts(tenor.generate(model, tokenizer, prompts, steer, **GREEDY))
        assert tiny.continuations(tenor.apply(model, steer), prompts, **GREEDY) == found
    on_one = control.with_options().toward("digits")
    assert tiny.texts(tenor.generate(tiny.model("qwen3"), tokenizer, prompts, on_one, **GREEDY)) == found


def test_unsteered_text_and_perplexity_are_those_of_one_device(tokenizer):
    records = read_records([{"prompt": prompt, "text": text} for prompt in ("a", "bc") for text in ("de", "fgh")])

    def results(model):
        samples = tenor.generate(model, tokenizer, tiny.PROMPTS, n=2, seed=0, max_new_tokens=5)
        return tiny.texts(samples), [loss for loss, _ in PerplexityScorer(model, tokenizer).losses(records)]

    with emulated_gpus():
        texts, losses = results(spread_model())
    assert (texts, pytest.approx(losses)) == results(tiny.model("qwen3"))
