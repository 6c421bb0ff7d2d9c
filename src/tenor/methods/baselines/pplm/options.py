"""PPLM's options."""

from pydantic import Field

from tenor.control.options import CountOrOff, Number, check_samples_field, generation_option
from tenor.methods.baselines.words import WordOptions
from tenor.methods.common.calibration import Calibrated, calibrated_field


class PplmOptions(WordOptions):
    epochs: int = Field(5, ge=1, le=1000, description="Passes of the classifier over the model's states.")
    learning_rate: Number = Field(2e-3, gt=0, le=1, description="The classifier's peak learning rate.")
    step_size: Calibrated = calibrated_field("α: the length of a gradient step")
    iterations: int = generation_option(3, "m: gradient steps for each token.", ge=1, le=100)
    kl_weight: Number = generation_option(0.01, "λ_KL: the weight of the divergence from the unperturbed model.", ge=0)
    fusion: Number = generation_option(
        0.95, "γ_gm: the perturbed distribution's weight in the geometric mean.", gt=0, le=1
    )
    window: CountOrOff = generation_option(None, "Perturb only this many of the latest positions, or 'off' for all.")
    # With gradient steps for every token, the check's paragraphs would take many times as long as the training.
    check_samples: int = check_samples_field(0)
