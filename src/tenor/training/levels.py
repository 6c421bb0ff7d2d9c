"""The end of training: setting each label's strength 1 at a level where generated text stays sound."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tenor.control.binding import NO_STEER
from tenor.control.control import Control
from tenor.control.manifest import GeneratedCheck
from tenor.control.options import by_label
from tenor.runtime.distributed import on_main_process
from tenor.runtime.errors import TenorError, listed, shortened, warn
from tenor.runtime.logging import logger
from tenor.training.trial import Outcome, Trial

# A level that does harm is multiplied by at most this, and never falls below this share of the first one tried.
_MAX_STEP, _MIN_SHARE = 0.7, 0.35
# The share of the samples that can go wrong without the check being sure of it.
_UNSEEN_LOSS = 1 / 6
# A constant strength starts from this share of a fading one's level, which is about what that averages.
_CONSTANT_SHARE = 0.5
_SAMPLES_SHOWN, _CHARACTERS_SHOWN = 2, 300


@dataclass
class Levels:
    """The options that were 'auto' with their values, and what the text was like at those."""

    options: dict[str, Any] = field(default_factory=dict)
    checks: dict[str, GeneratedCheck] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


def with_levels(control: Control, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> Control:
    """The control with its levels set by generating, and the result added to its checks. Warns of any harm."""
    samples, description = control.options["check_samples"], control._description
    trial = Trial(model, tokenizer, bool(control.options["chat"]), samples) if samples else None
    levels = on_main_process(lambda: find_levels(control, trial))
    for message in levels.warnings:
        warn(message)
    checks = description.checks.model_copy(
        update={
            "generated": levels.checks,
            "passed": description.checks.passed and not levels.warnings,
            "warnings": description.checks.warnings + levels.warnings,
        }
    )
    changes = {"checks": checks, "options": description.options | levels.options, "generation": None}
    return Control(description.model_copy(update=changes), control._weights, parts=control._parts)


def find_levels(control: Control, trial: Trial | None) -> Levels:
    """With no `trial`, or one that cannot run on this model, each level is the first that would have been tried."""
    try:
        return _Search(control, trial).run()
    except TenorError as error:
        levels = _Search(control, None).run()
        levels.warnings.append(f"The control's text could not be checked. {error}")
        return levels


class _Search:
    def __init__(self, control: Control, trial: Trial | None) -> None:
        self._control, self._trial, self._found = control, trial, Levels()
        self._base: Outcome | None = None

    def run(self) -> Levels:
        options, found = self._control.options, self._found
        # With no fade, the two levels are one.
        fades = bool(options["fade"])
        if fades and (
            guarding := [each for each in self._control.labels if each not in self._control._fading_labels()]
        ):
            logger.info(f"A steer toward {listed(guarding)} never fades: its texts have no words of their own.")
        levels, outcomes = self._search("level", dict.fromkeys(self._control.labels, 1.0), "at strength 1")
        for label, outcome in outcomes.items():
            self._report(label, levels[label], outcome)
        if "constant_level" in options:
            can_fade = self._control._fading_labels()
            first = {label: level * (_CONSTANT_SHARE if label in can_fade else 1) for label, level in levels.items()}
            if fades:
                self._search("constant_level", first, "at the constant strength of an export", fade=None)
            else:
                found.options["constant_level"] = levels | by_label(options["constant_level"], levels)
        return found

    def _search(
        self, option: str, first: dict[str, float], where: str, **settings: Any
    ) -> tuple[dict[str, float], dict[str, Outcome]]:
        """Lower each label's level from `first` until it does no harm. A level that the user set is only checked."""
        fixed = by_label(self._control.options[option], first)
        levels, outcomes, pending = first | fixed, dict[str, Outcome](), list(first)
        lowest = {label: round(_MIN_SHARE * level, 3) for label, level in first.items()} | fixed
        while self._trial and pending:
            logger.info(
                f"Generating {where}, toward {', '.join(f'{each} (level {levels[each]:g})' for each in pending)}."
            )
            outcomes |= self._outcomes(self._control.with_options(**{option: levels}, **settings), pending)
            pending = [label for label in pending if levels[label] > lowest[label] and self._harms(outcomes[label])]
            for label in pending:
                levels[label] = max(lowest[label], round(levels[label] * self._step_down(outcomes[label]), 3))
        for label, outcome in outcomes.items():
            if harms := self._harms(outcome):
                self._found.warnings.append(
                    f"Toward {label!r} {where}, {' and '.join(harms)}. Use a lower strength: `tenor sweep` finds one."
                )
        self._found.options[option] = levels
        return levels, outcomes

    def _step_down(self, outcome: Outcome) -> float:
        """Greater harm takes a longer step. A short one would stop where the harm is real but too small to be seen."""
        assert self._base
        loss = (self._base.sound - outcome.sound) / len(outcome.samples)
        return _UNSEEN_LOSS / max(loss, _UNSEEN_LOSS / _MAX_STEP)

    def _outcomes(self, control: Control, labels: Sequence[str]) -> dict[str, Outcome]:
        assert self._trial
        steers = [control.toward(label) for label in labels]
        if self._base:
            return dict(zip(labels, self._trial.run(steers), strict=True))
        self._base, *outcomes = self._trial.run([NO_STEER, *steers])
        return dict(zip(labels, outcomes, strict=True))

    def _harms(self, outcome: Outcome) -> list[str]:
        assert self._base
        return outcome.harms(self._base)

    def _report(self, label: str, level: float, outcome: Outcome) -> None:
        assert self._base and self._trial
        self._found.checks[label] = check = GeneratedCheck(
            samples=len(outcome.samples),
            sound=outcome.sound,
            base_sound=self._base.sound,
            questions=len(self._trial.questions),
            right=outcome.right_answers,
            base_right=self._base.right_answers,
        )
        logger.info(f"Toward {label}, at level {level:g}: {check}.")
        for sample in outcome.samples[:_SAMPLES_SHOWN]:
            logger.info(f"  [{sample.prompt}] {shortened(' '.join(sample.text.split()), _CHARACTERS_SHOWN)}")
