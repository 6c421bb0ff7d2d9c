"""Progress on standard error: a bar on a terminal, and occasional lines in a log."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rich.console import Console
from rich.progress import BarColumn, Progress, Task, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.text import Text

from tenor.runtime.logging import logger, printable

Advance = Callable[[float], None]

_SECONDS_TO_FIRST_LINE, _SECONDS_BETWEEN_LINES = 3, 15
# Rich needs two steps within this time for an estimate, and one step on a CPU can outlast its default of 30 s.
_SECONDS_FOR_ESTIMATE = 300
# The first steps may be unlike the rest, as when a long prompt is read, and would promise hours.
_PERCENT_FOR_ESTIMATE = 3
_IN_PROGRESS = ContextVar("in_progress", default=False)


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


@contextmanager
def progress(description: str, total: float) -> Iterator[Advance]:
    """Show the share done and the time left. Work inside other work shows none of its own."""
    if not logger.isEnabledFor(logging.INFO) or _IN_PROGRESS.get():
        yield lambda amount: None
        return
    outside = _IN_PROGRESS.set(True)
    try:
        with _shown_progress(description, total) as advance:
            yield advance
    finally:
        _IN_PROGRESS.reset(outside)


def _seconds_left(task: Task) -> float | None:
    return task.time_remaining if task.percentage >= _PERCENT_FOR_ESTIMATE else None


class _TimeLeftColumn(TimeRemainingColumn):
    def render(self, task: Task) -> Text:
        return super().render(task) if _seconds_left(task) else Text()


@contextmanager
def _shown_progress(description: str, total: float) -> Iterator[Advance]:
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        _TimeLeftColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        speed_estimate_period=_SECONDS_FOR_ESTIMATE,
        get_time=time.monotonic,
    )
    task_id = bar.add_task(printable(description), total=total)
    if bar.console.is_terminal:
        with bar:
            yield lambda amount: bar.advance(task_id, amount)
        return

    # In a log the bar is never drawn, and only keeps the count and the estimate.
    task, next_line = bar.tasks[0], time.monotonic() + _SECONDS_TO_FIRST_LINE

    def advance(amount: float) -> None:
        nonlocal next_line
        bar.advance(task_id, amount)
        if (now := time.monotonic()) >= next_line and not task.finished:
            next_line = now + _SECONDS_BETWEEN_LINES
            left = f", about {duration(seconds)} left" if (seconds := _seconds_left(task)) else ""
            logger.info(f"{description}: {task.completed / total:.0%}{left}")

    yield advance
