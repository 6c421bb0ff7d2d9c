"""What the two ways of training a LoRA share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import TypeVar

from torch import Tensor

from tenor.methods.layers.prompts import TrainingPrompt
from tenor.runtime.distributed import gather, share_of

T = TypeVar("T")
# For each module's name, A [labels, rank, in_features] and B [labels, out_features, rank].
Factors = dict[str, tuple[Tensor, Tensor]]

# Enough to see a refusal, a language or a format hold.
FIXED_TOKENS = 20


@dataclass(frozen=True)
class Learned:
    factors: Factors
    # Written in all the rounds.
    texts: int
    tokens: int


def in_all_processes(work: Callable[[Sequence[TrainingPrompt]], list[T]], prompts: Sequence[TrainingPrompt]) -> list[T]:
    """Each process does its share, and all get the whole."""
    share = share_of(prompts)
    return list(chain.from_iterable(gather(work(share) if share else [])))
