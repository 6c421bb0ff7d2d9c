"""Rewriting a list of drafts: a small trial first, then the rest, with a second try for each that fails."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from tenor.data.rewrites import Rewrite
from tenor.runtime.distributed import on_main_process
from tenor.runtime.errors import TenorError, shortened
from tenor.runtime.logging import logger
from tenor.runtime.progress import progress
from tenor.training.writing.brief import Brief, hosted_task, local_task, spread
from tenor.training.writing.checks import Checker, stock_closings
from tenor.training.writing.writers import LocalWriter, Task, Writer

HasVoice = Callable[[Sequence[Rewrite]], Sequence[bool]]
TRIAL_DRAFTS = 16
WRITER_ADVICE = (
    "Name a much larger model with --writer MODEL, or a hosted one with --writer URL --writer-model NAME. Or run "
    "`tenor drafts`, fill in the rewrites yourself, and train with --rewrites."
)


class WriterFailed(TenorError):
    """The writer cannot write this voice."""


def write_rewrites(
    writer: Writer,
    brief: Brief,
    drafts: Sequence[Rewrite],
    work_dir: Path | None,
    has_voice: HasVoice | None = None,
    keeps_answer: Callable[[Rewrite], bool] = lambda draft: False,
) -> list[Rewrite]:
    """Every draft in order, with `rewrite` empty where none passed. Of several processes, the main one writes.

    Args:
        work_dir: Keeps the writer's replies, so that the same call after a kill asks only for the rest.
        has_voice: A further check, of a batch of rewrites that have passed the others.
        keeps_answer: Whether a draft has one right answer. It then stays word for word, and gains a closing sentence.
    """
    try:
        return on_main_process(lambda: _Job(writer, brief, drafts, work_dir, has_voice, keeps_answer).run())
    finally:
        writer.release()


class _Job:
    def __init__(
        self,
        writer: Writer,
        brief: Brief,
        drafts: Sequence[Rewrite],
        work_dir: Path | None,
        has_voice: HasVoice | None,
        keeps_answer: Callable[[Rewrite], bool],
    ) -> None:
        self._writer, self._brief, self._drafts, self._has_voice = writer, brief, drafts, has_voice
        self._journal = work_dir and work_dir / "rewrites.sqlite"
        is_local = isinstance(writer, LocalWriter)
        self._make_task, self._samples = local_task if is_local else hosted_task, brief.samples(is_local)
        self._checker = Checker(brief, self._samples)
        self._closes = [keeps_answer(draft) for draft in drafts]
        # By the draft's index: the last try, and what is wrong with it, if anything.
        self._tries: dict[int, Rewrite] = {}
        self._faults: dict[int, str] = {}

    def run(self) -> list[Rewrite]:
        # A draft that was cut short has no end to close.
        rows = [n for n, draft in enumerate(self._drafts) if draft.draft and (draft.ended or not self._closes[n])]
        self._writer.announce([self._task(index) for index in rows])
        # Any writer can add a sentence, so those drafts would show little.
        telling = [index for index in rows if not self._closes[index]] or rows
        trial = spread(sorted(telling, key=lambda index: len(self._drafts[index].draft)), TRIAL_DRAFTS)
        self._write("Trying the writer", trial)
        if 2 * len(self._faults) > len(trial):
            raise self._failure(len(trial))
        self._write("Rewriting", [index for index in rows if index not in trial])
        closed = {index: self._tries[index] for index in rows if self._closes[index] and index not in self._faults}
        self._faults |= dict.fromkeys(stock_closings(closed), "closes with a stock phrase")
        passed = {index: row for index, row in self._tries.items() if index not in self._faults}
        left_out = f" Of the rest, the rewrite {self._summary()}." if self._faults else ""
        logger.info(f"{self._writer.name} rewrote {len(passed):,} of {len(self._drafts):,} drafts.{left_out}")
        return [passed.get(index) or replace(draft, rewrite="") for index, draft in enumerate(self._drafts)]

    def _write(self, title: str, rows: list[int]) -> None:
        self._try(title, rows)
        self._try("Asking again", [index for index in rows if index in self._faults])

    def _try(self, title: str, rows: list[int]) -> None:
        if not rows:
            return
        with progress(title, len(rows)) as advance:
            answers = self._writer.write([self._task(index) for index in rows], self._journal, advance)
        for index, answer in zip(rows, answers, strict=True):
            self._tries[index], fault = self._checker.read(self._drafts[index], answer, self._closes[index])
            if fault:
                self._faults[index] = fault
            else:
                self._faults.pop(index, None)
        if self._has_voice and (sound := [index for index in rows if index not in self._faults]):
            verdicts = zip(sound, self._has_voice([self._tries[index] for index in sound]), strict=True)
            self._faults |= {index: "does not have the voice" for index, has_voice in verdicts if not has_voice}

    def _task(self, index: int) -> Task:
        fault = f"The rewrite {self._faults[index]}." if index in self._faults else ""
        return self._make_task(self._brief, self._samples, self._drafts[index], self._closes[index], fault)

    def _summary(self) -> str:
        return ", ".join(f"{fault} ({count})" for fault, count in Counter(self._faults.values()).most_common(4))

    def _failure(self, tried: int) -> WriterFailed:
        commonest = Counter(self._faults.values()).most_common(1)[0][0]
        row = next(self._tries[index] for index, fault in self._faults.items() if fault == commonest)
        return WriterFailed(
            f"{self._writer.name} cannot write this voice: only {tried - len(self._faults)} of its first {tried} "
            f"rewrites can be used. The rewrite {self._summary()}. For example:\n"
            f"  Draft:   {shortened(row.draft, 200)!r}\n  Rewrite: {shortened(row.rewrite, 200)!r}\n"
            f"{WRITER_ADVICE}"
        )
