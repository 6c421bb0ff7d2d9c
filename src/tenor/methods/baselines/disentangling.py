"""Bayes disentanglement (Yu et al. 2021), which parts a label from the domain of the file that it was learned from.

A model of a label's text also learns what all the file's texts share. Jigsaw's non-toxic rows are still quarrels, so
writing like them makes text no less toxic. Dividing by the model of all the labels leaves only the label's own part.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator

from tenor.control.options import FADE, FadeSetting, Options, fade_field, off_is_none
from tenor.methods.baselines.conditioned import Blend, Conditioned
from tenor.methods.common.calibration import Calibrated, calibrated_field, measured_value


class DisentanglingOptions(Options):
    disentangle: Annotated[Calibrated | None, BeforeValidator(off_is_none)] = calibrated_field(
        "Leave out the domain that the labels share, unless 'off'. The weight of what remains"
    )
    # What remains is a shift, whose effect builds up along a text.
    fade: FadeSetting = fade_field(FADE)

    values_before_added: ClassVar[Mapping[str, Any]] = {**Options.values_before_added, "disentangle": None}


def blend_of(by_label: Sequence[Conditioned], options: DisentanglingOptions) -> Blend:
    return Blend(by_label, None if options.disentangle is None else measured_value("disentangle", options.disentangle))
