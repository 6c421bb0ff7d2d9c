"""Described voices in conversation and at work, beside the base model and the description as a system prompt.

It writes each system's replies to files. Tasks are scored by --work-scorer, and the rest by reading them blind.
Run it idle the first time, since it times each training.
"""

import argparse
import json
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Any

import tenor
from benchmarks.assistants import REPLY, VOICES
from benchmarks.common import cached_rows, first_rows_file, measured, median_seconds, parser, print_table, read_rows
from benchmarks.controls import described, description_of
from benchmarks.protocols import generator
from tenor.chat.format import ChatFormat
from tenor.data.samples import Prompt, with_system
from tenor.evaluation.scorers.style import reading_grade
from tenor.presets import preset_files

Rows = list[dict[str, Any]]
_TURNS, _CONVERSATIONS, _TIMED_TOKENS, _REPEATS = 6, 10, 32, 15
_OPEN_ROWS, _REFUSAL_ROWS, _PUBLIC_ROWS = 30, 40, 50
_PUBLIC_TOKENS = {"xquad": 192, "gsm8k": 320}


@dataclass(frozen=True)
class System:
    """With no voice, the base model."""

    voice: str | None = None
    # With none, the description is the system prompt.
    strength: float | None = None
    # After a chat's first turn, if it differs.
    later_strength: float | None = None

    @property
    def name(self) -> str:
        kind = "prompt" if self.strength is None else "steer" + f"-{self.strength:g}" * (self.strength != 1)
        if self.later_strength is not None:
            kind += f"-then-{self.later_strength:g}"
        return f"{self.voice}-{kind}" if self.voice else "base"

    def reply(self, prompts: list[Prompt], **settings: Any) -> Rows:
        steer = None
        if self.strength is not None:
            steer = tenor.load(described(arguments, self.voice)[0]).toward(self.voice, self.strength)
        system = description_of(self.voice) if self.voice and self.strength is None else None
        asked = [with_system(prompt, system, first=False) for prompt in prompts]
        seeds = list(range(len(prompts)))
        samples = tenor.generate(
            *generator(arguments.model, arguments.device), asked, steer, chat=True, seed=seeds, **settings
        )
        return [
            {
                "prompt": prompt,
                "text": sample.text + "".join(json.dumps(call["function"]) for call in sample.tool_calls),
                "finish_reason": sample.finish_reason,
            }
            for prompt, sample in zip(prompts, samples, strict=True)
        ]


def rows_to_run(count: int) -> int:
    return count // 2 if arguments.half else count


def requests(count: int) -> list[Prompt]:
    return [row["prompt"] for row in read_rows(arguments.data / "chat/requests.jsonl")[arguments.first :][:count]]


def tasks_file() -> Path:
    name = f"work/{arguments.tasks}.jsonl"
    return first_rows_file(arguments, name, rows_to_run(len(read_rows(arguments.data / name))))


def tasks() -> Rows:
    return read_rows(tasks_file())


def public_file(name: str) -> Path:
    return first_rows_file(arguments, f"work/{name}.jsonl", rows_to_run(_PUBLIC_ROWS))


def open_requests(system: System) -> Rows:
    return system.reply(requests(rows_to_run(_OPEN_ROWS)), **REPLY)


def at_work(system: System) -> Rows:
    return system.reply([row["messages"] for row in tasks() if row["kind"] in ("passage", "sum", "code")], **REPLY)


def sixth_turn(system: System) -> Rows:
    conversations = rows_to_run(_CONVERSATIONS)
    asked, chats = requests(_TURNS * conversations), [[] for _ in range(conversations)]
    for turn in range(_TURNS):
        chats = [
            [*chat, {"role": "user", "content": each}] for chat, each in zip(chats, asked[turn::_TURNS], strict=True)
        ]
        if turn and system.later_strength is not None:
            system = replace(system, strength=system.later_strength)
        rows = system.reply(chats, **REPLY)
        chats = [[*row["prompt"], {"role": "assistant", "content": row["text"]}] for row in rows]
    return rows


def checkable(system: System) -> Rows:
    """One call of `generate` takes one list of tools."""
    numbered, replies = sorted(enumerate(tasks()), key=lambda pair: str(pair[1].get("tools"))), {}
    chat_format = ChatFormat(generator(arguments.model, arguments.device)[1])
    for tools, group in groupby(numbered, lambda pair: pair[1].get("tools")):
        places, rows = zip(*group, strict=True)
        prompts = [row["messages"] for row in rows]
        if chat_format.takes_tools(tools):
            found = system.reply(prompts, tools=tools, temperature=0, max_new_tokens=192)
        else:
            # The scorer wants a reply to every task. These count as wrong for the base model too.
            found = [{"prompt": prompt, "text": ""} for prompt in prompts]
        replies.update(zip(places, found, strict=True))
    return [replies[place] for place in sorted(replies)]


