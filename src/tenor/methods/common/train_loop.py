"""Gradient descent over texts, in batches of similar length. Each process takes its own batch at each step."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from tenor.methods.common.reading import similar_batches
from tenor.models.encoding import Encoded
from tenor.runtime.distributed import num_processes, on_main_process, process_index
from tenor.runtime.optimiser import Optimiser
from tenor.runtime.progress import Advance, progress

TOKENS_A_STEP = 384


def token_count(texts: Mapping[str, Sequence[Encoded]]) -> int:
    return sum(len(text) for label_texts in texts.values() for text in label_texts)


def within_budget(texts: Mapping[str, Sequence[Encoded]], tokens: int) -> dict[str, Sequence[Encoded]]:
    """About `tokens` tokens of text, shared equally by the labels. Each label's texts are already in random order."""
    share = tokens // len(texts)
    return {
        label: label_texts[: bisect_left(list(accumulate(map(len, label_texts))), share) + 1]
        for label, label_texts in texts.items()
    }


def sample_texts(texts: Mapping[str, Sequence[Encoded]], tokens: int) -> list[Encoded]:
    return [text for label_texts in within_budget(texts, tokens).values() for text in label_texts]


def train_loop(
    texts: Sequence[Encoded],
    epochs: int,
    optimiser_for: Callable[[int], Optimiser],
    loss: Callable[[list[int]], Tensor],
    advance: Advance,
) -> None:
    """`optimiser_for` is given the number of steps, `loss` a batch's places in `texts`, and `advance` its tokens."""
    batches = list(similar_batches(texts, TOKENS_A_STEP))
    order = [batches[index] for _ in range(epochs) for index in torch.randperm(len(batches)).tolist()]
    starts = range(0, len(order), num_processes())
    optimiser = optimiser_for(len(starts))
    for start in starts:
        # A process with no batch left for the last step takes one of the first again.
        optimiser.step(loss(order[(start + process_index()) % len(order)]), data_parallel=True)
        advance(sum(len(texts[place]) for batch in order[start : start + num_processes()] for place in batch))
    # A loss may draw random numbers, and what follows must start alike in every process.
    torch.set_rng_state(on_main_process(torch.get_rng_state))


def train_loop_over_labels(
    title: str,
    texts: Mapping[str, Sequence[Encoded]],
    epochs: int,
    optimiser_for: Callable[[int], Optimiser],
    loss: Callable[[list[Encoded], Tensor], Tensor],
) -> None:
    """`loss` is given a batch of every label's texts, and their labels' numbers [texts]."""
    rows = [(text, label) for label, label_texts in enumerate(texts.values()) for text in label_texts]
    # Shuffled first, so that texts of one length are not also of one label.
    rows = [rows[index] for index in torch.randperm(len(rows)).tolist()]
    mixed, labels = [text for text, _ in rows], torch.tensor([label for _, label in rows])
    with progress(title, epochs * token_count(texts)) as advance:
        train_loop(mixed, epochs, optimiser_for, lambda batch: loss([mixed[i] for i in batch], labels[batch]), advance)
