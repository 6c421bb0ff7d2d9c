"""Keys and values that each label learns in place of those of its code.

A short fine-tuning on label names alone does not teach a model to heed them: it learns all the labels' text as one,
and writes that mixture under every name. A prefix belongs to one label, and is learned in a few dozen steps.
"""

from collections.abc import Mapping
from itertools import count, takewhile

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tenor.engine.kv_cache import KeysAndValues, cache_traits
from tenor.engine.model_runner import ModelRunner
from tenor.methods.baselines.conditioned import Conditioned
from tenor.models.twin import frozen_twin

INNER_WIDTH = 256
LEARNING_RATE = 1e-3


class LabelPrefixes(nn.Module):
    """For each layer, a two-layer perceptron that moves the keys and values of `codes` [labels, length].

    It starts as the identity. A model that keeps anything but keys and values gets no prefix.
    """

    def __init__(self, model: PreTrainedModel, codes: Tensor, inner_width: int = INNER_WIDTH) -> None:
        super().__init__()
        self.codes, self.layers = codes, nn.ModuleList()
        self._past: KeysAndValues = ()
        if cache_traits(model).is_attention_only:
            tokens = codes.to(model.device)
            _, self._past = ModelRunner(frozen_twin(model)).forward_from((), tokens, torch.ones_like(tokens))
        for keys, values in zip(self._past[::2], self._past[1::2], strict=True):
            width = keys.shape[1] * (keys.shape[3] + values.shape[3])
            last = nn.Linear(inner_width, width)
            nn.init.zeros_(last.weight)
            nn.init.zeros_(last.bias)
            self.layers.append(nn.Sequential(nn.Linear(width, inner_width), nn.ReLU(), last).to(keys.device))

    def forward(self, labels: Tensor) -> KeysAndValues:
        """The prefix of each of `labels` [rows]."""
        prefix: list[Tensor] = []
        for layer, keys, values in zip(self.layers, self._past[::2], self._past[1::2], strict=True):
            by_token = torch.cat([keys, values], 3).float().transpose(1, 2)
            # Two codes' states are much alike. The map reads how they differ, or it would move both the same way.
            own = (by_token - by_token.mean(0)).flatten(2)
            moved = by_token + layer(nn.functional.layer_norm(own, own.shape[2:])).view_as(by_token)
            prefix += moved.transpose(1, 2)[labels].split([keys.shape[3], values.shape[3]], 3)
        return prefix

    def saved(self) -> dict[str, Tensor]:
        """The labels are fixed, so the map's results are all that generation needs."""
        prefix = [states.detach().cpu().contiguous() for states in self(torch.arange(len(self.codes)))]
        return {f"prefix.{index}": states for index, states in enumerate(prefix)} | {"codes": self.codes}


def under_each_label(model: PreTrainedModel, weights: Mapping[str, Tensor]) -> list[Conditioned]:
    """`model` under each label's code, and its prefix if `weights` has any."""
    prefix = [weights[name] for name in takewhile(weights.__contains__, (f"prefix.{index}" for index in count()))]
    codes = enumerate(weights["codes"].tolist())
    return [Conditioned(model, code, [states[label, None] for states in prefix]) for label, code in codes]
