"""Learning a voice from rewrites. Every other source of a voice makes some, and then goes this way too."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

from tenor.control.manifest import DataSummary
from tenor.control.method import Method, TrainingData
from tenor.control.options import Options
from tenor.data.labels import normal_label
from tenor.data.rewrites import Rewrite, read_rewrites
from tenor.data.values import as_text
from tenor.models.encoding import plain_tokens
from tenor.models.loading import max_positions
from tenor.runtime.errors import TenorError
from tenor.training.run import Run
from tenor.training.sources.source import Arguments, Reading, Source, TrainingSet

MAX_DESCRIPTION_CHARACTERS = 4000
VoiceKind = Literal["description", "rewrites", "examples"]


class VoiceSource(Source):
    gives, usual_method = "rewrites", "layers"
    # As the control records it.
    kind: VoiceKind
    # The name of a preset's own scorer of gain.
    measure: str | None = None

    def __init__(self, arguments: Arguments, reading: Reading) -> None:
        self.description = checked_description(arguments.describe, "description")
        if arguments.label is None or not normal_label(arguments.label):
            raise TenorError("Name the voice, as in --label pirate.")
        if not isinstance(arguments.system, str | None):
            raise TenorError(f"system must be text, not {type(arguments.system).__name__}.")
        self.label, self.system = normal_label(arguments.label), as_text(arguments.system).strip()
        self.warnings: list[str] = []

    def training_set(self, run: Run, method: Method[Any], options: Options) -> TrainingSet:
        if not options.chat and self.kind != "description":
            raise TenorError(
                "This voice is learnt from an assistant's replies, so it trains as a chat. Leave chat=false out."
                if run.chat_format.has_template
                else "This voice is learnt from an assistant's replies, and this model has no chat template. Use its "
                "Instruct or Chat version, or train from labelled texts."
            )
        context = max_positions(run.model)
        for name, text, share in (("description", self.description, 4), ("system prompt", self.system, 2)):
            if (length := len(plain_tokens(run.chat_format.tokenizer, text))) > context // share:
                raise TenorError(
                    f"The {name} has {length:,} tokens, and the limit is {'a quarter' if share == 4 else 'half'} of "
                    f"this model's context: {context // share:,}. Shorten it."
                )
        rows = self.rewrites(run, options)
        labels = {f"not {self.label}": 0, self.label: len(rows)}
        summary = DataSummary(source=self.kind, described_as=self.description or None, measure=self.measure)
        return TrainingSet(
            labels, options, summary, TrainingData(rewrites=rows, system=self.system), warnings=self.warnings
        )

    @abstractmethod
    def rewrites(self, run: Run, options: Options) -> Sequence[Rewrite]: ...


class FromRewrites(VoiceSource):
    chosen_by, kind = "rewrites", "rewrites"
    # A description teaches nothing here. It is the system prompt that the voice is compared with.
    takes: ClassVar[tuple[str, ...]] = ("label", "system", "describe")

    def __init__(self, arguments: Arguments, reading: Reading) -> None:
        super().__init__(arguments, reading)
        self._rows = read_rewrites(arguments.rewrites, reading.encoding)

    def rewrites(self, run: Run, options: Options) -> Sequence[Rewrite]:
        return self._rows


def checked_description(text: object, name: str) -> str:
    if text is None:
        return ""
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
