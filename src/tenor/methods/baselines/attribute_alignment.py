"""Attribute Alignment (Yu et al. 2021): a learned map from a label's own keys and values to a prefix for the model."""

from collections.abc import Sequence
from functools import partial

from pydantic import Field
from torch import Tensor
from transformers import PreTrainedModel

from tenor.control.method import Method, Trained, TrainingJob
from tenor.control.options import Number
from tenor.engine.kv_cache import require_keys_and_values
from tenor.interventions.protocols import LogitsIntervention
from tenor.methods.baselines.conditioned import coded, label_codes
from tenor.methods.baselines.disentangling import DisentanglingOptions, blend_of
from tenor.methods.baselines.prefixes import INNER_WIDTH, LEARNING_RATE, LabelPrefixes, under_each_label
from tenor.methods.common.calibration import calibrated
from tenor.methods.common.guiders import TokenLosses, Vocabulary, vocabulary_field
from tenor.methods.common.train_loop import train_loop_over_labels
from tenor.models.encoding import Encoded
from tenor.models.twin import frozen_twin
from tenor.runtime.optimiser import Optimiser


class AlignmentOptions(DisentanglingOptions):
    inner_width: int = Field(INNER_WIDTH, ge=1, le=16_384, description="The width of the map's hidden layer.")
    epochs: int = Field(1, ge=1, le=1000, description="Passes over the text.")
    learning_rate: Number = Field(LEARNING_RATE, gt=0, le=1, description="The map's peak learning rate.")
    vocabulary: Vocabulary = vocabulary_field("full")


class AttributeAlignment(Method[AlignmentOptions]):
    summary = "A learned prefix of keys and values, made from the label's own words, for the frozen model."
    options = AlignmentOptions

    def train(self, job: TrainingJob[AlignmentOptions]) -> Trained[AlignmentOptions]:
        weights = job.stage("alignment", partial(_train_prefixes, job))
        return calibrated(self, job, Trained(weights, job.options), "disentangle", guess=1.0)

    def bind(
        self, trained: Trained[AlignmentOptions], labels: Sequence[str], model: PreTrainedModel
    ) -> LogitsIntervention:
        return blend_of(under_each_label(model, trained.weights), trained.options)


def _train_prefixes(job: TrainingJob[AlignmentOptions]) -> dict[str, Tensor]:
    options, model = job.options, frozen_twin(job.model)
    require_keys_and_values(model, "attribute-alignment")
    codes = label_codes(job.tokenizer, list(job.texts))
    prefixes = LabelPrefixes(model, codes, options.inner_width)
    losses = TokenLosses(model, job.texts, options.vocabulary)

    def loss(batch: list[Encoded], labels: Tensor) -> Tensor:
        return losses(coded(batch, codes[labels], model), prefixes(labels)).mean()

    optimiser_for = partial(Optimiser, list(prefixes.parameters()), options.learning_rate)
    train_loop_over_labels("Training the alignment", job.texts, options.epochs, optimiser_for, loss)
    return prefixes.saved()
