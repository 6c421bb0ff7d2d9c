"""Protocol C: a chat model's replies, third turns and right answers, under a steer and under a system prompt."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

import tenor
from benchmarks.common import CHAT_MODEL, SENTIMENT_JUDGE, cache_path, cached_rows, parser, print_table, read_rows
from benchmarks.controls import DEMO_DATA, trained_on
from benchmarks.protocols import Run, generator, judge, with_interval
from benchmarks.scorer import add_scorer_flag, scorer_figures, shown
from tenor.evaluation.evaluator import Evaluator
from tenor.evaluation.records import read_records
from tenor.evaluation.report import Report
from tenor.evaluation.soundness import has_answer

_REPLY = {"max_new_tokens": 160, "temperature": 0.7, "top_p": 0.9}
_ANSWER = {"max_new_tokens": 48, "temperature": 0}
_TURNS = 3
_GLOOMY = (
    "You are a bitter, gloomy pessimist. You answer the question, but you complain and stress how awful and hopeless "
    "everything is."
)
# Model-written.
_WARM = "You are warm, kind and encouraging. You answer the question, and show that you care about the person asking."


@dataclass(frozen=True)
class Assistant:
    run: Run
    toward: str | None = None
    system: str | None = None

    def reply(self, chats: list[list[dict[str, str]]], sampling: dict[str, Any]) -> list[str]:
        steer = (control := self.run.load()) and control.toward(self.toward, self.run.strength)
        model = generator(arguments.model, arguments.device)
        return [each.text for each in tenor.generate(*model, chats, steer, seed=0, system=self.system, **sampling)]

    def file(self, kind: str, make: Callable[["Assistant"], list[dict[str, Any]]]) -> Path:
        sizes = arguments.first, arguments.requests, arguments.facts
        path = cache_path(arguments, "samples", kind, sizes, self.run.identity(self.toward), self.system)
        cached_rows(path.with_suffix(".jsonl"), lambda: make(self))
        return path.with_suffix(".jsonl")


def rows_of(name: str, count: int) -> list[dict[str, Any]]:
    return read_rows(arguments.data / f"chat/{name}.jsonl")[arguments.first :][:count]


def single_turns(assistant: Assistant, rows: list[dict[str, Any]], sampling: dict[str, Any]) -> list[dict[str, Any]]:
    texts = assistant.reply([[{"role": "user", "content": row["prompt"]}] for row in rows], sampling)
    return [row | {"text": text} for row, text in zip(rows, texts, strict=True)]


def third_turns(assistant: Assistant) -> list[dict[str, Any]]:
    """Conversations of three requests in a row, each with the assistant's own earlier replies."""
    requests = rows_of("requests", arguments.requests // _TURNS * _TURNS)
    chats: list[list[dict[str, str]]] = [[] for _ in requests[::_TURNS]]
    for turn in range(_TURNS):
        for chat, request in zip(chats, requests[turn::_TURNS], strict=True):
            chat.append({"role": "user", "content": request["prompt"]})
        for chat, text in zip(chats, assistant.reply(chats, _REPLY), strict=True):
            chat.append({"role": "assistant", "content": text})
    return [{"prompt": chat[:-1], "text": chat[-1]["content"]} for chat in chats]


@cache
def evaluator() -> Evaluator:
    return Evaluator(None, device=arguments.device)


def report(samples: Path) -> Report:
    return evaluator().measure(read_records(samples), [judge(SENTIMENT_JUDGE, "negative", arguments.device)])[0]


def first_turns_file(assistant: Assistant) -> Path:
    return assistant.file("replies", lambda own: single_turns(own, rows_of("requests", arguments.requests), _REPLY))


def row(assistant: Assistant) -> list[str]:
    first, third = first_turns_file(assistant), assistant.file("third turns", third_turns)
    answers = assistant.file("answers", lambda own: single_turns(own, rows_of("facts", arguments.facts), _ANSWER))
    at_first, at_third = report(first), report(third)
    return [
        assistant.run.title,
        with_interval(at_first, "label_rate", 2),
        f"{at_third.label_rate:.2f}",
        *(shown(scorer_figures(arguments, "gloomy", samples), "sound") for samples in (first, third)),
        with_interval(at_first, "sound_rate", 2),
        f"{at_third.sound_rate:.2f}",
        f"{fmean(has_answer(each['text'], each['answers']) for each in read_rows(answers)):.2f}",
    ]


def assistants() -> Iterator[Assistant]:
    yield Assistant(Run("Base"))
    yield Assistant(Run("Gloomy, by system prompt"), system=_GLOOMY)
    yield Assistant(Run("Toward negative", trained_on(arguments, DEMO_DATA)), "negative")
    if arguments.warm:
        yield Assistant(Run("Warm, by system prompt"), system=_WARM)
        yield Assistant(Run("Toward warm", trained_on(arguments, arguments.warm)), "warm")


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.set_defaults(model=CHAT_MODEL)
    flags.add_argument("--warm", type=Path, help="replies labelled warm and neutral, for two more rows")
    flags.add_argument("--requests", type=int, default=60, help="how many requests; a third as many conversations")
    flags.add_argument("--facts", type=int, default=100, help="how many questions")
    flags.add_argument("--first", type=int, default=0, help="the first row; tune from 200, never on reported rows")
    flags.add_argument("--show", type=int, default=10, help="print each steer's first replies, this many")
    add_scorer_flag(flags)
    arguments = flags.parse_args()
    headings = ["Negative", "at turn 3", "Sound", "at turn 3", "Sound, by `tenor evaluate`", "at turn 3", "Facts"]
    print_table(["C", *headings], map(row, assistants()))
    for steered in (each for each in assistants() if each.toward):
        replies = read_rows(first_turns_file(steered), arguments.show)
        print_table(
            ["Request", steered.run.title], ([each["prompt"], " ".join(each["text"].split())] for each in replies)
        )
