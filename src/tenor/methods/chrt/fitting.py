"""Fitting each label's transformation to the guiders' states (Section 3.4)."""

import math

import torch
from torch import Tensor

from tenor.methods.chrt.equations import contrast_pair, contrastive_loss, joint_loss, preservation_loss
from tenor.methods.chrt.options import ChrtOptions
from tenor.methods.chrt.states import States
from tenor.methods.chrt.transformation import Transformation
from tenor.models.onednn import use_fast_matmul
from tenor.runtime.optimiser import Optimiser
from tenor.runtime.progress import Advance, progress

_STATES_A_STEP = 256
_STATES_FOR_STATISTICS = 8192
# The guiders may move a dimension this many times as far as the median one.
_MAX_MOVE = 35


def fit_transformations(states: States, options: ChrtOptions, device: torch.device) -> list[Transformation]:
    count, labels = len(states), len(states.guiders)
    sample, guided = (each.to(device) for each in states.batch(torch.randperm(count)[:_STATES_FOR_STATISTICS]))
    # With a divergence the shift is rescaled afterwards, so its size here does not matter.
    excess = excess_of_outliers(guided - sample[:, None]) if options.divergence is None else 0.0
    with progress("Training the transformations", labels * options.epochs * count) as advance:
        return [_fit(states, label, sample, excess, options, advance) for label in range(labels)]


def excess_of_outliers(moves: Tensor) -> Tensor:
    """The share [hidden_size] to take off each dimension of the guiders' `moves` [states, labels, hidden_size].

    A few dimensions of a state are huge, and guiders drift in them hundreds of times as far as in the rest. Left so,
    they alone would set the distances of Equation 1, and with those the size of the shift.
    """
    sizes = moves.square().mean((0, 1)).sqrt()
    return 1 - (_MAX_MOVE * sizes.median() / sizes.clamp(min=1e-12)).clamp(max=1)


def _fit(
    states: States, label: int, sample: Tensor, excess: Tensor | float, options: ChrtOptions, advance: Advance
) -> Transformation:
    count, hidden_size = len(states), states.base.shape[1]
    transformation = Transformation(hidden_size, options.blocks, options.kappa, options.dropout).to(sample.device)
    use_fast_matmul(transformation)
    transformation.mean.copy_(sample.mean(0))
    transformation.deviation.copy_(sample.std(0, correction=0).clamp(min=1e-3))
    steps = options.epochs * math.ceil(count / _STATES_A_STEP)
    optimiser = Optimiser(transformation.parameters(), options.learning_rate, steps)
    for _ in range(options.epochs):
        for batch in torch.randperm(count).split(_STATES_A_STEP):
            hidden, guided = (each.to(sample.device) for each in states.batch(batch))
            positive, negative = contrast_pair(guided - excess * (guided - hidden[:, None]), label)
            transformed = transformation(hidden)
            contrastive = contrastive_loss(transformed, positive, negative, options.margin)
            optimiser.step(joint_loss(preservation_loss(transformed, hidden), contrastive, options.lambda_))
            advance(len(batch))
    return transformation.eval().requires_grad_(False)
