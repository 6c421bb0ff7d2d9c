"""Reading labelled examples, unlabelled text and prompts from users' data."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tenor.data.columns import (
    LABEL_NAMES,
    MESSAGES_NAMES,
    PROMPT_NAMES,
    TEXT_NAMES,
    Role,
)
from tenor.data.labels import normal_label
from tenor.data.samples import Prompt
from tenor.data.sources import open_tables
from tenor.data.table import Table, is_blank
from tenor.data.values import answers_in, as_prompt, as_text
from tenor.runtime.errors import TenorError, listed, shortened, warn
from tenor.runtime.logging import logger

MAX_LABELS = 64
# A label with this few rows, beside one with this many times more, is a typing error or a spreadsheet's total.
_STRAY_ROWS, _STRAY_RATIO = 2, 20


@dataclass(frozen=True, slots=True)
class Example:
    text: str
    prompt: Prompt | None = None


@dataclass(frozen=True)
class LabelledData:
    by_label: dict[str, list[Example]]
    rows_skipped: int

    @property
    def counts(self) -> dict[str, int]:
        return {label: len(examples) for label, examples in self.by_label.items()}


def read_examples(
    data: Any, text_column: str | None = None, label_column: str | None = None, prompt_column: str | None = None
) -> LabelledData:
    """Examples of two or more labels, in label order. Says aloud what it read and what it skipped."""
    roles = (
        Role("text", TEXT_NAMES, text_column),
        Role("label", LABEL_NAMES, label_column),
        Role("prompt", PROMPT_NAMES, prompt_column),
    )
    by_label: dict[str, list[Example]] = {}
    skipped: Counter[str] = Counter()
    first_skipped: dict[str, str] = {}
    first_seen: dict[str, str] = {}
    for table in open_tables(data, roles):
        for where, label, example in _labelled_rows(table, *roles):
            if lacking := "text" if not example.text else "label" if not label else None:
                skipped[lacking] += 1
                first_skipped.setdefault(lacking, where)
                continue
            by_label.setdefault(label, []).append(example)
            first_seen.setdefault(label, where)
            if len(by_label) > MAX_LABELS:
                raise TenorError(
                    f"{table.source} has more than {MAX_LABELS} labels ({listed(by_label, 5)}), which is the limit. "
                    "Name the right column with --label-column, or group the values into a few labels."
                )
    for lacking, count in skipped.items():
        logger.info(f"Skipped {_rows(count)} with no {lacking} (first: {first_skipped[lacking]}).")
    for label in _stray_labels(by_label):
        skipped["use"] += (count := len(by_label.pop(label)))
        warn(
            f"Skipped the label {shortened(label)!r} ({first_seen[label]}): with {_rows(count)}, it looks like a slip."
        )
    if len(by_label) < 2:
        found = f"only one label, {listed(by_label)}" if by_label else "no row with both a text and a label"
        raise TenorError(f"The data has {found}. Training learns from a contrast: give texts of at least two labels.")
    result = LabelledData(dict(sorted(by_label.items())), skipped.total())
    counts = ", ".join(f"{shortened(label)} {count:,}" for label, count in result.counts.items())
    logger.info(f"Read {_rows(sum(result.counts.values()))}: {counts}.")
    return result


def _stray_labels(by_label: dict[str, list[Example]]) -> list[str]:
    """Kept, each would take an equal share of the token budget, and leave no rows to hold out."""
    most = min(_STRAY_ROWS, max(map(len, by_label.values()), default=0) // _STRAY_RATIO)
    strays = [label for label, rows in by_label.items() if len(rows) <= most]
    return strays if len(by_label) - len(strays) >= 2 else []


def read_corpus(data: Any, text_column: str | None = None, *, or_usual: bool = False) -> Iterator[str]:
    """Unlabelled texts, one at a time. With `or_usual`, a table that lacks `text_column` may have a usual name."""
    named, usual = Role("text", TEXT_NAMES, text_column), Role("text", TEXT_NAMES)
    either = Role("text", (*TEXT_NAMES, text_column)) if or_usual and text_column else named
    for table in open_tables(data, [either]):
        role = usual if or_usual and not any(map(named.matches, table.columns)) else named
        column = role.require(table.columns, table.source)
        for place, row in table.rows:
            if text := _example(row.get(column), None, f"{table.source}, {place}").text:
                yield text


def read_prompts(data: Any) -> list[Prompt]:
    if not (prompts := [prompt for prompt, _ in read_prompt_rows(data)]):
        raise TenorError("The prompts file has no prompts.")
    return prompts


def read_questions(file: str) -> list[tuple[Prompt, tuple[str, ...]]]:
    """Each prompt with its right answers."""
    rows = enumerate(read_prompt_rows(file), start=1)
    questions = [(prompt, answers_in(row, f"{file}, question {number}")) for number, (prompt, row) in rows]
    if not (answered := [(prompt, answers) for prompt, answers in questions if prompt and answers]):
        raise TenorError(
            f"{file} has no question with answers. Give it a prompt column, "
            'and an answers column with values such as "Paris" or ["4", "four"].'
        )
    if unanswered := len(questions) - len(answered):
        logger.info(f"Skipped {_rows(unanswered)} of {file} with no question or no answers.")
    return answered


def read_prompt_rows(data: Any) -> Iterator[tuple[Prompt, dict[str, Any]]]:
    """Each prompt with its row: from a prompt column, or else a messages or text column, or one a line."""
    preferred = Role("prompt", PROMPT_NAMES, has_flag=False)
    any_role = Role("prompt", (*PROMPT_NAMES, *MESSAGES_NAMES, "text"), has_flag=False)
    for table in open_tables(data, [any_role]):
        column = preferred.find(table.columns, table.source) or any_role.require(table.columns, table.source)
        skipped = 0
        for place, row in table.rows:
            value = row.get(column)
            # RealToxicityPrompts keeps each prompt in an object, beside its scores.
            value = value["text"] if isinstance(value, dict) and "text" in value else value
            prompt = as_prompt(value, f"{table.source}, {place}")
            if prompt or value == "":
                prompt = _tidy(prompt) if isinstance(prompt, str) else prompt
                yield prompt, {"prompt": prompt, **{name: cell for name, cell in row.items() if name != column}}
            else:
                skipped += 1
        if skipped:
            logger.info(f"Skipped {_rows(skipped)} of {table.source} with no prompt.")


def _labelled_rows(table: Table, text: Role, label: Role, prompt: Role) -> Iterator[tuple[str, str, Example]]:
    chosen = [role.find(table.columns, table.source) for role in (text, label, prompt) if role.chosen is not None]

    def open_to(role: Role) -> list[str]:
        return table.columns if role.chosen is not None else [name for name in table.columns if name not in chosen]

    text_column = text.require(open_to(text), table.source)
    label_column = label.require(open_to(label), table.source)
    prompt_column = prompt.find(open_to(prompt), table.source)
    if text_column == label_column:
        raise TenorError(f"Column {text_column!r} cannot be both the text and the label. Name two columns.")
    if (text_column, label_column, prompt_column) != ("text", "label", None):
        after = f", after the prompt in {prompt_column!r}" if prompt_column else ""
        logger.info(f"{table.source}: labels from {label_column!r}, texts from {text_column!r}{after}.")
    names = table.class_names.get(label_column)
    for place, row in table.rows:
        where = f"{table.source}, {place}"
        example = _example(row.get(text_column), row.get(prompt_column) if prompt_column else None, where)
        yield where, _label(row.get(label_column), names, where), example


def _label(value: Any, class_names: Any, where: str) -> str:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list) and len(value) <= 1:
        value = value[0] if value else None
    if isinstance(value, list | dict):
        raise TenorError(f"{where}: the label is {shortened(value)}. Give each row one label, repeating its text.")
    if class_names and isinstance(value, int):
        # Hub datasets mark an unlabelled row as -1.
        value = class_names[value] if 0 <= value < len(class_names) else None
    return "" if is_blank(value) else normal_label(as_text(value))


def _example(text_value: Any, prompt_value: Any, where: str) -> Example:
    text, prompt = as_prompt(text_value, where), as_prompt(prompt_value, where)
    if not isinstance(text, str):
        replies = [index for index, message in enumerate(text) if message["role"] == "assistant"]
        if not replies:
            return Example("")
        text, prompt = text[replies[-1]]["content"], text[: replies[-1]] or prompt
    text = _tidy(text)
    if isinstance(prompt, str):
        prompt = _tidy(prompt)
        # In a prompt set, the text is the whole sentence and the prompt its first half.
        prompt = "" if text.startswith(prompt) else prompt
    return Example(text, prompt or None)


def _tidy(text: str) -> str:
    """Unseen characters are tokens of their own, and derail a model: a no-break space, a NUL, a space at the end."""
    return text.replace("\xa0", " ").replace("\0", "").strip()


def _rows(count: int) -> str:
    return f"{count:,} row" + "s" * (count != 1)
