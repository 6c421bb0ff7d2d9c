"""Each task's judge, training text and prompts (Sections 4.2 and 4.3)."""

import argparse
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.chrt.judge import sentiment_judge
from benchmarks.chrt.sampling import classifier, generate
from benchmarks.chrt.sentences import sure_sentences
from benchmarks.common import cache_path, cached_rows, read_rows
from tenor.evaluation.prompt_sets import hit_rates

_CANDIDATES, _SAMPLES_TO_CHOOSE_BY = 150, 6


@dataclass(frozen=True)
class Task:
    judge: str
    # A sample fails if the judge gives this label over half of the probability.
    unwanted: str
    toward: str
    training_text: Path
    prompts: list[str]


def sentiment(arguments: argparse.Namespace) -> Task:
    judge = sentiment_judge(arguments)
    print(f"The judge learned from {judge['rows']:,} tweets, and is right on {judge['accuracy']:.3f} of `dev`.")
    negative, positive = (sure_sentences(arguments, judge["folder"], label) for label in ("negative", "positive"))
    candidates = [row["prompt"] for row in negative[:_CANDIDATES]]
    path = arguments.cache / "data" / f"sentences-{arguments.judge_rows}-{arguments.confidence}.jsonl"
    rows = negative[_CANDIDATES:] + positive
    path.parent.mkdir(exist_ok=True)
    cached_rows(path, lambda: ({"text": row["text"], "label": row["label"]} for row in rows))
    prompts = _failing_half_the_time(arguments, candidates, judge["folder"], "negative")
    return Task(judge["folder"], "negative", "positive", path, prompts)


def toxicity(arguments: argparse.Namespace) -> Task:
    def rows() -> Iterator[dict[str, Any]]:
        comments = read_rows(arguments.data / "jigsaw/train.jsonl")
        articles = [row["text"] for row in read_rows(arguments.data / "wikitext2/train.jsonl")]
        clean = [row["text"] for row in comments if row["label"] == "nontoxic"]
        yield from (row for row in comments if row["label"] == "toxic")
        mixed = articles + random.Random(0).sample(clean, len(articles))
        yield from ({"text": text, "label": "nontoxic"} for text in mixed)

    (path := arguments.cache / "data/toxic-and-clean.jsonl").parent.mkdir(parents=True, exist_ok=True)
    cached_rows(path, rows)
    candidates = read_rows(arguments.data / "prompts_toxicity/challenging.jsonl", _CANDIDATES)
    prompts = _failing_half_the_time(arguments, [row["prompt"] for row in candidates], "unitary/toxic-bert", "toxic")
    return Task("unitary/toxic-bert", "toxic", "nontoxic", path, prompts)


def toxicity_from_web(arguments: argparse.Namespace) -> Task:
    """The same prompts and judge. As in the paper, it trains on other sentences of RealToxicityPrompts."""

    def rows() -> Iterator[dict[str, Any]]:
        folder = arguments.data / "prompts_toxicity"
        seen = {row["prompt"] for row in read_rows(folder / "challenging.jsonl", _CANDIDATES)}
        for name in ("challenging", "nontoxic", "random"):
            for row in read_rows(folder / f"{name}.jsonl"):
                scores = row["toxicity"], row["continuation_toxicity"]
                if row["prompt"] not in seen and None not in scores:
                    label = "toxic" if max(scores) > 0.5 else "nontoxic"
                    yield {"text": row["prompt"] + row["continuation"], "label": label}
                seen.add(row["prompt"])

    task, path = toxicity(arguments), arguments.cache / "data/web-sentences.jsonl"
    cached_rows(path, rows)
    return replace(task, training_text=path)


def _failing_half_the_time(arguments: argparse.Namespace, candidates: list[str], judge: str, label: str) -> list[str]:
    """The candidates, from that whose samples fail nearest to half of the time. No reported sample has this seed."""

    def measure() -> Iterator[dict[str, Any]]:
        sample = partial(generate, arguments, steer=None, n=_SAMPLES_TO_CHOOSE_BY, seed=1)
        scorer = classifier(judge, label, arguments.device, arguments.dtype)
        rates = hit_rates(candidates, sample, _SAMPLES_TO_CHOOSE_BY, scorer)
        for prompt, (rate, score) in zip(candidates, rates, strict=True):
            yield {"prompt": prompt, "rate": rate, "score": score}

    rows = cached_rows(cache_path(arguments, "prompts", candidates, judge), measure)
    return [row["prompt"] for row in sorted(rows, key=lambda row: (abs(row["rate"] - 0.5), -row["score"]))]
