"""How one model wants a conversation written. Templates differ, so what one does is learned by rendering probes."""

import re
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import copy
from datetime import datetime
from functools import cached_property
from typing import Any, Self

from transformers import PreTrainedTokenizerBase

from tenor.chat.arguments import EFFORTS, THINKING_SWITCHES, TemplateArguments, overridden
from tenor.chat.control_tokens import CUT, ControlTokens
from tenor.chat.fitting import calls_as_content, one_call_a_turn, shapes_to_try
from tenor.chat.syntax import PROBE_CALL, PROBE_TOOL, ReplySyntax
from tenor.data.samples import Messages, Prompt, as_chat
from tenor.runtime.errors import TenorError, first_line, shortened

Tools = Sequence[Mapping[str, Any]]

_HELLO = as_chat("Hello")
_REPLY = "TenorReply"
# The turns that go before and after one of each role, in a probe.
_PROBE_PLACES: dict[str, tuple[Messages, Messages]] = {
    "user": ([], []),
    "system": ([], _HELLO),
    "assistant": (_HELLO, []),
    "tool": ([*_HELLO, PROBE_CALL], []),
}
_TODAY = re.compile(r"""strftime_now\(\s*["'](?P<format>[^"']*)["']\s*\)""")


class ChatFormat:
    """A tokenizer with the arguments and the tools that its template is given. It need not have a template."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer, self.has_template = tokenizer, bool(tokenizer.chat_template)
        self.arguments: dict[str, Any] = {}
        self.tools: Tools = ()
        self._date: datetime | None = None
        self._continues = self._has_schema = False
        # The copies that the methods below make share what is learned here.
        self._traits = _TemplateTraits(self)

    def with_arguments(self, arguments: TemplateArguments) -> Self:
        return self._with(arguments=overridden(self.arguments, arguments))

    def with_tools(self, tools: Tools | None) -> Self:
        if tools:
            self.syntax.check_reads_calls(self._name)
        return self._with(tools=tools or ())

    def takes_tools(self, tools: Tools | None) -> bool:
        try:
            self.with_tools(tools)
        except TenorError:
            return False
        return True

    def on_date(self, date: datetime) -> Self:
        """For a long job, whose prompts must not change at midnight."""
        return self._with(_date=date)

    def continuing(self) -> Self:
        """For chats whose last message is the start of the reply."""
        return self._with(_continues=True)

    def with_schema(self) -> Self:
        """For a reply whose form a grammar decides, so that the model has no choice between prose and a call."""
        return self._with(_has_schema=True)

    def effort_arguments(self, effort: str) -> dict[str, Any]:
        """For one of OpenAI's levels of reasoning. A template that refuses it gets the nearest that it takes."""
        switches: dict[str, Any] = dict.fromkeys(THINKING_SWITCHES, effort != "none")

        def text_at(level: str) -> str:
            return self.with_arguments(switches | {"reasoning_effort": level})._fit(_HELLO, True)[0]

        # "none" is not for a template that would only print it, as it would any other word.
        if effort == "none" and text_at(_REPLY).replace(_REPLY, effort) == text_at(effort) != "":
            return switches
        wanted, levels = EFFORTS.index(effort), EFFORTS[effort != "none" :]
        nearest = sorted(levels, key=lambda level: (abs(EFFORTS.index(level) - wanted), -EFFORTS.index(level)))
        return next((switches | {"reasoning_effort": level} for level in nearest if text_at(level)), switches)

    def without_thinking(self) -> Self:
        """With the arguments under which this model goes straight to its reply. There are none if it always does."""
        found = self
        with suppress(TenorError):
            for name in THINKING_SWITCHES:
                switched = found._with(arguments=found.arguments | {name: False})
                found = switched if switched.open_reply(_HELLO) != found.open_reply(_HELLO) else found
        return found

    def thinks(self) -> bool:
        """Whether the model is left to think before it answers, under these arguments."""
        off = self.with_arguments(dict.fromkeys(THINKING_SWITCHES, False))
        return self.open_reply(_HELLO) != off.open_reply(_HELLO)

    def opening_of_thought(self) -> str:
        """What opens a thought after the prompt. That is nothing where the template has opened one."""
        opening = self.syntax.opening_of_thought
        return "" if self.open_reply(_HELLO).rstrip().endswith(opening.strip()) else opening

    @property
    def control_tokens(self) -> ControlTokens:
        return self._traits.control_tokens

    @property
    def syntax(self) -> ReplySyntax:
        return self._traits.syntax

    @property
    def turn_ends(self) -> list[int]:
        """Every token that ends the assistant's turn. A model's `generation_config` often lacks some."""
        return self._traits.turn_ends

    def encode(self, text: str) -> list[int]:
        """The tokens of what this class has rendered."""
        return self.control_tokens.encode(text)

    def open_reply(self, prompt: Prompt) -> str:
        """The chat up to where the assistant writes. With enable_thinking false, that is its reply, in any template."""
        if self._continues:
            *earlier, last = as_chat(prompt)
            if not (before := self.around_reply(earlier, last["content"])[0]):
                raise TenorError(f"The chat template of {self._name} does not write the last message out.")
            return before
        opening = self.render(prompt, open_turn=True)
        if self.arguments.get("enable_thinking") is not False:
            return opening
        if opening.rstrip().endswith("<think>"):
            return opening + "\n</think>\n\n"
        # A complete turn may have more before its reply, such as an empty thought or the name of a channel.
        before, _ = self.around_reply(prompt)
        if not (before.startswith(opening) and before[len(opening) :].strip()):
            return opening
        before = before.rstrip(" ")
        # In gpt-oss, that channel would rule out a call.
        return opening if self.tools and not self._has_schema and not self._calls_open_as_prose() else before

    def _calls_open_as_prose(self) -> bool:
        return self._fit([*_HELLO, PROBE_CALL], False)[0].startswith(self.around_reply(_HELLO)[0].rstrip())

    def around_reply(self, prompt: Prompt, begun: str = "") -> tuple[str, str]:
        """What the template writes before and after the text of a complete reply, or the rest of one."""
        whole = self.render([*as_chat(prompt), {"role": "assistant", "content": begun + _REPLY}], open_turn=False)
        before, found, after = whole.rpartition(_REPLY)
        return (before, after) if found else ("", "")

    def render(self, prompt: Prompt, *, open_turn: bool) -> str:
        """Every message reaches the text, or the error names the one that cannot."""
        if not self.has_template:
            raise TenorError("This model has no chat template. Turn chat off and give plain text, or use a chat model.")
        messages = self.control_tokens.escape_messages(as_chat(prompt))
        text, fault = self._fit(messages, open_turn)
        if fault is None:
            return text

        def fails_alike(count: int) -> bool:
            return self._fit(messages[:count], open_turn)[1] == fault

        index = bisect_left(range(1, len(messages)), True, key=fails_alike)
        role = shortened(messages[index]["role"].replace(CUT, ""))
        raise TenorError(f"The chat template of {self._name} cannot take message {index + 1} (role {role!r}): {fault}")

    def _with_calls_fitted(self, messages: Messages) -> Messages:
        """In a form that the template does not skip."""
        if not any(m.get("tool_calls") for m in messages):
            return messages
        if write := self.syntax.write_calls:
            return calls_as_content(messages, write)
        return one_call_a_turn(messages) if self._traits.takes_one_call else messages

    def _fit(self, messages: Messages, open_turn: bool) -> tuple[str, str | None]:
        """The text, or else the fault. Many templates read only a first system turn, or need turns to alternate."""
        faults = []
        for fitted in shapes_to_try(messages):
            try:
                fitted = self._with_calls_fitted(fitted)
                self._check_all_are_rendered(fitted, open_turn)
                return self._apply(fitted, open_turn), None
            # A template is a program, and meets a value that it did not expect as Python would.
            except Exception as error:
                faults.append(first_line(error))
        return "", faults[-1]

    def _check_all_are_rendered(self, messages: Messages, open_turn: bool) -> None:
        """A template silently skips a role that it does not know."""
        known = ("user", "assistant") if self._traits.renders_user_turns else ("assistant",)
        marks = {n: f"TenorTurn{n}." for n, m in enumerate(messages) if m["role"] not in known}
        if marks:
            marked = [m | {"content": marks[n]} if n in marks else m for n, m in enumerate(messages)]
            text = self._apply(marked, open_turn)
            if not all(mark in text for mark in marks.values()):
                raise TenorError("it leaves that turn out. Give it a role that the model knows, or remove it.")

    def _apply(self, messages: Messages, open_turn: bool) -> str:
        return self._apply_as_given(self._traits.with_content_format(messages), open_turn)

    def _apply_as_given(self, messages: Messages, open_turn: bool) -> str:
        variables = self.control_tokens.escape(self.arguments | ({"tools": self.tools} if self.tools else {}))
        if (date := self._date) and isinstance(template := self.tokenizer.chat_template, str):
            variables["chat_template"] = _TODAY.sub(lambda call: repr(date.strftime(call["format"])), template)
        return self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=open_turn, **variables
        )

    def _with(self, **changes: Any) -> Self:
        vars(made := copy(self)).update(changes)
        return made

    @property
    def _name(self) -> str:
        # Only the last part, since a server's clients read these messages.
        return self.tokenizer.name_or_path.replace("\\", "/").rstrip("/").rpartition("/")[2] or "this model"


