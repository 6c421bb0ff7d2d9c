import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import tenor
from tenor import TenorError, TenorWarning
from tests import tiny

TOKENS = list(range(10, 30))
# In it, importing Tenor fails, as it would where Tenor is not installed.
WITHOUT_TENOR = f"""
import sys
sys.modules["tenor"] = None
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer
for folder in sys.argv[1:]:
    assert len(AutoTokenizer.from_pretrained(folder)("ab").input_ids) == 2
    logits = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([{TOKENS}])).logits
    save_file({{"found": logits[0].log_softmax(1)}}, folder + ".safetensors")
"""


def test_a_mix_runs_without_tenor_and_has_the_steered_log_probabilities(tmp_path, tokenizer):
    expected = {}
    for architecture in ("gpt2", "llama", "gemma2", "phi"):
        model, control = tiny.trained("linear", architecture)
        steer = control.toward("digits", 0.8) + tiny.train(model, "linear", seed=1).away_from("digits", 0.3)
        before = tiny.own_log_probs(model, TOKENS)
        tenor.export(model, tokenizer, steer, tmp_path / architecture)
        expected[architecture] = tiny.own_log_probs(tenor.apply(model, steer, guard=None), TOKENS)
        assert torch.equal(tiny.own_log_probs(model, TOKENS), before)
        assert (expected[architecture] - before).abs().max() > 0.1
    subprocess.run([sys.executable, "-c", WITHOUT_TENOR, *expected], cwd=tmp_path, check=True)
    found = {name: load_file(tmp_path / f"{name}.safetensors")["found"] for name in expected}
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_the_command_unties_the_head_and_writes_a_card(run, model_folder, tmp_path):
    tiny.train(model_folder, "linear").save_pretrained(tmp_path / "c")
    arguments = ["export", "--control", tmp_path / "c", "--away-from", "digits=0.5", "-o", tmp_path / "out"]
    assert run(*arguments)[0] == 0
    exported, base = AutoModelForCausalLM.from_pretrained(tmp_path / "out"), tiny.model()
    assert torch.equal(exported.get_input_embeddings().weight, base.get_input_embeddings().weight)
    assert not torch.equal(exported.lm_head.weight, base.lm_head.weight)
    assert "| digits | -0.5 |" in (tmp_path / "out/README.md").read_text()
    assert "already holds other things" in run(*arguments)[2]


@pytest.mark.parametrize("method", ["chrt", "dexperts"])
def test_a_control_that_cannot_be_folded_says_what_to_train(method, tokenizer, tmp_path):
    model, control = tiny.trained(method)
    with pytest.raises(TenorError, match="--method linear"):
        tenor.export(model, tokenizer, control.toward("digits"), tmp_path / "out")
    assert not any(tmp_path.iterdir())


def test_losing_a_guard_is_warned_of(tokenizer, tmp_path):
    model, control = tiny.trained("linear")
    with pytest.warns(TenorWarning, match="--guard off"):
        tenor.export(model, tokenizer, control.with_options(guard=9).toward("digits"), tmp_path / "out")
