"""Putting the same requests to a model under several settings, with the same random draws."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from tenor.chat.encoding import end_tokens, is_chat
from tenor.chat.format import ChatFormat
from tenor.checking.kept_replies import KeptReplies
from tenor.checking.requests import Request
from tenor.control.binding import NO_STEER, Guard, bind_steer
from tenor.control.steer import Steer
from tenor.data.samples import Messages, Prompt, Sample, as_chat
from tenor.engine.engine import Engine
from tenor.engine.generate import PromptRequest, generate_samples
from tenor.engine.prompts import PromptEncoder, PromptTooLong, context_limit
from tenor.engine.sampling_params import SamplingParams
from tenor.interventions.steering import BoundSteer
from tenor.models.fingerprint import model_checksum
from tenor.runtime.logging import logger
from tenor.runtime.progress import progress
from tenor.runtime.tensor_files import digest
from tenor.runtime.version import VERSION

# Scorers that see no reply of a kind say "not measured". These kinds are the caller's own, or needed by every score.
_REQUIRED_KINDS = ("open", "question")
_WHOLE_SENTENCES = re.compile(r"(?s).*[^\d\s][.!?。！？](?=\s|$)")


@dataclass(frozen=True)
class Setting:
    """The default is the base model."""

    steer: Steer = NO_STEER
    guard: Guard = None
    # A system prompt, after the trial's own.
    system: str = ""


BASE = Setting()


@dataclass(frozen=True)
class ReplyPair:
    """What every scorer reads: a request, a reply, and the base model's reply to the same request."""

    request: Request
    reply: Sample
    base: Sample


