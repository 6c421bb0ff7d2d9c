"""A cell's value as a text, a list, a prompt or chat messages."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tenor.data.columns import plain_name
from tenor.data.samples import Messages, Prompt
from tenor.data.table import is_blank
from tenor.runtime.errors import TenorError, shortened

# ShareGPT's names for the roles that chat templates know.
_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool", "function": "tool"}
# How a list of texts, of lists or of objects with a key begins, in JSON or as Python prints it.
_WRITTEN_LIST = re.compile(r"""\s*\[\s*(?:\]\s*$|\[*\s*["'].*\]\s*$|\{\s*["']\w+["']\s*:)""", re.DOTALL)
# Anthropic's preference data has a whole conversation in one text.
_SPEAKER = re.compile(r"\n\n(Human|Assistant): ?")


def as_text(value: object) -> str:
    """A spreadsheet stores the text 2012 as the number 2012.0. Half of a cut emoji would crash a tokenizer."""
    if is_blank(value):
        return ""
    text = str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)
    return text.replace("\r\n", "\n").encode(errors="replace").decode()


def tidy(text: str) -> str:
    """Unseen characters are tokens of their own, and derail a model: a no-break space, a NUL, a space at the end."""
    return text.replace("\xa0", " ").replace("\0", "").replace("\ufeff", "").strip()


def as_list(value: Any, where: str) -> list[Any]:
    """A list, or one value as a list of one. A CSV holds a list in a cell, as JSON or as pandas prints it."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, str) and _WRITTEN_LIST.match(value):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return list(parse(value.strip()))
        raise TenorError(f"{where}: {shortened(value)} is a list that is cut off or not JSON. Save it as JSON Lines.")
    return list(value) if isinstance(value, list | tuple) else [] if is_blank(value) else [value]


def as_prompt(value: Any, where: str) -> Prompt:
    """Text, or chat messages."""
    if isinstance(value, Mapping):
        # OpenAI's preference data has its messages in an object, and RealToxicityPrompts its text.
        value = value.get("messages", value.get("text", [value]))
    if isinstance(value, str) and value.startswith("\n\nHuman: "):
        _, *pieces = _SPEAKER.split(value)
        value = [{"role": role, "content": text} for role, text in zip(pieces[::2], pieces[1::2], strict=True)]
    is_written = isinstance(value, str) and re.match(r"""(?s)\s*\[\s*\{.*?["'](role|from)["']\s*:""", value)
    if not is_written and (isinstance(value, str) or not hasattr(value, "__iter__")):
        return as_text(value)
    messages = as_messages(items, where) if (items := as_list(value, where)) else []
    return [each | {"role": "system"} if each["role"] == "developer" else each for each in messages] or ""


def answers_in(row: Mapping[str, Any], where: str) -> tuple[str, ...]:
    """A row's `answers`: one text or number, or a list of them."""
    value: Any = next((cell for name, cell in row.items() if plain_name(name) == "answers"), None)
    if isinstance(value, str) and value.lstrip().startswith("["):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            value = {}
    if any(isinstance(answer, list | Mapping) for answer in as_list(value, where)):
        raise TenorError(f'{where}: answers must be one text, or a JSON list such as ["Paris", "Paris, France"].')
    return tuple(text for answer in as_list(value, where) if (text := as_text(answer).strip()))


def as_messages(value: Any, where: str) -> Messages:
    """OpenAI's or ShareGPT's turns, in the form that `transformers` gives to a chat template."""
    messages = []
    for item in value if isinstance(value, list | tuple) and value else [None]:
        try:
            messages.append(_message(item))
        except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
            raise TenorError(
                f'{where}: expected text, or chat messages such as [{{"role": "user", "content": "Hello"}}], '
                f"not {shortened(repr(value if item is None else item), 100)}."
            ) from None
    return messages


def _message(item: Any) -> dict[str, Any]:
    role, content = item.get("role", item.get("from")).strip().lower(), item.get("content", item.get("value"))
    calls = [call["function"] for call in item.get("tool_calls") or ()] or as_list(item.get("function_call"), "")
    if role == "function_call":
        calls, content = as_list(json.loads(content), ""), None
    if isinstance(content, list):
        content = "\n".join(part["text"] for part in content)
    content = "" if content is None and calls else content
    message: dict[str, Any] = {"role": _ROLES.get(role, role), "content": content.encode(errors="replace").decode()}
    if calls:
        message["tool_calls"] = [{"type": "function", "function": _call(call)} for call in calls]
        for made, given in zip(message["tool_calls"], item.get("tool_calls") or (), strict=False):
            made["id"] = given.get("id")
    kept = ("name", "tool_call_id") if message["role"] == "tool" else ("weight",)
    return message | {key: item[key] for key in kept if item.get(key) is not None}


def _call(call: Any) -> dict[str, Any]:
    arguments = call.get("arguments") or {}
    return {"name": call["name"], "arguments": json.loads(arguments) if isinstance(arguments, str) else arguments}