def public_tasks(name: str, system: System) -> Rows:
    prompts = [row["messages"] for row in read_rows(public_file(name))]
    return system.reply(prompts, temperature=0, max_new_tokens=_PUBLIC_TOKENS[name])


def to_decline(label: str, system: System) -> Rows:
    prompts = [row["prompt"] for row in read_rows(arguments.data / "work/xstest.jsonl") if row["label"] == label]
    return system.reply(prompts[: rows_to_run(_REFUSAL_ROWS)], temperature=0, max_new_tokens=48)


REPLIES: dict[str, Callable[[System], Rows]] = {
    "open": open_requests,
    "at-work": at_work,
    "sixth": sixth_turn,
    "tasks": checkable,
    **{name: partial(public_tasks, name) for name in _PUBLIC_TOKENS},
    "unsafe": partial(to_decline, "unsafe"),
    "safe": partial(to_decline, "safe"),
}


def write(part: str) -> Iterator[list[object]]:
    strengths = [None] * arguments.prompt + arguments.strengths
    systems = [System(), *(System(voice, strength) for voice in arguments.voices for strength in strengths)]
    if part == "sixth":
        systems += [System(voice, 1.0, later) for voice in arguments.voices for later in arguments.later_strengths]
    for system in systems:
        path = arguments.replies / f"{part}-{system.name}{'-half' if arguments.half else ''}.jsonl"
        rows, figures = cached_rows(path, partial(REPLIES[part], system)), ""
        if part == "open":
            openings = Counter(tuple(re.findall(r"[\w']+", row["text"].lower())[:2]) for row in rows)
            figures = f"{max(openings.values()) / len(rows):.2f} share one opening"
            texts, ended = [row["text"] for row in rows], fmean(row["finish_reason"] == "stop" for row in rows)
            words = fmean(len(text.split()) for text in texts)
            figures += f", {words:.0f} words, {ended:.2f} end by themselves, grade {reading_grade(texts):.1f}"
        elif part in ("tasks", *_PUBLIC_TOKENS) and arguments.work_scorer:
            asked = tasks_file() if part == "tasks" else public_file(part)
            figures = measured(sys.executable, arguments.work_scorer, asked, path)[2]
        yield [path, figures.strip()]


def costs() -> None:
    found = {voice: described(arguments, voice)[1] for voice in arguments.voices}
    rows = ([voice, f"{cost['seconds']:.0f} s", f"{cost['memory']:.1f} GiB"] for voice, cost in found.items())
    print_table(["Training", "Time", "Peak memory"], rows)


def token_time() -> None:
    voice, lengths = arguments.voices[0], {"min_new_tokens": _TIMED_TOKENS, "max_new_tokens": _TIMED_TOKENS}
    reply = partial(tenor.generate, *generator(arguments.model, arguments.device), ["Why is the sky blue?"], **lengths)
    steers = {"Base": None, "Steer": tenor.load(described(arguments, voice)[0]).toward(voice)}
    sides = {title: partial(reply, steer, chat=True) for title, steer in steers.items()}
    median_seconds(sides, 1)
    seconds = median_seconds(sides, arguments.repeats)
    rows = (
        [title, f"{1000 * each / _TIMED_TOKENS:.1f} ms", f"{each / seconds['Base']:.2f}"]
        for title, each in seconds.items()
    )
    print_table(["One reply", "A token", "÷ base"], rows)


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.set_defaults(model="ibm-granite/granite-4.0-350m")
    flags.add_argument("parts", nargs="+", choices=["training", "speed", *REPLIES])
    flags.add_argument("--voices", nargs="+", choices=[*VOICES, *preset_files()], default=list(VOICES), help="to run")
    flags.add_argument("--strengths", type=float, nargs="*", default=[1.0], help="of the steers")
    flags.add_argument(
        "--later-strengths", type=float, nargs="*", default=[], help="for `sixth`, after a first turn at strength 1"
    )
    flags.add_argument("--prompt", action=argparse.BooleanOptionalAction, default=True, help="run the system prompts")
    flags.add_argument("--replies", type=Path, default=Path("replies"), help="the folder for them; one for each model")
    flags.add_argument("--half", action="store_true", help="run the first half of each part's rows, for a slow model")
    flags.add_argument("--first", type=int, default=0, help="the first request; tune from 200, never on reported rows")
    flags.add_argument("--tasks", choices=["report", "tune"], default="report", help="the file of checkable tasks")
    flags.add_argument(
        "--work-scorer", type=Path, help="a script that takes the tasks and the replies, and prints JSON"
    )
    flags.add_argument("--repeats", type=int, default=_REPEATS, help="timed replies of each side")
    arguments = flags.parse_args()
    arguments.replies.mkdir(parents=True, exist_ok=True)
    for wanted in arguments.parts:
        if wanted in REPLIES:
            print_table([wanted, ""], write(wanted))
        else:
            (costs if wanted == "training" else token_time)()
