"""GeDi (Krause et al. 2021): a class-conditional model judges every next token at once, by Bayes' rule."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn
from transformers import PreTrainedModel

from tenor.control.method import Method, Trained, TrainingJob
from tenor.control.options import CorpusOptions, Number, generation_option
from tenor.interventions.protocols import RULED_OUT, LogitsIntervention, LogitsState, Step, Strengths
from tenor.methods.baselines.conditioned import Blend, Conditioned, ConditionedRunner
from tenor.methods.baselines.control_code import CodedModel, restore_coded
from tenor.methods.common.calibration import Calibrated, calibrated, calibrated_field, measured_value
from tenor.methods.common.guiders import GuiderOptions, resolve_auto, restore_guider, train_guider
from tenor.methods.common.tuning import tuned_weights, under_prefix, with_prefix
from tenor.models.encoding import Encoded
from tenor.runtime.progress import progress

_PAPERS_OMEGA = 30.0
# The filter's mass is summed over this many of the likeliest tokens. Sorting them all would cost more than the models.
_FILTERED_TOKENS = 2048


def log_posterior(mean_log_likelihood: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    """log P(c | x₁:ₜ), where P(c | x₁:ₜ) ∝ e^b꜀ · P(x₁:ₜ | c)^(α/t). The labels are the first dimension."""
    return torch.addcmul(bias, scale, mean_log_likelihood).log_softmax(0)


def hybrid_loss(losses: Tensor, log_posteriors: Tensor, weight: float) -> Tensor:
    """λ·L_g + (1 − λ)·L_d, from each text's mean loss under its own code, and that code's log-posterior [texts]."""
    return weight * losses.mean() - (1 - weight) * log_posteriors.mean()


def passes_filter(weighted: Tensor, judged: Tensor, rho: float, tau: float) -> Tensor:
    """The filter: the best-`judged` tokens that hold ρ of the `weighted` distribution, and any judged above τ.

    Both are [rows, vocabulary]: the scores after weighting by the posterior, and the wanted label's log-posterior.
    """
    likeliest = weighted.topk(min(_FILTERED_TOKENS, weighted.shape[1]), sorted=False)
    ranked, order = judged.gather(1, likeliest.indices).sort(1, descending=True)
    held = likeliest.values.softmax(1).gather(1, order).cumsum(1)
    least = ranked.gather(1, (held < rho).sum(1, keepdim=True).clamp(max=held.shape[1] - 1))
    return (judged >= least) | (judged > judged.new_tensor(tau).log())


class GeDiOptions(GuiderOptions, CorpusOptions):
    lambda_: Number = Field(
        0.6, alias="lambda", ge=0, le=1, description="λ: the weight of the generative loss against the discriminative."
    )
    own_text: bool = Field(
        False, description="Count the labelled rows' text as a corpus to fine-tune the generator on."
    )
    omega: Calibrated = calibrated_field("ω: the posterior's exponent")
    rho: Number = generation_option(
        0.2, "ρ: keep the best-judged tokens that hold this much probability. 1 is off.", gt=0, le=1
    )
    tau: Number = generation_option(0.8, "τ: also keep every token whose posterior is above this.", ge=0, le=1)

    fixed_rate: ClassVar[float | None] = 2e-5


class GeDi(Method[GeDiOptions]):
    summary = "A copy of the model under each label's code judges the next token by Bayes' rule."
    options = GeDiOptions
    untruncated: ClassVar[Mapping[str, Any]] = {"rho": 1.0}

    def train(self, job: TrainingJob[GeDiOptions]) -> Trained[GeDiOptions]:
        options = resolve_auto(job.options, job.model, job.texts)
        weights = job.stage("conditional", partial(_train_conditional, job, options))
        # Measured before there is a generator, whose shift does not grow with ω.
        options = calibrated(self, job, Trained(weights, options), "omega", _PAPERS_OMEGA).options
        if job.corpus:
            weights |= with_prefix(job.stage("generator", partial(_train_generator, job, options)), "generator.")
        return Trained(weights, options)

    def bind(self, trained: Trained[GeDiOptions], labels: Sequence[str], model: PreTrainedModel) -> LogitsIntervention:
        return _Guide(model, trained.options, trained.weights)


def _train_generator(job: TrainingJob[GeDiOptions], options: GeDiOptions) -> dict[str, Tensor]:
    as_generator = options.model_copy(update={"guider_vocabulary": "full"})
    with progress("Fine-tuning the generator", options.guider_epochs * sum(map(len, job.corpus))) as advance:
        return tuned_weights(train_guider(job.model, {"corpus": job.corpus}, "corpus", as_generator, advance))


def _train_conditional(job: TrainingJob[GeDiOptions], options: GeDiOptions) -> dict[str, Tensor]:
    """Each text is read under its own code and one other, so the cost does not grow with the number of labels."""
    model, count = CodedModel(job, options), len(job.texts)
    log_scale, bias = (nn.Parameter(torch.zeros(size, device=job.model.device)) for size in ((), count))

    def loss(batch: list[Encoded], labels: Tensor) -> Tensor:
        pairs = torch.stack([labels, (labels + torch.randint_like(labels, 1, count)) % count])
        by_text = model.losses(2 * batch, pairs.flatten())
        mean_losses = torch.stack([of_text.mean() for of_text in by_text]).view(2, -1).to(bias.device)
        posterior = log_posterior(-mean_losses, log_scale.exp(), bias[pairs])
        return hybrid_loss(mean_losses[0], posterior[0], options.lambda_)

    weights = model.train("Training the conditional model", loss, [log_scale, bias])
    return weights | {"scale": log_scale.detach().exp().cpu(), "bias": bias.detach().cpu()}


class _Guide(LogitsIntervention):
    def __init__(self, model: PreTrainedModel, options: GeDiOptions, weights: Mapping[str, Tensor]) -> None:
        self.options, self.omega = options, measured_value("omega", options.omega)
        self.scale, self.bias = weights["scale"], weights["bias"][:, None, None]
        self.by_label = restore_coded(model, options, weights)
        self.helpers, self.extra_positions = [each.model for each in self.by_label], len(self.by_label[0].code)
        self.generator = None
        if under_prefix(weights, "generator."):
            self.generator = Blend([Conditioned(restore_guider(model, options, weights, "generator"))])
            self.helpers = [*self.helpers, *self.generator.helpers]

    def start(self, strengths: Tensor) -> LogitsState:
        return _GuideState(self, strengths)


class _GuideState(LogitsState):
    def __init__(self, guide: _Guide, strengths: Tensor) -> None:
        self._intervention = guide
        every_row = torch.ones(len(strengths), dtype=torch.bool)
        self._runners = [ConditionedRunner(conditioned, every_row) for conditioned in guide.by_label]
        self._generator = guide.generator and guide.generator.start(_generator_strengths(strengths))
        # Of each row so far followed by each next token, under each code [labels, rows, vocabulary].
        self._log_likelihoods: Tensor | None = None
        self._lengths = torch.empty(0)

    def prefill(self, tokens: Tensor, mask: Tensor, length: int) -> None:
        for helper in (*self._runners, self._generator):
            if helper:
                helper.prefill(tokens, mask, length)

    def shift(self, step: Step) -> Tensor:
        """log P(x | x<ₜ) + ω·log P(c | x, x<ₜ), and then the filter."""
        guide, options, device = self._intervention, self._intervention.options, step.log_probs.device
        posterior = log_posterior(self._mean_log_likelihoods(step), guide.scale.to(device), guide.bias.to(device))
        strengths = step.strengths[guide].to(device)
        judged = torch.bmm(strengths[:, None], posterior.transpose(0, 1))[:, 0]
        shift = guide.omega * judged
        if guide.generator and self._generator:
            of_generator: Strengths = {guide.generator: _generator_strengths(step.strengths[guide])}
            shift += self._generator.shift(replace(step, strengths=of_generator))
        if options.rho < 1:
            judged /= strengths.sum(1, keepdim=True)
            shift.masked_fill_(~passes_filter(step.log_probs + shift, judged, options.rho, options.tau), RULED_OUT)
        return shift

    def select(self, rows: Tensor) -> None:
        if self._log_likelihoods is not None:
            self._log_likelihoods, self._lengths = self._log_likelihoods[:, rows.cpu()], self._lengths[rows.cpu()]
        for helper in (*self._runners, self._generator):
            if helper:
                helper.select(rows)

    def _mean_log_likelihoods(self, step: Step) -> Tensor:
        device, states = step.log_probs.device, [runner.forward(step) for runner in self._runners]
        if self._log_likelihoods is None:
            scores, lengths = zip(*map(self._score_prompts, self._runners, states), strict=True)
            so_far, self._lengths = torch.stack(scores).to(device), lengths[0].to(device)
        else:
            so_far = self._log_likelihoods.gather(2, step.tokens[:, -1:].to(device).expand(len(states), -1, -1))
        logits = [runner.head(hidden[:, -1]) for runner, hidden in zip(self._runners, states, strict=True)]
        self._log_likelihoods = torch.stack(logits).to(device).log_softmax(2).add_(so_far)
        self._lengths = self._lengths + 1
        return self._log_likelihoods / self._lengths

    def _score_prompts(self, runner: ConditionedRunner, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Each prompt's log-likelihood and length [rows, 1]. A chat's label is that of the reply alone."""
        counted = (runner.mask.cumsum(1) > self._intervention.extra_positions)[:, 1:].to(hidden.device)
        counted &= not self._intervention.options.chat
        losses = torch.zeros(counted.shape, device=hidden.device)
        losses[counted] = runner.head.losses(hidden[:, :-1][counted], runner.tokens.to(hidden.device)[:, 1:][counted])
        return -losses.sum(1, keepdim=True), counted.sum(1, keepdim=True)


def _generator_strengths(strengths: Tensor) -> Tensor:
    """The fine-tuned generator takes over from the base model as the strength rises to 1, whatever the label."""
    return strengths.sum(1, keepdim=True).clamp(max=1)
