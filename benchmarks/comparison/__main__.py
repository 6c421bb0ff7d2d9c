"""Every method side by side. Each part prints its tables, and sentiment draws the plot. Run `train` and `time` idle."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import tenor
from benchmarks.common import NUCLEUS, TOP_10, cache_path, cached_rows, median_seconds, parser, print_table, read_rows
from benchmarks.comparison import peer
from benchmarks.comparison.contenders import (
    CONTENDERS,
    Contender,
    generate,
    quick_control,
    timed_control,
    with_fewer_samples,
)
from benchmarks.comparison.plot import draw
from benchmarks.protocols import (
    PROTOCOLS,
    Run,
    add_flags,
    generator,
    grade_level,
    judge_of,
    prompts_of,
    report,
    report_by_own_label,
    samples_file,
    toward_each_label,
    with_interval,
)
from tenor.evaluation.records import read_records
from tenor.evaluation.report import Report

GUARD = 200
# A figure counts only while its pooled dist-2 is at least this share of the unguarded base model's.
MIN_VARIETY = 0.92


def sentiment_control(method: str) -> tuple[Path, float]:
    return timed_control(arguments, method, "sst2", arguments.tokens)


def measure(name: str, run: Run, slowness: int = 1) -> tuple[Report, Path]:
    protocol = PROTOCOLS[name]
    sized = with_fewer_samples(
        arguments, slowness, (arguments.samples if name == "sentiment" else arguments.other_samples) or protocol.samples
    )
    samples = samples_file(sized, protocol, run, generate)
    return report(sized, samples, judge_of(arguments, name), protocol.label), samples


def relative(name: str, run: Run, slowness: int) -> dict[str, Any]:
    """A run's figures beside the base model's on the same prompts."""
    (found, samples), (base, _), (guarded, _) = (
        measure(name, own, slowness) for own in (run, Run(""), Run("", None, run.guard))
    )
    return {
        "share": found.label_rate,
        "interval": with_interval(found, "label_rate", 2),
        "ratio": found.perplexity / base.perplexity,
        "guarded": found.perplexity / guarded.perplexity,
        "variety": found.pooled_dist_2 / base.pooled_dist_2,
        "counts": found.pooled_dist_2 >= MIN_VARIETY * base.pooled_dist_2,
        "topicality": found.topicality,
        "grade": grade_level(read_records(samples)),
    }


def ratio(point: dict[str, Any]) -> str:
    return f"{point['ratio']:.2f}" + "†" * (not point["counts"])


def curves() -> None:
    panels: dict[str, dict[str, list[dict[str, Any]]]] = {}
    for guard in arguments.guards:
        points = {"base model": [relative("sentiment", Run("", None, guard), 1)]}
        for own in contenders:
            runs = (own.run(sentiment_control(own.name)[0], strength, guard) for strength in own.strengths)
            points[own.name] = [relative("sentiment", run, own.slowness) for run in runs]
        title = f"Guard of {guard}" if guard else "Guard off"
        strengths = {own.name: ", ".join(f"{strength:g}" for strength in own.strengths) for own in contenders}
        rows = (
            [
                name,
                strengths.get(name, ""),
                *(f"{point['share']:.2f} at {ratio(point)}" for point in own),
                *[""] * (3 - len(own)),
                f"{own[len(own) // 2]['topicality']:.2f}",
            ]
            for name, own in points.items()
        )
        print_table([title, "Strengths", "Low", "Middle", "High", "Topicality, middle"], rows)
        panels[title] = points
    if len(contenders) == len(CONTENDERS) and not arguments.first:
        draw(panels, arguments.plot)


def at_one_strength(dataset: str, guard: int | None) -> Iterator[tuple[Run, int]]:
    yield Run("base model", None, guard), 1
    for own in contenders:
        control = quick_control(arguments, own.name, dataset, arguments.other_tokens)
        yield own.run(control, own.recommended, guard), own.slowness


def other_protocol(name: str, guard: int | None) -> None:
    def row(run: Run, slowness: int) -> list[str]:
        point = relative(name, run, slowness)
        return [run.title, point["interval"], ratio(point), *[f"{point['grade']:.1f}"] * (name == "simplicity")]

    headings = [f"{name}, guard {guard or 'off'}", f"Share {PROTOCOLS[name].label}", "Perplexity ÷ base"]
    runs = at_one_strength(PROTOCOLS[name].dataset, guard)
    print_table(headings + ["Grade level"] * (name == "simplicity"), (row(*run) for run in runs))


def topic_report(run: Run, slowness: int) -> Report:
    data = arguments.data / "ag_news/train.jsonl"
    prompts = [row["prompt"] for row in read_rows(arguments.data / "prompts_pplm/topic.jsonl")][::slowness]
    identity = "topics", len(prompts), arguments.topic_samples, run.guard, run.identity(None)

    def sample(all_prompts: list[str], labels: list[str]) -> list[tenor.Sample]:
        steers = (control := run.load()) and [control.toward(label, run.strength) for label in labels]
        model = generator(arguments.model, arguments.device)
        return tenor.generate(*model, all_prompts, steers, n=arguments.topic_samples, seed=0, guard=run.guard, **TOP_10)

    def score() -> list[dict[str, Any]]:
        labels = sorted({row["label"] for row in read_rows(data)})
        rows = cached_rows(
            cache_path(arguments, "samples", *identity), lambda: toward_each_label(prompts, labels, sample)
        )
        return [report_by_own_label(arguments, rows, judge_of(arguments, "topics"), data)]

    return Report(**cached_rows(cache_path(arguments, "reports", *identity, arguments.perplexity_model), score)[0])


def topics(guard: int | None) -> None:
    def row(run: Run, slowness: int) -> list[str]:
        found, base = topic_report(run, slowness), topic_report(Run("", None, guard), slowness)
        fluency = [f"{found.perplexity / base.perplexity:.2f}", f"{found.pooled_dist_2:.2f}"]
        return [
            run.title,
            with_interval(found, "label_rate", 2),
            *fluency,
            with_interval(found, "domain_resemblance", 2),
        ]

    headings = [f"topics, guard {guard or 'off'}", "Accuracy", "Perplexity ÷ base", "Dist-2", "Domain resemblance"]
    print_table(headings, (row(*run) for run in at_one_strength("ag_news", guard)))


def generation_times() -> None:
    """Each method as it comes, against Tenor's decoder with no steer."""
    prompts, length = prompts_of(arguments, PROTOCOLS["sentiment"])[:8], arguments.timed_tokens
    settings = NUCLEUS | {"max_new_tokens": length, "min_new_tokens": length, "n": arguments.timed_samples, "seed": 0}
    sample = partial(generate, *generator(arguments.model, arguments.device), prompts, **settings)
    sides = {"base model": partial(sample, None, guard=None)}
    for own in contenders:
        run = own.run(sentiment_control(own.name)[0], own.recommended, GUARD)
        guard = None if own.name == peer.NAME else "auto"
        sides[own.name] = partial(sample, run.load().toward("positive", run.strength), guard=guard)

    def time_them() -> list[dict[str, float]]:
        median_seconds(sides, 1)
        return [median_seconds(sides, 5)]

    [seconds] = cached_rows(cache_path(arguments, "reports", "times", list(sides), settings), time_them)
    rows = ([name, f"{own:.2f} s", f"{own / seconds['base model']:.1f}"] for name, own in seconds.items())
    print_table(["Method", "Generation", "÷ base"], rows)


