"""A cell's value as a text, a prompt or chat messages."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tenor.data.columns import plain_name
from tenor.data.samples import Messages, Prompt
from tenor.data.table import is_blank
from tenor.runtime.errors import TenorError, shortened

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


def as_text(value: object) -> str:
    """A spreadsheet stores the text 2012 as the number 2012.0. Half of a cut emoji would crash a tokenizer."""
    if is_blank(value):
        return ""
    text = str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)
    return text.replace("\r\n", "\n").encode(errors="replace").decode()


def as_prompt(value: Any, where: str) -> Prompt:
    """Text, or chat messages. A CSV holds those as JSON in a cell."""
    if isinstance(value, str) and value.lstrip().startswith("[") and '"role"' in value:
        with suppress(ValueError):
            value = json.loads(value)
    if hasattr(value, "tolist"):
        value = value.tolist()
    return as_messages(value, where) if isinstance(value, list | tuple | Mapping) else as_text(value)


def answers_in(row: Mapping[str, Any], where: str) -> tuple[str, ...]:
    """A row's `answers`: one text or number, or a list of them. A CSV holds a list as JSON in a cell."""
    value: Any = next((cell for name, cell in row.items() if plain_name(name) == "answers"), None)
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, str) and value.lstrip().startswith("["):
        try:
            value = json.loads(value)
        except ValueError:
            value = {}
    answers = value if isinstance(value, list | tuple) else [value]
    if any(isinstance(answer, list | Mapping) for answer in answers):
        raise TenorError(f'{where}: answers must be one text, or a JSON list such as ["Paris", "Paris, France"].')
    return tuple(text for answer in answers if (text := as_text(answer).strip()))


def as_messages(value: Any, where: str) -> Messages:
    messages = [_message(item) for item in value] if isinstance(value, list | tuple) else []
    if not messages or None in messages:
        raise TenorError(
            f'{where}: expected text, or chat messages such as [{{"role": "user", "content": "Hello"}}], '
            f"not {shortened(repr(value))}."
        )
    return [message for message in messages if message]


def _message(item: object) -> dict[str, str] | None:
    if not isinstance(item, Mapping):
        return None
    role, content = item.get("role", item.get("from")), item.get("content", item.get("value"))
    if isinstance(content, list) and all(isinstance(part, Mapping) and "text" in part for part in content):
        content = "".join(str(part["text"]) for part in content)
    if not isinstance(role, str) or not isinstance(content, str):
        return None
    role = role.strip().lower()
    return {"role": _SHAREGPT_ROLES.get(role, role), "content": content.encode(errors="replace").decode()}
