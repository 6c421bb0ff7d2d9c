"""DExperts (Liu et al. 2021): the base model's logits, plus an expert's, less an anti-expert's."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor
from transformers import PreTrainedModel

from tenor.control.method import Method, Trained, TrainingJob
from tenor.control.options import Number, generation_option
from tenor.engine.kv_cache import KVCache
from tenor.engine.model_runner import ModelRunner, reads_in_chunks
from tenor.interventions.protocols import RULED_OUT, LogitsIntervention, LogitsState, Step
from tenor.methods.baselines.conditioned import contrast_weights
from tenor.methods.common.calibration import (
    PLACES,
    USUAL_DIVERGENCE,
    Calibrated,
    calibrated_field,
    likeliest,
    measured_value,
    scale_for_divergence,
)
from tenor.methods.common.guiders import GuiderOptions, resolve_auto, restore_guider, train_guiders
from tenor.methods.common.reading import read_states
from tenor.methods.common.train_loop import sample_texts
from tenor.methods.common.tuning import under_prefix
from tenor.models.encoding import Encoded
from tenor.models.fingerprint import check_weights, vocabulary_hash, weight_samples
from tenor.models.head import Head
from tenor.models.loading import load_model, load_tokenizer, model_name
from tenor.runtime.errors import TenorError

_FIRST_GUESS_OF_NUCLEUS = 1024


def ensemble_shift(expert_logits: list[Tensor], weights: Tensor, alpha: float) -> Tensor:
    """α(z⁺ − z⁻), from each expert's logits [rows, vocabulary] and `weights` [rows, experts]."""
    shift = torch.zeros_like(expert_logits[0])
    for logits, weight in zip(expert_logits, weights.T, strict=True):
        shift.addcmul_(logits, alpha * weight[:, None])
    return shift


def is_likely(log_probs: Tensor, mass: float) -> Tensor:
    """The truncation: the fewest tokens of `log_probs` [rows, vocabulary] that hold `mass`, and their ties."""
    size = _FIRST_GUESS_OF_NUCLEUS
    while True:
        top = log_probs.topk(min(size, log_probs.shape[1])).values
        held = top.exp().cumsum(1)
        if size >= log_probs.shape[1] or bool((held[:, -1] >= mass).all()):
            last = (held < mass).sum(1, keepdim=True).clamp(max=top.shape[1] - 1)
            return log_probs >= top.gather(1, last)
        size *= 8


# Samples of the weights of `expert_model`, which the control names and does not hold.
_SOURCE = "expert_model."


class DExpertsOptions(GuiderOptions):
    expert_model: str | None = Field(
        None, description="A smaller model with the same tokenizer to make the experts from. Default: the base model."
    )
    alpha: Calibrated = calibrated_field("α: the experts' weight")
    truncation: Number = generation_option(
        0.9, "Choose only among the likeliest tokens that hold this much probability. 1 is off.", gt=0, le=1
    )


class DExperts(Method[DExpertsOptions]):
    summary = "Runs a fine-tuned expert for each label beside the model, and adds the difference of their logits."
    options = DExpertsOptions
    untruncated: ClassVar[Mapping[str, Any]] = {"truncation": 1.0}

    def train(self, job: TrainingJob[DExpertsOptions]) -> Trained[DExpertsOptions]:
        name = job.options.expert_model
        if name and vocabulary_hash(load_tokenizer(name)) != vocabulary_hash(job.tokenizer):
            raise TenorError(f"{name} has another tokenizer than the base model. Choose an expert_model of its family.")
        source = _expert_source(job.model, job.options)
        options = resolve_auto(job.options, source, job.texts)
        weights = train_guiders("Training the experts", job, source, options)
        if options.alpha == "auto":
            experts = [restore_guider(source, options, weights, label) for label in range(len(job.texts))]
            options = options.model_copy(update={"alpha": _alpha(job.model, experts, sample_texts(job.texts, PLACES))})
        if name:
            weights |= {_SOURCE + key: torch.tensor(values) for key, values in weight_samples(source).items()}
        return Trained(weights, options.model_copy(update={"expert_model": model_name(source) if name else None}))

    def bind(
        self, trained: Trained[DExpertsOptions], labels: Sequence[str], model: PreTrainedModel
    ) -> LogitsIntervention:
        options, source = trained.options, _expert_source(model, trained.options)
        if samples := {key: values.tolist() for key, values in under_prefix(trained.weights, _SOURCE).items()}:
            trained_for = f"The control's experts were trained from {options.expert_model}"
            check_weights(trained_for, samples, source.config, dict(source.named_parameters()))
        experts = [restore_guider(source, options, trained.weights, label) for label in range(len(labels))]
        return _Experts(experts, measured_value("alpha", options.alpha), options.truncation)


