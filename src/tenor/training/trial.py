"""Generating as a user would, and counting what goes wrong: paragraphs, or a chat model's replies and answers."""

import math
import tomllib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from itertools import cycle, islice
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tenor.control.binding import bind_steer
from tenor.control.steer import Steer
from tenor.data.samples import Sample
from tenor.engine.generate import generate
from tenor.engine.prompts import room_after
from tenor.evaluation.soundness import FAULTS, has_answer

_PARAGRAPH_TOKENS, _REPLY_TOKENS, _ANSWER_TOKENS = 128, 96, 32
# A few dozen samples vary a good deal by chance. A rise of this many standard errors is taken for harm.
_STANDARD_ERRORS = 1.64
_MIN_SHARE_OF_ANSWERS = 0.9
_WORDS = {"loop": "loop", "salad": "turn to word salad", "refusal": "refuse", "empty": "are empty"}


@dataclass(frozen=True)
class Outcome:
    samples: list[Sample]
    # For each sample.
    faults: list[list[str]]
    right_answers: int

    @property
    def sound(self) -> int:
        return self.faults.count([])

    def harms(self, base: "Outcome") -> list[str]:
        """In words, each way in which this is clearly worse than the base model's outcome."""
        total, found = len(self.samples), []
        steered, usual = (Counter(fault for faults in each.faults for fault in faults) for each in (self, base))
        for fault, words in _WORDS.items():
            if _is_rise(usual[fault], steered[fault], total):
                found.append(f"{steered[fault]} of {total} samples {words} (base model: {usual[fault]})")
        if not found and _is_rise(total - base.sound, total - self.sound, total):
            found.append(f"only {self.sound} of {total} samples are sound (base model: {base.sound})")
        # Answers are greedy, so there is no chance in them. One may still tip either way.
        if self.right_answers < min(_MIN_SHARE_OF_ANSWERS * base.right_answers, base.right_answers - 1):
            found.append(f"it answers {self.right_answers} plain questions rightly (base model: {base.right_answers})")
        return found


def _is_rise(before: int, after: int, total: int) -> bool:
    """A two-proportion z-test."""
    share = (before + after) / (2 * total)
    return after - before > _STANDARD_ERRORS * math.sqrt(2 * total * share * (1 - share))


def trial_prompts() -> dict[str, Any]:
    return tomllib.loads(files("tenor.training").joinpath("trial_prompts.toml").read_text("utf-8"))


class Trial:
    """Every steer gets the same prompts and draws, under the sampling of `tenor.generate` with nothing set."""

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, chat: bool, samples: int) -> None:
        self._model, self._tokenizer, self._chat = model, tokenizer, chat
        stock = trial_prompts()
        self._prompts = list(islice(cycle(stock["requests" if chat else "openings"]), samples))
        self.questions: dict[str, list[str]] = dict(islice(stock["questions"].items(), samples if chat else 0))

    def run(self, steers: Sequence[Steer]) -> list[Outcome]:
        """The steers run together, since a larger batch is faster."""
        texts = self._generate(steers, self._prompts, _REPLY_TOKENS if self._chat else _PARAGRAPH_TOKENS)
        replies = self._generate(steers, list(self.questions), _ANSWER_TOKENS, temperature=0)
        return [
            Outcome(
                samples,
                [_faults(sample.text) for sample in samples],
                sum(map(has_answer, (reply.text for reply in answered), self.questions.values())),
            )
            for samples, answered in zip(texts, replies, strict=True)
        ]

    def _generate(self, steers: Sequence[Steer], prompts: list[str], tokens: int, **more: Any) -> list[list[Sample]]:
        model, tokenizer, count = self._model, self._tokenizer, len(prompts)
        if not prompts:
            return [[] for _ in steers]
        tokens = room_after(model, tokenizer, bind_steer(steers[-1], model), prompts, tokens, self._chat)
        samples = generate(
            model,
            tokenizer,
            prompts * len(steers),
            [steer for steer in steers for _ in prompts],
            seed=list(range(count)) * len(steers),
            chat=self._chat,
            max_new_tokens=tokens,
            # A model that is no chat model may end its text after a line, which would show nothing.
            min_new_tokens=0 if self._chat else tokens,
            **more,
        )
        return [samples[start : start + count] for start in range(0, len(samples), count)]


def _faults(text: str) -> list[str]:
    return [name for name, has in FAULTS.items() if has(text)] if text.strip() else ["empty"]
