"""CHRT's idea at depth: a low-rank shift of every layer's output, fitted to a teacher. It is exactly a LoRA."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tenor.control.method import Method, Trained, TrainingJob
from tenor.interventions.protocols import LayerIntervention
from tenor.methods.common.tuning import MISMATCH
from tenor.methods.layers.distillation import DistillationJob, distil
from tenor.methods.layers.options import LayersOptions
from tenor.models.layers import linear_shape
from tenor.runtime.errors import TenorError

_DOWN, _UP = ".lora_a", ".lora_b"


@dataclass(frozen=True)
class TrainedLayers(Trained[LayersOptions]):
    """With how much was written for it to learn from."""

    texts: int = 0
    tokens: int = 0


class Layers(Method[LayersOptions]):
    summary = "A LoRA that learns from a description, or from any other control."
    options = LayersOptions

    def train(self, job: TrainingJob[LayersOptions]) -> TrainedLayers:
        assert isinstance(job, DistillationJob)
        result, weights = distil(job), dict[str, Tensor]()
        for name, (down, up) in result.factors.items():
            weights |= {name + _DOWN: down, name + _UP: up}
        return TrainedLayers(weights, job.options, texts=result.texts, tokens=result.tokens)

    def bind(self, trained: Trained[LayersOptions], labels: Sequence[str], model: PreTrainedModel) -> LayerIntervention:
        modules, factors = dict(model.named_modules()), label_factors(trained, labels)
        for name, (down, up) in factors.items():
            if name not in modules or not (shape := linear_shape(modules[name])):
                raise TenorError(f"This model has no linear module {name}. Use the model that the control is for.")
            if (down.shape[2], up.shape[1]) != shape:
                raise TenorError(MISMATCH)
        return LayerIntervention(factors)


def label_factors(trained: Trained[LayersOptions], labels: Sequence[str]) -> dict[str, tuple[Tensor, Tensor]]:
    """For each module's name, A [labels, rank, in_features] and B [labels, out_features, rank]."""
    expected, factors = (len(labels), trained.options.rank), {}
    for name in (key.removesuffix(_DOWN) for key in trained.weights if key.endswith(_DOWN)):
        down, up = trained.weights[name + _DOWN], trained.weights.get(name + _UP)
        if up is not None and len(down) == 1:
            # A description has one LoRA. Its absence, which is the first label, is that LoRA's negative.
            down, up = torch.cat([down, down]), torch.cat([-up, up])
        if up is None or down.shape[:-1] != expected or (up.shape[0], *up.shape[2:]) != expected:
            raise TenorError(MISMATCH)
        factors[name] = down, up
    if not factors:
        raise TenorError(MISMATCH)
    return factors
