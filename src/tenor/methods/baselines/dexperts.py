"""DExperts (Liu et al. 2021): the base model's logits, plus an expert's, less an anti-expert's."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor
from transformers import PreTrainedModel

from tenor.core.console import progress
from tenor.core.errors import TenorError
from tenor.core.method import RULED_OUT, Method, ScoresSeam, ScoresState, Step, Trained, TrainingJob
from tenor.core.model.encoding import Encoded
from tenor.core.model.fingerprint import vocabulary_hash
from tenor.core.model.head import Head
from tenor.core.model.loading import load_model, load_tokenizer, model_name
from tenor.core.model.reading import read_states
from tenor.core.model.runner import Runner
from tenor.core.options import AT_GENERATION, Number
from tenor.methods.calibration import PLACES, USUAL_DIVERGENCE, likeliest, scale_for_divergence
from tenor.methods.guiders import GuiderOptions, sample_texts, settle, token_count, train_guider
from tenor.methods.tuning import restore_tuned, tuned_weights, under_prefix

_FIRST_GUESS_OF_NUCLEUS = 1024


def expert_weights(strengths: Tensor) -> Tensor:
    """Each expert's weight [rows, labels] in Σ sᵢ(z⁺ᵢ − z⁻ᵢ), where label i's anti-expert is the others' mean."""
    return strengths - (strengths.sum(1, keepdim=True) - strengths) / (strengths.shape[1] - 1)


def ensemble_shift(expert_logits: list[Tensor], weights: Tensor, alpha: float) -> Tensor:
    """α(z⁺ − z⁻) of Equation 2, from each expert's logits [rows, vocabulary] and `weights` [rows, experts]."""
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


class DExpertsOptions(GuiderOptions):
    expert_model: str | None = Field(
        None, description="A smaller model with the same tokenizer to make the experts from. Unset: the base model."
    )
    alpha: Literal["auto"] | Annotated[Number, Field(gt=0, le=1000)] = Field(
        "auto",
        description=f"α: the experts' weight at strength 1. 'auto' moves the next token by {USUAL_DIVERGENCE} nats.",
        json_schema_extra=AT_GENERATION,
    )
    truncation: Number = Field(
        0.9,
        gt=0,
        le=1,
        description="Choose only among the likeliest tokens that hold this much probability. 1 is off.",
        json_schema_extra=AT_GENERATION,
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
        options = settle(job.options, source, job.texts)
        weights: dict[str, Tensor] = {}
        with progress("Training the experts", options.guider_epochs * token_count(job.texts)) as advance:
            for index, label in enumerate(job.texts):
                own = tuned_weights(train_guider(source, job.texts, label, options, advance))
                weights |= {f"{index}.{key}": weight for key, weight in own.items()}
        if options.alpha == "auto":
            experts = _restore_experts(source, options, weights, len(job.texts))
            options = options.model_copy(update={"alpha": _alpha(job.model, experts, sample_texts(job.texts, PLACES))})
        return Trained(weights, options.model_copy(update={"expert_model": model_name(source) if name else None}))

    def bind(self, trained: Trained[DExpertsOptions], labels: Sequence[str], model: PreTrainedModel) -> ScoresSeam:
        if trained.options.alpha == "auto":
            raise TenorError("alpha=auto is measured in training. At generation, give a number.")
        source = _expert_source(model, trained.options)
        return _Experts(_restore_experts(source, trained.options, trained.weights, len(labels)), trained.options)


def _restore_experts(
    source: PreTrainedModel, options: DExpertsOptions, weights: dict[str, Tensor], labels: int
) -> list[PreTrainedModel]:
    return [
        restore_tuned(source, options.guider, options.lora_rank, under_prefix(weights, f"{label}."))
        for label in range(labels)
    ]


@torch.no_grad()
def _alpha(model: PreTrainedModel, experts: list[PreTrainedModel], texts: list[Encoded]) -> float:
    logits, tokens = likeliest(Head(model), torch.cat(list(read_states(model, texts))))
    tokens = tokens.clamp(max=Head(experts[0]).vocabulary - 1)
    own = torch.stack(
        [Head(expert).own_tokens(torch.cat(list(read_states(expert, texts))), tokens) for expert in experts]
    )
    shifts = torch.einsum("le,ept->lpt", expert_weights(torch.eye(len(experts))).to(own.device), own)
    return float(f"{scale_for_divergence(logits, shifts, USUAL_DIVERGENCE):.3g}")


def _expert_source(model: PreTrainedModel, options: DExpertsOptions) -> PreTrainedModel:
    if not options.expert_model:
        return model
    return load_model(options.expert_model, str(model.device), str(model.dtype).removeprefix("torch."))


class _Experts(ScoresSeam):
    def __init__(self, experts: list[PreTrainedModel], options: DExpertsOptions) -> None:
        self.helpers, self._options = experts, options

    def start(self, strengths: Tensor) -> ScoresState:
        return _ExpertRows(list(self.helpers), expert_weights(strengths), self._options)


class _ExpertRows(ScoresState):
    def __init__(self, experts: list[PreTrainedModel], weights: Tensor, options: DExpertsOptions) -> None:
        self._experts = [(Runner(expert), Head(expert)) for expert in experts]
        self._weights, self._options = weights, options

    def shift(self, step: Step) -> Tensor:
        log_probs, mask = step.log_probs, step.mask
        # One tokenizer can serve heads of two widths. What lies past the narrower one is padding, never text.
        expert_width = self._experts[0][1].vocabulary
        shared = min(log_probs.shape[1], expert_width)
        tokens = step.tokens.clamp(max=expert_width - 1)
        logits = [head(runner.advance(tokens, mask))[:, :shared].to(log_probs.device) for runner, head in self._experts]
        shift = ensemble_shift(logits, self._weights.to(log_probs.device), float(self._options.alpha))
        if shared < log_probs.shape[1]:
            shift = torch.nn.functional.pad(shift, (0, log_probs.shape[1] - shared), value=RULED_OUT)
        if self._options.truncation < 1:
            # The truncated keep the base model's order among themselves.
            shift.masked_fill_(~is_likely(log_probs, self._options.truncation), RULED_OUT)
        return shift

    def select(self, rows: Tensor) -> None:
        self._weights = self._weights.to(rows.device)[rows]
        for runner, _ in self._experts:
            runner.select(rows)
