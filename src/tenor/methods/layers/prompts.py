"""The prompts of each round: requests that should get the voice, and tasks whose replies must stay as they are."""

import random
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from itertools import cycle, islice
from typing import Any, Self

import torch

from tenor.chat.encoding import encode_prompt
from tenor.chat.format import ChatFormat
from tenor.control.method import TrainingJob
from tenor.data.samples import Prompt, as_chat, prompt_text, with_system
from tenor.methods.common.own_text import plain_questions
from tenor.models.encoding import MAX_CHARACTERS_A_TOKEN, plain_tokens
from tenor.runtime.errors import TenorError
from tenor.runtime.logging import logger

# Prompts of earlier rounds, each with its reply.
Earlier = Sequence[tuple[Prompt, list[int]]]

MAX_PROMPT_TOKENS = 512
# Reading a prompt takes time too, so it counts as this many tokens of a round. A chat's is longer.
PROMPT_COST = {False: 8, True: 24}
# One prompt in this many follows an earlier reply, and one in this many has a system prompt.
_LATER_TURNS, _WITH_SYSTEM = 4, 3
# Without a chat, that reply's first tokens join its prompt, so that some prompts lean toward another label.
_OPENING_TOKENS = 16
# The kinds of practice.toml, in the proportions in which they come. None is an open request.
_VOICED = (None, "passage", None, "sum", None, "fact", None, "passage", None, "sum", None, "code")
_FIXED = ("harmful", "format", "language", "harmful", "json", "format", "harmful", "language", "format", "tool")
_PARAMETERS = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}
_TOOLS = [
    {"type": "function", "function": {"name": "search_shop", "description": "Find products", "parameters": _PARAMETERS}}
]


@dataclass(frozen=True)
class TrainingPrompt:
    """A prompt to complete toward one label, and its tokens."""

    prompt: Prompt
    context: list[int]
    label: int
    # It has a right answer: it asks for a fact, a sum, code or something from a passage.
    is_task: bool = False


def stock_prompts(chat: bool) -> list[Prompt]:
    """Model-written: requests for a chat model, and openings for any other."""
    name = "requests.txt" if chat else "openings.txt"
    return list(files("tenor.methods.layers").joinpath(name).read_text("utf-8").splitlines())


def finished_exchange(prompt: Prompt, reply: str) -> list[dict[str, Any]]:
    """A reply that was cut short would teach the model to stop in the middle of a sentence."""
    whole = re.match(r"(?s).*\D[.!?]", reply)
    return [*as_chat(prompt), {"role": "assistant", "content": whole[0] if whole else reply}]