@torch.no_grad()
def _alpha(model: PreTrainedModel, experts: list[PreTrainedModel], texts: list[Encoded]) -> float:
    logits, tokens = likeliest(Head(model), torch.cat(list(read_states(model, texts))))
    tokens = tokens.clamp(max=Head(experts[0]).vocabulary - 1)
    expert_logits = torch.stack(
        [Head(expert).logits_of(torch.cat(list(read_states(expert, texts))), tokens) for expert in experts]
    )
    weights = contrast_weights(torch.eye(len(experts)), against_others=True)
    shifts = torch.einsum("le,ept->lpt", weights.to(expert_logits.device), expert_logits)
    return float(f"{scale_for_divergence(logits, shifts, USUAL_DIVERGENCE):.3g}")


def _expert_source(model: PreTrainedModel, options: DExpertsOptions) -> PreTrainedModel:
    if not options.expert_model:
        return model
    return load_model(options.expert_model, str(model.device), str(model.dtype).removeprefix("torch."))


class _Experts(LogitsIntervention):
    def __init__(self, experts: list[PreTrainedModel], alpha: float, truncation: float) -> None:
        self.helpers, self.alpha, self.truncation = experts, alpha, truncation

    def start(self, strengths: Tensor) -> LogitsState:
        return _ExpertsState(self)


class _ExpertsState(LogitsState):
    def __init__(self, intervention: _Experts) -> None:
        self._intervention, self._head = intervention, Head(intervention.helpers[0])
        self._experts = [(ModelRunner(expert), KVCache()) for expert in intervention.helpers]

    def prefill(self, tokens: Tensor, mask: Tensor, length: int) -> None:
        if reads_in_chunks(self._intervention.helpers[0]):
            self._run_experts(tokens[:, :length], mask[:, :length])

    def shift(self, step: Step) -> Tensor:
        log_probs, head = step.log_probs, self._head
        # One tokenizer can serve heads of two widths. What lies past the narrower one is padding, never text.
        shared = min(log_probs.shape[1], head.vocabulary)
        first, *others = self._run_experts(step.tokens, step.mask)
        # A label's anti-expert is the mean of the other labels' experts.
        weights = contrast_weights(step.strengths[self._intervention], against_others=True)
        # The weights sum to 0, so measuring each expert from the first changes nothing, and saves a pass of the head.
        logits = [head.difference(hidden, first)[:, :shared].to(log_probs.device) for hidden in others]
        shift = ensemble_shift(logits, weights[:, 1:].to(log_probs.device), self._intervention.alpha)
        if shared < log_probs.shape[1]:
            shift = torch.nn.functional.pad(shift, (0, log_probs.shape[1] - shared), value=RULED_OUT)
        if self._intervention.truncation < 1:
            # The truncated keep the base model's order among themselves.
            shift.masked_fill_(~is_likely(log_probs, self._intervention.truncation), RULED_OUT)
        return shift

    def select(self, rows: Tensor) -> None:
        for _, cache in self._experts:
            cache.select(rows)

    def _run_experts(self, tokens: Tensor, mask: Tensor) -> list[Tensor]:
        tokens = tokens.clamp(max=self._head.vocabulary - 1)
        return [runner.last_hidden(tokens, mask, cache) for runner, cache in self._experts]
