"""The systems that benchmarks.voices compares, and one run of the engine that answers for all of them."""

import argparse
import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import tenor
from benchmarks.controls import description_of, trained_voice
from tenor.chat.encoding import end_tokens
from tenor.chat.format import ChatFormat
from tenor.chat.tools import check_tools
from tenor.control.binding import NO_STEER, bind_steer, check_controls
from tenor.data.samples import Prompt, with_system
from tenor.engine.engine import Engine
from tenor.engine.generate import PromptRequest, generate_samples
from tenor.engine.memory import Budget
from tenor.engine.prompts import PromptEncoder
from tenor.engine.sampling_params import SamplingParams
from tenor.runtime.progress import progress

Rows = list[dict[str, Any]]


class Voice:
    """From NAME, NAME=FOLDER or NAME=FLAGS. The part of NAME before any full stop says which voice it is."""

    def __init__(self, typed: str, arguments: argparse.Namespace) -> None:
        self.name, _, self._source = typed.partition("=")
        self.kind, self._arguments = self.name.partition(".")[0], arguments

    @cached_property
    def trained(self) -> tuple[Path, dict[str, float] | None]:
        """Its folder, and what training it cost, if it was trained here."""
        if self._source and not self._source.startswith("-"):
            return Path(self._source).expanduser(), None
        flags = [description_of(self.kind) or word if word == "@" else word for word in shlex.split(self._source)]
        return trained_voice(self._arguments, self.kind, flags, self._arguments.dtype)

    @cached_property
    def control(self) -> tenor.Control:
        return tenor.load(self.trained[0])

    @property
    def label(self) -> str:
        return self.control.labels[-1]

    @property
    def steer(self) -> tenor.Steer:
        return self.control.toward(self.label)

    def steered(self, strength: float) -> "System":
        name, weights = f"{self.name}-steer" + f"-{strength:g}" * (strength != 1), self.trained[0].glob("weights-*")
        identity = f"{next(weights).name} at {self.control.options['level']}"
        return System(name, strength * self.steer, identity=identity)

    def prompted(self) -> list["System"]:
        """None, for a voice that has no description."""
        description = description_of(self.kind) or self.control.record.metadata.data.described_as
        return [System(f"{self.kind}-prompt", description=description, identity=description)] if description else []


@dataclass(frozen=True)
class System:
    """The base model, alone, under a steer or under a description. Its replies are kept while its `identity` lasts."""

    name: str = "base"
    steer: tenor.Steer = NO_STEER
    description: str | None = None
    identity: str = ""


@dataclass(frozen=True)
class Request:
    prompt: Prompt
    tools: list[dict[str, Any]] | None = None


def replies(model: Any, tokenizer: Any, asked: dict[System, Sequence[Request]], **sampling: Any) -> dict[System, Rows]:
    """As `tenor.generate`, but that each request has its own tools. A request's seed is its place in its list."""
    plain = ChatFormat(tokenizer).without_thinking()
    params = SamplingParams.resolve(sampling, model.generation_config).ending_at(end_tokens(model, plain, chat=True))
    encoder = PromptEncoder(model, params.max_new_tokens, n=1, chat=True, seed=None)
    check_controls([system.steer for system in asked], model, tokenizer)

    @cache
    def format_with(tools: str) -> ChatFormat | None:
        checked = check_tools(json.loads(tools))
        return plain.with_tools(checked) if plain.takes_tools(checked) else None

    found: dict[System, Rows] = {system: [] for system in asked}
    rows, requests = [], []
    for system, own in asked.items():
        bound = bind_steer(system.steer, model)
        for seed, request in enumerate(own):
            found[system].append(row := {"prompt": request.prompt, "text": "", "system": system.identity})
            # Where the template takes no tools, the empty reply counts as wrong for the base model too.
            if chat_format := format_with(json.dumps(request.tools)):
                prompt = with_system(request.prompt, system.description, first=False)
                tokens = encoder.tokens(len(rows), prompt, bound, chat_format)
                sequences = list(encoder.sequences(len(rows), tokens, bound, seed))
                requests.append(PromptRequest(prompt, system.steer, sequences, chat_format, True, params))
                rows.append(row)
    with progress("Generating", len(requests) * params.max_new_tokens) as advance:
        engine = Engine(model, Budget.for_bulk(model, None))
        for sample in chain.from_iterable(generate_samples(engine, requests, False, advance)):
            calls = "".join(json.dumps(call["function"]) for call in sample.tool_calls)
            rows[sample.prompt_index] |= {"text": sample.text + calls, "finish_reason": sample.finish_reason}
    return found
