"""Putting drafts into a voice that is only described or shown: by a writer, or with none by the model itself."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice
from statistics import median

from tenor.checking.description_odds import voice_in_nats
from tenor.checking.voice_probe import fit_probe, voice_scores
from tenor.data.practice import is_task
from tenor.data.rewrites import MIN_REWRITES, Rewrite
from tenor.data.samples import Prompt
from tenor.interventions.steering import BoundSteer
from tenor.methods.layers.options import LayersOptions
from tenor.methods.layers.prompts import stock_prompts
from tenor.runtime.distributed import on_main_process
from tenor.runtime.errors import warn
from tenor.runtime.logging import logger
from tenor.training.acting import EXAMPLES_SHOWN, Actor
from tenor.training.drafts import MAX_PROMPTS
from tenor.training.first_student import first_student
from tenor.training.run import Run
from tenor.training.writing import Brief, LocalWriter, Writer, WriterFailed, write_rewrites
from tenor.training.writing.brief import spread
from tenor.training.writing.rewriting import TRIAL_DRAFTS, WRITER_ADVICE

# With no writer, the model acts the voice for this many drafts. In all it is shown this many of the user's examples, or
# this many of its own best replies.
_ACTED_DRAFTS, _GIVEN_EXAMPLES, _OWN_EXAMPLES = 288, 16 * EXAMPLES_SHOWN, 2 * EXAMPLES_SHOWN
# A reply this much shorter than its draft has been changed, even if it has no word of a voice.
_SHORTENED = 0.5
_FAINT = "The model can hardly write in this voice, so expect a faint one or none."
_CHECKED_CHARACTERS = 320
# By the description, a plain draft has up to 8 nats of a voice, and a good rewrite 10 to 40. A model finds its own
# plain paraphrases likely too, so it must do better than that to be its own writer. A closing sentence is short.
_ENOUGH_NATS, _ENOUGH_FROM_ITSELF, _ENOUGH_IN_A_CLOSING = 10.0, 20.0, 6.0


@dataclass(frozen=True)
class Voicing:
    run: Run
    options: LayersOptions
    brief: Brief

    def by_writer(self, writer: Writer, drafts: Sequence[Rewrite], nats: float = _ENOUGH_NATS) -> list[Rewrite]:
        """Every draft, with `rewrite` empty where none passed."""
        # A hosted writer knows a voice far better than the model that would judge it.
        is_checked = self.brief.description and isinstance(writer, LocalWriter)
        has_voice = partial(self._has_voice, nats=nats) if is_checked else None
        return write_rewrites(writer, self.brief, drafts, self.run.work_dir, has_voice, is_task)

    def by_the_model(self, drafts: Sequence[Rewrite], has_others: bool) -> list[Rewrite]:
        """It is its own writer if it can be. Otherwise it acts the voice, after its own best replies in it.

        Where the voice `has_others` to learn from, as a preset does, poor replies are worse than none.
        """
        try:
            return self.by_writer(LocalWriter.of(self.run.model, self.run.chat_format), drafts, _ENOUGH_FROM_ITSELF)
        except WriterFailed:
            logger.info("The model cannot rewrite its drafts in this voice, so it will act the voice instead.")
        trial = spread([draft for draft in drafts if not is_task(draft)], TRIAL_DRAFTS)
        replies = Actor(self.run, self.options.reply_tokens, self.brief.description).answer(trial)
        found = on_main_process(partial(self._nats, replies))
        ranked = sorted(zip(found, replies, strict=True), key=lambda pair: -pair[0])
        # A small model's reply is often short by chance, so brevity is the voice only if most replies have it.
        is_brief = 2 * sum(map(_is_shortened, replies)) > len(trial)
        examples = [row for nats, row in ranked[:_OWN_EXAMPLES] if nats >= _ENOUGH_NATS or is_brief]
        if len(examples) < EXAMPLES_SHOWN:
            if has_others:
                return []
            warn(f"{_FAINT} You can stop now, and give the description a few typical words. {WRITER_ADVICE}")
        return self._by_acting(examples, drafts, BoundSteer())

    def by_examples(self, examples: Sequence[Rewrite], drafts: Sequence[Rewrite]) -> list[Rewrite]:
        """Trained on `examples` directly, a control would have the voice only for their subject, and recite them."""
        return self._by_acting(examples, drafts, first_student(self.run, self.options, examples))

    def _by_acting(self, examples: Sequence[Rewrite], drafts: Sequence[Rewrite], steer: BoundSteer) -> list[Rewrite]:
        logger.info(f"With no writer, the voice is only as good as the model's own acting. {WRITER_ADVICE}")
        # The start of a reply shows its voice.
        length = max(1, self.options.reply_tokens // 2)
        actor = Actor(self.run, length, self.brief.description, spread(examples, _GIVEN_EXAMPLES), steer)
        drafts = spread(drafts, _ACTED_DRAFTS)
        tasks, others = ([draft for draft in drafts if is_task(draft) == wanted] for wanted in (True, False))
        rows, tokenizer = actor.continue_drafts(others), self.run.chat_format.tokenizer
        if all(row.rewrite == row.draft for row in rows):
            return []
        probe = fit_probe(tokenizer, rows)
        scores = voice_scores(probe, tokenizer, [row.rewrite for row in rows])
        middle = median(scores)
        # The model drops the voice in many replies. Their drafts are as plain, and better answers.
        voiced = [
            row if score >= middle else replace(row, rewrite=draft.draft, ended=draft.ended)
            for row, draft, score in zip(rows, others, scores, strict=True)
        ]
        # A closing sentence is learnt word for word, so it must have as much of the voice.
        closed = actor.close_tasks(tasks)
        scores = voice_scores(probe, tokenizer, [row.rewrite.removeprefix(row.draft) for row in closed])
        return voiced + [row for row, score in zip(closed, scores, strict=True) if score > middle]

    def in_plain_text(self, prompts: Sequence[Prompt]) -> list[Rewrite]:
        """For a model that is not trained as a chat, it continues each prompt with and without the description."""
        length = min(self.options.reply_tokens, self.run.longest_text(self.options) // 2)
        openings = list(islice(cycle(prompts or stock_prompts(chat=False)), MAX_PROMPTS))
        rows = Actor(self.run, length, self.brief.description).complete(openings)
        if sum(self._has_voice(rows)) < MIN_REWRITES:
            warn(f"{_FAINT} Give the description a few typical words.")
        return rows

    def _has_voice(self, rows: Sequence[Rewrite], nats: float = _ENOUGH_NATS) -> list[bool]:
        return [
            found >= (_ENOUGH_IN_A_CLOSING if is_task(row) else nats) or _is_shortened(row)
            for row, found in zip(rows, self._nats(rows), strict=True)
        ]

    def _nats(self, rows: Sequence[Rewrite]) -> list[float]:
        run, brief, chat = self.run, self.brief, bool(self.options.chat)
        # A task's draft stays as it is, so the voice can only be at the end.
        texts = (
            row.rewrite[-_CHECKED_CHARACTERS:] if is_task(row) else row.rewrite[:_CHECKED_CHARACTERS] for row in rows
        )
        replies = [(row.messages[-1]["content"], text) for row, text in zip(rows, texts, strict=True)]
        found = voice_in_nats(run.model, run.chat_format, chat, brief.description, replies, brief.opposite)
        return [nats or 0 for nats in found]


def _is_shortened(row: Rewrite) -> bool:
    return row.ended and len(row.rewrite) <= _SHORTENED * len(row.draft)
