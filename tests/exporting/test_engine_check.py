"""The check against a stand-in engine, which answers from a model that each test chooses."""

import pytest
import torch

import tenor
from benchmarks.engines.servers import free_port
from tenor import TenorError
from tenor.exporting.engine_check import compare_engine
from tenor.exporting.engine_client import EngineClient
from tests import tiny
from tests.exporting.steers import random_control


class StandIn(EngineClient):
    """It gives tokens as text, in the older form of a completion."""

    def __init__(self, model, served=("only",), opening="", **arguments):
        self.served, self.running, self.opening = served, model, opening
        super().__init__("http://127.0.0.1", **arguments)

    def _call(self, route, body, reply_type):
        if route == "models":
            return reply_type(data=[{"id": name} for name in self.served])
        tokenizer = tiny.tokenizer()
        tokens, chosen, likeliest = tokenizer(self.opening + body["prompt"]).input_ids, [], []
        usage = {"prompt_tokens": len(tokens)}
        for _ in range(body["max_tokens"]):
            values, ids = self.running(torch.tensor([tokens])).logits[0, -1].log_softmax(0).topk(body["logprobs"])
            texts = tokenizer.batch_decode(ids[:, None])
            tokens.append(int(ids[0]))
            chosen.append(texts[0])
            likeliest.append(dict(zip(texts, values.tolist(), strict=True)))
        return reply_type(choices=[{"logprobs": {"tokens": chosen, "top_logprobs": likeliest}}], usage=usage)


def quantised(model, levels=63):
    for weight in model.parameters():
        step = weight.abs().amax(-1, keepdim=True) / levels
        weight.data = (weight / step).round() * step
    return model


@pytest.mark.parametrize("strength, verdict", [(1, "as meant. It differs by more than rounding"), (0, "not steered")])
def test_it_allows_for_quantisation(strength, verdict, tokenizer):
    steer = random_control(model := tiny.model("llama")).toward("pirate")
    rounded = tenor.apply(quantised(tiny.model("llama")), steer)
    found = compare_engine(StandIn(rounded if strength else quantised(tiny.model("llama"))), model, tokenizer, steer)
    assert verdict in found.verdict() and found.largest_difference > 0.05


def test_another_prompt_is_found_though_the_weights_are_right(tokenizer):
    steer = random_control(model := tiny.model("llama")).toward("pirate")
    assert compare_engine(StandIn(tenor.apply(model, steer)), model, tokenizer, steer).largest_difference < 1e-4
    found = compare_engine(StandIn(tenor.apply(model, steer), opening="Hi. "), model, tokenizer, steer)
    assert not found.is_steered_as_meant and "chat template" in found.verdict()


def test_the_model_is_the_one_named_or_the_cards_or_the_only_one():
    served = "base", "pirate:latest"
    assert StandIn(None, served, likely_name="pirate").model == "pirate"
    assert StandIn(None, likely_name="pirate").model == "only"
    with pytest.raises(TenorError, match=r"--served-as.*'base', 'pirate:latest'"):
        StandIn(None, served, likely_name="child")


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--check", "127.0.0.1:8000"], "as in http://"),
        (["--check", f"http://127.0.0.1:{free_port()}"], "Is the engine running?"),
        (["--check", "http://127.0.0.1:port"], "Cannot reach"),
        (["--check", "http://127.0.0.1", "--extra-body", "[1]"], "JSON object"),
        (["--served-as", "x", "-o", "out"], "go with --check"),
        ([], "with -o"),
    ],
    ids=range(6),
)
def test_a_mistake_is_named_before_the_model_loads(flags, message, run, tmp_path):
    random_control(tiny.model()).save_pretrained(tmp_path)
    status, _, error = run("export", "--control", tmp_path, "--toward", "pirate", "--model", "never/loaded", *flags)
    assert status == 2 and message in error
