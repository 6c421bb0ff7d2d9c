"""Linear CHRT: a ridge regression from h to h⁺ − h⁻. It has no intercept, so it folds into the head's matrix."""

from collections.abc import Collection, Iterable, Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tenor.control.manifest import GenerationDefaults
from tenor.control.method import Trained, TrainingJob
from tenor.control.options import by_label
from tenor.interventions.protocols import HeadIntervention
from tenor.methods.chrt.equations import contrast_pair
from tenor.methods.chrt.options import LinearOptions
from tenor.methods.chrt.recipe import Additions, RecipeMethod, calibrate, unscaled_words
from tenor.methods.chrt.states import States, guided_states
from tenor.methods.common.guiders import resolve_auto
from tenor.methods.common.train_loop import within_budget
from tenor.methods.common.tuning import MISMATCH
from tenor.models.head import head_shape
from tenor.models.onednn import linear
from tenor.runtime.errors import TenorError

_STATES_AT_A_TIME = 4096


class Linear(RecipeMethod[LinearOptions]):
    summary = "CHRT as one matrix, which `tenor export` folds into the model for vLLM, llama.cpp and the like."
    options = LinearOptions

    def train(self, job: TrainingJob[LinearOptions]) -> Trained[LinearOptions]:
        model, texts = job.model, within_budget(job.texts, job.options.token_budget)
        options = resolve_auto(job.options, model, texts)
        states = guided_states(job, texts, options)
        solution = ridge_regression(_pairs(states), options.ridge)
        matrices, unit = torch.stack(solution[:, :-1].chunk(len(texts), 1)), solution[:, -1].clone()
        words = unscaled_words(model, job.texts, options)
        scales, additions = calibrate(model, states, lambda h: h.cpu() @ matrices, words, options)
        weights = {"matrices": torch.tensor(scales).view(-1, 1, 1) * matrices, "unit": unit}
        return Trained(weights | additions.weights(), options)

    def generation_defaults(self, options: LinearOptions, labels: Collection[str]) -> GenerationDefaults:
        defaults = super().generation_defaults(options, labels)
        defaults.constant_levels = by_label(options.constant_level, labels)
        return defaults

    def bind(self, trained: Trained[LinearOptions], labels: Sequence[str], model: PreTrainedModel) -> HeadIntervention:
        weights, hidden_size = trained.weights, head_shape(model)[1]
        offsets, gains = Additions.restored(weights, len(labels), hidden_size).affine(trained.options)
        if not {"matrices", "unit"} <= weights.keys():
            raise TenorError(MISMATCH)
        # h·unit is near 1, which lets a matrix stand in for a fixed offset. It is lower within a plain answer.
        return _Matrices(
            [
                matrix + torch.outer(weights["unit"], offset) + gain * torch.eye(hidden_size)
                for matrix, offset, gain in zip(weights["matrices"], offsets, gains, strict=True)
            ]
        )


def ridge_regression(pairs: Iterable[tuple[Tensor, Tensor]], ridge: float) -> Tensor:
    """The M [hidden_size, outputs] that minimises mean ‖hM − y‖² + ridge·Σᵢ var(hᵢ)‖Mᵢ‖², over batches of (h, y)."""
    gram = cross = total = torch.zeros((), dtype=torch.float64)
    count = 0
    for hidden, targets in pairs:
        hidden = hidden.double()
        gram, cross = gram + hidden.T @ hidden, cross + hidden.T @ targets.double()
        total, count = total + hidden.sum(0), count + len(hidden)
    variance = (gram.diagonal() / count - (total / count).square()).clamp(min=1e-6)
    return torch.linalg.solve(gram / count + ridge * variance.diag(), cross / count).float()


def _pairs(states: States) -> Iterable[tuple[Tensor, Tensor]]:
    """Batches of h, with each label's h⁺ − h⁻ side by side and then a column of ones, but of zeros for an answer."""
    for places in torch.arange(len(states)).split(_STATES_AT_A_TIME):
        hidden, guided = states.batch(places)
        differences = [torch.sub(*contrast_pair(guided, label)) for label in range(guided.shape[1])]
        yield hidden, torch.cat([*differences, (places < len(states.base)).float()[:, None]], 1)


class _Matrices(HeadIntervention):
    def __init__(self, matrices: list[Tensor]) -> None:
        self._matrices = matrices

    def shift(self, hidden: Tensor, label: int) -> Tensor:
        if self._matrices[label].device != hidden.device:
            with torch.inference_mode(False):
                self._matrices[label] = self._matrices[label].to(hidden.device)
        return linear(hidden, self._matrices[label].T)

    def matrix(self, label: int) -> Tensor:
        return self._matrices[label]
