"""Putting the same requests to a model under several settings, with the same random draws."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from tenor.chat.encoding import end_tokens, is_chat
from tenor.chat.format import ChatFormat
from tenor.control.binding import NO_STEER, Guard, bind_steer
from tenor.control.steer import Steer
from tenor.data.samples import Sample
from tenor.engine.engine import Engine
from tenor.engine.generate import PromptRequest, generate_samples
from tenor.engine.prompts import PromptEncoder, PromptTooLong, context_limit
from tenor.engine.sampling_params import SamplingParams
from tenor.evaluation.requests import Request
from tenor.models.fingerprint import model_checksum
from tenor.runtime.atomic_files import replacing
from tenor.runtime.logging import logger
from tenor.runtime.progress import progress
from tenor.runtime.tensor_files import digest
from tenor.runtime.version import VERSION

# Scorers that see no reply of a kind say "not measured". These kinds are the caller's own, or needed by every score.
_REQUIRED_KINDS = ("open", "question")


@dataclass(frozen=True)
class Setting:
    """The default is the base model."""

    steer: Steer = NO_STEER
    guard: Guard = None
    # A system prompt, after the trial's own.
    system: str = ""


BASE = Setting()


@dataclass(frozen=True)
class Exchange:
    """What every scorer reads: a request, a reply, and the base model's reply."""

    request: Request
    reply: Sample
    base: Sample


class Trial:
    """Generates each setting's replies once.

    Args:
        system: A system prompt for every setting.
        folder: Keeps the replies, so that the same trial after a failure need not generate them again.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        chat_format: ChatFormat,
        requests: Sequence[Request],
        chat: bool,
        seed: int = 0,
        system: str = "",
        folder: Path | None = None,
    ) -> None:
        self.model, self.chat_format, self.chat, self.system = model, chat_format, chat, system
        self._seed, self._folder, self._new_tokens = seed, folder, dict[int, int]()
        self.requests = [each for each in requests if chat_format.takes_tools(each.tools)]
        self._replies: dict[Setting, list[Sample]] = {}

    def fit(self, settings: Sequence[Setting]) -> None:
        """Cut replies to the room that the tightest setting leaves, and drop built-in tasks that leave none."""
        fitting = []
        for request in self.requests:
            try:
                rooms = [self._room(request, setting) for setting in settings]
            except PromptTooLong:
                if request.kind in _REQUIRED_KINDS:
                    raise
                continue
            fitting.append(request)
            kind = id(request.sampling)
            self._new_tokens[kind] = min(*rooms, self._new_tokens.get(kind, request.sampling["max_new_tokens"]))
        self.requests = fitting

    def run(self, settings: Sequence[Setting]) -> list[list[Exchange]]:
        """All the new settings run together, since a larger batch is faster."""
        wanted = [each for each in dict.fromkeys([BASE, *settings]) if each not in self._replies]
        if missing := [each for each in wanted if not self._load(each)]:
            for setting, samples in zip(missing, self._generate(missing), strict=True):
                self._replies[setting] = samples
                self._keep(setting)
        return [
            [Exchange(self.requests[own.prompt_index], own, base) for own, base in zip(*both, strict=True)]
            for both in ((self._replies[setting], self._replies[BASE]) for setting in settings)
        ]

    def _generate(self, settings: Sequence[Setting]) -> list[list[Sample]]:
        count, params_of, requests = len(self.requests), dict[tuple[int, bool], SamplingParams](), []
        for number, setting in enumerate(settings):
            steer, encoders = bind_steer(setting.steer, self.model, setting.guard), dict[int, PromptEncoder]()
            for index, request in enumerate(self.requests, start=number * count):
                is_turn, chat_format = is_chat(request.prompt, self.chat), self.chat_format.with_tools(request.tools)
                if (kind := (id(request.sampling), is_turn)) not in params_of:
                    params_of[kind] = self._params(request, is_turn)
                encoder = encoders.setdefault(request.n, self._encoder(request.n, setting))
                sequences = encoder.sequences(index, encoder.tokens(index, request.prompt, steer, chat_format), steer)
                requests.append(
                    PromptRequest(request.prompt, setting.steer, [*sequences], chat_format, is_turn, params_of[kind])
                )
        with progress("Generating", sum(len(r.sequences) * r.params.max_new_tokens for r in requests)) as advance:
            samples = list(chain.from_iterable(generate_samples(Engine(self.model), requests, False, advance)))
        by_setting: list[list[Sample]] = [[] for _ in settings]
        for sample in sorted(samples, key=lambda each: (each.prompt_index, each.sample_index)):
            number, index = divmod(sample.prompt_index, count)
            by_setting[number].append(replace(sample, prompt_index=index))
        return by_setting

    def _params(self, request: Request, is_turn: bool) -> SamplingParams:
        most = self._new_tokens.get(id(request.sampling), request.sampling["max_new_tokens"])
        sampling: dict[str, Any] = {**request.sampling, "max_new_tokens": most}
        sampling["min_new_tokens"] = min(most, sampling.get("min_new_tokens") or 0)
        sampling["eos_token_id"] = end_tokens(self.model, self.chat_format, is_turn)
        return SamplingParams.resolve(sampling, self.model.generation_config)

    def _encoder(self, n: int, setting: Setting) -> PromptEncoder:
        system = f"{self.system}\n\n{setting.system}".strip()
        return PromptEncoder(self.model, 1, n, self.chat, self._seed, system)

    def _room(self, request: Request, setting: Setting) -> int:
        steer, chat_format = bind_steer(setting.steer, self.model), self.chat_format.with_tools(request.tools)
        tokens = self._encoder(1, setting).tokens(self.requests.index(request), request.prompt, steer, chat_format)
        return (context_limit(self.model, steer) or 1 << 30) - len(tokens)

    def _load(self, setting: Setting) -> bool:
        if not (path := self._path(setting)) or not path.exists():
            return False
        logger.info("Using the replies that an earlier run kept.")
        self._replies[setting] = [Sample(**row) for row in json.loads(path.read_bytes())]
        return True

    def _keep(self, setting: Setting) -> None:
        if path := self._path(setting):
            with replacing(path) as staged:
                staged.write_text(json.dumps(list(map(asdict, self._replies[setting]))), encoding="utf-8")

    def _path(self, setting: Setting) -> Path | None:
        if not self._folder:
            return None
        steers = [[control._identity(), own] for control, own in setting.steer._label_strengths().items()]
        return self._folder / f"{digest([self._identity, steers, setting.guard, setting.system])[:24]}.replies"

    @cached_property
    def _identity(self) -> str:
        """A checksum of all that every setting's replies depend on."""
        requests: Iterable[Any] = (
            [r.prompt, self._params(r, self.chat).model_dump(), r.tools, r.n] for r in self.requests
        )
        model = model_checksum(self.model, self.chat_format.tokenizer), self.chat_format.arguments
        return digest([VERSION, model, list(requests), self.chat, self._seed, self.system])
