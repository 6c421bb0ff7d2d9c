"""DAPT, control codes and Attribute Alignment, which each blend in a model that speaks for the label."""

import pytest
import torch
from torch.testing import assert_close
from transformers import DynamicCache

import tenor
from tenor import TenorError
from tenor.methods.baselines.attribute_alignment import Alignment
from tenor.methods.baselines.conditioned import label_codes
from tenor.methods.common.guiders import restore_guider
from tests import tiny
from tests.tiny import END, own_log_probs, steered_log_probs


@pytest.mark.parametrize("architecture", ["gpt2", "gemma2"])
@pytest.mark.parametrize("strength", [0.3, 1, 2])
def test_dapt_goes_from_the_base_model_to_the_fine_tuned_one_and_past_it(architecture, strength):
    model, control = tiny.trained("dapt", architecture)
    found, tokens = steered_log_probs(model, control.toward("letters", strength), [3, 4], 3)
    tuned = restore_guider(model, control._options, control._weights, 1)
    expected = torch.lerp(own_log_probs(model, tokens), own_log_probs(tuned, tokens), strength)
    assert_close(found, expected[1:-1].log_softmax(1), atol=1e-4, rtol=0)


def test_dapt_adds_to_a_hidden_steer_and_does_not_undo_it():
    model, control = tiny.trained("dapt")
    steers = [control.toward("digits"), tiny.train(model).toward("letters")]
    one, other, both, base = (steered_log_probs(model, own, [3, 4])[0] for own in (*steers, sum(steers), None))
    assert_close(both, (one + other - base).log_softmax(1), atol=1e-4, rtol=0)


@pytest.mark.parametrize("prompt", [[3, 4], [END, 3, 4]])
def test_a_control_code_is_the_tuned_model_after_the_label(prompt, tokenizer):
    model, control = tiny.trained("control-code", "llama")
    found, tokens = steered_log_probs(model, control.toward("letters"), prompt, 3)
    tuned = restore_guider(model, control._options, control._weights, "coded")
    expected = own_log_probs(tuned, [END, *tokenizer.encode("letters:\n"), *tokens[-5:]])
    assert_close(found, expected[-4:-1], atol=1e-4, rtol=0)


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "gemma2"])
def test_attribute_alignment_is_the_frozen_model_attending_to_the_prefix(architecture):
    model, control = tiny.trained("attribute-alignment", architecture)
    found, tokens = steered_log_probs(model, control.toward("letters"), [3, 4], 8)
    cache = DynamicCache()
    for layer in range(2):
        cache.update(*(control._weights[f"prefix.{2 * layer + kind}"][1:] for kind in range(2)), layer)
    assert_close(found, own_log_probs(model, tokens, past_key_values=cache)[1:-1], atol=1e-4, rtol=0)


def test_the_alignment_starts_as_the_identity_and_maps_each_token_by_itself():
    torch.manual_seed(0)
    own = [torch.randn(2, 3, 4, width) for width in (5, 6)]
    alignment = Alignment(own, 7)
    assert_close(alignment(own), own)
    torch.nn.init.normal_(alignment.layers[0][2].weight)
    token = torch.cat([own[0][1, :, 2], own[1][1, :, 2]], 1)
    expected = token + alignment.layers[0](token.flatten()).view(3, 11)
    assert_close(torch.cat([states[1, :, 2] for states in alignment(own)], 1), expected)


@pytest.mark.parametrize("method", ["control-code", "gedi", "attribute-alignment"])
def test_a_prompt_must_leave_room_for_the_code(method, tokenizer):
    model, control = tiny.trained(method)
    with pytest.raises(TenorError, match="max_new_tokens to 8 or less"):
        tenor.generate(model, tokenizer, "a" * 110, control.toward("digits"), max_new_tokens=9)
    assert tenor.generate(model, tokenizer, "a" * 110, control.toward("digits"), max_new_tokens=8, min_new_tokens=8)
    with pytest.raises(TenorError, match="outgrew the context"):
        steered_log_probs(model, control.toward("digits"), [3] * 120)


def test_texts_that_fill_the_context_are_cut_to_make_room_for_the_code():
    texts = {label: [text * 30 for text in own] for label, own in tiny.data(8).items()}
    assert tiny.train(tiny.model(), "control-code", texts, checked=True).checks["accuracy"] is not None


def test_a_label_too_long_for_a_code_is_refused(tokenizer):
    with pytest.raises(TenorError, match="Rename the labels"):
        label_codes(tokenizer, ["a", "b" * 30])


@pytest.mark.parametrize("method", ["attribute-alignment", "pplm"])
def test_a_model_without_attention_is_refused(method):
    with pytest.raises(TenorError, match="keys and values"):
        tiny.train(tiny.model("mamba"), method)
