"""Following a reply through its thought, prose and tool calls, whole or a token at a time."""

import json
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import groupby
from typing import Any, Literal

import regex

from tenor.chat.calls import Call, checked_call
from tenor.chat.detokenizer import Detokenizer, StopStrings, token_text
from tenor.chat.format import ChatFormat
from tenor.chat.syntax import Part, Section

# How much of a prompt's end is decoded: for the space before a first word, and to see whether a thought is open.
_TOKENS_OF_CONTEXT, _TOKENS_OF_OPENING = 8, 48


@dataclass
class ReplyParts:
    """A reply, or a stretch of one. Stretches add up to the whole, however the tokens fall."""

    text: str = ""
    reasoning: str = ""
    # In the form that a chat template takes, so that they can go back into the conversation.
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    # The text of each call that was garbled or cut off, or that names no tool on offer.
    invalid_tool_calls: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return any(vars(self).values())


@dataclass(frozen=True)
class Expected:
    """What the caller has asked of a reply."""

    # Under a grammar, the whole answer is JSON, or a call that is written as JSON.
    answer: Literal["any", "json", "call"] = "any"
    # Whether a call's arguments will do.
    accepts: Callable[[Mapping[str, Any]], bool] = lambda call: True
    # The reply ends with its first call.
    one_call: bool = False
    # The start of the reply, if the caller has written it.
    begun: str = ""


ANY_REPLY = Expected()


