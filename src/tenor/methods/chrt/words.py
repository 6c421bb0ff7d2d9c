"""A fixed direction toward each label's words.

It comes from a bag-of-words classifier over the head's own rows. That runs no model, so it can read far more text than
the guiders, and it carries over to words that the text lacks but that lie near those it has.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tenor.methods.chrt.equations import contrast_pair
from tenor.methods.chrt.states import States
from tenor.models.encoding import Encoded
from tenor.models.head import Head

# Heavy, since a direction that merely separates the labels also promotes rare words that happen to lie along it.
_PENALTY = 0.2
_ITERATIONS = 60
_GATE_PENALTY, _GATE_STATES = 0.002, 8192


def word_directions(model: PreTrainedModel, texts: Mapping[str, Sequence[Encoded]]) -> Tensor:
    """[labels, hidden_size]. Added to h, a label's raises each token's logit by its evidence for that label."""
    features = _bags(model, [text for label_texts in texts.values() for text in label_texts])
    sizes = torch.tensor([len(label_texts) for label_texts in texts.values()])
    weight, _ = _logistic_regression(features, sizes, _PENALTY)
    return torch.cat([torch.sub(*contrast_pair(weight[None], label)) for label in range(len(texts))])


def word_gate(states: States) -> Tensor:
    """Weights and then a bias [hidden_size + 1]. Their sigmoid is near 0 within a plain answer, and near 1 elsewhere.

    τ learns to leave an answer alone, but a fixed direction has to be told.
    """
    elsewhere = states.base[torch.randperm(len(states.base))[:_GATE_STATES]]
    hidden = torch.cat([states.answers, elsewhere])
    mean, deviation = hidden.mean(0), hidden.std(0, correction=0).clamp(min=1e-3)
    sizes = torch.tensor([len(states.answers), len(elsewhere)])
    weight, bias = (
        each[1] - each[0] for each in _logistic_regression((hidden - mean) / deviation, sizes, _GATE_PENALTY)
    )
    return torch.cat([weight / deviation, (bias - (mean / deviation) @ weight)[None]])


def _logistic_regression(features: Tensor, sizes: Tensor, penalty: float) -> tuple[Tensor, Tensor]:
    """Weights [classes, features] and biases, for rows that come class by class. Each class counts the same."""
    truth = torch.arange(len(sizes)).repeat_interleave(sizes)
    weight, bias = torch.zeros(len(sizes), features.shape[1]), torch.zeros(len(sizes))
    search = torch.optim.LBFGS(
        [weight.requires_grad_(), bias.requires_grad_()], max_iter=_ITERATIONS, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        search.zero_grad()
        error = nn.functional.cross_entropy(features @ weight.T + bias, truth, weight=1 / sizes)
        (total := error + penalty * weight.square().sum()).backward()
        return total.detach()

    search.step(loss)
    return weight.detach(), bias.detach()


@torch.no_grad()
def _bags(model: PreTrainedModel, texts: Sequence[Encoded]) -> Tensor:
    """Each text's centred rows of the head, summed [texts, hidden_size], at one scale for texts of any length."""
    used, places, counts = torch.tensor([token for text in texts for token in text.text]).unique(
        return_inverse=True, return_counts=True
    )
    rows, lengths = Head(model).rows(used), torch.tensor([len(text.text) for text in texts])
    rows -= (counts / counts.sum()) @ rows
    bags = nn.functional.embedding_bag(places, rows, lengths.cumsum(0) - lengths, mode="sum") / lengths[:, None].sqrt()
    return bags / bags.std().clamp(min=1e-12)
