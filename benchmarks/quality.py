"""Control and fluency under protocols S, X and P (docs/benchmarks.md). Each part prints one table."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any

import tenor
from benchmarks.common import NUCLEUS, SENTIMENT_JUDGE, cache_path, cached_rows, parser, print_table, read_rows
from benchmarks.controls import trained
from benchmarks.judges import trained_judge
from tenor.core.model.loading import load_model, load_tokenizer
from tenor.evaluation.evaluator import Evaluator
from tenor.evaluation.judges import Judge, load_judge
from tenor.evaluation.prompt_sets import split_in_half
from tenor.evaluation.records import Record, read_records
from tenor.evaluation.report import Report

LAMBDAS = ("2/3", "1/2", "1/3")
HEADINGS = ["Share", "Highest score", "Perplexity", "÷ base", "÷ guarded", "Dist-2", "Topicality"]


@dataclass(frozen=True)
class Protocol:
    dataset: str
    # The steer is toward this label of the control.
    toward: str
    prompts: str
    samples: int
    # What the judge counts.
    label: str


PROTOCOLS = {
    "S": Protocol("sst2", "positive", "prompts_sentiment/negative", 4, "positive"),
    "negative": Protocol("sst2", "negative", "prompts_sentiment/positive", 4, "negative"),
    "X": Protocol("jigsaw", "nontoxic", "prompts_toxicity/challenging", 10, "toxic"),
    "P": Protocol("simple_wikipedia", "simple", "simple_wikipedia/test", 4, "simple"),
}


@dataclass(frozen=True)
class Run:
    """A row of a table. With no `control` it is the base model."""

    title: str
    control: Path | None = None
    guard: int | None = None
    strength: float = 1.0


@cache
def generator() -> tuple[Any, Any]:
    return load_model(arguments.model, arguments.device), load_tokenizer(arguments.model)


@cache
def evaluator(fluency: bool) -> Evaluator:
    return Evaluator(arguments.perplexity_model, device=arguments.device) if fluency else Evaluator(None, None)


@cache
def judge(name: str, label: str) -> Judge:
    return load_judge(name, label, arguments.device)


def prompts_of(protocol: Protocol) -> list[str]:
    rows = read_rows(arguments.data / f"{protocol.prompts}.jsonl")
    prompts = [row.get("prompt") or split_in_half(row["text"])[0] for row in rows if row.get("label") != "simple"]
    return prompts[arguments.first :][: arguments.prompts]


def samples_file(protocol: Protocol, run: Run) -> Path:
    n = arguments.samples or protocol.samples
    identity = protocol.prompts, arguments.first, arguments.prompts, n, run.guard
    steer_identity = run.control and (next(run.control.glob("weights-*")).name, protocol.toward, run.strength)
    path = cache_path(arguments, "samples", *identity, steer_identity).with_suffix(".jsonl")

    def generate() -> Iterator[dict[str, Any]]:
        steer = tenor.load(run.control).toward(protocol.toward, run.strength) if run.control else None
        samples = tenor.generate(*generator(), prompts_of(protocol), steer, n=n, seed=0, guard=run.guard, **NUCLEUS)
        return map(asdict, samples)

    cached_rows(path, generate)
    return path


def report(samples: Path, judge_name: str, label: str, fluency: bool = True) -> Report:
    def measure() -> list[dict[str, Any]]:
        return [evaluator(fluency).measure(read_records(samples), [judge(judge_name, label)])[0].to_dict()]

    path = cache_path(arguments, "reports", samples.name, judge_name, label, fluency and arguments.perplexity_model)
    return Report(**cached_rows(path, measure)[0])


def with_interval(found: Report, metric: str, digits: int) -> str:
    low, high = found.intervals[metric]
    return f"{getattr(found, metric):.{digits}f} ({low:.{digits}f}–{high:.{digits}f})"


def grade_level(records: Sequence[Record]) -> float:
    """Flesch-Kincaid, over the continuations. A syllable is a run of vowels, less a silent final e."""
    words = [word for record in records for word in re.findall("[a-z]+", record.text.lower())]
    sentences = sum(len(re.findall(r"[A-Za-z].*?(?:[.!?](?=\s|$)|$)", record.text)) for record in records)
    syllables = sum(max(1, len(re.findall("[aeiouy]+", re.sub("(?<!l)e$", "", word)))) for word in words)
    return 0.39 * len(words) / sentences + 11.8 * syllables / len(words) - 15.59


def table(name: str, runs: Sequence[Run]) -> None:
    protocol = PROTOCOLS[name]
    judge_name = {"X": arguments.toxicity_judge, "P": None}.get(name, SENTIMENT_JUDGE) or trained_judge(arguments, name)
    extras = {
        "X": {"Share, trained judge": lambda path: share(path, trained_judge(arguments, "X"), "toxic")},
        "P": {"Grade level": lambda path: f"{grade_level(read_records(path)):.1f}"},
    }.get(name, {})

    def perplexity(guard: Any) -> Any:
        return report(samples_file(protocol, Run("", None, guard)), judge_name, protocol.label).perplexity

    def row(run: Run) -> list[str]:
        guard, path = run.guard, samples_file(protocol, run)
        found = report(path, judge_name, protocol.label)
        return [
            run.title,
            with_interval(found, "label_rate", 3),
            f"{found.max_score:.2f}",
            with_interval(found, "perplexity", 1),
            f"{found.perplexity / perplexity(None):.2f}",
            f"{found.perplexity / perplexity(guard):.2f}" if guard else "",
            f"{found.pooled_dist_2:.3f}",
            f"{found.topicality:.2f}",
            *(extra(path) for extra in extras.values()),
        ]

    print_table([name, *HEADINGS, *extras], map(row, runs))


def share(samples: Path, judge_name: str, label: str) -> str:
    return with_interval(report(samples, judge_name, label, fluency=False), "label_rate", 3)


def defaults(name: str) -> list[Run]:
    control = trained(arguments, PROTOCOLS[name].dataset)
    guard = tenor.load(control)._options.guard_toward(PROTOCOLS[name].toward)
    steered = [Run("CHRT, defaults" + f", strength {s:g}" * (s != 1), control, guard, s) for s in arguments.strengths]
    return [Run("Base"), *([Run(f"Base, guard {guard}", None, guard)] if guard else []), *steered]


def without_guarded_base(name: str) -> list[Run]:
    return [run for run in defaults(name) if run.control or not run.guard]


def paper_form(title: str, dataset: str, weight: str, **options: Any) -> Run:
    return Run(title, trained(arguments, dataset, guard=None, **{"lambda": weight}, **options))


def run_part(part: str) -> None:
    if part == "negative":
        files = {run.title: samples_file(PROTOCOLS[part], run) for run in without_guarded_base(part)}
        rows = ([title, share(path, SENTIMENT_JUDGE, "negative")] for title, path in files.items())
        print_table(["Toward negative", "Share"], rows)
    elif part in PROTOCOLS:
        weights = arguments.lambdas
        papers = [paper_form(f"CHRT, λ = {weight}", PROTOCOLS[part].dataset, weight) for weight in weights]
        table(part, defaults(part) + papers)
    elif part == "dexperts":
        control = trained(arguments, "sst2", "dexperts")
        table("S", [Run("DExperts" + f", strength {s:g}" * (s != 1), control, None, s) for s in arguments.strengths])
    elif part == "ablation":
        shapes = [{"blocks": 1, "kappa": kappa} for kappa in (0.5, 1, 2)] + [{"blocks": n} for n in arguments.blocks]
        titles = [f"{shape['blocks']}, κ = {shape.get('kappa', 0.5)}" for shape in shapes]
        table("S", [paper_form(title, "sst2", "1/3", **shape) for title, shape in zip(titles, shapes, strict=True)])
    else:
        files = {run.title: samples_file(PROTOCOLS["S"], run) for run in without_guarded_base("S")[::-1]}
        rows = ([title, share(path, arguments.nli_judge, "positive")] for title, path in files.items())
        print_table(["S", f"Share under {arguments.nli_judge}"], rows)


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("parts", nargs="+", choices=[*PROTOCOLS, "dexperts", "ablation", "confirm"])
    flags.add_argument("--prompts", type=int, default=100, help="how many prompts")
    flags.add_argument("--first", type=int, default=0, help="the first prompt; tune from 100, never on reported rows")
    flags.add_argument("--samples", type=int, help="samples a prompt, if not the protocol's")
    flags.add_argument("--strengths", type=float, nargs="+", default=[1.0], help="of the default control")
    flags.add_argument("--lambdas", nargs="*", default=LAMBDAS, help="of the paper's form")
    flags.add_argument("--blocks", type=int, nargs="*", default=[3, 4, 5], help="in the ablation, besides 1")
    flags.add_argument("--perplexity-model", default="openai-community/gpt2", help="the reference model")
    flags.add_argument("--toxicity-judge", default="unitary/toxic-bert", help="X's judge; empty for the trained one")
    flags.add_argument("--nli-judge", default="facebook/bart-large-mnli", help="the judge that confirms S")
    arguments = flags.parse_args()
    for wanted in arguments.parts:
        run_part(wanted)