class Trial:
    """Generates each setting's replies once: to the requests of one turn, and on demand to the `later` turns of chats.

    Args:
        system: A system prompt for every setting.
        folder: Keeps the replies, so that the same trial after a failure need not generate them again.
        cache: Keeps the replies that no steer had a part in, for later trials of other steers.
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
        cache: Path | None = None,
    ) -> None:
        self.model, self.chat_format, self.chat, self.system = model, chat_format, chat, system
        self.requests = [each for each in requests if not each.earlier and chat_format.takes_tools(each.tools)]
        self.later = [each for each in requests if each.earlier]
        self._seed, self._new_tokens = seed, dict[int, int]()
        self._kept, self._cached = KeptReplies(folder), KeptReplies(cache, is_optional=True)
        self._replies: dict[tuple[Setting, bool], list[Sample]] = {}
        self._bound: dict[Setting, BoundSteer] = {}

    def reseeded(self, requests: Sequence[Request]) -> "Trial":
        """A trial of other requests, with other random draws."""
        folders = self._kept.folder, self._cached.folder
        return Trial(self.model, self.chat_format, requests, self.chat, self._seed + 1, self.system, *folders)

    def fit(self, settings: Sequence[Setting]) -> None:
        """Cut replies to the room that the tightest setting leaves, and drop the tasks and turns that leave none."""
        fitting = []
        for index, request in enumerate(self.requests):
            try:
                rooms = [self._room(index, request, request.prompt, setting) for setting in settings]
            except PromptTooLong:
                if request.kind in _REQUIRED_KINDS:
                    raise
                continue
            fitting.append(request)
            kind = id(request.sampling)
            self._new_tokens[kind] = min(*rooms, self._most_tokens(request))
        self.requests = fitting
        later = [request for request in self.later if all(self._has_room(request, each) for each in settings)]
        if dropped := len(self.later) - len(later):
            logger.info(f"Left out {dropped} of {len(self.later)} later turns, which may not fit the model's context.")
        self.later = later

    def run(self, settings: Sequence[Setting], later: bool = False) -> list[list[ReplyPair]]:
        """All the new settings run together, since a larger batch is faster."""
        requests = self.later if later else self.requests
        self._fill(list(dict.fromkeys([BASE, *settings])), later)
        return [
            [ReplyPair(requests[own.prompt_index], own, base) for own, base in zip(*both, strict=True)]
            for both in ((self._replies[setting, later], self._replies[BASE, later]) for setting in settings)
        ]

    def _fill(self, settings: list[Setting], later: bool) -> None:
        missing, generate = {}, self._converse if later else self._generate
        for setting in (each for each in settings if (each, later) not in self._replies):
            store = self._cached if self._cached.folder and not setting.steer.terms else self._kept
            key = self._key(setting, later) if store.folder else ""
            if (samples := store.load(key)) is None:
                missing[setting] = store, key
            else:
                self._replies[setting, later] = samples
        for setting, samples in zip(missing, generate(list(missing)) if missing else [], strict=True):
            self._replies[setting, later] = samples
            store, key = missing[setting]
            store.save(key, samples)

    def _generate(self, settings: Sequence[Setting]) -> list[list[Sample]]:
        prompts = [request.prompt for request in self.requests]
        return self._reply(Engine(self.model), self.requests, dict.fromkeys(settings, prompts))

    def _converse(self, settings: Sequence[Setting]) -> list[list[Sample]]:
        """Run all the chats side by side, a turn at a time. Each setting reads its own earlier replies."""
        turns = list(dict.fromkeys(turn for request in self.later for turn in request.turns))
        said: dict[Setting, dict[Request, Sample]] = {setting: {} for setting in settings}
        engine = Engine(self.model, prefix_caching=True)
        for depth in sorted({len(turn.turns) for turn in turns}):
            now = [turn for turn in turns if len(turn.turns) == depth]
            prompts = {
                setting: [_chat_so_far(turn, [_as_history(own[each]) for each in turn.turns[:-1]]) for turn in now]
                for setting, own in said.items()
            }
            for own, samples in zip(said.values(), self._reply(engine, now, prompts), strict=True):
                own.update(zip(now, samples, strict=True))
        return [[replace(own[turn], prompt_index=n) for n, turn in enumerate(self.later)] for own in said.values()]

    def _reply(
        self, engine: Engine, requests: Sequence[Request], prompts: Mapping[Setting, Sequence[Prompt]]
    ) -> list[list[Sample]]:
        """Each setting's samples, after its own prompt for each of `requests`."""
        count, params_of, queued = len(requests), dict[tuple[int, bool], SamplingParams](), []
        for number, (setting, own) in enumerate(prompts.items()):
            steer, encoders = self._bind(setting), dict[int, PromptEncoder]()
            for index, (request, prompt) in enumerate(zip(requests, own, strict=True), start=number * count):
                is_turn, chat_format = is_chat(prompt, self.chat), self.chat_format.with_tools(request.tools)
                if (kind := (id(request.sampling), is_turn)) not in params_of:
                    params_of[kind] = self._params(request, is_turn)
                encoder = encoders.setdefault(request.n, self._encoder(request.n, setting))
                sequences = encoder.sequences(index, encoder.tokens(index, prompt, steer, chat_format), steer)
                queued.append(PromptRequest(prompt, setting.steer, [*sequences], chat_format, is_turn, params_of[kind]))
        with progress("Generating", sum(len(r.sequences) * r.params.max_new_tokens for r in queued)) as advance:
            samples = list(chain.from_iterable(generate_samples(engine, queued, False, advance)))
        by_setting: list[list[Sample]] = [[] for _ in prompts]
        for sample in sorted(samples, key=lambda each: (each.prompt_index, each.sample_index)):
            number, index = divmod(sample.prompt_index, count)
            by_setting[number].append(replace(sample, prompt_index=index))
        return by_setting

    def _bind(self, setting: Setting) -> BoundSteer:
        if setting not in self._bound:
            self._bound[setting] = bind_steer(setting.steer, self.model, setting.guard)
        return self._bound[setting]

    def _most_tokens(self, request: Request) -> int:
        return self._new_tokens.get(id(request.sampling), request.sampling["max_new_tokens"])

    def _params(self, request: Request, is_turn: bool) -> SamplingParams:
        most = self._most_tokens(request)
        sampling: dict[str, Any] = {**request.sampling, "max_new_tokens": most}
        sampling["min_new_tokens"] = min(most, sampling.get("min_new_tokens") or 0)
        sampling["eos_token_id"] = end_tokens(self.model, self.chat_format, is_turn)
        return SamplingParams.resolve(sampling, self.model.generation_config)

    def _encoder(self, n: int, setting: Setting) -> PromptEncoder:
        system = f"{self.system}\n\n{setting.system}".strip()
        return PromptEncoder(self.model, 1, n, self.chat, self._seed, system)

    def _room(self, index: int, request: Request, prompt: Prompt, setting: Setting) -> int:
        steer, chat_format = self._bind(setting), self.chat_format.with_tools(request.tools)
        tokens = self._encoder(1, setting).tokens(index, prompt, steer, chat_format)
        return (context_limit(self.model, steer) or 1 << 30) - len(tokens)

    def _has_room(self, request: Request, setting: Setting) -> bool:
        """With half as much again for the replies, since a text that is encoded anew may come to more tokens."""
        try:
            room = self._room(0, request, _chat_so_far(request, ["."] * (len(request.turns) - 1)), setting)
        except PromptTooLong:
            return False
        return room >= 1.5 * sum(map(self._most_tokens, request.turns))

    def _key(self, setting: Setting, later: bool) -> str:
        """A checksum of all that a setting's replies depend on."""
        turns = (request.turns for request in (self.later if later else self.requests))
        requests = [[[r.prompt, self._params(r, self.chat).model_dump(), r.tools, r.n] for r in own] for own in turns]
        steers = [[control.identity(), own] for control, own in setting.steer.label_strengths().items()]
        return digest([self._identity, requests, steers, setting.guard, setting.system])[:24]

    @cached_property
    def _identity(self) -> str:
        model = model_checksum(self.model, self.chat_format.tokenizer), self.chat_format.arguments
        return digest([VERSION, model, self.model.device.type, self.chat, self._seed, self.system])


def _chat_so_far(request: Request, replies: Sequence[str]) -> Messages:
    messages = list(as_chat(request.turns[0].prompt))
    for reply, turn in zip(replies, request.turns[1:], strict=True):
        messages += [{"role": "assistant", "content": reply}, *as_chat(turn.prompt)]
    return messages


def _as_history(reply: Sample) -> str:
    """A reply that was cut off ends at its last whole sentence, or the model would learn to break off too."""
    whole = reply.finish_reason == "length" and _WHOLE_SENTENCES.match(reply.text)
    return whole[0] if whole else reply.text
