"""The discriminator: the base model's body, fine-tuned with a linear layer to tell the label of every prefix."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, TypeVar

import torch
from pydantic import Field
from torch import Tensor, nn
from transformers import PreTrainedModel

from tenor.control.options import Number, Options
from tenor.methods.common.reading import read_prefixes, read_states
from tenor.methods.common.train_loop import sample_texts, token_count, train_loop_over_labels
from tenor.methods.common.tuning import (
    Tuning,
    choose_tuning,
    restore_tuned,
    trainable_weights,
    tunable_twin,
    tuned_weights,
    under_prefix,
    with_prefix,
)
from tenor.models.backbone import Backbone
from tenor.models.encoding import Encoded
from tenor.runtime.optimiser import Optimiser

# Much faster, and the encoder's states stop meaning anything to the frozen head.
_RATE = {"full": 3e-5, "lora": 3e-4}
_MAX_LOGIT_CHANGE_A_STEP = 0.5
# With fewer steps than this many tokens make, it is confident of nothing.
_MIN_TOKENS, _MAX_EPOCHS = 16_000, 5
_TOKENS_FOR_STATISTICS = 2048


class DiscriminatorOptions(Options):
    discriminator: Tuning = Field(
        "auto", description="How the discriminator is fine-tuned. 'auto': in full up to 400 million weights, else LoRA."
    )
    discriminator_epochs: Literal["auto"] | Annotated[int, Field(ge=1, le=100)] = Field(
        "auto", description=f"Passes over the labelled text. 'auto': one, or up to {_MAX_EPOCHS} over little text."
    )
    discriminator_learning_rate: Literal["auto"] | Annotated[Number, Field(gt=0, le=1)] = Field(
        "auto", description="The encoder's peak learning rate. 'auto': 3e-5 in full, 3e-4 by LoRA."
    )
    discriminator_layers: Number = Field(
        0.5, gt=0, le=1, description="The share of the discriminator's layers to train, from the top."
    )
    lora_rank: int = Field(8, ge=1, le=1024, description="The rank of a LoRA discriminator.")


DiscriminatorOptionsT = TypeVar("DiscriminatorOptionsT", bound=DiscriminatorOptions)


@dataclass(frozen=True)
class Standardiser:
    """Evens out a state's dimensions [hidden_size]. A few of GPT-2's are so large that they would drown the rest."""

    mean: Tensor
    deviation: Tensor

    def __call__(self, hidden: Tensor) -> Tensor:
        return (hidden.float() - self.mean.to(hidden.device)) / self.deviation.to(hidden.device)

    def undo(self, standard: Tensor) -> Tensor:
        return standard * self.deviation + self.mean

    def weights(self, prefix: str) -> dict[str, Tensor]:
        return with_prefix(vars(self), prefix)


def measure_standardiser(model: PreTrainedModel, texts: Mapping[str, Sequence[Encoded]]) -> Standardiser:
    states = torch.cat(list(read_states(model, sample_texts(texts, _TOKENS_FOR_STATISTICS)))).float().cpu()
    return Standardiser(states.mean(0), states.std(0, correction=0).clamp(min=1e-3))


@dataclass(frozen=True)
class Discriminator:
    encoder: PreTrainedModel
    # Of the base model's states, from which the encoder's start.
    standardise: Standardiser
    weight: Tensor
    bias: Tensor
    # The names of the encoder's weights that training moved.
    tuned: tuple[str, ...]

    def classify(self, hidden: Tensor) -> Tensor:
        """The labels' logits [..., labels] from the encoder's states [..., hidden_size]."""
        return nn.functional.linear(
            self.standardise(hidden), self.weight.to(hidden.device), self.bias.to(hidden.device)
        )

    def last_state(self, tokens: Tensor) -> Tensor:
        """The encoder's state [hidden_size] after one unpadded sequence [length], read afresh."""
        tokens = tokens[None].to(self.encoder.device)
        hidden, _ = Backbone(self.encoder)(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False)
        return hidden[0, -1]


def resolve_discriminator_auto(
    options: DiscriminatorOptionsT, model: PreTrainedModel, texts: Mapping[str, Sequence[Encoded]]
) -> DiscriminatorOptionsT:
    kind = choose_tuning(model, options.discriminator, "discriminator")
    resolved: dict[str, object] = {"discriminator": kind}
    if options.discriminator_learning_rate == "auto":
        resolved["discriminator_learning_rate"] = _RATE[kind]
    if options.discriminator_epochs == "auto":
        resolved["discriminator_epochs"] = min(math.ceil(_MIN_TOKENS / token_count(texts)), _MAX_EPOCHS)
    return options.model_copy(update=resolved)


def fit_prefix_classifier(
    texts: Mapping[str, Sequence[Encoded]],
    epochs: int,
    optimiser_for: Callable[[int], Optimiser],
    classify: Callable[[list[Encoded]], Tensor],
) -> None:
    """Every prefix of a text has the text's label, and the labels weigh equally.

    `optimiser_for` is given the number of steps. `classify` gives logits [tokens, labels] after each text's tokens.
    """
    prefixes = torch.tensor([float(sum(len(text.text) for text in label_texts)) for label_texts in texts.values()])
    balance = prefixes.mean() / prefixes

    def loss(batch: list[Encoded], labels: Tensor) -> Tensor:
        logits = classify(batch)
        labels = labels.repeat_interleave(torch.tensor([len(text.text) for text in batch])).to(logits.device)
        return nn.functional.cross_entropy(logits, labels, balance.to(logits.device), reduction="sum") / len(labels)

    train_loop_over_labels("Training the discriminator", texts, epochs, optimiser_for, loss)


def train_discriminator(
    model: PreTrainedModel, texts: Mapping[str, Sequence[Encoded]], options: DiscriminatorOptions
) -> dict[str, Tensor]:
    encoder = tunable_twin(model, options.discriminator, options.lora_rank, options.discriminator_layers)
    standardise = measure_standardiser(model, texts)
    weight = nn.Parameter(torch.zeros(len(texts), len(standardise.mean), device=model.device))
    bias = nn.Parameter(torch.zeros(len(texts), device=model.device))
    discriminator, backbone = Discriminator(encoder, standardise, weight, bias, ()), Backbone(encoder)
    rate, classifier_rate = float(options.discriminator_learning_rate), _MAX_LOGIT_CHANGE_A_STEP / weight.shape[1]
    fit_prefix_classifier(
        texts,
        int(options.discriminator_epochs),
        lambda steps: Optimiser(trainable_weights(encoder).values(), rate, steps, [weight, bias], classifier_rate),
        lambda batch: discriminator.classify(read_prefixes(backbone, batch)[1]),
    )
    weights = with_prefix(tuned_weights(encoder), "encoder.")
    weights |= {"classifier.weight": weight.detach().cpu(), "classifier.bias": bias.detach().cpu()}
    encoders_own = measure_standardiser(encoder, texts)
    return weights | standardise.weights("generator_states.") | encoders_own.weights("encoder_states.")


def restore_discriminator(
    model: PreTrainedModel, options: DiscriminatorOptions, weights: Mapping[str, Tensor]
) -> Discriminator:
    encoder_weights = under_prefix(weights, "encoder.")
    return Discriminator(
        restore_tuned(model, options.discriminator, options.lora_rank, encoder_weights, options.discriminator_layers),
        Standardiser(**under_prefix(weights, "generator_states.")),
        weights["classifier.weight"],
        weights["classifier.bias"],
        tuple(encoder_weights),
    )
