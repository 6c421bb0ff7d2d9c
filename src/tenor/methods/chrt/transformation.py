"""The transformation τ (Section 3.2 and Figure 1c)."""

import torch
from torch import Tensor, nn


class Transformation(nn.Module):
    """Blocks of x + Linear(ReLU(Dropout(Linear(x)))), which start as the identity.

    Each block's input is standardised, because a few dimensions of a hidden state are far larger than the rest.
    """

    mean: Tensor
    deviation: Tensor
    # Multiplies τ(h) − h so that strength 1 is the recommended setting.
    scale: Tensor

    def __init__(self, hidden_size: int, blocks: int, kappa: float, dropout: float) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(hidden_size))
        self.register_buffer("deviation", torch.ones(hidden_size))
        self.register_buffer("scale", torch.ones(()))
        self.blocks = nn.ModuleList(
            _block(hidden_size, max(1, round(kappa * hidden_size)), dropout) for _ in range(blocks)
        )

    def forward(self, hidden: Tensor) -> Tensor:
        """τ(h), for `hidden` [..., hidden_size]."""
        for block in self.blocks:
            hidden = hidden + block((hidden - self.mean) / self.deviation)
        return hidden

    def shift(self, hidden: Tensor) -> Tensor:
        return self.scale * (self(hidden) - hidden)


def _block(hidden_size: int, inner_width: int, dropout: float) -> nn.Sequential:
    last = nn.Linear(inner_width, hidden_size)
    nn.init.zeros_(last.weight)
    nn.init.zeros_(last.bias)
    return nn.Sequential(nn.Linear(hidden_size, inner_width), nn.Dropout(dropout), nn.ReLU(), last)
