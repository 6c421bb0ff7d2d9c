import pytest
import torch
from transformers import AutoModelForMaskedLM, BertConfig, T5Config, T5ForConditionalGeneration

import tenor
from tenor import TenorError, TenorWarning
from tenor.chat.encoding import encode_example
from tenor.chat.format import ChatFormat
from tenor.engine.kv_cache import KVCache
from tenor.engine.model_runner import ModelRunner
from tenor.methods.common.reading import read_texts
from tenor.models.backbone import Backbone
from tenor.models.encoding import Encoded, pad_left
from tenor.models.fingerprint import check_model, record_model
from tenor.models.head import Head
from tenor.models.loading import load_model, load_tokenizer
from tests import tiny


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES | tiny.ODD_ARCHITECTURES)
@torch.no_grad()
def test_backbone_and_head_give_the_models_own_logits(architecture):
    model = tiny.model(architecture)
    tokens = torch.arange(20).view(2, 10)
    expected = model(tokens).logits[:, -1]
    hidden, head = Backbone(model)(input_ids=tokens)[0][:, -1], Head(model)
    some = torch.tensor([[3, 200, 7], [9, 1, 3]])
    torch.testing.assert_close(head(hidden), expected)
    torch.testing.assert_close(head.logits_of(hidden, some), expected.gather(1, some))
    torch.testing.assert_close(head.restricted_to(some[0])(hidden), expected[:, some[0]])


def test_a_model_whose_logits_cannot_be_reproduced_is_refused():
    model = tiny.model()
    model.register_forward_hook(lambda _, inputs, output: type(output)(logits=output.logits.sin()))
    with pytest.raises(TenorError, match="more to its logits"):
        Head(model)


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
@torch.no_grad()
def test_a_cache_that_is_padded_grown_and_reordered_equals_a_fresh_pass(architecture):
    model = tiny.model(architecture)
    rows, runner, cache = [[5, 6, 7, 8], [9]], ModelRunner(model), KVCache()
    tokens, mask = pad_left(rows, model.device)
    for step in range(45):
        runner.last_hidden(tokens, mask, cache)
        if order := {0: [1, 0, 1], 3: [2, 1]}.get(step):
            cache.select(torch.tensor(order))
            rows = [rows[index] for index in order]
        rows = [[*row, step + index] for index, row in enumerate(rows)]
        tokens, mask = pad_left(rows, model.device)
    expected = torch.cat([model(torch.tensor([row])).logits[:, -1] for row in rows])
    torch.testing.assert_close(Head(model)(runner.last_hidden(tokens, mask, cache)), expected, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_reading_leaves_out_context_and_padding(model):
    hidden, targets = read_texts(Backbone(model), [Encoded([1, 2, 3], [4, 5]), Encoded([6], [7])])
    expected = torch.cat([model(torch.tensor([[1, 2, 3, 4]])).logits[0, 2:], model(torch.tensor([[6]])).logits[0]])
    assert targets.tolist() == [4, 5, 7]
    torch.testing.assert_close(Head(model)(hidden), expected)


@pytest.mark.parametrize(
    ("chat", "prompt", "context", "text"),
    [
        (False, None, "<|end|>", "Fine"),
        (False, "How?", "<|end|>How?", " Fine"),
        (True, "How?", "<|turn|>user: How?<|end|>\n<|turn|>assistant: ", "Fine<|end|>"),
        (True, None, "<|turn|>user: Say something.<|end|>\n<|turn|>assistant: ", "Fine<|end|>"),
    ],
)
def test_a_chat_model_learns_the_assistants_turn_with_its_end(chat, prompt, context, text):
    tokenizer = tiny.tokenizer(chat)
    encoded = encode_example(ChatFormat(tokenizer), "Fine", prompt, chat, 100)
    assert (tokenizer.decode(encoded.context), tokenizer.decode(encoded.text), encoded.was_cut) == (
        context,
        text,
        False,
    )


@pytest.mark.parametrize("changes", [{"hidden_size": 32}, {"num_hidden_layers": 1}, {"vocab_size": 300}])
def test_a_model_of_another_shape_is_refused(control, changes):
    with pytest.raises(TenorError, match="was trained for"):
        tenor.apply(tiny.model(**changes), control.toward("digits"))


def test_another_vocabulary_is_refused_but_an_added_pad_token_is_not(model, control):
    padded = tiny.tokenizer()
    padded.add_special_tokens({"pad_token": "<|pad|>"})
    assert tenor.generate(model, padded, "a", control.toward("digits"), max_new_tokens=1)
    other = type(padded)(
        tokenizer_object=padded.backend_tokenizer.from_str(padded.backend_tokenizer.to_str().replace('"a":', '"aa":'))
    )
    with pytest.raises(TenorError, match="another vocabulary"):
        tenor.generate(model, other, "b", control.toward("digits"))


def test_other_weights_are_refused_unless_asked_for(control, monkeypatch):
    with pytest.raises(TenorError, match=r"other weights.*TENOR_ALLOW_OTHER_WEIGHTS=1"):
        tenor.apply(tiny.model(seed=1), control.toward("digits"))
    monkeypatch.setenv("TENOR_ALLOW_OTHER_WEIGHTS", "1")
    with pytest.warns(TenorWarning, match="other weights"):
        tenor.apply(tiny.model(seed=1), control.toward("digits"))


@torch.no_grad()
def test_a_light_fine_tune_of_one_kind_of_layer_in_a_deep_model_is_refused(tokenizer):
    record = record_model(model := tiny.model("llama", num_hidden_layers=32), tokenizer)
    for layer in model.model.layers:
        layer.self_attn.v_proj.weight += 0.003
    with pytest.raises(TenorError, match="v_proj"):
        check_model(record, model, tokenizer)


def rounded(model, levels):
    """As a quantised model that is loaded into floats."""
    for weight in (each for each in model.parameters() if each.ndim == 2):
        blocks = weight.data.view(-1, 32)
        step = blocks.abs().amax(1, keepdim=True) / levels
        blocks.copy_((blocks / step).round() * step)
    return model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("levels", [None, 127, 7])
def test_the_same_weights_pass_in_any_dtype_or_quantisation_and_others_never_do(tokenizer, dtype, levels):
    same, other = (tiny.model("llama", seed=seed, hidden_size=64, head_dim=32) for seed in (0, 1))
    record = record_model(same, tokenizer)
    same, other = ((rounded(model, levels) if levels else model).to(dtype) for model in (same, other))
    check_model(record, same, tokenizer)
    with pytest.raises(TenorError, match="other weights"):
        check_model(record, other, tokenizer)


def test_what_is_not_a_causal_model_is_refused(tmp_path, control):
    small = {"num_hidden_layers": 1, "hidden_size": 8, "num_attention_heads": 1, "vocab_size": 16}
    for other in (AutoModelForMaskedLM.from_config(BertConfig(**small)), T5ForConditionalGeneration(T5Config(**small))):
        other.save_pretrained(tmp_path)
        with pytest.raises(TenorError, match="not a causal language model"):
            load_model(tmp_path)
        with pytest.raises(TenorError, match="not a causal language model"):
            tenor.apply(other, control.toward("digits"))


def test_a_missing_model_head_or_tokenizer_is_named(tmp_path):
    with pytest.raises(TenorError, match="Cannot load the model"):
        load_model(tmp_path / "nothing")
    tiny.model("llama").model.save_pretrained(tmp_path)
    with pytest.raises(TenorError, match="no weights for lm_head"):
        load_model(tmp_path)
    with pytest.raises(TenorError, match="tokenizer"):
        load_tokenizer(tmp_path)
