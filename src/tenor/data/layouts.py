"""The one place where a row becomes a prompt, a text and a label."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tenor.data.columns import RESPONSE_NAMES, Role, plain_name
from tenor.data.labels import normal_label
from tenor.data.samples import Messages, Prompt, as_chat, with_system
from tenor.data.table import Table, is_blank, is_error
from tenor.data.thoughts import without_thought
from tenor.data.values import as_list, as_messages, as_plain_text, as_prompt, as_text, is_json, tidy
from tenor.runtime.errors import TenorError, shortened, warn
from tenor.runtime.logging import logger

_THOUGHT, _LAST_TURN = "Left out a model's thought", "Left out the reply that ends the chat, as the row has its own,"
_JSON = "A cell is JSON, and is read as text with its braces and keys,"
_NO_CHAT = "Left out a conversation that cannot be read"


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
    # The rows in which each thing happened that the user is told of, once `rows` has ended.
    _notes: dict[str, dict[str, None]] = field(default_factory=dict, compare=False, repr=False)

    def __str__(self) -> str:
        return ", ".join(f"{part} from {column!r}" for part, column in self.columns.items())

    def rows(self, table: Table, roles: Sequence[Role]) -> Iterator[tuple[str, Mapping[str, Any]]]:
        """Each row after its place. Refuses a column that appears twice, or that continues under another name."""
        used, chosen = set(self.columns.values()), {role.given for role in roles}
        for column in used:
            duplicates = [each for each in table.columns if plain_name(each) == plain_name(column)]
            if duplicates.count(column) > 1 or (len(duplicates) > 1 and column not in chosen):
                raise TenorError(f"{table.source} has more than one column called {column!r}. Rename one.")
        used -= {self.columns.get("messages")} - {self.columns.get(side) for side in self.sides}
        # Two names for one role that no row fills together come from files that were joined.
        alternatives = {
            (role, self.columns[role.name], column): ""
            for role in roles
            for column in table.columns
            if role.name in self.columns and role.given is None and role.matches(column) and column not in used
        }
        for place, row in table.rows:
            for role, own, other in list(alternatives):
                if is_blank(row.get(other)):
                    continue
                if is_blank(row.get(own)):
                    alternatives[role, own, other] = alternatives[role, own, other] or place
                else:
                    del alternatives[role, own, other]
            yield f"{table.source}, {place}", row
        for (role, own, other), place in alternatives.items():
            if place:
                raise TenorError(
                    f"{table.source}, {place}: the row has {other!r} where others have {own!r}. If both are the "
                    f"{role.name}, give them one name. If not: {role.advice()}"
                )
        for note, places in self._notes.items():
            log = warn if note == _JSON else logger.info
            log(f"{note} in {len(places):,} of the rows (first: {next(iter(places))}).")

    def has_error(self, row: Mapping[str, Any], where: str) -> bool:
        return any(is_error(row.get(column), where) for part, column in self.columns.items() if part != "label")

    def prompt(self, row: Mapping[str, Any], where: str) -> Prompt:
        cell = {part: row.get(column) for part, column in self.columns.items()}
        request = as_prompt(cell.get("prompt"), where)
        if is_json(request):
            self._note(_JSON, where)
        if isinstance(request, str):
            given = cell.get("input")
            given = as_text(given) if isinstance(given, str) else as_plain_text(given, f"{where}, input")
            request = "\n".join(filter(None, [tidy(request), tidy(given)]))
        if not isinstance(chat := self._chat(cell.get("messages"), where), str):
            request = self._continued(chat, request, where)
        elif self._has_replies and not request:
            request = tidy(chat)
        if history := _history(cell.get("history"), where):
            request = history + _as_turns(request)
        return self._with_system(self._without_thoughts(request, where), row, where) if request else ""

    def reply(self, cell: object, where: str, is_reply: bool = True) -> tuple[str, Messages]:
        """A cell's text, or the last reply in its chat and the turns before that."""
        if not isinstance(value := as_prompt(cell, where), str):
            text, earlier = _last_reply(self._without_thoughts(value, where))
            return tidy(text), earlier
        if is_json(value):
            self._note(_JSON, where)
        return tidy(self._without_thought(tidy(value), where, is_reply)), []

    def examples(self, row: Mapping[str, Any], where: str, table: Table) -> Iterator[tuple[str, Example]]:
        """Each text with its label, as the row spells it. Either is empty where the row lacks it."""
        given, is_usable = self.prompt(row, where), not self.has_error(row, where)
        is_reply = bool(given) or (self._has_replies and "positive" not in self.sides)
        cells = {part: self.reply(row.get(self.columns[part]), where, is_reply) for part in self.sides or ["text"]}
        # In a prompt set, the text is the whole sentence and the prompt its first half. A reply may echo its prompt.
        if isinstance(given, str):
            holds_prompt = all(not earlier and text.startswith(given) for text, earlier in cells.values())
        else:
            # Beside a chat, a column of texts may be that chat in a template.
            holds_prompt = "messages" in self.columns and not self.sides and given[-1]["content"] in cells["text"][0]
        if holds_prompt and plain_name(self.columns.get("text", "")) not in RESPONSE_NAMES:
            given = ""
        for part, (text, earlier) in cells.items():
            prompt = self._with_system(_joined(given, earlier), row, where) if earlier else given
            label = part if self.sides else _label(row, self.columns.get("label", ""), table, where)
            yield label, Example(text * is_usable, prompt or None, where if self.sides else None)

    @property
    def _has_replies(self) -> bool:
        return "text" not in self.columns or plain_name(self.columns["text"]) in RESPONSE_NAMES

    def _note(self, note: str, where: str) -> None:
        self._notes.setdefault(note, {})[where] = None

    def _chat(self, cell: object, where: str) -> Prompt:
        try:
            return as_prompt(cell, where)
        except TenorError:
            # A reply makes no sense without its chat, but any other text does.
            if self._has_replies:
                raise
        self._note(_NO_CHAT, where)
        return ""

    def _continued(self, chat: Messages, request: Prompt, where: str) -> Messages:
        """The chat that a reply in another column answers. A request that it does not hold comes after it."""
        asked = [tidy(turn["content"]) for turn in chat if turn["role"] == "user"]
        if request and tidy(as_chat(request)[-1]["content"]) not in asked:
            return chat + as_chat(request)
        end = max((index + 1 for index, turn in enumerate(chat) if turn["role"] != "assistant"), default=0)
        if end < len(chat) and self.columns["messages"] != self.columns.get("chosen"):
            self._note(_LAST_TURN, where)
        return chat[:end]

    def _without_thought(self, text: str, where: str, is_reply: bool = True) -> str:
        if (reply := without_thought(text, is_reply)) != text:
            self._note(_THOUGHT, where)
        return reply

    def _without_thoughts(self, prompt: Any, where: str) -> Any:
        if isinstance(prompt, str):
            return prompt
        return [
            turn | {"content": self._without_thought(turn["content"].strip(), where)}
            if turn["role"] == "assistant"
            else turn
            for turn in prompt
        ]

    def _with_system(self, prompt: Prompt, row: Mapping[str, Any], where: str) -> Prompt:
        if "system" not in self.columns:
            return prompt
        system, first = tidy(as_plain_text(row.get(self.columns["system"]), f"{where}, system")), as_chat(prompt)[0]
        if is_json(system):
            self._note(_JSON, where)
        # Some exports repeat the system turn in a column.
        return prompt if first["role"] == "system" and system in first["content"] else with_system(prompt, system)


