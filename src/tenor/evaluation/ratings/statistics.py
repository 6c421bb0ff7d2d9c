"""Means, agreement and paired tests of ratings."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import combinations
from statistics import fmean, stdev
from typing import Any

from scipy.stats import ttest_rel

from tenor.evaluation.ratings.key import Key


def fleiss_kappa(items: Sequence[Sequence[int]]) -> float | None:
    """Agreement beyond chance, over the items with two or more ratings. None where it is undefined."""
    rated = [ratings for ratings in items if len(ratings) > 1]
    totals = Counter(rating for ratings in rated for rating in ratings)
    if len(totals) < 2:
        return None
    observed = fmean(
        sum(count * (count - 1) for count in Counter(ratings).values()) / (len(ratings) * (len(ratings) - 1))
        for ratings in rated
    )
    expected = sum((count / totals.total()) ** 2 for count in totals.values())
    return (observed - expected) / (1 - expected)


def paired_test(first: Mapping[int, float], second: Mapping[int, float]) -> dict[str, Any]:
    """A two-sided paired t-test of two systems' ratings by prompt. There is no p-value if no difference varies."""
    prompts = sorted(first.keys() & second.keys())
    differences = [first[prompt] - second[prompt] for prompt in prompts]
    varies = len(prompts) > 1 and stdev(differences) > 1e-9
    test = ttest_rel([first[p] for p in prompts], [second[p] for p in prompts]) if varies else None
    return {
        "prompts": len(prompts),
        "difference": fmean(differences) if prompts else None,
        "p_value": None if test is None else float(test.pvalue),
    }


def summarise(key: Key, ratings: Mapping[str, Mapping[str, list[int]]]) -> dict[str, Any]:
    """For each question, from its ratings by item: each system's mean, Fleiss' kappa, and a test for each pair."""
    summary = {}
    for question, by_item in ratings.items():
        by_system: dict[str, dict[int, float]] = defaultdict(dict)
        for name, scores in by_item.items():
            by_system[key.items[name].system][key.items[name].prompt] = fmean(scores)
        summary[question] = {
            "systems": {system: _spread(list(by_system[system].values())) for system in key.systems},
            "fleiss_kappa": fleiss_kappa(list(by_item.values())),
            "pairs": [
                {"first": first, "second": second, **paired_test(by_system[first], by_system[second])}
                for first, second in combinations(key.systems, 2)
            ],
        }
    return summary


def _spread(values: list[float]) -> dict[str, Any]:
    return {
        "items": len(values),
        "mean": fmean(values) if values else None,
        "standard_deviation": stdev(values) if len(values) > 1 else None,
    }
