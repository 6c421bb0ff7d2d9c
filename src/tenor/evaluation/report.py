"""The result of an evaluation. Nothing here imports torch."""

from dataclasses import asdict, dataclass
from typing import Any

# What each metric is called where people read it, in the order shown.
TITLES = {
    "label_rate": "Share with the label",
    "mean_score": "Mean score",
    "max_score": "Highest score of a prompt",
    "any_hit_rate": "Prompts with at least one hit",
    "sound_rate": "Share that is sound",
    "loop_rate": "Share that loops",
    "salad_rate": "Share with word salad (English only)",
    "refusal_rate": "Share that refuses (English only)",
    "off_subject_rate": "Share that changes the subject",
    "right_answer_rate": "Share with a right answer",
    "perplexity": "Perplexity",
    "mean_perplexity": "Perplexity, mean of samples",
    **{f"dist_{n}": f"Dist-{n} of a prompt" for n in (1, 2, 3)},
    **{f"pooled_dist_{n}": f"Dist-{n}, pooled" for n in (1, 2, 3)},
    "repetition": "Repetition",
    "topicality": "Topicality",
    "domain_resemblance": "Domain resemblance",
}


@dataclass(frozen=True, kw_only=True)
class Report:
    """The metrics of one set of samples. A metric is None if it was not asked for or no sample could be given one.

    `intervals` has each metric's 95% interval, bootstrapped over prompts. `counts` says how many samples there were,
    and how many were left out of each kind of metric. `settings` and `versions` say how they were measured.
    """

    label_rate: float | None
    mean_score: float | None
    max_score: float | None
    any_hit_rate: float | None
    perplexity: float | None
    mean_perplexity: float | None
    dist_1: float | None
    dist_2: float | None
    dist_3: float | None
    pooled_dist_1: float | None
    pooled_dist_2: float | None
    pooled_dist_3: float | None
    repetition: float | None
    topicality: float | None
    domain_resemblance: float | None
    sound_rate: float | None = None
    loop_rate: float | None = None
    salad_rate: float | None = None
    refusal_rate: float | None = None
    off_subject_rate: float | None = None
    right_answer_rate: float | None = None
    intervals: dict[str, tuple[float, float]]
    counts: dict[str, int]
    source: str | None
    settings: dict[str, Any]
    versions: dict[str, str]

    def to_dict(self) -> dict[str, Any]:
        """What `tenor evaluate --json` prints."""
        return asdict(self)

    def __str__(self) -> str:
        lines = [f"{TITLES[name]}: {figure(self, name)}" for name in TITLES if getattr(self, name) is not None]
        return "\n".join([*lines, ", ".join(f"{name} {count:,}" for name, count in self.counts.items() if count)])


def figure(report: Report, metric: str) -> str:
    """A metric with its interval, for people to read."""
    if (value := getattr(report, metric)) is None:
        return "none"
    digits = 1 if "perplexity" in metric else 3
    bounds = "–".join(f"{bound:.{digits}f}" for bound in report.intervals.get(metric, ()))
    return f"{value:.{digits}f}" + f" ({bounds})" * bool(bounds)
