"""Progress on standard error: a bar on a terminal, and occasional lines in a log."""

import logging
import time
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from tenor.runtime.logging import logger, printable

Advance = Callable[[float], None]

_SECONDS_TO_FIRST_LINE, _SECONDS_BETWEEN_LINES = 3, 15
# The time left is shown once this share is done, and the two halves of the work so far went at nearly one pace.
_SHARE_FOR_ESTIMATE, _MAX_PACE_RATIO = 0.1, 1.5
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
    left, pace = TextColumn("{task.fields[left]}"), _Pace(total)
    with Progress(*columns, left, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(printable(description), total=total, left="")

        def advance(amount: float) -> None:
            pace.advance(amount)
            bar.update(task, advance=amount, left=pace.time_left())

        yield advance


def _progress_lines(description: str, total: float) -> Advance:
    pace, next_line = _Pace(total), time.monotonic() + _SECONDS_TO_FIRST_LINE

    def advance(amount: float) -> None:
        nonlocal next_line
        pace.advance(amount)
        if (now := time.monotonic()) >= next_line and pace.done < total:
            next_line = now + _SECONDS_BETWEEN_LINES
            logger.info(", ".join(filter(None, [f"{description}: {pace.done / total:.0%}", pace.time_left()])))

    return advance


class _Pace:
    """Early work is a poor guide to the rest: it includes set-up, and batches go from the shortest to the longest."""

    def __init__(self, total: float) -> None:
        self._total, self.done = total, 0.0
        # The work done and the time, at most once for each thousandth of the work.
        self._marks = [(0.0, time.monotonic())]

    def advance(self, amount: float) -> None:
        self.done += amount
        if self.done - self._marks[-1][0] > self._total / 1000:
            self._marks.append((self.done, time.monotonic()))

    def time_left(self) -> str:
        """In words, or nothing while it cannot be trusted."""
        (_, started), (done, now) = self._marks[0], self._marks[-1]
        half_done, half_time = self._marks[bisect_right(self._marks, done / 2, key=lambda mark: mark[0]) - 1]
        if not _SHARE_FOR_ESTIMATE * self._total <= done < self._total or not half_done:
            return ""
        earlier, later = (half_time - started) / half_done, (now - half_time) / (done - half_done)
        if max(earlier, later) > _MAX_PACE_RATIO * min(earlier, later):
            return ""
        return f"about {duration(later * (self._total - done))} left"
