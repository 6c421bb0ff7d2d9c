"""CHRT's idea at depth: a low-rank shift of every layer's output, fitted to a teacher. It is exactly a LoRA."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tenor.control.method import Method, Trained, TrainingJob, Voice
from tenor.interventions.protocols import LayerIntervention
from tenor.methods.common.tuning import MISMATCH, check_not_offloaded
from tenor.methods.layers.description import teacher_of
from tenor.methods.layers.distillation import distil
from tenor.methods.layers.imitation import imitate
from tenor.methods.layers.options import LayersOptions
from tenor.methods.layers.teacher import ControlTeacher
from tenor.models.layers import linear_shape, output_projections
from tenor.runtime.errors import TenorError

_DOWN, _UP = ".lora_a", ".lora_b"
# By whether the teacher is a description, and whether this is a chat, which has far more kinds of prompt to learn on.
_AUTO = {
    (True, True): {"rank": 16, "rounds": 2, "round_tokens": 8_000},
    (True, False): {"rank": 16, "rounds": 2, "round_tokens": 4_000},
    (False, True): {"rank": 4, "rounds": 4, "round_tokens": 3_200},
    (False, False): {"rank": 4, "rounds": 4, "round_tokens": 1_400},
}


class Layers(Method[LayersOptions]):
    summary = "A LoRA that learns from a description, or from any other control."
    options = LayersOptions
    learns_from, teacher_for_texts = ("voice", "control"), "chrt"

    def train(self, job: TrainingJob[LayersOptions]) -> Trained[LayersOptions]:
        check_not_offloaded(job.model)
        # Refuses a model with nothing to shift, before the slow work.
        output_projections(job.model)
        chat = bool(job.options.chat)
        auto = _AUTO[isinstance(job.teacher, Voice), chat]
        resolved = {name: value for name, value in auto.items() if getattr(job.options, name) == "auto"}
        options = job.options.model_copy(update=resolved | ({} if chat else {"plain_questions": 0}))
        job = replace(job, options=options)
        assert job.teacher
        if isinstance(job.teacher, Voice):
            result = imitate(job, teacher_of(job.teacher, job))
        else:
            result = distil(job, ControlTeacher(job.teacher, job.model))
        weights = dict[str, Tensor]()
        for name, (down, up) in result.factors.items():
            weights |= {name + _DOWN: down, name + _UP: up}
        return Trained(weights, options, texts_written=result.texts, tokens_written=result.tokens)

    def bind(self, trained: Trained[LayersOptions], labels: Sequence[str], model: PreTrainedModel) -> LayerIntervention:
        modules, factors = dict(model.named_modules()), self.lora(trained, labels)
        for name, (down, up) in factors.items():
            if name not in modules or not (shape := linear_shape(modules[name])):
                raise TenorError(f"This model has no linear module {name}. Use the model that the control is for.")
            if (down.shape[2], up.shape[1]) != shape:
                raise TenorError(MISMATCH)
        return LayerIntervention(factors)

    def lora(self, trained: Trained[LayersOptions], labels: Sequence[str]) -> dict[str, tuple[Tensor, Tensor]]:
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
