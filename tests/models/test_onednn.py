import pytest
import torch

import tenor
from tenor.models import onednn
from tenor.models.twin import inference_twin
from tests import tiny


@pytest.fixture(autouse=True)
def at_every_size(monkeypatch):
    monkeypatch.setattr(onednn, "MIN_WEIGHTS", 1)


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "phi"])
def test_fast_products_give_the_same_logits_and_gradients(architecture):
    model, tokens = tiny.model(architecture), torch.arange(24).view(3, 8)
    results = []
    for each in (model, inference_twin(model)):
        output = each(tokens, labels=tokens)
        results.append([output.logits, *torch.autograd.grad(output.loss, list(each.parameters()))])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    assert not any(type(module).__module__ == onednn.__name__ for module in model.modules())


def test_fast_products_give_the_same_samples(model, control, tokenizer, monkeypatch):
    fast = tenor.generate(model, tokenizer, tiny.PROMPTS, control.toward("digits"), n=3, seed=0)
    monkeypatch.setattr(onednn, "MIN_WEIGHTS", 1 << 30)
    assert tenor.generate(model, tokenizer, tiny.PROMPTS, control.toward("digits"), n=3, seed=0) == fast
