"""Progress on standard error: a bar on a terminal, and occasional lines in a log."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from tenor.runtime.logging import logger, printable

Advance = Callable[[float], None]

_SECONDS_BETWEEN_LINES = 15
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


@contextmanager
def _shown_progress(description: str, total: float) -> Iterator[Advance]:
    console = Console(stderr=True)
    if not console.is_terminal:
        yield _progress_lines(description, total)
        return
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    with Progress(
        *columns, TimeRemainingColumn(), "left", console=console, transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task(printable(description), total=total)
        yield lambda amount: bar.advance(task, amount)


def _progress_lines(description: str, total: float) -> Advance:
    started = last_line = time.monotonic()
    done = 0.0

    def advance(amount: float) -> None:
        nonlocal done, last_line
        done += amount
        now = time.monotonic()
        if now - last_line >= _SECONDS_BETWEEN_LINES and 0 < done < total:
            last_line = now
            seconds_left = (now - started) * (total / done - 1)
            logger.info(f"{description}: {done / total:.0%}, about {duration(seconds_left)} left")

    return advance