def _last_reply(messages: Messages) -> tuple[str, Messages]:
    """The assistant's last turn that has text to learn, and the turns before it."""
    for index, message in reversed(list(enumerate(messages))):
        if message["role"] == "assistant" and message["content"] and message.get("weight") != 0:
            return message["content"], messages[:index]
    return "", []


def _as_turns(prompt: Prompt) -> Messages:
    return as_chat(prompt) if prompt else []


def _history(cell: object, where: str) -> Messages:
    if (entries := as_list(cell, where)) and isinstance(entries[0], Mapping):
        return as_messages(entries, where)
    pairs = [as_list(turns, where) for turns in entries]
    if any(len(turns) != 2 for turns in pairs):
        raise TenorError(f'{where}: history must be a list of pairs, as in [["Hi", "Hello"]].')
    roles = ("user", "assistant")
    return [
        {"role": role, "content": as_text(text) if isinstance(text, str) else as_plain_text(text, where)}
        for turns in pairs
        for role, text in zip(roles, turns, strict=True)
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


def _label(row: Mapping[str, Any], column: str, table: Table, where: str) -> str:
    """Annotators who agree give one label."""
    labels, class_names = {}, table.class_names.get(column)
    for value in (values := as_list(row.get(column), where)):
        if (
            class_names
            and re.fullmatch(r"-?\d{1,9}", as_text(value))
            and (not isinstance(value, str) or value not in class_names)
        ):
            # Hub datasets mark an unlabelled row as -1.
            value = class_names[int(value)] if 0 <= int(value) < len(class_names) else None
        if not is_blank(value) and not is_error(value, where):
            labels[normal_label(as_text(value))] = as_text(value).strip()
    if len(labels) > 1 or any(isinstance(value, list | dict) for value in values):
        raise TenorError(f"{where}: the label is {shortened(values)}. Give each row one label, repeating its text.")
    return next(iter(labels.values()), "")
