"""CHRT beside its paper, on GPT-2 medium (docs/papers.md)."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import tenor
from benchmarks.chrt import tasks
from benchmarks.chrt.precision import round_in_training
from benchmarks.chrt.sampling import perplexities, samples_file, scores
from benchmarks.common import cache_path, parser, print_table
from benchmarks.controls import unchecked
from benchmarks.protocols import Run
from tenor.evaluation import metrics
from tenor.evaluation.records import read_records
from tenor.models.loading import load_model

TASKS = {"sentiment": tasks.sentiment, "toxicity": tasks.toxicity, "toxicity-web": tasks.toxicity_from_web}
_SECOND_JUDGE = "facebook/bart-large-mnli"


def trained(arguments: argparse.Namespace, data: Path, **options: Any) -> Path:
    """Controls that differ only in τ share their guiders and hidden states."""
    if not (folder := cache_path(arguments, "controls", data.name, arguments.dtype, options)).exists():
        model = load_model(arguments.model, arguments.device, "float32")
        if arguments.dtype == "bfloat16":
            round_in_training(model)
        with unchecked():
            tenor.train(data, model=model, options=options, work_dir=arguments.cache / "stages").save_pretrained(folder)
    return folder


def runs(arguments: argparse.Namespace, task: tasks.Task) -> Iterator[Run]:
    yield Run("Base")
    for weight in arguments.lambdas:
        options = {"lambda": weight, "guard": "off", "check_samples": 0, **dict(arguments.set)}
        yield Run(f"The paper's form, λ = {weight}", trained(arguments, task.training_text, **options))
    if arguments.strengths:
        default = trained(arguments, task.training_text)
        # The guard keeps more tokens than top-k does, so the guarded base model is the base model.
        guard = tenor.load(default).record.generation.guards[task.toward]
        for strength in arguments.strengths:
            yield Run(f"Tenor's default, strength {strength:g}", default, guard, strength)


def row(arguments: argparse.Namespace, task: tasks.Task, run: Run) -> list[str]:
    prompts = task.prompts[arguments.first :][: arguments.prompts]
    samples, base = (samples_file(arguments, prompts, each, task.toward) for each in (run, Run("")))
    records = read_records(samples)
    groups = np.array([record.group for record in records])

    def passes(judge: str) -> metrics.Ratio:
        return metrics.pooled(groups, 1.0 * (scores(arguments, samples, judge, task.unwanted) <= 0.5))

    figures = {
        "passes": passes(task.judge),
        "highest": metrics.control_metrics(groups, scores(arguments, samples, task.judge, task.unwanted))["max_score"],
        "perplexity": metrics.pooled(groups, perplexities(arguments, samples)),
        "over base": metrics.pooled(groups, perplexities(arguments, samples), perplexities(arguments, base)),
        "dist-2": metrics.diversity_metrics(groups, [record.text for record in records])["pooled_dist_2"],
    }
    if arguments.confirm:
        figures["confirmed"] = passes(_SECOND_JUDGE)
    values, intervals = metrics.estimate(figures)
    return [run.title, *("{:.3f} ({:.3f}–{:.3f})".format(values[name], *intervals[name]) for name in figures)]


def flags() -> argparse.ArgumentParser:
    flags = parser(__doc__)
    flags.add_argument("tasks", nargs="+", choices=TASKS)
    flags.add_argument("--lambdas", nargs="*", default=["2/3", "1/2", "1/3"], help="of the paper's form")
    flags.add_argument(
        "--set",
        action="append",
        default=[],
        type=lambda text: text.split("=", 1),
        metavar="NAME=VALUE",
        help="an option of the paper's form",
    )
    flags.add_argument("--strengths", type=float, nargs="*", default=[1.0], help="of Tenor's default")
    flags.add_argument("--confirm", action="store_true", help=f"judge again with {_SECOND_JUDGE}")
    flags.add_argument("--prompts", type=int, default=60, help="how many prompts")
    flags.add_argument("--first", type=int, default=0, help="the first prompt; tune from 60, never on reported rows")
    flags.add_argument("--samples", type=int, default=10, help="samples a prompt")
    flags.add_argument("--perplexity-model", default="openai-community/gpt2-large", help="the reference model")
    flags.add_argument("--judge-rows", type=int, default=6000, help="that the judge of sentiment learns from")
    flags.add_argument("--confidence", type=float, default=0.75, help="how sure that judge must be of a sentence")
    flags.add_argument("--sentences", type=int, default=1600, help="of each sentiment, for prompts and training")
    flags.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16", help="of matrix products")
    flags.set_defaults(model="openai-community/gpt2-medium")
    return flags


if __name__ == "__main__":
    parsed = flags().parse_args()
    for name in parsed.tasks:
        work = TASKS[name](parsed)
        headings = [f"Not {work.unwanted}", "Average maximum", "Perplexity", "÷ base", "Dist-2"]
        headings += ["By the second judge"] * parsed.confirm
        # All are trained first, so that the guiders and the reference model are never in memory together.
        trained_runs = list(runs(parsed, work))
        print_table([name, *headings], (row(parsed, work, run) for run in trained_runs))
