"""Numbered lines that outlive a kill: each is there whole, once, or not at all."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from tenor.runtime.errors import TenorError


class Journal:
    """One process at a time may have it open."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        database.execute("CREATE TABLE IF NOT EXISTS lines (number INTEGER PRIMARY KEY, line TEXT)")

    def add(self, lines: Iterable[tuple[int, str]]) -> None:
        with self._database:
            self._database.executemany("INSERT OR IGNORE INTO lines VALUES (?, ?)", lines)

    def absorb(self, path: Path) -> None:
        """Move another journal's lines into this one."""
        with open_journal(path) as other:
            self.add(other.lines())
        path.unlink()

    def numbers(self) -> Iterator[int]:
        return (number for (number,) in self._database.execute("SELECT number FROM lines"))

    def lines(self) -> Iterator[tuple[int, str]]:
        return self._database.execute("SELECT number, line FROM lines ORDER BY number")


@contextmanager
def open_journal(path: Path) -> Iterator[Journal]:
    try:
        with closing(sqlite3.connect(path)) as database:
            yield Journal(database)
    except sqlite3.OperationalError as error:
        raise TenorError(f"Cannot write {path} ({error}). Make room, and run the same command to carry on.") from error
    except sqlite3.DatabaseError as error:
        raise TenorError(f"{path} is damaged ({error}). Delete it, and run the command again.") from error
