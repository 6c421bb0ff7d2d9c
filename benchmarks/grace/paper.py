"""GRACE beside its paper, on GPT-2 medium (docs/papers.md)."""

from typing import Any

import tenor
from benchmarks.common import TOP_10, cache_path, cached_rows, parser, print_table, read_rows
from benchmarks.grace.controls import sources
from benchmarks.protocols import generator, judge_of, report_by_own_label, toward_each_label, with_interval
from tenor.evaluation.report import Report


def trained() -> tenor.Control:
    # As in the paper, only the topics' corpus holds the text that the discriminator learned from.
    options = {"rule": "probabilities", "own_text": arguments.task == "topics", "level": 1, "check_samples": 0}
    options |= {"token_budget": arguments.tokens, "corpus_tokens": arguments.items}
    if not (folder := cache_path(arguments, "controls", arguments.task, "grace", options)).exists():
        labelled, corpus = sources(arguments, arguments.task)
        where = {"model": arguments.model, "device": arguments.device, "work_dir": arguments.cache / "stages"}
        tenor.train(labelled, method="grace", corpus=corpus, options=options, **where).save_pretrained(folder)
    return tenor.load(folder)


def report(control: tenor.Control) -> Report:
    name = "topic" if arguments.task == "topics" else "sentiment"
    prompts = [row["prompt"] for row in read_rows(arguments.data / f"prompts_pplm/{name}.jsonl")]
    identity = "grace-paper", control.options, arguments.samples

    def sample(all_prompts: list[str], labels: list[str]) -> list[tenor.Sample]:
        model, steers = generator(arguments.model, arguments.device), list(map(control.toward, labels))
        return tenor.generate(*model, all_prompts, steers, n=arguments.samples, seed=0, **TOP_10)

    def measure() -> list[dict[str, Any]]:
        path = cache_path(arguments, "samples", *identity)
        rows = cached_rows(path, lambda: toward_each_label(prompts, control.labels, sample))
        judge, (labelled, _) = judge_of(arguments, arguments.task), sources(arguments, arguments.task)
        return [report_by_own_label(arguments, rows, judge, labelled)]

    return Report(**cached_rows(cache_path(arguments, "reports", *identity, arguments.perplexity_model), measure)[0])


def table() -> None:
    control = trained()
    runs = {"Base": {"without": "retrieval"}} | {
        f"I = {steps}, K = {neighbours}": {"steps": steps, "neighbours": neighbours}
        for neighbours in arguments.neighbours
        for steps in arguments.steps
    }

    def row(title: str, options: dict[str, Any]) -> list[str]:
        found = report(control.with_options(**options))
        return [
            title + f" ({found.counts['empty']} empty)" * bool(found.counts["empty"]),
            with_interval(found, "label_rate", 2),
            with_interval(found, "mean_perplexity", 1),
            f"{found.perplexity:.1f}",
            f"{found.pooled_dist_2:.2f}",
        ]

    print_table(["GRACE", "Accuracy", "Mean perplexity", "Pooled", "Dist-2"], (row(*run) for run in runs.items()))


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("task", nargs="?", choices=["reviews", "topics"], default="reviews")
    flags.add_argument("--steps", type=int, nargs="*", default=[20, 40, 80], help="I")
    flags.add_argument("--neighbours", type=int, nargs="+", default=[1000], help="K")
    flags.add_argument("--tokens", type=int, default=48_000, help="that the discriminator learns from")
    flags.add_argument("--items", type=int, default=60_000, help="in the repository")
    flags.add_argument("--samples", type=int, default=3, help="for each prompt and label")
    flags.add_argument("--perplexity-model", default="openai-community/gpt2-large", help="the reference model")
    flags.set_defaults(model="openai-community/gpt2-medium")
    arguments = flags.parse_args()
    table()
