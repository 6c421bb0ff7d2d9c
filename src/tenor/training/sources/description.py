"""Learning a voice from a description. A writer, or the model itself, puts drafts into that voice."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import ClassVar

from tenor.control.options import Options
from tenor.data.draft_sheets import write_drafts_apart
from tenor.data.examples import read_given_prompts
from tenor.data.practice import practice_drafts
from tenor.data.rewrites import MIN_REWRITES, Rewrite
from tenor.methods.layers.options import LayersOptions
from tenor.runtime.distributed import on_main_process
from tenor.runtime.errors import TenorError
from tenor.runtime.logging import logger
from tenor.runtime.optimiser import seeded
from tenor.training.drafts import drafts_to_rewrite
from tenor.training.run import Run
from tenor.training.sources.rewrites import VoiceKind, VoiceSource, checked_description
from tenor.training.sources.source import Arguments, Reading
from tenor.training.voicing import Voicing
from tenor.training.writing import Brief, WriterFailed, open_writer
from tenor.training.writing.brief import spread
from tenor.training.writing.rewriting import WRITER_ADVICE


class FromDescription(VoiceSource):
    chosen_by = "describe"
    takes: ClassVar[tuple[str, ...]] = ("label", "prompts", "opposite", "system", "writer", "writer_model")
    kind: VoiceKind = "description"

    def __init__(self, arguments: Arguments, reading: Reading, examples: Sequence[Rewrite] = ()) -> None:
        super().__init__(arguments, reading)
        opposite = checked_description(arguments.opposite, "opposite")
        if opposite and opposite.casefold() == self.description.casefold():
            raise TenorError("The opposite is the same as the description. Say what the voice should be unlike.")
        self._brief, self._examples = Brief(self.description, opposite, [row.rewrite for row in examples]), examples
        self.prompts, self._keep_at = read_given_prompts(arguments.prompts, reading.encoding), reading.keep_rewrites
        if arguments.writer is None and arguments.writer_model is not None:
            raise TenorError("--writer-model names a model behind a URL. Give that URL with --writer.")
        self._writer = None
        if arguments.writer is not None:
            self._writer = open_writer(arguments.writer, arguments.writer_model, reading.device, reading.dtype)

    def rewrites(self, run: Run, options: Options) -> Sequence[Rewrite]:
        return self.write(run, options, MIN_REWRITES)

    def write(self, run: Run, options: Options, least: int) -> list[Rewrite]:
        """At least `least` rewrites."""
        assert isinstance(options, LayersOptions)
        if self._writer and not options.chat:
            raise TenorError("A writer rewrites a chat model's replies, and this one is not trained as a chat.")
        voicing = Voicing(run, options, self._brief)
        with seeded(run.seed):
            rows = self._in_a_chat(voicing, least) if options.chat else voicing.in_plain_text(self.prompts)
        usable = [row for row in rows if row.rewrite]
        if self._keep_at and options.chat and usable:
            # To train again, a draft that the model did not act is a row to fill in, and no example of a plain reply.
            sheet = [replace(row, rewrite="") if row.rewrite == row.draft else row for row in rows]
            path = on_main_process(partial(write_drafts_apart, sheet, self._keep_at))
            logger.info(f"The rewrites are in {path}. You can correct them, and train again with --rewrites.")
        if len(usable) < least:
            advice = WRITER_ADVICE if options.chat else "Give it a few typical words, or train from labelled texts."
            raise WriterFailed(
                f"Only {len(usable)} replies were written in the voice, and training needs {least}. {advice}"
            )
        return usable

    def _in_a_chat(self, voicing: Voicing, least: int) -> list[Rewrite]:
        drafts = drafts_to_rewrite(voicing.run, self.prompts, self.system) if self.prompts else practice_drafts()
        if tokens := voicing.options.tokens_to_write:
            # About half of what is written is thrown away.
            drafts = spread(drafts, max(tokens // voicing.options.reply_tokens, 3 * MIN_REWRITES))
        if len(drafts) < least:
            raise WriterFailed(
                f"Only {len(drafts)} of the model's replies to your prompts are prose, and a voice needs {least}. "
                "Give prompts that ask for prose, or leave --prompts out."
            )
        if self._writer:
            return voicing.by_writer(self._writer, drafts)
        if self._examples:
            return voicing.by_examples(self._examples, drafts)
        return voicing.by_the_model(drafts, has_others=least < MIN_REWRITES)
