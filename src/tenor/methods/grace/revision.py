"""The gradient step of Section 3.4. It makes a new discriminator for one sequence, and leaves the old one as it was."""

from dataclasses import replace

import torch
from torch import Tensor

from tenor.methods.common.discriminator import Discriminator
from tenor.methods.grace.equations import descend, target_log_probability
from tenor.models.twin import frozen_twin

# The authors' code steps the encoder by 1e-5 and the classifier by 3e-4.
_CLASSIFIER_RATE_RATIO = 30


def stepped(discriminator: Discriminator, tokens: Tensor, strengths: Tensor, rate: float) -> Discriminator:
    """D_{Θ−ΔΘ}: the discriminator after one step toward the wanted labels on `tokens` [length]."""
    with torch.inference_mode(False), torch.enable_grad():
        encoder = frozen_twin(discriminator.encoder)
        weight, bias = (tensor.clone().requires_grad_() for tensor in (discriminator.weight, discriminator.bias))
        moved = replace(discriminator, encoder=encoder, weight=weight, bias=bias)
        weights = [encoder.get_parameter(name).requires_grad_() for name in discriminator.tuned] + [weight, bias]
        loss = -target_log_probability(moved.classify(moved.last_state(tokens.clone())), strengths)
        # An expert that no token was routed to has no gradient.
        gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
        rates = [rate] * len(discriminator.tuned) + [rate * _CLASSIFIER_RATE_RATIO] * 2
        for parameter, gradient, step_size in zip(weights, gradients, rates, strict=True):
            parameter.requires_grad_(False).data = descend(parameter.data, gradient.contiguous(), step_size)
    return moved
