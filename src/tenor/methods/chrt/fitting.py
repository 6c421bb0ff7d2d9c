"""Fitting each label's transformation to the guiders' states (Section 3.4), and setting its strength."""

import math

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tenor.core.console import Advance, progress
from tenor.core.model.head import Head
from tenor.core.optimiser import Optimiser
from tenor.methods.calibration import PLACES, label_scales, likeliest, scale_for_divergence
from tenor.methods.chrt.equations import contrast_pair, contrastive_loss, joint_loss, preservation_loss
from tenor.methods.chrt.options import ChrtOptions
from tenor.methods.chrt.states import States
from tenor.methods.chrt.transformation import Transformation

_STATES_A_STEP = 256
_STATES_FOR_STATISTICS = 8192


def fit_transformations(
    model: PreTrainedModel, states: States, options: ChrtOptions
) -> tuple[nn.ModuleList, list[bool]]:
    """One transformation for each label, and whether each steers so gently that it needs no guard."""
    count, labels, _ = states.guided.shape
    sample = states.base[torch.randperm(count)[:_STATES_FOR_STATISTICS]].to(model.device)
    with progress("Training the transformations", labels * options.epochs * count) as advance:
        fitted = [_fit(states, label, sample, options, advance) for label in range(labels)]
    if (nats := options.wanted_divergence) is None:
        return nn.ModuleList(fitted), [False] * labels
    with torch.no_grad():
        hidden, head = sample[:PLACES], Head(model)
        logits, tokens = likeliest(head, hidden.to(model.dtype))
        shifts = [head.own_tokens(each(hidden).to(model.dtype), tokens) - logits for each in fitted]
        scales, gentle = label_scales([scale_for_divergence(logits, shift, nats) for shift in shifts])
    for transformation, scale in zip(fitted, scales, strict=True):
        transformation.scale.fill_(scale)
    return nn.ModuleList(fitted), gentle


def _fit(states: States, label: int, sample: Tensor, options: ChrtOptions, advance: Advance) -> Transformation:
    count, width = states.base.shape
    transformation = Transformation(width, options.blocks, options.kappa, options.dropout).to(sample.device)
    transformation.mean.copy_(sample.mean(0))
    transformation.deviation.copy_(sample.std(0, correction=0).clamp(min=1e-3))
    steps = options.epochs * math.ceil(count / _STATES_A_STEP)
    optimiser = Optimiser(transformation.parameters(), options.learning_rate, steps)
    for _ in range(options.epochs):
        for batch in torch.randperm(count).split(_STATES_A_STEP):
            hidden = states.base[batch].to(sample.device)
            positive, negative = contrast_pair(states.guided[batch].to(sample.device), label)
            transformed = transformation(hidden)
            contrastive = contrastive_loss(transformed, positive, negative, options.margin)
            optimiser.step(joint_loss(preservation_loss(transformed, hidden), contrastive, options.lambda_))
            advance(len(batch))
    return transformation.eval().requires_grad_(False)
