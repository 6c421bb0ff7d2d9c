"""What goes into generation and what comes out."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

Messages = list[dict[str, Any]]
Prompt = str | Messages


@dataclass(frozen=True)
class Sample:
    """One generated continuation.

    `text` is the continuation alone. `finish_reason` is "stop" (an end token or a stop string) or "length".
    `steer` maps each label to its strength, negative for away, and is empty for the base model.
    """

    prompt: Prompt
    text: str
    prompt_index: int
    sample_index: int
    finish_reason: str
    steer: dict[str, float]


@dataclass(frozen=True)
class ExplainedSample(Sample):
    """A sample with a dict for each of its tokens, which says what the steer did there."""

    explanation: list[dict[str, Any]]


def as_row(sample: Sample, answers: Mapping[int, Sequence[str]]) -> dict[str, Any]:
    """A sample as a line of a file, with its prompt's right `answers` if it has any."""
    return asdict(sample) | ({"answers": answers[sample.prompt_index]} if sample.prompt_index in answers else {})
