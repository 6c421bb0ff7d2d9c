"""Attribute Alignment (Yu et al. 2021): a learned map from a label's own keys and values to a prefix for the model."""

from collections.abc import Sequence
from functools import partial

import torch
from pydantic import Field
from torch import Tensor, nn
from transformers import PreTrainedModel

from tenor.control.method import Method, Trained, TrainingJob
from tenor.control.options import FadeSetting, Number, Options, fade_field
from tenor.engine.kv_cache import KeysAndValues, require_keys_and_values
from tenor.engine.model_runner import ModelRunner
from tenor.interventions.protocols import LogitsIntervention
from tenor.methods.baselines.conditioned import Blend, Conditioned, coded, label_codes
from tenor.methods.common.guiders import TokenLosses, Vocabulary, vocabulary_field
from tenor.methods.common.train_loop import train_loop_over_labels
from tenor.models.encoding import Encoded
from tenor.models.twin import frozen_twin
from tenor.runtime.optimiser import Optimiser


class Alignment(nn.Module):
    """F: for each layer, a two-layer perceptron over one token's keys and values. It starts as the identity."""

    def __init__(self, past: KeysAndValues, inner_width: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList()
        for keys, values in zip(past[::2], past[1::2], strict=True):
            width = keys.shape[1] * (keys.shape[3] + values.shape[3])
            last = nn.Linear(inner_width, width)
            nn.init.zeros_(last.weight)
            nn.init.zeros_(last.bias)
            self.layers.append(nn.Sequential(nn.Linear(width, inner_width), nn.ReLU(), last).to(keys.device))

    def forward(self, past: KeysAndValues) -> KeysAndValues:
        """K′, V′ = F(K, V)."""
        aligned: list[Tensor] = []
        for layer, keys, values in zip(self.layers, past[::2], past[1::2], strict=True):
            by_token = torch.cat([keys, values], 3).float().transpose(1, 2)
            moved = by_token + layer(by_token.flatten(2)).view_as(by_token)
            aligned += moved.transpose(1, 2).split([keys.shape[3], values.shape[3]], 3)
        return aligned


class AlignmentOptions(Options):
    inner_width: int = Field(256, ge=1, le=16_384, description="The width of the map's hidden layer.")
    epochs: int = Field(1, ge=1, le=1000, description="Passes over the text.")
    learning_rate: Number = Field(1e-3, gt=0, le=1, description="The map's peak learning rate.")
    vocabulary: Vocabulary = vocabulary_field("full")
    # It is a model of the label's text, and no push that adds up.
    fade: FadeSetting = fade_field(None)


class AttributeAlignment(Method[AlignmentOptions]):
    summary = "A learned prefix of keys and values, made from the label's own words, for the frozen model."
    options = AlignmentOptions

    def train(self, job: TrainingJob[AlignmentOptions]) -> Trained[AlignmentOptions]:
        return Trained(job.stage("alignment", partial(_train_prefixes, job)), job.options)

    def bind(
        self, trained: Trained[AlignmentOptions], labels: Sequence[str], model: PreTrainedModel
    ) -> LogitsIntervention:
        prefix = [trained.weights[f"prefix.{index}"] for index in range(len(trained.weights) - 1)]
        codes = enumerate(trained.weights["codes"].tolist())
        return Blend([Conditioned(model, code, [states[label, None] for states in prefix]) for label, code in codes])


def _train_prefixes(job: TrainingJob[AlignmentOptions]) -> dict[str, Tensor]:
    options, model = job.options, frozen_twin(job.model)
    require_keys_and_values(model, "attribute-alignment")
    codes = label_codes(job.tokenizer, list(job.texts))
    tokens = codes.to(model.device)
    _, past = ModelRunner(model).forward_from((), tokens, torch.ones_like(tokens))
    alignment, losses = Alignment(past, options.inner_width), TokenLosses(model, job.texts, options.vocabulary)

    def loss(batch: list[Encoded], labels: Tensor) -> Tensor:
        return losses(coded(batch, codes[labels], model), [states[labels] for states in alignment(past)]).mean()

    optimiser_for = partial(Optimiser, list(alignment.parameters()), options.learning_rate)
    train_loop_over_labels("Training the alignment", job.texts, options.epochs, optimiser_for, loss)
    # The labels are fixed, so the map's results are all that generation needs.
    prefix = {f"prefix.{index}": states.detach().cpu().contiguous() for index, states in enumerate(alignment(past))}
    return prefix | {"codes": codes}
