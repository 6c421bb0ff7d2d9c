"""Chat templates: their arguments, and where a reply begins in what they write."""

import re
from collections.abc import Mapping
from contextlib import suppress
from copy import copy
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from pydantic import JsonValue, TypeAdapter, ValidationError
from transformers import PreTrainedTokenizerBase

from tenor.data.samples import Messages
from tenor.runtime.atomic_files import replacing
from tenor.runtime.distributed import on_main_process
from tenor.runtime.errors import TenorError, first_line, shortened

TemplateArguments = Mapping[str, Any]

_ARGUMENTS = "_tenor_template_arguments"
_JSON_OBJECT = TypeAdapter(dict[str, JsonValue])
# `apply_chat_template` reads these itself. Through `chat_template`, a request could run a template of its own.
_RESERVED = re.compile(
    r"self|messages|conversations?|chat_template|tokenize|tokenizer_kwargs|padding|truncation|max_length|return_\w+"
    r"|add_generation_prompt|continue_final_message|strftime_now|raise_exception"
)
_THINKING_SWITCHES = ("enable_thinking", "thinking")
_OPEN_THOUGHT = re.compile(r"<think>\s*\Z")
_TODAY = re.compile(r"""strftime_now\(\s*["'](?P<format>[^"']*)["']\s*\)""")
_REPLY = "TenorReply"


def check_template_arguments(arguments: object) -> dict[str, Any]:
    try:
        checked = _JSON_OBJECT.validate_python({} if arguments is None else arguments)
    except ValidationError:
        raise TenorError(
            f"Template arguments must map names to JSON values, which {shortened(arguments)} does not."
        ) from None
    if reserved := [name for name in checked if _RESERVED.fullmatch(name)]:
        raise TenorError(f"{shortened(reserved[0])!r} is not a variable of the chat template. Leave it out.")
    return checked


def with_template_arguments(tokenizer: PreTrainedTokenizerBase, arguments: TemplateArguments) -> Any:
    """A tokenizer for which Tenor renders chats with these arguments too. It shares the original's vocabulary."""
    if not arguments:
        return tokenizer
    vars(made := copy(tokenizer))[_ARGUMENTS] = {**arguments_of(tokenizer), **arguments}
    return made


def arguments_of(tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
    return dict(vars(tokenizer).get(_ARGUMENTS, {}))


def with_fixed_date(tokenizer: PreTrainedTokenizerBase, work: Path | None) -> Any:
    """A tokenizer whose template prints the day that the job in `work` began, so that the job can carry on later."""
    if not isinstance(template := tokenizer.chat_template, str) or not _TODAY.search(template):
        return tokenizer
    began, made = on_main_process(partial(_when_begun, work)), copy(tokenizer)
    made.chat_template = _TODAY.sub(lambda call: repr(began.strftime(call["format"])), template)
    return made


def _when_begun(work: Path | None) -> datetime:
    if work is None:
        return datetime.now()
    if not (path := work / "began.txt").exists():
        with replacing(path) as staged:
            staged.write_text(datetime.now().isoformat(), encoding="utf-8")
    return datetime.fromisoformat(path.read_text("utf-8"))


def overridden(remembered: TemplateArguments, given: TemplateArguments) -> dict[str, Any]:
    """Templates name the switch for thinking differently, so giving either name replaces both."""
    is_switched = any(name in given for name in _THINKING_SWITCHES)
    return {k: v for k, v in remembered.items() if not (is_switched and k in _THINKING_SWITCHES)} | dict(given)


def without_thinking(tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
    """The arguments under which this model goes straight to its reply. There are none if it always does."""
    request, off = [{"role": "user", "content": "Hello"}], dict[str, Any]()
    with suppress(TenorError):
        for name in _THINKING_SWITCHES:
            after, before = (
                open_reply(with_template_arguments(tokenizer, o), request) for o in (off | {name: False}, off)
            )
            off |= {name: False} if after != before else {}
    return off


def open_reply(tokenizer: PreTrainedTokenizerBase, messages: Messages) -> str:
    """The chat up to where the assistant writes. With enable_thinking false, that is its reply, in any template."""
    opening = render_chat(tokenizer, messages, open_turn=True)
    if arguments_of(tokenizer).get("enable_thinking") is not False:
        return opening
    if _OPEN_THOUGHT.search(opening):
        return opening + "\n</think>\n\n"
    # A complete turn may have more before its reply, such as an empty thought or the name of a channel.
    before, _ = around_reply(tokenizer, messages)
    return before.rstrip(" ") if before.startswith(opening) and before[len(opening) :].strip() else opening


def around_reply(tokenizer: PreTrainedTokenizerBase, messages: Messages) -> tuple[str, str]:
    """What the template writes before and after the text of a complete reply to `messages`."""
    whole = render_chat(tokenizer, [*messages, {"role": "assistant", "content": _REPLY}], open_turn=False)
    before, found, after = whole.rpartition(_REPLY)
    return (before, after) if found else ("", "")


def render_chat(tokenizer: PreTrainedTokenizerBase, messages: Messages, *, open_turn: bool) -> str:
    if not tokenizer.chat_template:
        raise TenorError("This model has no chat template. Turn chat off and give plain text, or use a chat model.")
    arguments = arguments_of(tokenizer)
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=open_turn, **arguments)
    # A template is a program, and meets a value that it did not expect as Python would.
    except (TemplateError, TypeError, ValueError) as error:
        raise TenorError(f"The model's chat template refuses these messages: {first_line(error)}") from error
