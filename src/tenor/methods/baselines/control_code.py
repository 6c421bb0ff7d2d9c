"""A control code (Keskar et al. 2019; GPT2-F in GRACE): one model, fine-tuned with the label before each text."""

from collections.abc import Mapping, Sequence
from functools import partial

from torch import Tensor
from transformers import PreTrainedModel

from tenor.control.method import Method, Trained, TrainingJob
from tenor.interventions.protocols import LogitsIntervention
from tenor.methods.baselines.conditioned import Blend, Conditioned, coded, label_codes
from tenor.methods.common.guiders import GuiderOptions, SpeakerOptions, TokenLosses, resolve_auto, restore_guider
from tenor.methods.common.train_loop import train_loop_over_labels
from tenor.methods.common.tuning import trainable_weights, tunable_twin, tuned_weights, with_prefix
from tenor.runtime.optimiser import Optimiser


class ControlCode(Method[SpeakerOptions]):
    summary = "One copy of the model, fine-tuned with the label written before each text."
    options = SpeakerOptions

    def train(self, job: TrainingJob[SpeakerOptions]) -> Trained[SpeakerOptions]:
        options = resolve_auto(job.options, job.model, job.texts)
        return Trained(job.stage("coded", partial(_fine_tune, job, options)), options)

    def bind(
        self, trained: Trained[SpeakerOptions], labels: Sequence[str], model: PreTrainedModel
    ) -> LogitsIntervention:
        return Blend(restore_coded(model, trained.options, trained.weights))


def _fine_tune(job: TrainingJob[SpeakerOptions], options: SpeakerOptions) -> dict[str, Tensor]:
    codes = label_codes(job.tokenizer, list(job.texts))
    tuned = tunable_twin(job.model, options.guider, options.lora_rank)
    losses = TokenLosses(tuned, job.texts, options.guider_vocabulary)
    train_loop_over_labels(
        "Fine-tuning with control codes",
        job.texts,
        options.guider_epochs,
        partial(Optimiser, trainable_weights(tuned).values(), float(options.guider_learning_rate)),
        lambda batch, labels: losses(coded(batch, codes[labels], tuned)).mean(),
    )
    return coded_weights(tuned, codes)


def coded_weights(tuned: PreTrainedModel, codes: Tensor) -> dict[str, Tensor]:
    return with_prefix(tuned_weights(tuned), "coded.") | {"codes": codes}


def restore_coded(model: PreTrainedModel, options: GuiderOptions, weights: Mapping[str, Tensor]) -> list[Conditioned]:
    """The one fine-tuned model, under each label's code."""
    tuned = restore_guider(model, options, weights, "coded")
    return [Conditioned(tuned, code) for code in weights["codes"].tolist()]
