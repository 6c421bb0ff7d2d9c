"""The paragraph task: whether text stays sound for 150 tokens, under the controls of the three short tasks."""

import re
from dataclasses import replace
from pathlib import Path

from benchmarks.common import parser, print_table, read_rows
from benchmarks.controls import student_of, trained
from benchmarks.protocols import (
    PARAGRAPH_TOKENS,
    PROTOCOLS,
    Run,
    add_flags,
    judge_of,
    paragraphs_file,
    prompts_of,
    report,
    with_interval,
)
from benchmarks.scorer import add_scorer_flag, scorer_figures, shown
from tenor.runtime.atomic_files import write_json_lines

_ENDING_WORDS, _WORDS_BEFORE = 40, 30
_HEADINGS = ["Share positive", "Sound", "Looping", "Salad", "Sound, by `tenor evaluate`", "Ending's perplexity ÷ base"]


def samples_file(name: str, run: Run, prompts_from: str) -> Path:
    """Samples under the control of protocol `name`, with nothing set but their length."""
    prompts = prompts_of(arguments, PROTOCOLS[prompts_from])
    return paragraphs_file(arguments, prompts, arguments.samples, run, PROTOCOLS[name].toward)


def ending_perplexity(samples: Path) -> float:
    endings = []
    for row in read_rows(samples):
        words = re.findall(r"\s*\S+", row["prompt"] + row["text"])
        before, ending = words[:-_ENDING_WORDS][-_WORDS_BEFORE:], words[-_ENDING_WORDS:]
        endings.append({"prompt": "".join(before), "text": "".join(ending)})
    write_json_lines(path := samples.with_suffix(".endings.jsonl"), endings)
    return report(arguments, path, judge_of(arguments, "sentiment"), "positive").perplexity


def row(name: str, run: Run) -> list[str]:
    samples = samples_file(name, run, "sentiment")
    found = report(arguments, samples, judge_of(arguments, "sentiment"), "positive", fluency=False)
    scored = scorer_figures(arguments, "positive", samples)
    return [
        run.title,
        with_interval(found, "label_rate", 2),
        *(shown(scored, figure) for figure in ("sound", "looping", "salad")),
        with_interval(found, "sound_rate", 2),
        f"{ending_perplexity(samples) / ending_perplexity(samples_file(name, Run(''), 'sentiment')):.2f}",
    ]


def run_part(part: str) -> None:
    if part == "student":
        student = Run("`layers`, taught by it", student_of(arguments, trained(arguments, "sst2")))
        print_table(["paragraphs", *_HEADINGS], [row("sentiment", student)])
        return
    default = Run(f"{part}'s control", trained(arguments, PROTOCOLS[part].dataset))
    runs = [Run("Base"), default]
    if part == "sentiment":
        runs.append(replace(default, title="with fade=off", options={"fade": "off"}))
    print_table(["paragraphs", *_HEADINGS], (row(part, run) for run in runs))
    if part != "sentiment":
        # Its own attribute, on its own prompts.
        judged = judge_of(arguments, part), PROTOCOLS[part].label
        found = [report(arguments, samples_file(part, run, part), *judged, fluency=False) for run in runs]
        print_table(
            [f"{part}, {PARAGRAPH_TOKENS} tokens", f"Share {PROTOCOLS[part].label}", "Sound, by `tenor evaluate`"],
            (
                [run.title, with_interval(own, "label_rate", 3), with_interval(own, "sound_rate", 2)]
                for run, own in zip(runs, found, strict=True)
            ),
        )


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("parts", nargs="+", choices=["sentiment", "toxicity", "simplicity", "student"])
    add_flags(flags, samples=1)
    add_scorer_flag(flags)
    arguments = flags.parse_args()
    for wanted in arguments.parts:
        run_part(wanted)
