"""What the student learns from, and the teacher that any control can be."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tenor.control.binding import bind_steer
from tenor.control.control import Control
from tenor.engine import sequence
from tenor.engine.prompts import context_limit
from tenor.engine.sampling_params import SamplingParams
from tenor.engine.scoring import observe_texts, sample_texts
from tenor.methods.layers.prompts import TrainingPrompt
from tenor.methods.layers.repeats import repeat_penalty
from tenor.methods.layers.targets import Targets, bucket_tokens
from tenor.models.encoding import Encoded


class Teacher(ABC):
    """Anything that gives a better next token than the base model."""

    # The student learns a LoRA for each.
    labels: list[str]
    # All that its targets depend on, so that a killed job never carries on under another teacher.
    identity: object
    # The most tokens that a prompt and its reply may have together, if there is a limit.
    room: int | None
    # The finished student's shift is multiplied by this.
    gain = 1.0
    # How many of a reply's first tokens it leaves to the base model.
    opening = 0

    @abstractmethod
    def write(self, prompts: Sequence[TrainingPrompt], params: SamplingParams) -> list[list[int]]:
        """A reply to each, for the student's first round."""

    @abstractmethod
    def targets(self, prompts: Sequence[TrainingPrompt], replies: Sequence[list[int]]) -> list[Targets]:
        """What should have come at each token of each reply, whoever wrote it."""


class ControlTeacher(Teacher):
    """A control's steered distribution at strength 1, with its guard and its fade."""

    # A student that has seen a few thousand tokens has caught only part of the shift, and steers less than its teacher.
    # A description needs no such help, since its teacher's guidance is set by what the student then does.
    gain = 1.25

    def __init__(self, control: Control, model: PreTrainedModel) -> None:
        self._model = model
        self._steers = [bind_steer(control.toward(label), model) for label in control.labels]
        self.labels = control.labels
        self.identity = control._identity()
        self.room = context_limit(model, self._steers[0])

    def write(self, prompts: Sequence[TrainingPrompt], params: SamplingParams) -> list[list[int]]:
        steered = [(each.context, self._steers[each.label]) for each in prompts]
        return [sample.text for sample in sample_texts("Writing", self._model, steered, params)]

    def targets(self, prompts: Sequence[TrainingPrompt], replies: Sequence[list[int]]) -> list[Targets]:
        by_text: list[list[Targets]] = [[] for _ in prompts]

        def keep_step(sequences: list[sequence.Sequence], base: Tensor, steered: Tensor) -> None:
            # A group's rows share one guard.
            if guard := sequences[0].steer.guard:
                steered = steered.masked_fill(base < base.topk(guard).values[:, -1:], -torch.inf)
            step = Targets.between(base.log_softmax(1), steered.log_softmax(1))
            for row, each in enumerate(sequences):
                by_text[each.prompt_index].append(Targets(*(tensor[row : row + 1] for tensor in vars(step).values())))

        texts = [
            (Encoded(prompt.context, reply), self._steers[prompt.label])
            for prompt, reply in zip(prompts, replies, strict=True)
        ]
        observe_texts("Reading", self._model, texts, keep_step)
        return [_against_loops(Targets.joined(steps), reply) for steps, reply in zip(by_text, replies, strict=True)]


def _against_loops(targets: Targets, reply: list[int]) -> Targets:
    """A student cannot follow the text as closely as a fade does, and would loop more than its teacher."""
    penalty = repeat_penalty(torch.tensor(reply), bucket_tokens(targets.candidates))
    return replace(targets, shift=(targets.base + targets.shift - penalty).log_softmax(1) - targets.base)
