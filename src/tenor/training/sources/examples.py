"""Learning a voice from texts that are written in it. They show a writer, or the model itself, how to sound."""

from tenor.data.voice_examples import fewest_examples, read_scrubbed_examples
from tenor.training.sources.description import FromDescription
from tenor.training.sources.source import Arguments, Reading


class FromExamples(FromDescription):
    chosen_by, kind = "examples", "examples"
    takes = (*FromDescription.takes, "describe", "text_column", "prompt_column")

    def __init__(self, arguments: Arguments, reading: Reading) -> None:
        least = fewest_examples(arguments.writer is not None)
        columns = {"text_column": arguments.text_column, "prompt_column": arguments.prompt_column}
        super().__init__(
            arguments, reading, read_scrubbed_examples(arguments.examples, least, reading.encoding, **columns)
        )
