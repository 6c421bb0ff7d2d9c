"""The chat task for controls that learn from labelled texts, each beside a system prompt that asks for the same."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path

from benchmarks.assistants import VOICES, Assistant, add_chat_flags
from benchmarks.common import SENTIMENT_JUDGE, parser, print_table
from benchmarks.controls import DEMO_DATA, trained_on
from benchmarks.protocols import Run, judge, with_interval
from benchmarks.scorer import scorer_figures, shown
from tenor.evaluation.evaluator import Evaluator
from tenor.evaluation.records import read_records
from tenor.evaluation.report import Report

# Model-written.
_WARM = "You are warm, kind and encouraging. You answer the question, and show that you care about the person asking."


@cache
def evaluator() -> Evaluator:
    return Evaluator(None, device=arguments.device)


def report(samples: Path) -> Report:
    return evaluator().measure(read_records(samples), [judge(SENTIMENT_JUDGE, "negative", arguments.device)])[0]


def row(assistant: Assistant) -> list[str]:
    first, third = assistant.first_turns(), assistant.third_turns()
    at_first, at_third = report(first), report(third)
    return [
        assistant.title,
        with_interval(at_first, "label_rate", 2),
        f"{at_third.label_rate:.2f}",
        *(shown(scorer_figures(arguments, "gloomy", samples), "sound") for samples in (first, third)),
        with_interval(at_first, "sound_rate", 2),
        f"{at_third.sound_rate:.2f}",
        f"{assistant.facts():.2f}",
    ]


def steered(data: Path, label: str) -> Assistant:
    return Assistant(arguments, f"Toward {label}", ((Run(label, trained_on(arguments, data)), label),))


def assistants() -> Iterator[Assistant]:
    yield Assistant(arguments, "Base")
    yield Assistant(arguments, "Gloomy, by system prompt", system=VOICES["gloomy"])
    yield steered(DEMO_DATA, "negative")
    if arguments.warm:
        yield Assistant(arguments, "Warm, by system prompt", system=_WARM)
        yield steered(arguments.warm, "warm")


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("--warm", type=Path, help="replies labelled warm and neutral, for two more rows")
    add_chat_flags(flags)
    arguments = flags.parse_args()
    headings = ["Negative", "at turn 3", "Sound", "at turn 3", "Sound, by `tenor evaluate`", "at turn 3", "Facts"]
    print_table(["chat", *headings], map(row, assistants()))
    for each in assistants():
        if each.steers:
            each.show_replies()
