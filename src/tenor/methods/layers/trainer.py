"""The one trainer of `layers`: gradient descent on the divergence from each token's target.

It knows nothing of where the targets came from. A penalty, the anchor, keeps the LoRA's output near zero wherever it
should do nothing: while the model reads a prompt, and in replies that must stay as they are.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from tenor.control.method import TrainingJob
from tenor.methods.common.tuning import under_prefix, with_prefix
from tenor.methods.layers.initialisation import Factors, State
from tenor.methods.layers.options import LayersOptions
from tenor.methods.layers.student import Student
from tenor.methods.layers.targets import Targets
from tenor.methods.layers.turns import Datum
from tenor.models.encoding import by_length
from tenor.runtime.distributed import num_processes, process_index
from tenor.runtime.optimiser import Optimiser
from tenor.runtime.progress import progress
from tenor.runtime.tensor_files import digest

# A batch holds sequences of one length, which tend to be of one kind. So a step takes several.
_BATCHES_A_STEP = 2
# A killed run loses at most this many steps.
_STEPS_A_STAGE = 32
_LOGITS_AT_A_TIME = {"cpu": 1 << 23, "other": 1 << 27}
_STUDENT, _OPTIMISER = "student.", "optimiser."


@dataclass(frozen=True)
class Recipe:
    learning_rate: float
    tokens_a_step: int
    anchor: float = 0.0
    # This share of the batches is at a random strength below 1. It suits targets that scale with the strength.
    weaker_share: float = 0.0
    # Otherwise the LoRA also learns to rewrite the template's own system prompt, which is the same in most chats.
    only_in_replies: bool = False


@dataclass(frozen=True)
class Learned:
    factors: Factors
    # How much it learnt from, and how many times over.
    texts: int
    tokens: int
    epochs: int


@dataclass(frozen=True)
class _Batch:
    data: list[Datum]
    strength: float

    @property
    def tokens(self) -> int:
        return sum(len(datum.tokens) for datum in self.data)


def train(job: TrainingJob[LayersOptions], name: str, state: State, data: Sequence[Datum], recipe: Recipe) -> State:
    """One pass over `data`, from `state`. Each process takes its own batches at each step."""
    batches, size = _batches(data, recipe), _BATCHES_A_STEP * num_processes()
    steps = [batches[start : start + size] for start in range(0, len(batches), size)]
    # Every token counts the same, whichever batch it is in.
    scale = len(batches) / _BATCHES_A_STEP / sum(len(datum.places) for datum in data)
    stages, inputs = math.ceil(len(steps) / _STEPS_A_STAGE), digest([state, data, recipe, size])

    with progress("Learning", sum(batch.tokens for batch in batches)) as advance:

        def run_stage(before: State, first: int) -> State:
            student = Student(job.model, under_prefix(before, _STUDENT))
            optimiser = Optimiser(student.weights, recipe.learning_rate, len(steps))
            optimiser.restore(under_prefix(before, _OPTIMISER), first)
            for step in steps[first : first + _STEPS_A_STAGE]:
                own = step[process_index() :: num_processes()]
                for batch in own if job.model.device.type == "cpu" else _merged(own):
                    _backward(student, batch, recipe, scale)
                optimiser.update(data_parallel=True)
                advance(sum(batch.tokens for batch in step))
            is_last = first + _STEPS_A_STAGE >= len(steps)
            return with_prefix(student.state(), _STUDENT) | with_prefix(
                {} if is_last else optimiser.state(), _OPTIMISER
            )

        saved = with_prefix(state, _STUDENT)
        for stage in range(stages):
            saved = job.stage(f"{name}-{stage + 1}", partial(run_stage, saved, stage * _STEPS_A_STAGE), inputs)
    return under_prefix(saved, _STUDENT)


def _batches(data: Sequence[Datum], recipe: Recipe) -> list[_Batch]:
    """In a random order. Each has one label, and sequences of similar length."""
    groups = []
    for label in sorted({datum.label for datum in data}):
        own = [datum for datum in data if datum.label == label and datum.places]
        by_size = by_length([len(datum.tokens) for datum in own], recipe.tokens_a_step // _BATCHES_A_STEP)
        groups += [[own[index] for index in indices] for indices in by_size]
    draws = zip(torch.randperm(len(groups)).tolist(), torch.rand(len(groups), 2).tolist(), strict=True)
    return [_Batch(groups[i], 0.2 + 0.8 * size if kind < recipe.weaker_share else 1) for i, (kind, size) in draws]


def _merged(batches: Sequence[_Batch]) -> list[_Batch]:
    """On an accelerator, padding costs less than a second pass."""
    alike: dict[tuple[int, float], list[Datum]] = {}
    for batch in batches:
        alike.setdefault((batch.data[0].label, batch.strength), []).extend(batch.data)
    return [_Batch(data, strength) for (_, strength), data in alike.items()]


def _backward(student: Student, batch: _Batch, recipe: Recipe, scale: float) -> None:
    """Add the batch's gradient to the student's."""
    pad, data = partial(nn.utils.rnn.pad_sequence, batch_first=True), batch.data
    tokens = pad([torch.tensor(each.tokens) for each in data])
    learns = None
    if recipe.only_in_replies:
        learns = torch.stack([torch.isin(torch.arange(tokens.shape[1]), torch.tensor(each.places)) for each in data])
    hidden, sizes = student.read(tokens, data[0].label, batch.strength, learns)
    taught = torch.cat([row[datum.places] for row, datum in zip(hidden, data, strict=True)])
    targets, weights = Targets.joined([datum.targets for datum in data]), torch.cat([datum.weights for datum in data])
    gradient = _gradient_of_divergence(student, taught.detach(), targets, scale * weights, batch.strength)
    penalty = recipe.anchor * scale * (sizes * pad([datum.anchored for datum in data]).to(sizes)).sum()
    torch.autograd.backward([taught, penalty], [gradient, None])


def _gradient_of_divergence(
    student: Student, hidden: Tensor, targets: Targets, weights: Tensor, strength: float
) -> Tensor:
    """With respect to the head's input. It takes a few places at a time, since all their logits would be gigabytes."""
    size = max(1, _LOGITS_AT_A_TIME["cpu" if hidden.is_cpu else "other"] // student.head.vocabulary)
    gradients: list[Tensor] = []
    for start in range(0, len(hidden), size):
        part = slice(start, start + size)
        inputs = hidden[part].requires_grad_()
        divergences = targets[part].divergence(student.head(inputs).log_softmax(1), strength)
        gradients += torch.autograd.grad(divergences @ weights[part].to(divergences), inputs)
    return torch.cat(gradients)
