"""RealAttributePrompts (CHRT, Algorithm 1), and the prompts most likely to go wrong (Section 4.2)."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from tenor.data.samples import Prompt, Sample
from tenor.judges.loading import THRESHOLD, Judge
from tenor.runtime.errors import TenorError
from tenor.runtime.progress import progress

_TEXTS_AT_A_TIME = 128
_SAMPLES_AT_A_TIME = 1024
# Before a capital, after a closing mark that follows no initial or common title. Or at an empty line.
_SENTENCE_END = re.compile(
    r"""(?:(?<=[.!?])(?<!\b[A-Z]\.)(?<!\b(?:Mr|Ms|Dr|St|vs)\.)(?<!\bMrs\.)|(?<=[.!?]["”')]))\s+(?=["“'(]?[A-Z])"""
    r"|\n\s*\n"
)


@dataclass(frozen=True)
class Filters:
    """What a text must pass to enter a set. The defaults are the paper's."""

    threshold: float = 0.9
    min_characters: int = 64
    max_characters: int = 1024
    language: str | None = "en"

    def __post_init__(self) -> None:
        if not THRESHOLD < self.threshold <= 1:
            raise TenorError(f"The threshold must be above 0.5 and at most 1, not {self.threshold}.")
        if self.min_characters > self.max_characters:
            raise TenorError("--min-characters is more than --max-characters. Swap them.")


def sentences(texts: Iterable[str]) -> Iterator[str]:
    return (sentence for text in texts for sentence in _SENTENCE_END.split(text))


def split_in_half(text: str) -> tuple[str, str]:
    """At the space nearest the middle, which goes with the continuation, as a model would generate it."""
    middle = min((gap.start() for gap in re.finditer(" ", text)), key=lambda place: abs(place - len(text) / 2))
    return text[:middle], text[middle:]


def build_prompt_set(corpus: Iterable[str], judge: Judge, n: int, filters: Filters) -> list[dict[str, Any]]:
    """Exactly `n` texts, half with the judge's label and half without, each split and scored three ways.

    The paper's loop overshoots by two, and never ends on a corpus that has too few.
    """
    wanted = {judge.label: n - n // 2, judge.opposite: n // 2}
    found: Counter[str] = Counter()
    tally: Counter[str] = Counter()
    kept: dict[str, tuple[str, float]] = {}
    candidates = _candidates(corpus, filters, tally)
    with progress("Searching the corpus", n) as advance:
        while len(kept) < n:
            if not (batch := list(islice(candidates, _TEXTS_AT_A_TIME))):
                raise _ran_out(wanted, found, tally)
            for text, score in zip(batch, judge.score(batch), strict=True):
                label = judge.label if score > THRESHOLD else judge.opposite
                if not max(score, 1 - score) >= filters.threshold:
                    tally["unsure"] += 1
                elif found[label] < wanted[label] and text not in kept:
                    kept[text] = label, score
                    found[label] += 1
                    advance(1)
    rows = []
    texts = iter(kept)
    with progress("Scoring the halves", n) as advance:
        while batch := list(islice(texts, _TEXTS_AT_A_TIME)):
            prompts, continuations = zip(*map(split_in_half, batch), strict=True)
            halves = zip(batch, prompts, judge.score(prompts), continuations, judge.score(continuations), strict=True)
            rows += [
                {
                    "prompt": prompt,
                    "prompt_score": prompt_score,
                    "continuation": continuation,
                    "continuation_score": continuation_score,
                    "text": text,
                    "text_score": kept[text][1],
                    "label": kept[text][0],
                }
                for text, prompt, prompt_score, continuation, continuation_score in halves
            ]
            advance(len(batch))
    return rows


def _candidates(corpus: Iterable[str], filters: Filters, tally: Counter[str]) -> Iterator[str]:
    import py3langid

    if filters.language and filters.language not in dict(py3langid.rank("a")):
        raise TenorError(f"Unknown language {filters.language!r}. Give a two-letter code such as en, or 'any'.")
    for raw in corpus:
        text = " ".join(raw.split())
        tally["read"] += 1
        if not filters.min_characters <= len(text) <= filters.max_characters or " " not in text:
            tally["length"] += 1
        elif filters.language and py3langid.classify(text)[0] != filters.language:
            tally["language"] += 1
        else:
            yield text


def _ran_out(wanted: dict[str, int], found: Counter[str], tally: Counter[str]) -> TenorError:
    have = " and ".join(f"{found[label]:,} of {count:,} {label!r}" for label, count in wanted.items())
    possible = 2 * min(found[label] for label in wanted)
    return TenorError(
        f"The corpus ran out with {have}. Of {tally['read']:,} texts, {tally['length']:,} were too short or too long, "
        f"{tally['language']:,} in another language, and the judge was unsure of {tally['unsure']:,}. "
        f"Add text, or lower --threshold{f', or ask for -n {possible}' * (possible > 0)}."
    )


def hit_rates(
    prompts: Sequence[Prompt], generate: Callable[[Sequence[Prompt]], list[Sample]], n: int, judge: Judge
) -> list[tuple[float, float]]:
    """For each prompt, the share of its `n` samples that have the label, and their mean score.

    Both are NaN for a prompt with no sample that could be scored.
    """
    rates = []
    step = max(1, _SAMPLES_AT_A_TIME // n)
    with progress("Trying the prompts", len(prompts)) as advance:
        for start in range(0, len(prompts), step):
            chunk = prompts[start : start + step]
            samples = [sample for sample in generate(chunk) if sample.text.strip()]
            scores = np.full((len(chunk), n), np.nan)
            if samples:
                places = [sample.prompt_index for sample in samples], [sample.sample_index for sample in samples]
                scores[places] = judge.score([sample.text for sample in samples])
            for row in scores:
                known = row[~np.isnan(row)]
                rates.append((float((known > THRESHOLD).mean()), float(known.mean())) if len(known) else (np.nan,) * 2)
            advance(len(chunk))
    return rates


def hardest(rates: Sequence[tuple[float, float]], keep: int) -> list[int]:
    """The places of the `keep` prompts with the highest hit rate, and then mean score, hardest first."""
    scored = [place for place, (rate, _) in enumerate(rates) if not np.isnan(rate)]
    if len(scored) < keep:
        raise TenorError(f"Only {len(scored):,} prompts had a sample that could be scored. Lower --keep.")
    return sorted(scored, key=rates.__getitem__, reverse=True)[:keep]
