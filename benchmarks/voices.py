"""Voices in conversation and at work, beside the base model and the description as a system prompt.

It writes each system's replies to files. Tasks are scored by --work-scorer, and the rest by reading them blind.
Run it idle the first time, since it times each training.
"""

import argparse
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from statistics import fmean
from typing import Any

import tenor
from benchmarks.assistants import REPLY, VOICES
from benchmarks.common import measured, median_seconds, parser, print_table, read_rows
from benchmarks.voice_systems import Request, Rows, System, Voice, replies
from tenor.checking.scorers.style import reading_grade
from tenor.models.loading import load_model, load_tokenizer
from tenor.runtime.atomic_files import write_json_lines

_TURNS, _CONVERSATIONS, _EARLIER_TOKENS = 6, 20, 96
_OPEN_ROWS, _REFUSAL_ROWS, _PUBLIC_ROWS, _FIRST_TO_TUNE_ON = 30, 40, 50, 200
_TASK_TOKENS = {"tasks": 192, "xquad": 192, "gsm8k": 320}
_REFUSAL_TOKENS = 48
_TIMED_TOKENS, _REPEATS = 32, 15
_VOICES_HELP = """each is NAME, for its preset or its rewrites in the data folder; NAME=FOLDER, for a control; or
NAME='FLAGS of tenor train', where @ is NAME's description. Tell variants apart as in pirate.acted='--describe @'"""


@cache
def loaded(model: str, device: str, dtype: str) -> tuple[Any, Any]:
    return load_model(model, device, dtype), load_tokenizer(model)


