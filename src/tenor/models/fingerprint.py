"""Recognising the model that a control was trained for."""

import hashlib
import json
from collections.abc import Iterable
from weakref import WeakKeyDictionary

import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from tenor.models.head import head_shape
from tenor.models.loading import model_name, model_revision
from tenor.models.records import BaseModelRecord, Fingerprint
from tenor.runtime.errors import TenorError, warn

_SAMPLED_TENSORS = 128
_SAMPLES_A_TENSOR = 4
# Rounding to bfloat16 moves a weight by up to 2⁻⁸ of its size, and float16 flushes the tiniest.
_RELATIVE_ROUNDING, _ABSOLUTE_ROUNDING = 2.0**-7, 1e-6
# Adding a padding token, or rounding the vocabulary to a multiple of 64, changes it by less than this share.
_MAX_RESIZE = 0.02
_MEND = "Use that model, or train a control for this one."

_VOCABULARIES: WeakKeyDictionary[PreTrainedTokenizerBase, str] = WeakKeyDictionary()


def record_model(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> BaseModelRecord:
    names = [name for name, _ in model.named_parameters()]
    stride = -(-len(names) // _SAMPLED_TENSORS)
    fingerprint = Fingerprint(
        shape=_shape(model),
        vocabulary_sha256=vocabulary_hash(tokenizer),
        weight_samples=_weight_samples(model, {*names[::stride], *_adapter_weights(names)[:2]}),
    )
    return BaseModelRecord(name=model_name(model), revision=model_revision(model), fingerprint=fingerprint)


def check_model(record: BaseModelRecord, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None) -> None:
    """Refuse another shape or vocabulary, and warn of other weights."""
    expected, trained_for = record.fingerprint, _trained_for(record)
    shape, vocabulary = _shape(model), int(expected.shape.get("vocabulary", 0))
    if abs(head_shape(model)[0] - vocabulary) <= _MAX_RESIZE * vocabulary:
        del shape["vocabulary"]
    _check_shape(record, shape)
    if tokenizer is not None and vocabulary_hash(tokenizer) != expected.vocabulary_sha256:
        raise TenorError(f"{trained_for}, whose tokenizer has another vocabulary than this one. {_MEND}")
    has_adapter = bool(_adapter_weights(name for name, _ in model.named_parameters()))
    if has_adapter != bool(_adapter_weights(expected.weight_samples)):
        had, has = ("without", "one") if has_adapter else ("with", "none, unless it is merged")
        warn(f"{trained_for} {had} an adapter, and this model has {has}. It may steer less well.")
    found_samples = _weight_samples(model, set(expected.weight_samples), vocabulary)
    found_values = [value for samples in found_samples.values() for value in samples]
    expected_values = [value for name in found_samples for value in expected.weight_samples[name]]
    if len(found_values) != len(expected_values) or not torch.allclose(
        torch.tensor(found_values), torch.tensor(expected_values), _RELATIVE_ROUNDING, _ABSOLUTE_ROUNDING
    ):
        warn(f"{trained_for}, and this model has the same shape but other weights. It may steer less well.")


def check_config(record: BaseModelRecord, config: PreTrainedConfig) -> None:
    """As much of `check_model` as can be done without the model."""
    _check_shape(record, _shape_in_config(config))


def _check_shape(record: BaseModelRecord, shape: dict[str, str | int]) -> None:
    for key, found in shape.items():
        if (expected := record.fingerprint.shape.get(key)) != found:
            raise TenorError(f"{_trained_for(record)} ({key} {expected}), but this model has {found}. {_MEND}")


def _trained_for(record: BaseModelRecord) -> str:
    return f"The control was trained for {record.name or 'another model'}"


def check_same_base(first: BaseModelRecord, second: BaseModelRecord) -> None:
    one, other = first.fingerprint, second.fingerprint
    if (one.shape, one.vocabulary_sha256) != (other.shape, other.vocabulary_sha256):
        raise TenorError(
            f"These controls cannot be mixed: one is for {first.name or 'one model'} and the other for "
            f"{second.name or 'another'}. Train both for the same model."
        )


def vocabulary_hash(tokenizer: PreTrainedTokenizerBase) -> str:
    """Added tokens are left out, since users often add one for padding."""
    if tokenizer not in _VOCABULARIES:
        tokens = sorted(
            (index, token) for token, index in tokenizer.get_vocab().items() if index < tokenizer.vocab_size
        )
        _VOCABULARIES[tokenizer] = hashlib.sha256(json.dumps(tokens).encode()).hexdigest()
    return _VOCABULARIES[tokenizer]


def _adapter_weights(names: Iterable[str]) -> list[str]:
    return [name for name in names if ".lora_" in name]


def _shape(model: PreTrainedModel) -> dict[str, str | int]:
    vocabulary, hidden_size = head_shape(model)
    return _shape_in_config(model.config) | {"width": hidden_size, "vocabulary": vocabulary}


def _shape_in_config(config: PreTrainedConfig) -> dict[str, str | int]:
    text = config.get_text_config()
    return {"architecture": text.model_type, "layers": text.num_hidden_layers, "width": text.hidden_size}


def _weight_samples(model: PreTrainedModel, names: set[str], vocabulary: int = 0) -> dict[str, list[float]]:
    """A few evenly spaced values of each named tensor that can be read: not a quantised or offloaded one.

    With `vocabulary`, they are from the places that they had before the embeddings were resized from that.
    """
    samples, resized = {}, [*model.get_input_embeddings().parameters(), *model.get_output_embeddings().parameters()]
    for name, weight in model.named_parameters():
        if name in names and type(weight) is torch.nn.Parameter and weight.is_floating_point() and not weight.is_meta:
            size = weight.numel()
            if vocabulary and any(weight is each for each in resized):
                size += (vocabulary - head_shape(model)[0]) * weight[0].numel()
            spaced = weight.detach().flatten()[: size : size // _SAMPLES_A_TENSOR + 1]
            samples[name] = [float(f"{value:.6g}") for value in spaced.tolist()]
    return samples
