"""`--explain`: a table for each sample, with a row for each token."""

from collections.abc import Sequence
from typing import Any

from rich.text import Text

from tenor.cli.show import show_table
from tenor.data.samples import ExplainedSample, Sample
from tenor.runtime.logging import printable

_NOT_WORD_LISTS = {
    "token",
    "base_probability",
    "steered_probability",
    "strengths",
    "revised",
    "revised_from",
    "sources",
}
_WORDS = 6
_CHARACTERS_BEFORE, _CHARACTERS_AFTER = 32, 20


def show_explanations(samples: Sequence[Sample]) -> None:
    for sample in samples:
        if isinstance(sample, ExplainedSample):
            print(f"\nPrompt {sample.prompt_index + 1}, sample {sample.sample_index + 1}")
            rows = [
                (_token(each), _strengths(each), _probabilities(each), _evidence(each)) for each in sample.explanation
            ]
            columns = 4 if any(row[-1] for row in rows) else 3
            show_table(["Token", "Strength", "Base → steered", "Evidence"][:columns], (row[:columns] for row in rows))


def _strengths(explained: dict[str, Any]) -> str:
    return "\n".join(f"{label} {strength:.2f}" for label, strength in explained["strengths"].items())


def _token(explained: dict[str, Any]) -> str:
    return repr(explained["token"]) + f"\nrevised from {explained['revised_from']!r}" * explained["revised"]


def _probabilities(explained: dict[str, Any]) -> str:
    return f"{explained['base_probability']:.3f} → {explained['steered_probability']:.3f}"


def _evidence(explained: dict[str, Any]) -> Text:
    lines = [
        Text.assemble((f"{name.replace('_', ' ')}: ", "dim"), " ".join(_word(word) for word, _ in pairs[:_WORDS]))
        for name, pairs in explained.items()
        if name not in _NOT_WORD_LISTS
    ]
    for source in explained.get("sources", []):
        before, after = source["before"], source["after"]
        excerpt = "…" * (len(before) > _CHARACTERS_BEFORE) + before[-_CHARACTERS_BEFORE:]
        excerpt += "|" + after[:_CHARACTERS_AFTER] + "…" * (len(after) > _CHARACTERS_AFTER)
        lead = f"{source['effect']} {_word(source['word'])}: "
        lines.append(Text.assemble((lead, "dim"), printable(" ".join(excerpt.split()))))
    return Text("\n").join([*lines, Text()] if lines else [])


def _word(token: str) -> str:
    return printable(token.strip()) or repr(token)
