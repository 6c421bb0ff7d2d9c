"""CHRT's options."""

from typing import Literal

from pydantic import Field

from tenor.core.options import GuardSetting, Number, PositiveOrOff, guard_field
from tenor.methods.calibration import USUAL_DIVERGENCE
from tenor.methods.guiders import GuiderOptions


class ChrtOptions(GuiderOptions):
    lambda_: Number = Field(
        1 / 3, alias="lambda", ge=0, lt=1, description="λ: the weight of the preservation loss against the contrast."
    )
    margin: Number = Field(1.0, ge=0, description="δ: the margin of the triplet loss.")
    kappa: Number = Field(0.5, gt=0, le=16, description="κ: a block's inner width, as a share of the model's.")
    blocks: int = Field(2, ge=1, le=32, description="Blocks in the transformation.")
    dropout: Number = Field(0.1, ge=0, lt=1, description="Dropout inside each block.")
    epochs: int = Field(2, ge=1, le=1000, description="Passes of the transformation over the hidden states.")
    learning_rate: Number = Field(3e-4, gt=0, le=1, description="The transformation's peak learning rate.")
    state_tokens: int = Field(16_000, ge=1, description="Most tokens whose states the transformation learns from.")
    divergence: Literal["auto"] | PositiveOrOff = Field(
        "auto",
        description="Scale τ so that strength 1 moves the next token's distribution by this many nats, or 'off'. "
        f"'auto': {USUAL_DIVERGENCE}, but off if lambda is given, so that λ sets the strength as in the paper.",
    )
    guard: GuardSetting = guard_field(200)

    @property
    def wanted_divergence(self) -> float | None:
        if self.divergence != "auto":
            return self.divergence
        return None if "lambda_" in self.model_fields_set else USUAL_DIVERGENCE
