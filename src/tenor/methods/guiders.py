"""Guiders: the base model fine-tuned on one label's text, with its output head frozen (CHRT, Section 3.3)."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Annotated, Literal, TypeVar

import torch
from pydantic import Field
from torch import Tensor, nn
from transformers import PreTrainedModel

from tenor.core.console import Advance
from tenor.core.model.encoding import Encoded, by_length
from tenor.core.model.head import Body, Head
from tenor.core.model.reading import read_texts
from tenor.core.optimiser import Optimiser
from tenor.core.options import Number, Options
from tenor.methods.tuning import TOKENS_A_STEP, Tuning, choose_tuning, own_weights, tunable_twin

# The peak rate times the number of steps. Guiders that travel further differ mostly by noise, and steer worse.
_TRAVEL = {"full": 2.6e-4, "lora": 2e-2}
# A short run travels less, rather than take larger steps than it would with this many.
_FEWEST_STEPS_FOR_RATE = 20


class GuiderOptions(Options):
    guider: Tuning = Field(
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
    kind = choose_tuning(model, options.guider, "guider")
    rate = options.guider_learning_rate
    if rate == "auto":
        steps = options.guider_epochs * token_count(texts) / len(texts) / TOKENS_A_STEP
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
    guider = tunable_twin(model, options.guider, options.lora_rank)
    body, head, own = Body(guider), Head(guider), texts[label]
    vocabulary = torch.arange(head.vocabulary)
    to_logits: Callable[[Tensor], Tensor] = head
    if options.guider_vocabulary == "corpus":
        vocabulary = torch.tensor(sorted({token for each in texts.values() for text in each for token in text.text}))
        to_logits = head.restricted_to(vocabulary)
    batches = [[own[index] for index in batch] for batch in by_length(list(map(len, own)), TOKENS_A_STEP)]
    steps = options.guider_epochs * len(batches)
    optimiser = Optimiser(own_weights(guider).values(), float(options.guider_learning_rate), steps)
    for _ in range(options.guider_epochs):
        for index in torch.randperm(len(batches)).tolist():
            hidden, targets = read_texts(body, batches[index])
            columns = torch.searchsorted(vocabulary.to(targets.device), targets)
            optimiser.step(nn.functional.cross_entropy(to_logits(hidden), columns))
            advance(sum(map(len, batches[index])))
    return guider
