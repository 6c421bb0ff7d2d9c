"""Guiders: the base model fine-tuned on one label's text, with its output head frozen (CHRT, Section 3.3)."""

import warnings
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Annotated, Literal, TypeVar

import torch
from pydantic import Field
from torch import Tensor, nn
from transformers import PreTrainedModel

from tenor.core.console import Advance
from tenor.core.errors import TenorError
from tenor.core.model.encoding import Encoded, by_length
from tenor.core.model.head import Body, Head
from tenor.core.model.reading import read_texts
from tenor.core.model.twin import frozen_twin
from tenor.core.optimiser import Optimiser
from tenor.core.options import Number, Options

# Full fine-tuning takes 16 bytes a weight. This admits the paper's GPT-2 medium.
_MOST_WEIGHTS_FOR_FULL = 400_000_000
# The peak rate times the number of steps. Guiders that travel further differ mostly by noise, and steer worse.
_TRAVEL = {"full": 2.6e-4, "lora": 2e-2}
# A short run travels less, rather than take larger steps than it would with this many.
_FEWEST_STEPS_FOR_RATE = 20
_TOKENS_A_STEP = 384
_ADAPTER = "guider"


class GuiderOptions(Options):
    guider: Literal["auto", "full", "lora"] = Field(
        "auto", description="How guiders are fine-tuned. 'auto': in full up to 400 million weights, then by LoRA."
    )
    guider_epochs: int = Field(1, ge=1, le=100, description="Passes over each label's text.")
    guider_learning_rate: Literal["auto"] | Annotated[Number, Field(gt=0, le=1)] = Field(
        "auto", description="The guiders' peak learning rate. 'auto' lowers it as the number of steps grows."
    )
    guider_vocabulary: Literal["corpus", "full"] = Field(
        "corpus", description="The tokens that a guider's loss is over: those in the training text, or all."
    )
    lora_rank: int = Field(8, ge=1, le=1024, description="The rank of a LoRA guider.")


GuiderOptionsT = TypeVar("GuiderOptionsT", bound=GuiderOptions)


def settle(options: GuiderOptionsT, model: PreTrainedModel, texts: Mapping[str, Sequence[Encoded]]) -> GuiderOptionsT:
    """Replace each 'auto' with its value for this model and data."""
    can_train_in_full = all(
        type(weight) is nn.Parameter and weight.is_floating_point() for weight in model.parameters()
    )
    small = model.num_parameters() <= _MOST_WEIGHTS_FOR_FULL
    kind = options.guider if options.guider != "auto" else "full" if small and can_train_in_full else "lora"
    if kind == "full" and not can_train_in_full:
        raise TenorError("A quantised model cannot be fine-tuned in full. Set guider=lora.")
    if kind == "lora" and getattr(model, "peft_config", None):
        raise TenorError("This model already has an adapter. Merge it first, with merge_and_unload().")
    if any(weight.is_meta for weight in model.parameters()):
        raise TenorError("Part of this model is offloaded, and cannot be trained through. Load all of it on devices.")
    rate = options.guider_learning_rate
    if rate == "auto":
        steps = options.guider_epochs * token_count(texts) / len(texts) / _TOKENS_A_STEP
        rate = float(f"{_TRAVEL[kind] / max(steps, _FEWEST_STEPS_FOR_RATE):.2g}")
    return options.model_copy(update={"guider": kind, "guider_learning_rate": rate})


def token_count(texts: Mapping[str, Sequence[Encoded]]) -> int:
    return sum(len(text) for label_texts in texts.values() for text in label_texts)


def sample_texts(texts: Mapping[str, Sequence[Encoded]], tokens: int) -> list[Encoded]:
    """About `tokens` tokens of text, shared equally by the labels. Each label's texts are already in random order."""
    sample: list[Encoded] = []
    for own in texts.values():
        sample += own[: bisect_left(list(accumulate(map(len, own))), tokens // len(texts)) + 1]
    return sample


def train_guider(
    model: PreTrainedModel, texts: Mapping[str, Sequence[Encoded]], label: str, options: GuiderOptions, advance: Advance
) -> PreTrainedModel:
    """One label's guider, which shares its frozen weights with `model`. `advance` is told of each token trained on."""
    guider = _untrained_guider(model, options)
    body, head, own = Body(guider), Head(guider), texts[label]
    vocabulary = torch.arange(head.vocabulary)
    to_logits: Callable[[Tensor], Tensor] = head
    if options.guider_vocabulary == "corpus":
        vocabulary = torch.tensor(sorted({token for each in texts.values() for text in each for token in text.text}))
        to_logits = head.restricted_to(vocabulary)
    batches = [[own[index] for index in batch] for batch in by_length(list(map(len, own)), _TOKENS_A_STEP)]
    steps = options.guider_epochs * len(batches)
    optimiser = Optimiser(_own_weights(guider).values(), float(options.guider_learning_rate), steps)
    for _ in range(options.guider_epochs):
        for index in torch.randperm(len(batches)).tolist():
            hidden, targets = read_texts(body, batches[index])
            columns = torch.searchsorted(vocabulary.to(targets.device), targets)
            optimiser.step(nn.functional.cross_entropy(to_logits(hidden), columns))
            advance(sum(map(len, batches[index])))
    return guider


def guider_weights(guider: PreTrainedModel) -> dict[str, Tensor]:
    """What differs from the base model."""
    return {name: weight.detach().cpu().contiguous() for name, weight in _own_weights(guider).items()}


def restore_guider(model: PreTrainedModel, options: GuiderOptions, weights: Mapping[str, Tensor]) -> PreTrainedModel:
    # LoRA's random start is overwritten at once, and must not move the caller's generator.
    with torch.random.fork_rng(devices=[]):
        guider = _untrained_guider(model, options)
    own = _own_weights(guider)
    if {name: weight.shape for name, weight in own.items()} != {name: w.shape for name, w in weights.items()}:
        raise TenorError("The control's guiders do not fit this model's layers. Use the model that it was trained for.")
    for name, weight in own.items():
        weight.data = weights[name].to(weight.device)
    return guider.requires_grad_(False)


def _own_weights(guider: PreTrainedModel) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in guider.named_parameters() if weight.requires_grad}


def _untrained_guider(model: PreTrainedModel, options: GuiderOptions) -> PreTrainedModel:
    """The base model's equal, whose trainable weights are its own and in float32: small steps vanish in bfloat16."""
    guider = frozen_twin(model)
    if options.guider == "lora":
        _add_lora(guider, options.lora_rank)
    else:
        # A tied head is the input embedding too, which so stays frozen.
        head = {id(weight) for weight in guider.get_output_embeddings().parameters()}
        for weight in guider.float().parameters():
            weight.requires_grad_(id(weight) not in head)
    for weight in _own_weights(guider).values():
        weight.data = weight.data.to(torch.float32, copy=True)
    return guider


def _add_lora(guider: PreTrainedModel, rank: int) -> None:
    from peft import LoraConfig, inject_adapter_in_model

    with warnings.catch_warnings():
        # PEFT corrects this setting for each layer by itself, and says so for GPT-2.
        warnings.filterwarnings("ignore", "fan_in_fan_out")
        inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear"), guider, _ADAPTER)
