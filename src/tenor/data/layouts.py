"""The one place where a row becomes a prompt, a text and a label."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tenor.data.columns import MESSAGES_NAMES, PAIRS, RESPONSE_NAMES, Role, plain_name
from tenor.data.labels import normal_label
from tenor.data.samples import Messages, Prompt, as_chat, with_system
from tenor.data.table import Table, is_blank, is_error
from tenor.data.thoughts import without_thought
from tenor.data.values import as_list, as_messages, as_prompt, as_text, tidy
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

    def rows(self, table: Table, roles: Sequence[Role]) -> Iterator[tuple[str, Mapping[str, Any]]]:
        """Each row after its place. Refuses a column that has a twin, or that goes on under another name."""
        used, chosen = set(self.columns.values()), {role.chosen for role in roles}
        for column in used:
            twins = [each for each in table.columns if plain_name(each) == plain_name(column)]
            if twins.count(column) > 1 or (len(twins) > 1 and column not in chosen):
                raise TenorError(f"{table.source} has more than one column called {column!r}. Rename one.")
        # Two names for one role that no row fills together come from files that were joined.
        rivals = {
            (role, self.columns[role.name], column): ""
            for role in roles
            for column in table.columns
            if role.name in self.columns and role.chosen is None and role.matches(column) and column not in used
        }
        for place, row in table.rows:
            for role, own, other in [rival for rival in rivals if not is_blank(row.get(rival[2]))]:
                if is_blank(row.get(own)):
                    rivals[role, own, other] = rivals[role, own, other] or place
                else:
                    del rivals[role, own, other]
            yield f"{table.source}, {place}", row
        for (role, own, other), place in rivals.items():
            if place:
                raise TenorError(
                    f"{table.source}, {place}: the row has {other!r} where others have {own!r}. If both are the "
                    f"{role.name}, give them one name. If not: {role.mend()}"
                )

    def has_error(self, row: Mapping[str, Any], where: str) -> bool:
        return any(is_error(row.get(column), where) for part, column in self.columns.items() if part != "label")

    def prompt(self, row: Mapping[str, Any], where: str) -> Prompt:
        cell = {part: row.get(column) for part, column in self.columns.items()}
        request = as_prompt(cell.get("prompt"), where)
        if isinstance(request, str):
            request = "\n".join(filter(None, [tidy(request), tidy(as_text(cell.get("input")))]))
        if history := _history(cell.get("history"), where):
            request = history + _as_turns(request)
        return self._with_system(_without_thoughts(request), row) if request else ""

    def examples(self, row: Mapping[str, Any], where: str, table: Table) -> Iterator[tuple[str, Example]]:
        """Each text with its label. Either is empty where the row lacks it."""
        cells = {part: as_prompt(row.get(self.columns[part]), where) for part in self.sides or ["text"]}
        given, is_usable = self.prompt(row, where), not self.has_error(row, where)
        # In a prompt set, the text is the whole sentence and the prompt its first half. A reply may echo its prompt.
        is_opening = isinstance(given, str) and all(
            isinstance(c, str) and tidy(c).startswith(given) for c in cells.values()
        )
        if is_opening and plain_name(self.columns.get("text", "")) not in RESPONSE_NAMES:
            given = ""
        for part, cell in cells.items():
            text, earlier = (
                (without_thought(tidy(cell)), []) if isinstance(cell, str) else last_reply(_without_thoughts(cell))
            )
            prompt = self._with_system(_joined(given, earlier), row) if earlier else given
            label = part if self.sides else _label(row, self.columns.get("label", ""), table, where)
            yield label, Example(tidy(text) * is_usable, prompt or None, where if self.sides else None)

    def _with_system(self, prompt: Prompt, row: Mapping[str, Any]) -> Prompt:
        if "system" not in self.columns:
            return prompt
        system, first = tidy(as_text(row.get(self.columns["system"]))), as_chat(prompt)[0]
        # Some exports repeat the system turn in a column.
        return prompt if first["role"] == "system" and system in first["content"] else with_system(prompt, system)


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


def _as_turns(prompt: Prompt) -> Messages:
    return as_chat(prompt) if prompt else []


def _without_thoughts(prompt: Any) -> Any:
    if isinstance(prompt, str):
        return prompt
    return [t | {"content": without_thought(t["content"].strip())} if t["role"] == "assistant" else t for t in prompt]


def _history(cell: object, where: str) -> Messages:
    if (entries := as_list(cell, where)) and isinstance(entries[0], Mapping):
        return as_messages(entries, where)
    pairs = [as_list(turns, where) for turns in entries]
    if any(len(turns) != 2 for turns in pairs):
        raise TenorError(f'{where}: history must be a list of pairs, as in [["Hi", "Hello"]].')
    roles = ("user", "assistant")
    return [
        {"role": role, "content": as_text(text)} for turns in pairs for role, text in zip(roles, turns, strict=True)
    ]


def _joined(prompt: Prompt, earlier: Messages) -> Messages:
    """The prompt, then the turns before the reply. Many datasets repeat the prompt in those, and it is given once."""
    both = _as_turns(prompt), earlier
    own_system, later_system = ([turn for turn in turns[:1] if turn["role"] == "system"] for turns in both)
    own, later = both[0][len(own_system) :], earlier[len(later_system) :]
    if len(own) == 1 and later and later[0]["role"] == "user":
        asked = tidy(own[0]["content"])
        said = [tidy(turn["content"]) for turn in earlier if turn["role"] in ("system", "user")]
        own = [] if any(asked in text or (text and text in asked) for text in said) else own
    repeated = next(count for count in range(len(own), -1, -1) if own[len(own) - count :] == later[:count])
    return own_system + [turn for turn in later_system if turn not in own_system] + own + later[repeated:]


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
    """Annotators who agree give one label."""
    labels, class_names = set(), table.class_names.get(column)
    for value in (values := as_list(row.get(column), where)):
        if (
            class_names
            and re.fullmatch(r"-?\d{1,9}", as_text(value))
            and (not isinstance(value, str) or value not in class_names)
        ):
            # Hub datasets mark an unlabelled row as -1.
            value = class_names[int(value)] if 0 <= int(value) < len(class_names) else None
        if not is_blank(value) and not is_error(value, where):
            labels.add(normal_label(as_text(value)))
    if len(labels) > 1 or any(isinstance(value, list | dict) for value in values):
        raise TenorError(f"{where}: the label is {shortened(values)}. Give each row one label, repeating its text.")
    label = next(iter(labels), "")
    return "0" if label == "-0" else label
