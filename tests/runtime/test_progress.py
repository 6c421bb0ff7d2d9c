import re
from itertools import pairwise
from types import SimpleNamespace

import pytest

from tenor.runtime import progress


@pytest.mark.parametrize(
    ("marks", "lines"),
    [
        ([(1, 1), (4, 4), (10, 10), (25, 25), (99, 100)], ["4%, about 1 min 36 s left", "25%, about 1 min 15 s left"]),
        # Set-up makes the first step slow, and an estimate that counted it would say hours.
        ([(20, 0.25), (40, 10.25)], ["0%", "10%, about 3 min 0 s left"]),
        ([(20, 0.25), (40, 1)], ["0%", "1%"]),
        ([(60, 25), (120, 50)], ["25%", "50%, about 2 min 0 s left"]),
    ],
)
def test_a_log_gets_occasional_lines_with_the_time_left(capsys, monkeypatch, marks, lines):
    now = [0]
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: now[0]))
    with progress.progress("Working", 100) as advance:
        for (_, before), (seconds, done) in pairwise([(0, 0), *marks]):
            now[0] = seconds
            advance(done - before)
    assert capsys.readouterr().err.splitlines() == [f"Working: {line}" for line in lines]


def test_a_terminal_gets_one_bar_whose_description_stays_text(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    with progress.progress("[red]Outer", 4) as advance, progress.progress("Inner", 4):
        advance(1)
    shown = capsys.readouterr().err
    assert "[red]Outer" in shown and "25%" in shown and "Inner" not in shown


@pytest.mark.parametrize(("done", "has_estimate"), [(2, False), (10, True)])
def test_a_terminal_gets_no_estimate_from_the_first_steps(capsys, monkeypatch, done, has_estimate):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    now = [0]
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: now[0]))
    with progress.progress("Working", 100) as advance:
        for _ in range(2):
            now[0] += 20
            advance(done / 2)
    assert bool(re.search(r"\d:\d\d:\d\d", capsys.readouterr().err)) == has_estimate