class ReplyParser:
    """One for each sequence.

    Args:
        is_chat: If not, the reply is plain text that continues the prompt, and all of it is prose.
        stops: They end the answer. A thought or a tool call may hold them.
    """

    def __init__(
        self,
        chat_format: ChatFormat,
        prompt: Sequence[int],
        is_chat: bool,
        stops: Sequence[str] = (),
        expected: Expected = ANY_REPLY,
    ) -> None:
        self._format, self._stops = chat_format, StopStrings(stops)
        self._expected = expected
        self._sections = _sections_of(chat_format, expected) if is_chat else []
        # Special tokens may be markers or part of a stop string. They are read as text, and never given out.
        self._spelled = chat_format.control_tokens.special if is_chat or stops else {}
        self._in_stops = {text for stop in stops for text in self._spelled.values() if text in stop}
        context = [] if is_chat and not expected.begun else prompt[-_TOKENS_OF_CONTEXT:]
        self._detokenizer = Detokenizer(chat_format.tokenizer, context, self._spelled)
        self._specials_seen: set[str] = set()

        self._parts = ReplyParts()
        self._section = self._left_open(prompt) if is_chat else None
        # Text that may yet turn out to be a marker, and the text of the tool call in progress.
        self._unread = self._call = ""
        self._has_answer = self.has_called = False
        # The space after a marker is no part of what follows.
        self._skips_space = self._section is not None
        if expected.begun:
            self._continue_from(expected.begun)

    @property
    def has_parts(self) -> bool:
        return bool(self._sections)

    @property
    def has_stopped(self) -> bool:
        return self._stops.has_stopped or (self._expected.one_call and self.has_called)

    @property
    def is_thinking(self) -> bool:
        return self._section is not None and self._section.part is Part.THOUGHT

    @property
    def is_in_prose(self) -> bool:
        """Whether the next token belongs to the prose, as far as the reply so far tells. None follows a call."""
        return self._section is None and not self._unread.strip() and not self.has_called

    @property
    def is_undecided(self) -> bool:
        """Whether the next token chooses between prose and another part."""
        return self.has_parts and self.is_in_prose and not self._has_answer

    def would_leave_prose(self, token: int) -> bool:
        text = self._unread + token_text(self._format.tokenizer, token)
        opens_part = any(_compiled(each.opens).match(text, partial=True) for each in self._sections)
        return self.is_undecided and bool(text.strip()) and opens_part

    def add(self, tokens: Iterable[int]) -> None:
        for special, run in groupby(tokens, self._spelled.get):
            self._specials_seen |= {special} if special else set()
            self._read(self._detokenizer.add(run), is_last=False)

    def take(self, finish_reason: str | None = None) -> ReplyParts:
        """What the reply has gained since the last call. Give the `finish_reason` once there is one."""
        if finish_reason:
            self._read(self._detokenizer.flush(), is_last=True)
            self._end_call(is_whole=finish_reason != "length")
        parts, self._parts = self._parts, ReplyParts()
        return replace(parts, text=self._without(self._in_stops, self._stops.take(bool(finish_reason))))

    def _read(self, text: str, is_last: bool) -> None:
        self._unread += text
        while self._unread:
            section, found = self._next_marker(is_last)
            start = found.start() if found else len(self._unread)
            self._emit(self._unread[:start])
            if not found or found.partial:
                self._unread = self._unread[start:]
                return
            self._unread = self._unread[found.end() :]
            self._pass_marker(section, found[0])

    def _next_marker(self, is_last: bool) -> tuple[Section | None, Any]:
        """The earliest marker in the unread text, even one that is still being written, and what it would open."""
        if self._section:
            return None, _compiled(self._section.closes).search(self._unread, partial=not is_last)
        # At the end, half a marker is only text, unless a special token shows that it was meant as one.
        partial = not is_last or any(token in self._unread for token in self._specials_seen - self._in_stops)
        found = []
        for section in self._sections:
            find = _compiled(section.opens).match if section.comes_first else _compiled(section.opens).search
            if not (section.comes_first and self._has_answer) and (marker := find(self._unread, partial=partial)):
                found.append((section, marker))
        return min(found, key=lambda pair: pair[1].start(), default=(None, None))

    def _pass_marker(self, opened: Section | None, marker: str) -> None:
        """Open a section, or with None close the current one."""
        section = opened or self._section
        assert section
        self._section = section
        if section.part in (Part.CODE, Part.TOOL_CALL):
            self._emit(marker)
        if not opened:
            self._end_call(is_whole=True)
        self._section = opened if opened and opened.part is not Part.PROSE else None
        self._skips_space = section.part is Part.THOUGHT or (section.part is Part.TOOL_CALL and not self._has_answer)

    def _emit(self, text: str) -> None:
        part = self._section.part if self._section else Part.PROSE
        if part is Part.TOOL_CALL:
            self._call += text
            return
        text = self._without(self._specials_seen - self._in_stops, text)
        text = text.lstrip() if self._skips_space else text
        self._skips_space &= not text
        if part is Part.THOUGHT:
            self._parts.reasoning += text
        else:
            self._has_answer |= bool(text.strip())
            self._stops.add(text)

    def _end_call(self, is_whole: bool) -> None:
        if not (text := self._call.strip()) or self.has_stopped:
            return
        self._call, is_forced = "", self._expected.answer == "call"
        for piece in self._format.syntax.split_calls(text) if is_whole and not is_forced else [text]:
            if self.has_stopped:
                return
            calls = self._calls_in(piece) if is_whole else []
            self.has_called |= bool(calls)
            self._parts.tool_calls += [{"id": _call_id(), "type": "function", "function": call} for call in calls]
            self._parts.invalid_tool_calls += [] if calls else [piece]

    def _calls_in(self, text: str) -> list[Call]:
        calls = []
        if self._expected.answer == "call":
            with suppress(ValueError, RecursionError):
                calls = [checked_call(json.loads(text), self._format.tools)]
        else:
            calls = self._format.syntax.read_calls(text, self._format.tools)[: 1 if self._expected.one_call else None]
        return calls if all(map(self._expected.accepts, calls)) else []

    def _continue_from(self, begun: str) -> None:
        """Start in the part where the caller's text left off. That text is not given out again."""
        stops, self._stops, self._section = self._stops, StopStrings(()), None
        self._read(begun, is_last=False)
        self._stops, self._parts, self._unread = stops, ReplyParts(), ""
        self.has_called = self._skips_space = False

    def _left_open(self, prompt: Sequence[int]) -> Section | None:
        """Some templates open the thought themselves."""
        ending = self._format.tokenizer.decode(prompt[-_TOKENS_OF_OPENING:])
        thoughts = (each for each in self._sections if each.part is Part.THOUGHT)
        return next((each for each in thoughts if _compiled(rf"(?:{each.opens})\s*\Z").search(ending)), None)

    @staticmethod
    def _without(specials: Iterable[str], text: str) -> str:
        for special in specials:
            text = text.replace(special, "")
        return text


def parse_reply(
    chat_format: ChatFormat, prompt: Sequence[int], is_chat: bool, tokens: Sequence[int], finish_reason: str
) -> ReplyParts:
    parser = ReplyParser(chat_format, prompt, is_chat)
    parser.add(tokens)
    return parser.take(finish_reason)


def _sections_of(chat_format: ChatFormat, expected: Expected) -> list[Section]:
    """With no tools on offer, a call stays in the text: the caller may have described tools in a prompt."""
    if expected.answer != "any":
        kept = (Part.THOUGHT, Part.TOOL_CALL) if expected.answer == "json" and chat_format.tools else (Part.THOUGHT,)
        whole = Section(Part.CODE if expected.answer == "json" else Part.TOOL_CALL, r"\s*(?=\S)", comes_first=True)
        return [*(each for each in chat_format.syntax.sections if each.part in kept), whole]
    return [
        replace(each, part=Part.CODE, opens=each.opens.removeprefix(r"\s*"))
        if each.part is Part.TOOL_CALL and not chat_format.tools
        else each
        for each in chat_format.syntax.sections
    ]


def _call_id() -> str:
    """Nine letters and digits, which is the only form that Mistral's template takes back."""
    return secrets.token_hex(5)[:9]


@cache
def _compiled(pattern: str) -> Any:
    return regex.compile(pattern, regex.DOTALL)
