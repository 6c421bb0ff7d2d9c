"""From the flags that commands which generate share to the arguments of `tenor.generate`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tenor.core.control import Control, load
from tenor.core.errors import TenorError, listed, unknown
from tenor.core.labels import normal_label
from tenor.core.model.loading import load_model, load_tokenizer
from tenor.core.options import option_name
from tenor.core.steer import Steer
from tenor.decoding.settings import Settings


@dataclass(frozen=True)
class Aim:
    """What one --toward or --away-from says."""

    control: Control
    label: str
    strength: float

    @property
    def steer(self) -> Steer:
        return self.control.toward(self.label, self.strength)

    @property
    def title(self) -> str:
        return f"{self.control._name}, {'toward' if self.strength > 0 else 'away from'} {self.label}"


def load_controls(sources: Sequence[str], settings: dict[str, str]) -> list[Control]:
    controls = [load(source) for source in sources]
    if settings and not controls:
        raise TenorError("--set changes a control's options. Name one with --control.")
    for typed, value in settings.items():
        index, name = _owner(controls, typed, "option", lambda control: list(control.options), option_name)
        controls[index] = controls[index].with_options(**{name: value})
    return controls


def parse_aims(controls: Sequence[Control], toward: Sequence[str], away_from: Sequence[str]) -> list[Aim]:
    """Every control must be pointed somewhere, or it would do nothing in silence."""
    if (toward or away_from) and not controls:
        raise TenorError("--toward and --away-from need a control. Name one with --control DIR.")
    aims, unused = [], dict(enumerate(controls))
    for sign, typed in [*((1, typed) for typed in toward), *((-1, typed) for typed in away_from)]:
        name, strength = _split_strength(controls, typed)
        index, label = _owner(controls, name, "label", lambda control: control.labels, normal_label)
        aims.append(Aim(controls[index], label, sign * strength))
        unused.pop(index, None)
    for control in unused.values():
        raise TenorError(
            f"Say where {control._name} should steer, with --toward or --away-from one of: {listed(control.labels)}."
        )
    return aims


def one_aim_each(controls: Sequence[Control], toward: Sequence[str], away_from: Sequence[str]) -> list[Aim]:
    """In the order of the controls, each at strength 1 or -1."""
    aims = sorted(parse_aims(controls, toward, away_from), key=lambda aim: controls.index(aim.control))
    if len(aims) > len(controls) or any(abs(aim.strength) != 1 for aim in aims):
        raise TenorError("Point each control at one label, with no strength. --strengths lists those to try.")
    return aims


def load_base(controls: Sequence[Control], model: str | None, device: str, dtype: str) -> tuple[Any, Any]:
    """The model and its tokenizer."""
    name = model or next((control.base_model for control in controls if control.base_model), None)
    if name is None:
        raise TenorError(
            "The control does not name its model. Name it with --model."
            if controls
            else "Name a control with --control DIR, or a base model with --model."
        )
    return load_model(name, device, dtype), load_tokenizer(name)


def sampling_arguments(*values: float | None) -> dict[str, Any]:
    """The sampling flags, in the order in which commands list them, checked before any model is loaded."""
    names = "max_new_tokens", "min_new_tokens", "temperature", "top_k", "top_p", "repetition_penalty"
    arguments = dict(zip(names, values, strict=True))
    Settings.resolve(arguments)
    return arguments


def uses_chat(controls: Sequence[Control], chat: bool | None) -> bool:
    return any(control.options["chat"] is True for control in controls) if chat is None else chat


def _split_strength(controls: Sequence[Control], typed: str) -> tuple[str, float]:
    name, equals, number = typed.rpartition("=")
    # A label may itself hold an equals sign, as in "<=50k".
    whole = {normal_label(typed), normal_label(typed.partition(":")[2])}
    if not equals or any(label in whole for control in controls for label in control.labels):
        return typed, 1.0
    try:
        return name, float(number)
    except ValueError:
        raise TenorError(f"The strength in {typed!r} is not a number. Write it as in {name}=0.8.") from None


def _owner(
    controls: Sequence[Control],
    typed: str,
    kind: str,
    names_of: Callable[[Control], list[str]],
    normal: Callable[[str], str],
) -> tuple[int, str]:
    """Which control a label or an option belongs to, and its name there. It may be typed as FOLDER_NAME:NAME."""
    folder, _, rest = typed.partition(":")
    found = [(index, normal(typed)) for index, control in enumerate(controls) if normal(typed) in names_of(control)]
    found = found or [
        (index, normal(rest))
        for index, control in enumerate(controls)
        if control._name == folder.strip() and normal(rest) in names_of(control)
    ]
    if not found:
        prefixed = len(controls) > 1
        raise unknown(kind, typed, [f"{c._name}:" * prefixed + name for c in controls for name in names_of(c)])
    if len(found) > 1:
        spellings = [f"{controls[index]._name}:{name}" for index, name in found]
        if len(set(spellings)) < len(spellings):
            raise TenorError(f"Two controls are both in folders called {controls[found[0][0]]._name}. Rename one.")
        raise TenorError(f"More than one control has the {kind} {typed!r}. Write one of: {listed(spellings)}.")
    return found[0]