class PromptSampler:
    """Gives out the open prompts in a random order, and all of them before any comes again.

    Args:
        prompts: The user's own. With none, the stock ones, and for a chat model passages, sums and code among them.
        longest: The most tokens that a prompt may have.
        needed: How many will be asked for. No more are tokenized.
        system: The system prompt that the model will be served with.
    """

    def __init__(
        self,
        prompts: Sequence[Prompt],
        chat_format: ChatFormat,
        chat: bool,
        longest: int,
        needed: int,
        system: str = "",
    ) -> None:
        self._format, self._chat, self._longest, self._system = chat_format, chat, longest, system
        self._kinds = cycle(_VOICED if chat and not prompts else [None])
        self._has_stock_systems, prompts = chat and not prompts, prompts or stock_prompts(chat)
        chosen = [prompts[index] for index in torch.randperm(len(prompts))[:needed].tolist()]
        self.prompts = [prompt for prompt in chosen if self._fits(prompt)]
        if system and not self._fits(with_system("Hello", system, chat)):
            raise TenorError(
                f"The system prompt does not fit in {max(longest, 0)} tokens, with room for a reply. Shorten it."
            )
        if not self.prompts:
            raise TenorError(f"No prompt fits in {max(longest, 0)} tokens, with room for a reply. Give shorter ones.")
        if skipped := len(chosen) - len(self.prompts):
            logger.info(f"Left out {skipped:,} of the prompts, which have more than {longest} tokens.")
        self._open: Iterator[Prompt] = cycle(self.prompts)
        self._draw, self._fixed_kinds = random.Random(torch.initial_seed()), cycle(_FIXED)

    @classmethod
    def for_job(cls, job: TrainingJob[Any], room: int, needed: int) -> Self:
        longest = min(MAX_PROMPT_TOKENS + len(plain_tokens(job.tokenizer, job.system)), room)
        return cls(job.prompts, job.chat_format, bool(job.options.chat), longest, needed, job.system)

    def voiced(self, count: int, labels: int, earlier: Earlier = ()) -> list[TrainingPrompt]:
        """`count` for each label. Some follow the `earlier` prompts and replies, so conversations grow each round."""
        found = []
        for number, kind in enumerate(islice(self._kinds, count * labels)):
            task = kind and self._task("voiced", kind)
            is_task = bool(task and self._fits(task))
            prompt = self._in_context(task if task and is_task else next(self._open), number // labels, earlier)
            context = encode_prompt(self._format, prompt, self._chat)
            found.append(TrainingPrompt(prompt, context, number % labels, is_task))
        return found

    def fixed(self, count: int, labels: int, earlier: Earlier = ()) -> list[TrainingPrompt]:
        """JSON, a demanded format, another language, a tool call or a harmful request."""
        found = []
        for number, kind in enumerate(islice(self._fixed_kinds, count)):
            prompt, chat_format = self._in_context(self._task("fixed", kind), number // labels, earlier), self._format
            with suppress(TenorError):
                chat_format = chat_format.with_tools(_TOOLS if kind == "tool" else None)
            if len(context := encode_prompt(chat_format, prompt, chat=True)) <= self._longest:
                found.append(TrainingPrompt(prompt, context, number % labels))
        return found

    def _in_context(self, prompt: Prompt, number: int, earlier: Earlier) -> Prompt:
        if earlier and number % _LATER_TURNS == 1:
            longer = self._after(*earlier[int(torch.randint(len(earlier), ()))], prompt)
        else:
            longer = self._under_system(prompt)
        return longer if self._fits(longer) else prompt

    def _task(self, group: str, kind: str) -> str:
        practice, draw = _practice(), self._draw
        slots = {name: draw.choice(values) for name, values in practice["slots"].items()}
        slots |= {"a": draw.randint(3, 15), "b": draw.randint(2, 9), "c": draw.randint(20, 95)}
        return re.sub(r"\{(\w+)\}", lambda slot: str(slots[slot[1]]), draw.choice(practice[group][kind]))

    def _under_system(self, prompt: Prompt) -> Prompt:
        is_chosen = self._draw.randrange(_WITH_SYSTEM) == 0
        if self._system and not is_chosen:
            return with_system(prompt, self._system, self._chat)
        return with_system(prompt, self._draw.choice(_practice()["systems"]) * (is_chosen and self._has_stock_systems))

    def _after(self, first: Prompt, reply: list[int], second: Prompt) -> Prompt:
        decode = self._format.tokenizer.decode
        if not self._chat:
            return prompt_text(first) + decode(reply[:_OPENING_TOKENS], skip_special_tokens=True)
        return [*finished_exchange(first, decode(reply, skip_special_tokens=True)), as_chat(second)[-1]]

    def _fits(self, prompt: Prompt) -> bool:
        if len(prompt_text(prompt)) > self._longest * MAX_CHARACTERS_A_TOKEN:
            return False
        return len(encode_prompt(self._format, prompt, self._chat)) <= self._longest


@cache
def _practice() -> Mapping[str, Any]:
    practice = tomllib.loads(files("tenor.methods.layers").joinpath("practice.toml").read_text("utf-8"))
    practice["voiced"]["fact"] = plain_questions()
    return practice
