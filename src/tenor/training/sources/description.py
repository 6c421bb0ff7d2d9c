"""Learning from a description of a voice."""

from typing import Any, ClassVar

from tenor.control.manifest import DataSummary
from tenor.control.method import Method, Voice
from tenor.control.options import Options
from tenor.data.examples import read_given_prompts
from tenor.data.labels import normal_label
from tenor.data.values import as_text
from tenor.models.encoding import plain_tokens
from tenor.models.loading import context_length
from tenor.runtime.errors import TenorError
from tenor.training.run import Run
from tenor.training.sources.source import Arguments, Examples, Reading, Source

MAX_DESCRIPTION_CHARACTERS = 4000


class Description(Source):
    chosen_by, gives, usual_method = "describe", "voice", "layers"
    takes: ClassVar[tuple[str, ...]] = ("label", "prompts", "opposite", "system")

    def __init__(self, arguments: Arguments, reading: Reading) -> None:
        description = _checked(arguments.describe, "description")
        if arguments.label is None or not normal_label(arguments.label):
            raise TenorError("Name the voice that is described, as in --label pirate.")
        opposite = None if arguments.opposite is None else _checked(arguments.opposite, "opposite")
        if opposite and opposite.casefold() == description.casefold():
            raise TenorError("The opposite is the same as the description. Say what the voice should be unlike.")
        if not isinstance(arguments.system, str | None):
            raise TenorError(f"system must be text, not {type(arguments.system).__name__}.")
        self._voice = Voice(normal_label(arguments.label), description, opposite)
        self._system = as_text(arguments.system).strip()
        self._prompts = read_given_prompts(arguments.prompts, reading.encoding)

    def examples(self, run: Run, method: Method[Any], options: Options) -> Examples:
        voice, context = self._voice, context_length(run.model)
        if context and (length := len(plain_tokens(run.chat_format.tokenizer, voice.description))) > context // 4:
            raise TenorError(
                f"The description has {length:,} tokens, and the limit is a quarter of this model's context: "
                f"{context // 4:,}. Shorten it."
            )
        labels, summary = {f"not {voice.label}": 0, voice.label: 0}, DataSummary(described_as=voice.description)
        return Examples(labels, options, summary, teacher=voice, prompts=self._prompts, system=self._system)


def _checked(text: object, name: str) -> str:
    if not isinstance(text, str):
        raise TenorError(f"The {name} must be text, not {type(text).__name__}.")
    if len(text) > MAX_DESCRIPTION_CHARACTERS:
        raise TenorError(
            f"The {name} has {len(text):,} characters, and the limit is {MAX_DESCRIPTION_CHARACTERS:,}. "
            "Keep what it says of the voice: a steer learns a manner, and no facts or rules."
        )
    if not any(map(str.isalnum, text)):
        raise TenorError(f'The {name} is empty. Write it as a system prompt, such as "You are a pirate."')
    return as_text(text).strip()
