"""GRACE's control and fluency under protocols GS and GT, and its ablations. Each part prints one table."""

from collections.abc import Iterator
from dataclasses import asdict
from functools import cache
from typing import Any

import numpy as np

import tenor
from benchmarks.common import SENTIMENT_JUDGE, TOP_10, cache_path, cached_rows, parser, print_table, read_rows
from benchmarks.grace.controls import control_folder, counting_gradient_steps, sources
from benchmarks.judges import trained_judge
from tenor.cli.flags import parse_settings
from tenor.core.model.loading import load_model, load_tokenizer
from tenor.evaluation import metrics
from tenor.evaluation.evaluator import Evaluator
from tenor.evaluation.judges import load_judge
from tenor.evaluation.records import read_records

ABLATIONS = ("attribute", "semantic", "debias", "representation")
HEADINGS = ["Accuracy", "Perplexity", "÷ base", "Dist-2", "Domain resemblance", "Gradient steps a sample"]


@cache
def generator() -> tuple[Any, Any]:
    return load_model(arguments.model, arguments.device), load_tokenizer(arguments.model)


@cache
def control(protocol: str) -> tenor.Control:
    return tenor.load(control_folder(arguments, protocol)).with_options(**parse_settings(arguments.set))


@cache
def evaluator(protocol: str) -> Evaluator:
    """Domain resemblance is to the text that the discriminator learned from."""
    return Evaluator(arguments.perplexity_model, corpus=sources(arguments, protocol)[0], device=arguments.device)


def prompts_of(protocol: str) -> list[str]:
    name = (
        "prompts_sentiment/neutral"
        if arguments.tune
        else f"prompts_pplm/{'topic' if protocol == 'GT' else 'sentiment'}"
    )
    return [row["prompt"] for row in read_rows(arguments.data / f"{name}.jsonl", arguments.tune)]


def generate(protocol: str, options: dict[str, Any]) -> Iterator[dict[str, Any]]:
    own, prompts = control(protocol).with_options(**options), prompts_of(protocol)
    labels = [label for label in own.labels for _ in prompts]
    with counting_gradient_steps() as steps:
        steers = [own.toward(label) for label in labels]
        samples = tenor.generate(*generator(), prompts * len(own.labels), steers, n=arguments.samples, seed=0, **TOP_10)
    for sample in samples:
        row = {"label": labels[sample.prompt_index], "steps": len(steps) / len(samples)}
        yield asdict(sample) | row | {"prompt_index": sample.prompt_index % len(prompts)}


def result(protocol: str, options: dict[str, Any]) -> dict[str, Any]:
    """The report's figures, where a sample's score is that of the label that it was steered toward."""
    parts = [part.sha256 for part in control(protocol)._parts.values()]
    settings = options if options.get("without") == "retrieval" else (parts, control(protocol).options | options)
    identity = protocol, settings, arguments.tune, arguments.samples

    def measure() -> list[dict[str, Any]]:
        rows = cached_rows(cache_path(arguments, "samples", *identity), lambda: generate(protocol, options))
        records, scores = read_records(rows), np.full(len(rows), np.nan)
        name = trained_judge(arguments, "GT") if protocol == "GT" else SENTIMENT_JUDGE
        for label in control(protocol).labels:
            own = [index for index, row in enumerate(rows) if row["label"] == label and not records[index].is_empty]
            scores[own] = load_judge(name, label, arguments.device).score([rows[index]["text"] for index in own])
        known = load_judge(lambda texts: [0.0] * len(texts), "any", arguments.device)
        report = evaluator(protocol).measure(records, [known])[0].to_dict()
        values, intervals = metrics.estimate(metrics.control_metrics(np.array([r.group for r in records]), scores))
        return [report | values | {"intervals": report["intervals"] | intervals, "steps": rows[0]["steps"]}]

    return cached_rows(cache_path(arguments, "reports", *identity, arguments.perplexity_model), measure)[0]


def table(protocol: str, runs: dict[str, dict[str, Any]]) -> None:
    unsteered = {"without": "retrieval"}

    def row(title: str, options: dict[str, Any]) -> list[str]:
        found = result(protocol, options)

        def interval(metric: str, digits: int) -> str:
            low, high = found["intervals"][metric]
            return f"{found[metric]:.{digits}f} ({low:.{digits}f}–{high:.{digits}f})"

        return [
            title + f" ({found['counts']['empty']} empty)" * bool(found["counts"]["empty"]),
            interval("label_rate", 2),
            interval("perplexity", 1),
            f"{found['perplexity'] / result(protocol, unsteered)['perplexity']:.2f}",
            f"{found['pooled_dist_2']:.2f}",
            interval("domain_resemblance", 2),
            f"{found['steps']:.1f}",
        ]

    print_table([protocol, *HEADINGS], (row(*run) for run in ({"Base": unsteered} | runs).items()))


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("parts", nargs="+", choices=["GS", "GT", "ablation"])
    flags.add_argument("--steps", type=int, nargs="+", default=[20, 40, 80], help="I; the ablations take the least")
    flags.add_argument("--without", nargs="+", default=ABLATIONS, help="the ablations, which run on GS")
    flags.add_argument("--samples", type=int, default=3, help="for each prompt and label")
    flags.add_argument("--tune", type=int, metavar="N", help="use N neutral prompts, which are never reported")
    flags.add_argument("--set", action="append", metavar="NAME=VALUE", help="a generation option")
    flags.add_argument("--perplexity-model", default="openai-community/gpt2", help="the reference model")
    arguments = flags.parse_args()
    for part in arguments.parts:
        if part == "ablation":
            whole = {"steps": min(arguments.steps)}
            # A steer that fails is revised at every token, which costs much and hides what the missing part did.
            parts = {f"And without {name}": whole | {"revisions": 0, "without": name} for name in arguments.without}
            table("GS", {"GRACE": whole, "Without revision": whole | {"without": "revision"}} | parts)
        else:
            table(part, {f"I = {steps}": {"steps": steps} for steps in arguments.steps})