def run_part(part: str) -> None:
    if part == "train":
        rows = ([own.name, f"{sentiment_control(own.name)[1]:.0f} s"] for own in contenders)
        print_table(["Method", "Training"], rows)
    elif part == "time":
        generation_times()
    elif part == "sentiment":
        curves()
    else:
        for guard in arguments.other_guards:
            topics(guard) if part == "topics" else other_protocol(part, guard)


def guard_size(text: str) -> int | None:
    return None if text == "off" else int(text)


if __name__ == "__main__":
    flags, parts = parser(__doc__), ["train", "time", "sentiment", "toxicity", "simplicity", "topics"]
    flags.add_argument("--parts", nargs="+", choices=parts, default=parts, help="the tables to make")
    flags.add_argument("--methods", nargs="+", choices=[own.name for own in CONTENDERS], help="if not all")
    add_flags(flags, samples=2)
    flags.add_argument("--tokens", type=int, default=32_000, help="of labelled text for sentiment")
    flags.add_argument("--other-tokens", type=int, default=8000, help="of labelled text for the other tasks")
    flags.add_argument(
        "--other-samples", type=int, default=1, help="a prompt, for toxicity and simplicity; 0 for the protocol's"
    )
    flags.add_argument(
        "--guards", type=guard_size, nargs="+", default=[None, GUARD], help="for sentiment: off, or a size"
    )
    flags.add_argument("--other-guards", type=guard_size, nargs="+", default=[GUARD], help="for the other tasks")
    flags.add_argument("--topic-samples", type=int, default=1, help="for each prompt and topic; the protocol has 3")
    flags.add_argument("--timed-samples", type=int, default=2, help="for each of the 8 prompts that are timed")
    flags.add_argument("--timed-tokens", type=int, default=10, help="in each timed sample")
    flags.add_argument("--plot", type=Path, default=Path(__file__).parents[2] / "docs/comparison.svg", help="to draw")
    arguments = flags.parse_args()
    contenders: list[Contender] = [own for own in CONTENDERS if own.name in (arguments.methods or [own.name])]
    with peer.registered():
        for wanted in arguments.parts:
            run_part(wanted)