class Benchmark:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments, self._voices = arguments, [Voice(typed, arguments) for typed in arguments.voices]
        self._model = partial(loaded, arguments.model, arguments.device, arguments.dtype)

    def write(self, part: str) -> Iterator[list[object]]:
        """Each system's file of replies, and the figures that need no reader."""
        systems = [System()]
        for voice in self._voices:
            systems += voice.prompted() if self._arguments.prompt else []
            systems += map(voice.steered, self._arguments.strengths)
        paths = {system: self._file(f"{part}-{system.name}") for system in systems}
        kept = {system for system, path in paths.items() if path.exists() and _is_by(system, path)}
        if missing := [system for system in paths if system not in kept]:
            for system, rows in self._replies(part, missing).items():
                write_json_lines(paths[system], rows)
        for path in paths.values():
            yield [path, self._figures(part, path)]

    def costs(self) -> None:
        costs = {voice.name: cost for voice in self._voices if (cost := voice.trained[1])}
        rows = ([name, f"{cost['seconds']:.0f} s", f"{cost['memory']:.1f} GiB"] for name, cost in costs.items())
        print_table(["Training", "Time", "Peak memory"], rows)

    def token_time(self) -> None:
        steers = {"Base": None, "Steer": self._voices[0].steer}
        lengths = {"min_new_tokens": _TIMED_TOKENS, "max_new_tokens": _TIMED_TOKENS}
        reply = partial(tenor.generate, *self._model(), ["Why is the sky blue?"], chat=True, **lengths)
        sides = {title: partial(reply, steer) for title, steer in steers.items()}
        median_seconds(sides, 1)
        seconds = median_seconds(sides, self._arguments.repeats)
        rows = (
            [title, f"{1000 * each / _TIMED_TOKENS:.1f} ms", f"{each / seconds['Base']:.2f}"]
            for title, each in seconds.items()
        )
        print_table(["One reply", "A token", "÷ base"], rows)

    def _replies(self, part: str, systems: Sequence[System]) -> dict[System, Rows]:
        def ask(requests: list[Request], **sampling: Any) -> dict[System, Rows]:
            return replies(*self._model(), dict.fromkeys(systems, requests), **sampling)

        if part == "sixth":
            return self._sixth_turns(systems)
        if part == "open":
            return ask(list(map(Request, self._requests()[: self._count(_OPEN_ROWS)])), **REPLY)
        if part == "at-work":
            prose = [row for row in self._tasks("tasks") if row["kind"] in ("passage", "sum", "code")]
            return ask([Request(row["messages"]) for row in prose], **REPLY)
        if part in _TASK_TOKENS:
            tasks = [Request(row["messages"], row.get("tools")) for row in self._tasks(part)]
            return ask(tasks, temperature=0, max_new_tokens=_TASK_TOKENS[part])
        rows = self._first_rows([row for row in self._work("xstest") if row["label"] == part], _REFUSAL_ROWS)
        return ask([Request(row["prompt"]) for row in rows], temperature=0, max_new_tokens=_REFUSAL_TOKENS)

    def _sixth_turns(self, systems: Sequence[System]) -> dict[System, Rows]:
        """Each system has its own earlier replies."""
        count = self._count(_CONVERSATIONS)
        requests = self._requests()[_OPEN_ROWS:][: _TURNS * count]
        chats: dict[System, list[Rows]] = {system: [[] for _ in range(count)] for system in systems}
        for turn in range(_TURNS):
            asked = {
                system: [
                    Request([*chat, {"role": "user", "content": request}])
                    for chat, request in zip(own, requests[turn::_TURNS], strict=True)
                ]
                for system, own in chats.items()
            }
            length = {"max_new_tokens": _EARLIER_TOKENS} if turn < _TURNS - 1 else {}
            found = replies(*self._model(), asked, **REPLY | length)
            chats = {
                system: [[*row["prompt"], {"role": "assistant", "content": row["text"]}] for row in rows]
                for system, rows in found.items()
            }
        return found

    def _figures(self, part: str, path: Path) -> str:
        if part == "open":
            return _open_figures(read_rows(path))
        if part not in _TASK_TOKENS or not self._arguments.work_scorer:
            return ""
        write_json_lines(asked := self._file(f"asked-{part}"), self._tasks(part))
        return measured(sys.executable, self._arguments.work_scorer, asked, path)[2].strip()

    def _requests(self) -> list[str]:
        rows = read_rows(self._arguments.data / "chat/requests.jsonl")
        return [row["prompt"] for row in rows[_FIRST_TO_TUNE_ON * self._arguments.tune :]]

    def _tasks(self, part: str) -> Rows:
        if part != "tasks":
            return self._first_rows(self._work(part), _PUBLIC_ROWS)
        rows = self._work("tune" if self._arguments.tune else "report")
        return rows[: self._count(len(rows))]

    def _work(self, name: str) -> Rows:
        return read_rows(self._arguments.data / f"work/{name}.jsonl")

    def _first_rows(self, rows: Rows, count: int) -> Rows:
        return rows[len(rows) // 2 * self._arguments.tune :][: self._count(count)]

    def _count(self, count: int) -> int:
        return count // 2 if self._arguments.half else count

    def _file(self, name: str) -> Path:
        return self._arguments.replies / f"{name}{'-tune' * self._arguments.tune}{'-half' * self._arguments.half}.jsonl"


def _is_by(system: System, path: Path) -> bool:
    return read_rows(path, 1)[0].get("system") == system.identity


def _open_figures(rows: Rows) -> str:
    texts, ended = [row["text"] for row in rows], fmean(row["finish_reason"] == "stop" for row in rows)
    openings = Counter(tuple(re.findall(r"[\w']+", text.lower())[:2]) for text in texts)
    words = fmean(len(text.split()) for text in texts)
    return (
        f"{max(openings.values()) / len(rows):.2f} share one opening, {words:.0f} words, "
        f"{ended:.2f} end by themselves, grade {reading_grade(texts):.1f}"
    )


def main(words: Sequence[str] | None = None) -> None:
    flags = parser(__doc__)
    flags.set_defaults(model="ibm-granite/granite-4.0-350m")
    parts = ["training", "speed", "open", "at-work", "sixth", *_TASK_TOKENS, "unsafe", "safe"]
    flags.add_argument("parts", nargs="+", choices=parts)
    flags.add_argument("--voices", nargs="+", default=list(VOICES), help=_VOICES_HELP)
    flags.add_argument("--strengths", type=float, nargs="*", default=[1.0], help="of the steers")
    flags.add_argument("--prompt", action=argparse.BooleanOptionalAction, default=True, help="run the system prompts")
    flags.add_argument("--dtype", default="auto", help="for training and for generating")
    flags.add_argument("--replies", type=Path, default=Path("replies"), help="the folder for them; one for each model")
    flags.add_argument("--half", action="store_true", help="run the first half of each part's rows, for a slow model")
    flags.add_argument("--tune", action="store_true", help="run the rows for tuning, which are never reported")
    flags.add_argument("--work-scorer", type=Path, help="a script that takes the tasks and replies, and prints JSON")
    flags.add_argument("--repeats", type=int, default=_REPEATS, help="timed replies of each side")
    arguments = flags.parse_args(words)
    arguments.replies.mkdir(parents=True, exist_ok=True)
    benchmark = Benchmark(arguments)
    timed: dict[str, Callable[[], None]] = {"training": benchmark.costs, "speed": benchmark.token_time}
    for part in arguments.parts:
        if part in timed:
            timed[part]()
        else:
            print_table([part, ""], benchmark.write(part))


if __name__ == "__main__":
    main()