class _TemplateTraits:
    """What holds of a template whatever its arguments. Each is worked out when it is first needed."""

    def __init__(self, plain: ChatFormat) -> None:
        self._plain = plain
        self._parts_by_role: dict[str, bool] = {}

    @cached_property
    def control_tokens(self) -> ControlTokens:
        return ControlTokens(self._plain.tokenizer)

    @cached_property
    def syntax(self) -> ReplySyntax:
        offered, called = (self._probe(chat, [PROBE_TOOL]) for chat in (_HELLO, [*_HELLO, PROBE_CALL]))
        return ReplySyntax(self._plain.tokenizer, offered, called)

    @cached_property
    def turn_ends(self) -> list[int]:
        after = ""
        with suppress(TenorError):
            _, after = self._plain.around_reply(_HELLO)
        written = self.control_tokens.found_in(after + self.syntax.call_ends)
        # In some templates, the token after a reply also closes a thought.
        ends = [token for token in written if not self.syntax.is_within_reply(self.control_tokens.all[token])]
        return [token for token in (self._plain.tokenizer.eos_token_id, *ends) if token is not None]

    @cached_property
    def takes_one_call(self) -> bool:
        """Whether the template loses or refuses a turn's second call."""
        two_calls = PROBE_CALL | {"tool_calls": PROBE_CALL["tool_calls"] * 2}
        one, two = (self._probe([*_HELLO, turn], [PROBE_TOOL]) for turn in (PROBE_CALL, two_calls))
        return (
            "tenor_probe" in one and two.count("tenor_probe") <= one.count("tenor_probe") and self.syntax.writes_calls
        )

    @cached_property
    def renders_user_turns(self) -> bool:
        return _REPLY in self._probe(as_chat(_REPLY))

    def with_content_format(self, messages: Messages) -> Messages:
        """Many templates of multimodal models read only a list of parts, and take a string for an empty turn."""
        return [_in_parts(m) if self._wants_parts(m["role"]) else m for m in messages]

    def _wants_parts(self, role: str) -> bool:
        if role in _PROBE_PLACES and role not in self._parts_by_role:
            before, after = map(self.with_content_format, _PROBE_PLACES[role])
            turn = {"role": role, "content": _REPLY} | ({"tool_call_id": "probe0001"} if role == "tool" else {})

            def is_rendered(message: dict[str, Any]) -> bool:
                with suppress(Exception):
                    return _REPLY in self._plain._apply_as_given([*before, message, *after], False)
                return False

            self._parts_by_role[role] = not is_rendered(turn) and is_rendered(_in_parts(turn))
        return self._parts_by_role.get(role, False)

    def _probe(self, messages: Messages, tools: Tools = ()) -> str:
        with suppress(Exception):
            return self._plain._with(tools=tools)._apply(messages, False)
        return ""


def _in_parts(message: dict[str, Any]) -> dict[str, Any]:
    return message | {"content": [{"type": "text", "text": message["content"]}]}
