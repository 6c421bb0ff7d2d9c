"""A control code (Keskar et al. 2019; GPT2-F in GRACE): one model, fine-tuned with the label before each text."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tenor.control.method import Method, Trained, TrainingJob
from tenor.interventions.protocols import LogitsIntervention
from tenor.methods.baselines.conditioned import Conditioned, coded, label_codes
from tenor.methods.baselines.disentangling import DisentanglingOptions, blend_of
from tenor.methods.baselines.prefixes import LEARNING_RATE, LabelPrefixes, under_each_label
from tenor.methods.common.calibration import calibrated
from tenor.methods.common.guiders import GeneratorOptions, GuiderOptions, TokenLosses, resolve_auto, restore_guider
from tenor.methods.common.train_loop import train_loop_over_labels
from tenor.methods.common.tuning import trainable_weights, tunable_twin, tuned_weights, with_prefix
from tenor.models.encoding import Encoded
from tenor.runtime.optimiser import Optimiser


class ControlCodeOptions(DisentanglingOptions, GeneratorOptions):
    pass


class ControlCode(Method[ControlCodeOptions]):
    summary = "One copy of the model, fine-tuned with the label written before each text."
    options = ControlCodeOptions

    def train(self, job: TrainingJob[ControlCodeOptions]) -> Trained[ControlCodeOptions]:
        options = resolve_auto(job.options, job.model, job.texts)
        weights = job.stage("coded", partial(_fine_tune, job, options))
        return calibrated(self, job, Trained(weights, options), "disentangle", guess=1.0)

    def bind(
        self, trained: Trained[ControlCodeOptions], labels: Sequence[str], model: PreTrainedModel
    ) -> LogitsIntervention:
        return blend_of(restore_coded(model, trained.options, trained.weights), trained.options)


class CodedModel:
    """A twin of the job's model to fine-tune, with a code and a prefix for each label."""

    def __init__(self, job: TrainingJob[Any], options: GuiderOptions) -> None:
        self._texts, self._options = job.texts, options
        codes = label_codes(job.tokenizer, list(job.texts))
        self._tuned = tunable_twin(job.model, options.guider, options.lora_rank)
        self._prefixes = LabelPrefixes(job.model, codes)
        self._losses = TokenLosses(self._tuned, job.texts, options.guider_vocabulary)

    def losses(self, batch: list[Encoded], labels: Tensor) -> tuple[Tensor, ...]:
        """Each text's losses [tokens], under the code of its own one of `labels` [texts]."""
        texts = coded(batch, self._prefixes.codes[labels], self._tuned)
        return self._losses(texts, self._prefixes(labels)).split([len(text.text) for text in texts])

    def train(
        self, title: str, loss: Callable[[list[Encoded], Tensor], Tensor], extra: Sequence[nn.Parameter] = ()
    ) -> dict[str, Tensor]:
        """Returns the weights for `restore_coded`. `extra` weights are trained too, at the prefixes' rate."""
        rate, fresh = float(self._options.guider_learning_rate), [*extra, *self._prefixes.parameters()]

        def optimiser_for(steps: int) -> Optimiser:
            return Optimiser(trainable_weights(self._tuned).values(), rate, steps, fresh, LEARNING_RATE)

        train_loop_over_labels(title, self._texts, self._options.guider_epochs, optimiser_for, loss)
        return with_prefix(tuned_weights(self._tuned), "coded.") | self._prefixes.saved()


def _fine_tune(job: TrainingJob[ControlCodeOptions], options: ControlCodeOptions) -> dict[str, Tensor]:
    model = CodedModel(job, options)

    def loss(batch: list[Encoded], labels: Tensor) -> Tensor:
        return torch.cat(model.losses(batch, labels)).mean()

    return model.train("Fine-tuning with control codes", loss)


def restore_coded(model: PreTrainedModel, options: GuiderOptions, weights: Mapping[str, Tensor]) -> list[Conditioned]:
    """The one fine-tuned model, under each label's code."""
    return under_each_label(restore_guider(model, options, weights, "coded"), weights)
