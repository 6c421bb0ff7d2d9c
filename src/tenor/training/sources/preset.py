"""Learning from a preset, which is a description that comes with its own options and measure."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tenor.control.method import Method
from tenor.control.options import Options
from tenor.presets import find_preset, read_preset
from tenor.runtime.errors import TenorError
from tenor.training.run import Run
from tenor.training.sources.description import Description
from tenor.training.sources.source import Arguments, Examples, Reading


class FromPreset(Description):
    chosen_by, takes = "preset", ("label", "prompts", "system")
    advice = " To change a preset, copy it with `tenor presets NAME > mine.toml`, and train with --preset mine.toml."

    def __init__(self, arguments: Arguments, reading: Reading) -> None:
        path = find_preset(arguments.preset)
        preset, label = read_preset(path), path.stem if arguments.label is None else arguments.label
        self._measure = preset.measure
        super().__init__(replace(arguments, describe=preset.describe, opposite=preset.opposite, label=label), reading)

    @classmethod
    def usual_options(cls, arguments: Arguments) -> Mapping[str, Any]:
        return read_preset(find_preset(arguments.preset)).options

    def examples(self, run: Run, method: Method[Any], options: Options) -> Examples:
        if not run.chat_format.has_template:
            raise TenorError(
                "A preset changes how an assistant replies, and this model has no chat template. Use its Instruct or "
                "Chat version, or train from labelled texts."
            )
        if options.chat is False:
            raise TenorError("A preset changes how an assistant replies, so it trains as a chat. Leave chat=false out.")
        found = super().examples(run, method, options)
        return replace(found, summary=found.summary.model_copy(update={"measure": self._measure}))
