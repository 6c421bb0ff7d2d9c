"""Writers: chat models that rewrite drafts, on this machine or behind an OpenAI-style API."""

import gc
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from transformers import PreTrainedModel

from tenor.chat.encoding import end_tokens
from tenor.chat.format import ChatFormat
from tenor.chat.reply import parse_reply
from tenor.control.binding import NO_STEER, bind_steer
from tenor.data.samples import Messages, prompt_text
from tenor.engine.engine import Engine
from tenor.engine.prompts import PromptEncoder, PromptTooLong
from tenor.engine.sampling_params import SamplingParams
from tenor.models.encoding import plain_tokens
from tenor.models.fingerprint import model_checksum
from tenor.models.loading import (
    ModelName,
    choose_device,
    choose_dtype,
    fastest_dtype,
    load_model,
    load_tokenizer,
    load_without_weights,
)
from tenor.runtime.errors import TenorError
from tenor.runtime.hosted_model import REJECTED, Answer, HostedModel
from tenor.runtime.hub import is_url
from tenor.runtime.journal import Keep, make_once
from tenor.runtime.progress import Advance

_TEMPERATURE = 0.7
_SECONDS_FOR_A_REWRITE = 300
# Rows with the same limit are sampled together, so limits are rounded up to a multiple of this.
_TOKEN_STEP = 32


@dataclass(frozen=True)
class Task:
    """A local writer's reply may have about twice the tokens of `like`, and a sentence more."""

    messages: Messages
    like: str = ""


class Writer(ABC):
    name: str

    @abstractmethod
    def write(self, tasks: Sequence[Task], journal: Path | None, advance: Advance) -> list[Answer]:
        """Answers go into `journal` as they come, and those that are there are not written again."""

    def announce(self, tasks: Sequence[Task]) -> None:  # noqa: B027
        """Say what will leave this machine, if anything."""

    def release(self) -> None:  # noqa: B027
        """Free any weights that this writer loaded. It loads them again if it is used again."""


class HostedWriter(Writer):
    def __init__(self, url: str, name: str) -> None:
        sends = "the drafts, their prompts, and the voice's description and examples"
        self.name = name
        self._model = HostedModel(url, name, "TENOR_WRITER_API_KEY", sends, _TEMPERATURE, _SECONDS_FOR_A_REWRITE)
        self._model.check()

    def announce(self, tasks: Sequence[Task]) -> None:
        self._model.announce(len(tasks), sum(len(prompt_text(task.messages)) for task in tasks))

    def write(self, tasks: Sequence[Task], journal: Path | None, advance: Advance) -> list[Answer]:
        return self._model.ask([prompt_text(task.messages) for task in tasks], journal, advance)


class LocalWriter(Writer):
    def __init__(self, name: str, chat_format: ChatFormat, load: Callable[[], PreTrainedModel]) -> None:
        if not chat_format.has_template:
            raise TenorError(f"{name} has no chat template, so it cannot rewrite. Name a chat model with --writer.")
        # A training's own arguments may have turned thinking on.
        thinking_off = ChatFormat(chat_format.tokenizer).without_thinking().arguments
        self.name, self.chat_format, self._load = name, chat_format.with_arguments(thinking_off), load
        self._model: PreTrainedModel | None = None

    @classmethod
    def of(cls, model: PreTrainedModel, chat_format: ChatFormat) -> Self:
        """A model that is loaded already, such as the one being trained."""
        return cls(model.name_or_path or "the model", chat_format, lambda: model)

    def write(self, tasks: Sequence[Task], journal: Path | None, advance: Advance) -> list[Answer]:
        def write_rest(indices: list[int], keep: Keep) -> None:
            advance(len(tasks) - len(indices))
            self._generate({index: tasks[index] for index in indices}, keep, advance)

        # A name is not enough, since the weights behind it may have changed.
        identity = journal and self._checksum
        lines = make_once(journal, [(identity, task.messages) for task in tasks], write_rest)
        return [Answer(*json.loads(line)) if line else REJECTED for line in lines]

    def release(self) -> None:
        if self._model is not None:
            self._model = None
            gc.collect()
            torch.cuda.empty_cache()

    def _loaded(self) -> PreTrainedModel:
        if self._model is None:
            self._model = self._load()
        return self._model

    @cached_property
    def _checksum(self) -> str:
        return model_checksum(self._loaded(), self.chat_format.tokenizer)

    def _generate(self, tasks: dict[int, Task], keep: Keep, advance: Advance) -> None:
        model, chat_format = self._loaded(), self.chat_format
        steer, engine, ends = bind_steer(NO_STEER, model, None), Engine(model), end_tokens(model, chat_format, True)
        by_limit: dict[int, list[Any]] = {}
        for index, task in tasks.items():
            limit = (
                2 * len(plain_tokens(chat_format.tokenizer, task.like)) // _TOKEN_STEP + 1
            ) * _TOKEN_STEP + _TOKEN_STEP // 2
            encoder = PromptEncoder(model, limit, n=1, chat=True, seed=0)
            try:
                tokens = encoder.tokens(index, task.messages, steer, chat_format)
            except PromptTooLong:
                # With no answer kept, it counts as rejected.
                advance(1)
            else:
                by_limit.setdefault(limit, []).extend(encoder.sequences(index, tokens, steer))
        groups = []
        for limit, sequences in by_limit.items():
            params = SamplingParams(max_new_tokens=limit, temperature=_TEMPERATURE, top_p=0.9, eos_token_id=ends)
            groups += engine.add_request(sequences, params)
        for finished in engine.run(groups):
            for sequence in finished:
                reason = sequence.finish_reason or ""
                reply = parse_reply(chat_format, sequence.prompt_tokens, True, sequence.tokens, reason)
                keep(sequence.prompt_index, json.dumps(Answer(reply.text, reason)))
            advance(len(finished))


def open_writer(writer: ModelName, writer_model: str | None, device: str = "auto", dtype: str = "auto") -> Writer:
    """Fails now if the writer cannot be used. A local model's weights are loaded only when it first writes."""
    if not isinstance(writer, str | os.PathLike):
        raise TenorError(f"writer must be a URL, or a model's Hub id or folder, not {type(writer).__name__}.")
    if is_url(writer):
        if not writer_model:
            raise TenorError("Name the model to ask for at the writer's URL, with --writer-model NAME.")
        return HostedWriter(str(writer), writer_model)
    if writer_model:
        raise TenorError("--writer-model is for a writer behind an API. Give its URL, as in --writer http://HOST/v1.")
    load_without_weights(writer)
    choose_dtype(dtype := fastest_dtype(dtype, device), choose_device(device))
    return LocalWriter(os.fspath(writer), ChatFormat(load_tokenizer(writer)), lambda: load_model(writer, device, dtype))
