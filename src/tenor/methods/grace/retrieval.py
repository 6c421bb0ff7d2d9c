"""Attribute retrieval and debiasing (Sections 3.2.2 and 3.3.1), for one control or for several at once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tenor.methods.grace.equations import attribute_sets, confident_labels, mean_distribution
from tenor.methods.grace.retriever import Retriever


@dataclass(frozen=True)
class Retrieval:
    """The sets N⁺ and N⁻ of one row at one step, pooled over the controls' repositories."""

    # Each control's members of either set.
    items: list[Tensor]
    # For all those in turn: their weights [items] in each set, and their distributions [items, k].
    wanted: Tensor
    unwanted: Tensor
    tokens: Tensor
    probabilities: Tensor

    def positive(self, vocabulary: int) -> Tensor:
        """P⁺ [vocabulary]."""
        return mean_distribution(self.tokens, self.probabilities, self.wanted, vocabulary)

    def difference(self, vocabulary: int) -> Tensor:
        """ΔP = P⁺ − P⁻ [vocabulary]."""
        return self.positive(vocabulary) - mean_distribution(self.tokens, self.probabilities, self.unwanted, vocabulary)


def retrieve(retrievers: Sequence[Retriever], strengths: Sequence[Tensor], neighbours: Sequence[Tensor]) -> Retrieval:
    """From each control's `neighbours`. Every control judges all of them by its `strengths`, and the sets intersect."""
    members, weights, distributions = [], [], []
    for owner, items in zip(retrievers, neighbours, strict=True):
        judged = [_sets(judge, by_label, owner, items) for judge, by_label in zip(retrievers, strengths, strict=True)]
        sets = math.prod(judged, start=torch.ones(2, len(items)))
        members.append(items[kept := sets.any(0)])
        weights.append(sets[:, kept])
        distributions.append(owner.distributions(members[-1]))
    widest = max(tokens.shape[1] for tokens, _ in distributions)
    tokens, probabilities = (
        torch.cat([torch.nn.functional.pad(stored, (0, widest - stored.shape[1])) for stored in column])
        for column in zip(*distributions, strict=True)
    )
    wanted, unwanted = torch.cat(weights, 1)
    return Retrieval(members, wanted, unwanted, tokens, probabilities)


def _sets(judge: Retriever, strengths: Tensor, owner: Retriever, items: Tensor) -> Tensor:
    """The weights [2, items] in one control's N⁺ and N⁻."""
    confident = confident_labels(judge.attributes_of(owner.repository)[items], judge.options.threshold)
    wanted, unwanted = attribute_sets(confident, strengths)
    if judge.options.without == "attribute":
        wanted = torch.ones_like(wanted)
    return torch.stack([wanted, unwanted * (judge.options.without not in ("attribute", "debias"))])
