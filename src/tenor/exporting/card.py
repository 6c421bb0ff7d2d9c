"""An export's model card, with the commands that run it in each engine."""

import json
import re
import shlex
from importlib.resources import files
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from tenor.chat.arguments import THINKING_SWITCHES
from tenor.control.binding import bind_steer, template_arguments
from tenor.control.card import render_card
from tenor.control.steer import Steer
from tenor.models.loading import model_name, model_revision
from tenor.runtime.hub import shareable_name
from tenor.runtime.logging import printable
from tenor.runtime.version import VERSION

_LIBRARIES = {"checkpoint": "transformers", "peft": "peft", "gguf": "gguf", "merged": "gguf", "mlx": "mlx"}


def export_card(format: str, model: PreTrainedModel, steer: Steer, **values: Any) -> str:
    templates, base = files("tenor.exporting") / "templates", shareable_name(model_name(model))
    template = "\n".join((templates / f"{part}.md.jinja").read_text("utf-8") for part in ("head", format, "foot"))
    arguments = template_arguments(steer, {})
    return render_card(
        template,
        _LIBRARIES[format],
        base,
        name=Path(base).name if base else "A model",
        version=VERSION,
        strengths=steer.named_strengths(),
        checks=_checks(steer),
        penalty=bind_steer(steer, model).repetition_penalty,
        revision=model_revision(model),
        template_arguments=arguments,
        with_arguments=lambda flag: f" {flag} {_shell_word(json.dumps(arguments))}" if arguments else "",
        thinking_off=any(arguments.get(name) is False for name in THINKING_SWITCHES),
        is_local=base != model_name(model),
        base=base or "BASE_MODEL",
        served_name=served_name(steer),
        check="# In another terminal, in the folder that holds the controls:\n"
        f"tenor export {_steer_flags(steer)} --check",
        shell=_shell_word,
        **values,
    )


def served_name(steer: Steer) -> str:
    """The name that the card's commands serve `steer` under. Every engine accepts it."""
    words = [f"{'away-from-' * (strength < 0)}{label}" for (_, label), strength in steer.terms.items()]
    return "-".join(re.findall("[a-z0-9]+", "-".join(words).lower()))[:60].strip("-") or "steered"


def _checks(steer: Steer) -> list[str]:
    """What training found of each control. Not its warnings, which can quote the training rows."""
    lines = []
    for control, strengths in steer.label_strengths().items():
        checks = control.metadata.checks
        verdict = "failed" if not checks.passed else "passed" if checks.generated else "skipped"
        lines.append(f"The control {verdict} its check in training.")
        for label in (label for label, strength in zip(control.labels, strengths, strict=True) if strength):
            figures = checks.generated.get(label)
            lines[-1] += f" Toward {label}: {f'at strength 1, {figures}' if figures else 'not checked'}."
    return lines


def _steer_flags(steer: Steer) -> str:
    controls = dict.fromkeys(control for control, _ in steer.terms)
    flags = [f"--control {_shell_word(shareable_name(control.location) or 'FOLDER')}" for control in controls]
    for label, strength in steer.named_strengths().items():
        flags.append(f"--{'toward' if strength > 0 else 'away-from'} {_shell_word(f'{label}={abs(strength):g}')}")
    return " ".join(flags)


def _shell_word(text: str) -> str:
    """On one line, so that it cannot end the card's code block."""
    return shlex.quote(" ".join(printable(text).splitlines()))
