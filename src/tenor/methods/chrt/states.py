"""The hidden states that τ learns from. The models are frozen while it trains, so they are computed once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from tempfile import TemporaryFile
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from tenor.control.method import TrainingJob
from tenor.methods.chrt.options import RecipeOptions
from tenor.methods.common.calibration import PLACES
from tenor.methods.common.guiders import GuiderOptions, train_guider
from tenor.methods.common.own_text import answer_plain_questions, sample_own_text
from tenor.methods.common.reading import batches_to_read, read_states
from tenor.methods.common.train_loop import sample_texts, token_count
from tenor.models.encoding import Encoded
from tenor.models.head import head_shape
from tenor.runtime.progress import Advance, progress

MAX_BYTES_IN_MEMORY = 1 << 30
# A backward pass takes about this many times as long as a forward one. It only weights the progress bar.
_BACKWARD_COST = 2
# One of the model's own samples in this many is held out for calibration.
_HELD_OUT_ONE_IN = 3
# To calibrate on, where the model writes no text of its own.
_LABELLED_TOKENS = 1024
# An answer's states count this many times. Its first decides between answering and chatting, and counts twice that.
_ANSWER_REPEATS = 2


@dataclass(frozen=True)
class States:
    """Each is [states, hidden_size]: the base model's, and every guider's at the same places."""

    base: Tensor
    guiders: Sequence[Tensor]
    # To calibrate on: a few of the base model's over its own held-out text, or else over labelled text.
    general: Tensor
    # The base model's while it answers plain questions. A steer should leave these as they are.
    answers: Tensor

    def __len__(self) -> int:
        return len(self.base) + len(self.answers)

    def batch(self, places: Tensor) -> tuple[Tensor, Tensor]:
        """The base model's states [places, hidden_size], and the guiders' [places, labels, hidden_size].

        The last places are those of `answers`. There every guider is the base model, so only preservation has a say.
        """
        guided, answers = (
            places[places < len(self.base)],
            self.answers[places[places >= len(self.base)] - len(self.base)],
        )
        by_label = [torch.cat([states[guided], answers]) for states in self.guiders]
        return torch.cat([self.base[guided], answers]), torch.stack(by_label, 1)


def guided_states(job: TrainingJob[Any], texts: Mapping[str, Sequence[Encoded]], options: RecipeOptions) -> States:
    """Train a guider on each label's `texts`, one at a time, and keep nothing of it but its states."""
    model, sampled = job.model, _sampled_texts(job, min(options.own_tokens, token_count(texts)), bool(options.chat))
    sample = sample_texts(texts, options.state_tokens)
    held_out = sampled[::_HELD_OUT_ONE_IN]
    sample = sample + [text for place, text in enumerate(sampled) if place % _HELD_OUT_ONE_IN]
    # τ's own options are left out, so that controls which differ only in those can share a `work_dir`.
    names = {*GuiderOptions.model_fields, "guider_layers"} - {*GuiderOptions.names(at_generation=True), "check_samples"}
    inputs = list(texts.items()), sample, options.model_dump(include=names)
    cost = 1 + _BACKWARD_COST * options.guider_layers
    work = cost * options.guider_epochs * token_count(texts) + (1 + len(texts)) * sum(map(len, sample))
    with progress("Training the guiders", work) as advance:

        def of_guider(label: str) -> dict[str, Tensor]:
            guider = train_guider(
                model, texts, label, options, lambda tokens: advance(cost * tokens), options.guider_layers
            )
            return {"states": _read(guider, sample, advance)}

        def of_base() -> dict[str, Tensor]:
            general = _read(model, held_out or sample_texts(texts, _LABELLED_TOKENS), lambda _: None)
            return {"general": general[torch.randperm(len(general))[:PLACES]], "states": _read(model, sample, advance)}

        guiders = [
            job.checkpoints.train(f"guider-{index}", inputs, partial(of_guider, label))["states"]
            for index, label in enumerate(texts)
        ]
        base = job.checkpoints.train("base", [inputs, held_out], of_base)
    answers = _answer_states(job, options.plain_questions) if options.plain_questions else base["states"][:0]
    return States(base["states"], guiders, base["general"], answers)


def _answer_states(job: TrainingJob[Any], questions: int) -> Tensor:
    def read() -> dict[str, Tensor]:
        answers = answer_plain_questions(job.model, job.chat_format, range(questions))
        in_order = [answer for batch in batches_to_read(answers) for answer in batch]
        by_answer = _read(job.model, in_order, lambda _: None).split([len(answer.text) for answer in in_order])
        firsts = [states[:1] for states in by_answer]
        return {"states": torch.cat([*by_answer, *firsts] * _ANSWER_REPEATS)}

    return job.checkpoints.train("answers", questions, read)["states"]


def _sampled_texts(job: TrainingJob[Any], most: int, chat: bool) -> list[Encoded]:
    if not most:
        return []

    def sample() -> dict[str, Tensor]:
        texts = sample_own_text(job.model, job.chat_format, chat, most)
        return {
            "tokens": torch.tensor([token for text in texts for token in text.context + text.text]),
            "lengths": torch.tensor([[len(text.context), len(text.text)] for text in texts]),
        }

    kept = job.checkpoints.train("own-text", [chat, most], sample)
    tokens = iter(kept["tokens"].tolist())
    return [
        Encoded(list(islice(tokens, first)), list(islice(tokens, rest))) for first, rest in kept["lengths"].tolist()
    ]


def _allocate(*shape: int) -> Tensor:
    if 4 * np.prod(shape) <= MAX_BYTES_IN_MEMORY:
        return torch.empty(shape, dtype=torch.float32)
    # The file has no name, so even a kill leaves nothing behind. The mapping outlives the handle.
    with TemporaryFile() as file:
        return torch.from_numpy(np.memmap(file, np.float32, "w+", shape=shape))


def _read(model: PreTrainedModel, texts: Sequence[Encoded], advance: Advance) -> Tensor:
    states, filled = _allocate(sum(len(text.text) for text in texts), head_shape(model)[1]), 0
    for hidden in read_states(model, texts):
        states[filled : filled + len(hidden)] = hidden.float().cpu()
        filled += len(hidden)
        advance(len(hidden) / len(states) * sum(map(len, texts)))
    return states
