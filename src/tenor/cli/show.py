"""Results on standard output. Users' text is never read as markup or as terminal commands."""

import json
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tenor.data.samples import Prompt, Sample
from tenor.runtime.logging import printable

if TYPE_CHECKING:
    from tenor.chat.reply import ReplyParts

_WIDTH_IN_A_FILE = 120
_THOUGHT_OPENS, _THOUGHT_ENDS = "(Thought: ", ")\n"


def show_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def show_table(headings: Sequence[str], rows: Iterable[Sequence[str | Text]], *, side_by_side: bool = False) -> None:
    table = Table(
        box=box.SQUARE if side_by_side else box.SIMPLE_HEAD,
        show_header=any(headings),
        show_lines=side_by_side,
        show_edge=side_by_side,
        expand=side_by_side,
    )
    for heading in headings:
        table.add_column(Text(printable(heading)), overflow="fold", ratio=1 if side_by_side else None)
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else Text(printable(cell)) for cell in row))
    console = Console()
    if not console.is_terminal:
        console.width = _WIDTH_IN_A_FILE
    console.print(table)


def show_samples(samples: Sequence[Sample], chat: bool) -> None:
    texts = (printable(_lead(sample, chat) + sample.text) for sample in samples)
    print("\n\n".join(texts))


class StreamedSample:
    """Shows what `show_samples` would, a piece at a time."""

    def __init__(self, prompt: Prompt, chat: bool) -> None:
        self._unshown, self._is_thinking = _shown_prompt(prompt, chat), False

    def show(self, parts: "ReplyParts", is_last: bool) -> None:
        text, self._unshown = self._unshown, ""
        if parts.reasoning:
            text += _THOUGHT_OPENS * (not self._is_thinking) + parts.reasoning
            self._is_thinking = True
        if self._is_thinking and (parts.text or is_last):
            text += _THOUGHT_ENDS
            self._is_thinking = False
        print(printable(text + parts.text), end="\n" * is_last, flush=True)


def show_side_by_side(columns: Sequence[Sequence[Sample]], chat: bool, prompted: Sequence[Sample] = ()) -> None:
    """One column for each steer, whose samples continue the same prompts. Any `prompted` ones come second."""

    def cell(sample: Sample) -> Text:
        return Text.assemble((printable(_lead(sample, chat)), "dim"), printable(sample.text.rstrip()))

    titles, columns = [_steer_title(column[0].steer) for column in columns], list(columns)
    if prompted:
        titles.insert(1, "Description as a system prompt")
        columns.insert(1, prompted)
    rows = ([cell(sample) for sample in row] for row in zip(*columns, strict=True))
    show_table(titles, rows, side_by_side=True)


def _steer_title(strengths: dict[str, float]) -> str:
    parts = [
        f"{'toward' if strength > 0 else 'away from'} {label}" + f" ×{abs(strength):g}" * (abs(strength) != 1)
        for label, strength in strengths.items()
    ]
    return "Steered " + ", ".join(parts) if parts else "Base model"


def _lead(sample: Sample, chat: bool) -> str:
    """What comes before the answer: the prompt, and any thought."""
    thought = _THOUGHT_OPENS + sample.reasoning + _THOUGHT_ENDS if sample.reasoning else ""
    return _shown_prompt(sample.prompt, chat) + thought


def _shown_prompt(prompt: Prompt, chat: bool) -> str:
    if isinstance(prompt, str):
        return f"> {prompt}\n" if chat else prompt
    return f"> {prompt[-1]['content']}\n"
