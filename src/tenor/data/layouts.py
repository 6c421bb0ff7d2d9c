"""The one place where a row becomes a prompt, a text and a label."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from tenor.data.columns import MESSAGES_NAMES, PAIRS, Role
from tenor.data.labels import normal_label
from tenor.data.samples import Messages, Prompt
from tenor.data.table import Table, is_blank
from tenor.data.values import as_list, as_prompt, as_text, tidy
from tenor.runtime.errors import TenorError, shortened

# Each part of a prompt, by the usual names of its column.
_PARTS = {
    "instruction": (),
    "input": ("context",),
    "output": (),
    "system": ("system prompt", "system message"),
    "history": (),
    "messages": MESSAGES_NAMES,
}
_THOUGHT = re.compile(r"\A<think>.*?</think>\s*", re.DOTALL)


@dataclass(frozen=True, slots=True)
class Example:
    text: str
    prompt: Prompt | None = None
    # The two sides of one row share this.
    pair: str | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Layout:
    """The column for each part of a row. The parts are "text" and "label", or the two `sides`, and the prompt's."""

    source: str
    name: str
    columns: Mapping[str, str]
    sides: tuple[str, ...] = ()

    def __str__(self) -> str:
        return ", ".join(f"{part} from {column!r}" for part, column in self.columns.items())

    def prompt(self, row: Mapping[str, Any], where: str) -> Prompt:
        cell = {part: row.get(column) for part, column in self.columns.items()}
        request = as_prompt(cell.get("prompt"), where)
        if isinstance(request, str):
            request = "\n".join(filter(None, [tidy(request), tidy(as_text(cell.get("input")))]))
        history = [as_list(turns, where) for turns in as_list(cell.get("history"), where)]
        if any(len(turns) != 2 for turns in history):
            raise TenorError(f'{where}: history must be a list of pairs, as in [["Hi", "Hello"]].')
        if history and isinstance(request, str):
            texts = [*(as_text(text) for turns in history for text in turns), request]
            request = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
        return self._with_system(request, row) if request else ""

    def examples(self, row: Mapping[str, Any], where: str, table: Table) -> Iterator[tuple[str, Example]]:
        """Each text with its label. Either is empty where the row lacks it."""
        for part in self.sides or ["text"]:
            text, prompt = as_prompt(row.get(self.columns[part]), where), self.prompt(row, where)
            if not isinstance(text, str):
                text, earlier = last_reply(text)
                prompt = self._with_system(earlier, row) if earlier else prompt
            text = _THOUGHT.sub("", tidy(text))
            # In a prompt set, the text is the whole sentence and the prompt its first half.
            prompt = "" if isinstance(prompt, str) and text.startswith(prompt) else prompt
            label = part if self.sides else _label(row, self.columns.get("label", ""), table, where)
            yield label, Example(text, prompt or None, where if self.sides else None)

    def _with_system(self, prompt: Prompt, row: Mapping[str, Any]) -> Prompt:
        if not (system := tidy(as_text(row.get(self.columns["system"]))) if "system" in self.columns else ""):
            return prompt
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return messages if messages[0]["role"] == "system" else [{"role": "system", "content": system}, *messages]


def labelled_layout(table: Table, text: Role, label: Role, prompt: Role) -> Layout:
    chosen = [role.find(table.columns, table.source) for role in (text, label, prompt) if role.chosen is not None]
    free = [column for column in table.columns if column not in chosen]

    def open_to(role: Role) -> list[str]:
        return free if role.chosen is None else table.columns

    parts, columns = _parts(free), _prompt_columns(open_to(prompt), prompt, table.source)
    has_plain_text = any(text.matches(column) and column != parts.get("messages") for column in free)
    if text.chosen is None and label.chosen is None and (sides := _sides(free)):
        if not has_plain_text:
            # Beside two sides, a conversation is what both answer.
            columns |= {"prompt": parts["messages"]} if "messages" in parts and "prompt" not in columns else {}
            return Layout(table.source, "Pairs", sides | columns, tuple(sides))
        if not any(map(label.matches, free)):
            raise TenorError(
                f"{table.source} has a column of texts, and also {' and '.join(map(repr, sides.values()))}. If those "
                "two are texts, remove the other. If one holds labels, name it with --label-column."
            )
    # Alpaca's own `text` column is the whole templated row.
    is_alpaca = text.chosen is None and {"instruction", "output"} <= parts.keys()
    text_column = parts["output"] if is_alpaca else text.require(open_to(text), table.source)
    if text_column == (label_column := label.require(open_to(label), table.source)):
        raise TenorError(f"Column {text_column!r} cannot be both the text and the label. Name two columns.")
    name = "Alpaca" if is_alpaca else "Conversations" if text_column == parts.get("messages") else "Labelled texts"
    return Layout(table.source, name, {"label": label_column, "text": text_column} | columns)


def prompts_layout(table: Table, prompt: Role) -> Layout:
    """From a prompt column, or else from a conversation, a text, or the conversation on one side of a pair."""
    columns = _prompt_columns(table.columns, prompt, table.source)
    messages = _parts(table.columns).get("messages") or _sides(table.columns).get("chosen")
    column = columns.get("prompt") or messages or Role("text", has_flag=False).find(table.columns, table.source)
    return Layout(table.source, "Prompts", columns | {"prompt": column or prompt.require(table.columns, table.source)})


def last_reply(messages: Messages) -> tuple[str, Messages]:
    """The assistant's last turn that has text to learn, and the turns before it."""
    for index, message in reversed(list(enumerate(messages))):
        if message["role"] == "assistant" and message["content"] and message.get("weight") != 0:
            return message["content"], messages[:index]
    return "", []


def _parts(columns: list[str]) -> dict[str, str]:
    found = {part: next(filter(Role(part, others).matches, columns), None) for part, others in _PARTS.items()}
    return {part: column for part, column in found.items() if column}


def _sides(columns: list[str]) -> dict[str, str]:
    for pair in PAIRS:
        found = {role.name: column for role in pair for column in columns if role.matches(column)}
        if len(found) == 2:
            return found
    return {}


def _prompt_columns(columns: list[str], prompt: Role, source: str) -> dict[str, str]:
    parts = _parts(columns)
    around = {part: parts[part] for part in ("system", "history") if part in parts}
    if prompt.chosen is None and {"instruction", "input"} <= parts.keys():
        return {"prompt": parts["instruction"], "input": parts["input"]} | around
    return ({"prompt": column} if (column := prompt.find(columns, source)) else {}) | around


def _label(row: Mapping[str, Any], column: str, table: Table, where: str) -> str:
    values = as_list(row.get(column), where)
    if len(values) > 1 or any(isinstance(value, list | dict) for value in values):
        raise TenorError(f"{where}: the label is {shortened(values)}. Give each row one label, repeating its text.")
    value = next(iter(values), None)
    if (class_names := table.class_names.get(column)) and isinstance(value, int):
        # Hub datasets mark an unlabelled row as -1.
        value = class_names[value] if 0 <= value < len(class_names) else None
    label = "" if is_blank(value) else normal_label(as_text(value))
    return "0" if label == "-0" else label
