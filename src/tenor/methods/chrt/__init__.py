"""CHRT (Kumar et al. 2023): a learned transformation of the vector that enters the output head."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tenor.control.method import Trained, TrainingJob
from tenor.interventions.fade import EVIDENCE
from tenor.interventions.protocols import HeadIntervention
from tenor.methods.chrt.fitting import fit_transformations
from tenor.methods.chrt.options import ChrtOptions
from tenor.methods.chrt.recipe import Additions, RecipeMethod, calibrate, resolve_guard, unscaled_words
from tenor.methods.chrt.states import guided_states
from tenor.methods.chrt.transformation import Transformation
from tenor.methods.chrt.words import word_gate
from tenor.methods.common.evidence import token_evidence
from tenor.methods.common.guiders import resolve_auto
from tenor.methods.common.train_loop import within_budget
from tenor.methods.common.tuning import MISMATCH, restore_module
from tenor.models.head import head_shape
from tenor.runtime.errors import TenorError

_GATE = "additions.gate"


class Chrt(RecipeMethod[ChrtOptions]):
    summary = "A small learned transformation before the output head. Adds almost nothing to generation time."
    options = ChrtOptions

    def train(self, job: TrainingJob[ChrtOptions]) -> Trained[ChrtOptions]:
        model, texts = job.model, within_budget(job.texts, job.options.token_budget)
        options = resolve_auto(job.options, model, texts)
        states = guided_states(job, texts, options)
        fitted, words = fit_transformations(states, options, model.device), unscaled_words(model, job.texts, options)
        scales, additions = calibrate(model, states, lambda h: (tau.shift(h) for tau in fitted), words, options)
        for transformation, scale in zip(fitted, scales, strict=True):
            transformation.scale.fill_(scale)
        evidence = token_evidence(job.texts, head_shape(model)[0], job.tokenizer.all_special_ids)
        guard = resolve_guard(options, dict(zip(texts, evidence.any(1).tolist(), strict=True)))
        weights = dict(nn.ModuleList(fitted).cpu().state_dict()) | additions.weights() | {EVIDENCE: evidence}
        if len(states.answers) and options.word_weight:
            weights[_GATE] = word_gate(states)
        return Trained(weights, options.model_copy(update={"guard": guard}))

    def bind(self, trained: Trained[ChrtOptions], labels: Sequence[str], model: PreTrainedModel) -> HeadIntervention:
        options, hidden_size = trained.options, head_shape(model)[1]
        shape = hidden_size, options.blocks, options.kappa, options.dropout
        tau_weights = {name: weight for name, weight in trained.weights.items() if name[0].isdigit()}
        fitted = restore_module(lambda: nn.ModuleList(Transformation(*shape) for _ in labels), tau_weights)
        if len(tau_weights) < len(trained.weights):
            offsets, gains = Additions.restored(trained.weights, len(labels), hidden_size).affine(options)
            if (gate := trained.weights.get(_GATE)) is not None and gate.shape != (hidden_size + 1,):
                raise TenorError(MISMATCH)
            return _Transformations(list(fitted), offsets, gains, gate)
        if options.focus or options.sharpness:
            raise TenorError("This control was trained without focus and sharpness. Train it again to set them.")
        return _Transformations(list(fitted), torch.zeros(len(labels), hidden_size), [0.0] * len(labels), None)


class _Transformations(HeadIntervention):
    def __init__(self, transformations: list[Any], offsets: Tensor, gains: list[float], gate: Tensor | None) -> None:
        self._transformations, self._offsets, self._gains, self._gate = transformations, offsets, gains, gate

    def shift(self, hidden: Tensor, label: int) -> Tensor:
        transformation = self._transformations[label]
        if transformation.mean.device != hidden.device:
            # Only the head's input tells where the head is, in a model spread over devices.
            with torch.inference_mode(False):
                self._offsets = self._offsets.to(hidden.device)
                self._gate = None if self._gate is None else self._gate.to(hidden.device)
                transformation.to(hidden.device)
        addition = self._offsets[label].add(hidden, alpha=self._gains[label])
        if self._gate is not None:
            addition = addition * (hidden @ self._gate[:-1] + self._gate[-1]).sigmoid()[..., None]
        return transformation.shift(hidden) + addition
