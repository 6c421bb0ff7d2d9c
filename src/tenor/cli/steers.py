"""From the flags that commands which generate share to the arguments of `tenor.generate`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tenor.chat.arguments import check_template_arguments
from tenor.cli import flags
from tenor.control.binding import template_arguments
from tenor.control.control import Control, load
from tenor.control.naming import find_label, find_option, split_strength
from tenor.control.steer import Steer
from tenor.engine.sampling_params import SamplingParams
from tenor.models.loading import load_model, load_tokenizer
from tenor.runtime.errors import TenorError, listed


@dataclass(frozen=True)
class Aim:
    """What one --toward or --away-from says."""

    control: Control
    label: str
    strength: float

    @property
    def steer(self) -> Steer:
        return self.control.toward(self.label, self.strength)


def load_controls(sources: Sequence[str], settings: dict[str, str]) -> list[Control]:
    controls = [load(source) for source in sources]
    if settings and not controls:
        raise TenorError("--set changes a control's options. Name one with --control.")
    for typed, value in settings.items():
        index, name = find_option(controls, typed)
        controls[index] = controls[index].with_options(**{name: value})
    return controls


def parse_aims(controls: Sequence[Control], toward: Sequence[str], away_from: Sequence[str]) -> list[Aim]:
    if (toward or away_from) and not controls:
        raise TenorError("--toward and --away-from need a control. Name one with --control DIR.")
    aims = []
    for sign, typed in [*((1, typed) for typed in toward), *((-1, typed) for typed in away_from)]:
        name, strength = split_strength(controls, typed)
        index, label = find_label(controls, name)
        aims.append(Aim(controls[index], label, sign * strength))
    return aims


def parse_steer(controls: Sequence[Control], toward: Sequence[str] | None, away_from: Sequence[str] | None) -> Steer:
    """Every control must be pointed somewhere, or it would do nothing in silence."""
    aims = parse_aims(controls, toward or [], away_from or [])
    for control in controls:
        if all(aim.control is not control for aim in aims):
            raise TenorError(
                f"Say where {control._name} should steer, with --toward or --away-from one of: "
                f"{listed(control.labels)}."
            )
    return sum((aim.steer for aim in aims), Steer({}))


def parse_template_arguments(steer: Steer, typed: list[str] | None) -> dict[str, Any]:
    return template_arguments(steer, check_template_arguments(flags.parse_template_arguments(typed)))


def load_base(
    controls: Sequence[Control],
    model: str | None,
    device: str,
    dtype: str,
    revision: str | None = None,
    quantize: str | None = None,
) -> tuple[Any, Any]:
    """The model and its tokenizer."""
    name = base_name(controls, model)
    revision = revision or trained_revision(controls, name)
    return load_model(name, device, dtype, revision, quantize), load_tokenizer(name, revision)


def trained_revision(controls: Sequence[Control], model: str) -> str | None:
    records = (control._description.base_model for control in controls)
    return next((record.revision for record in records if record.name == model), None)


def base_name(controls: Sequence[Control], model: str | None) -> str:
    name = model or next((control.base_model for control in controls if control.base_model), None)
    if name is None:
        raise TenorError(
            "The control does not name its model. Name it with --model."
            if controls
            else "Name a control with --control DIR, or a base model with --model."
        )
    return name


def sampling_arguments(*values: float | None) -> dict[str, Any]:
    """The sampling flags, in the order in which commands list them, checked before any model is loaded."""
    names = "max_new_tokens", "min_new_tokens", "temperature", "top_k", "top_p", "repetition_penalty"
    arguments = dict(zip(names, values, strict=True))
    SamplingParams.resolve(arguments)
    return arguments
