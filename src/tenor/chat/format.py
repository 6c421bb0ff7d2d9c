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

from tenor.chat.arguments import THINKING_SWITCHES, TemplateArguments, overridden
from tenor.chat.control_tokens import CUT, ControlTokens
from tenor.chat.syntax import PROBE_CALL, PROBE_TOOL, ReplySyntax
from tenor.data.samples import Messages, Prompt, as_chat
from tenor.runtime.errors import TenorError, first_line, shortened

Tools = Sequence[Mapping[str, Any]]

_HELLO = as_chat("Hello")
_REPLY = "TenorReply"
_TODAY = re.compile(r"""strftime_now\(\s*["'](?P<format>[^"']*)["']\s*\)""")


class ChatFormat:
    """A tokenizer with the arguments and the tools that its template is given. It need not have a template."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer, self.has_template = tokenizer, bool(tokenizer.chat_template)
        self.arguments: dict[str, Any] = {}
        self.tools: Tools = ()
        self._date: datetime | None = None
        # The copies that the next three methods make share what is learned here.
        self._learned = _Learned(self)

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
        return self._learned.control_tokens

    @property
    def syntax(self) -> ReplySyntax:
        return self._learned.syntax

    @property
    def turn_ends(self) -> list[int]:
        """Every token that ends the assistant's turn. A model's `generation_config` often lacks some."""
        return self._learned.turn_ends

    def encode(self, text: str) -> list[int]:
        """The tokens of what this class has rendered."""
        return self.control_tokens.encode(text)

    def open_reply(self, prompt: Prompt) -> str:
        """The chat up to where the assistant writes. With enable_thinking false, that is its reply, in any template."""
        opening = self.render(prompt, open_turn=True)
        if self.arguments.get("enable_thinking") is not False:
            return opening
        if opening.rstrip().endswith("<think>"):
            return opening + "\n</think>\n\n"
        # A complete turn may have more before its reply, such as an empty thought or the name of a channel.
        before, _ = self.around_reply(prompt)
        return before.rstrip(" ") if before.startswith(opening) and before[len(opening) :].strip() else opening

    def around_reply(self, prompt: Prompt) -> tuple[str, str]:
        """What the template writes before and after the text of a complete reply."""
        whole = self.render([*as_chat(prompt), {"role": "assistant", "content": _REPLY}], open_turn=False)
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

    def _fit(self, messages: Messages, open_turn: bool) -> tuple[str, str | None]:
        """The text, or else the fault. Many templates read only a first system turn, and some read none."""
        faults = []
        for fitted in (messages, *_with_system_moved(messages)):
            try:
                self._check_all_are_read(fitted, open_turn)
                return self._apply(fitted, open_turn), None
            # A template is a program, and meets a value that it did not expect as Python would.
            except Exception as error:
                faults.append(first_line(error))
        return "", faults[-1]

    def _check_all_are_read(self, messages: Messages, open_turn: bool) -> None:
        """A template passes over a role that it does not know in silence."""
        marks = {n: f"TenorTurn{n}." for n, m in enumerate(messages) if m["role"] not in ("user", "assistant")}
        if marks:
            marked = [m | {"content": marks[n]} if n in marks else m for n, m in enumerate(messages)]
            text = self._apply(marked, open_turn)
            if not all(mark in text for mark in marks.values()):
                raise TenorError("it leaves that turn out. Give it a role that the model knows, or remove it.")

    def _apply(self, messages: Messages, open_turn: bool) -> str:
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


class _Learned:
    """What holds of a template whatever its arguments. Each is worked out when it is first needed."""

    def __init__(self, plain: ChatFormat) -> None:
        self._plain = plain

    @cached_property
    def control_tokens(self) -> ControlTokens:
        return ControlTokens(self._plain.tokenizer)

    @cached_property
    def syntax(self) -> ReplySyntax:
        with_tools = self._plain._with(tools=[PROBE_TOOL])
        offered, called = (with_tools._fit(chat, False)[0] for chat in (_HELLO, [*_HELLO, PROBE_CALL]))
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


def _with_system_moved(messages: Messages) -> list[Messages]:
    """The system messages joined at the start: as a turn of their own, and then as the opening of the user's."""
    system = "\n\n".join(m["content"] for m in messages if m["role"] == "system")
    rest = [m for m in messages if m["role"] != "system"]
    if len(rest) == len(messages):
        return []
    if rest and rest[0]["role"] == "user":
        in_request = [rest[0] | {"content": f"{system}\n\n{rest[0]['content']}".lstrip()}, *rest[1:]]
    else:
        in_request = [*as_chat(system), *rest]
    return [[{"role": "system", "content": system}, *rest], in_request]
