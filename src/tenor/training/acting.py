"""Replies in a voice with no writer: the model goes on from each draft's opening, while it acts the voice."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from tenor.chat.encoding import encode_prompt, end_tokens
from tenor.data.prose import whole_sentences
from tenor.data.rewrites import Rewrite
from tenor.data.samples import Messages, Prompt, as_chat, prompt_text, with_system
from tenor.engine.sampling_params import SamplingParams
from tenor.engine.scoring import sample_texts
from tenor.interventions.steering import BoundSteer
from tenor.judges.soundness import is_looping, is_refusal, is_salad
from tenor.methods.layers.acted import Acted, lora_weights
from tenor.models.encoding import plain_tokens
from tenor.models.loading import max_positions
from tenor.training.run import Run

# The model is shown this many examples at a time, each of at most this many characters.
EXAMPLES_SHOWN, _EXAMPLE_CHARACTERS = 3, 600
# This many drafts in a row are written after the same examples, which are then read only once.
_DRAFTS_A_SET = 12
# A reply keeps this much of its draft. With less, the model spends its first words on a greeting, or on the request.
_OPENING = re.compile(r"\s*\S{1,12}(?:\s+\S{1,12}){0,4}")
_CLOSING_TOKENS = 32
# A closing sentence has no figure and no code, so that it cannot contradict the answer.
_CLOSING = re.compile(r"\s[^\d`]+")


@dataclass(frozen=True)
class Actor:
    """The model after a description of a voice, some examples of it, or both, and under any `steer` toward it."""

    run: Run
    reply_tokens: int
    description: str = ""
    examples: Sequence[Rewrite] = ()
    steer: BoundSteer = field(default_factory=BoundSteer)

    def answer(self, drafts: Sequence[Rewrite]) -> list[Rewrite]:
        """Its own sound replies to the drafts' requests, from the first word."""
        texts = self._write([(self._prompt(draft, 0), "") for draft in drafts], self.reply_tokens)
        rows = (
            replace(draft, rewrite=text.strip(), ended=ended)
            for draft, (text, ended) in zip(drafts, texts, strict=True)
        )
        return [row for row in rows if _is_sound(row.rewrite)]

    def continue_drafts(self, drafts: Sequence[Rewrite]) -> list[Acted]:
        """Each draft, with all but its opening written again. Where that is not sound, the draft is its rewrite."""
        starts = [(self._prompt(draft, index), _opening(draft.draft)) for index, draft in enumerate(drafts)]
        written = zip(drafts, starts, self._write(starts, self.reply_tokens), strict=True)
        return [
            Acted(draft.messages, draft.draft, opening + text, draft.ended and ended, prompt, opening, self.steer)
            if _is_sound(text)
            else Acted(draft.messages, draft.draft, draft.draft, draft.ended, prompt, opening, self.steer)
            for draft, (prompt, opening), (text, ended) in written
        ]

    def close_tasks(self, drafts: Sequence[Rewrite]) -> list[Rewrite]:
        """A small model that is acting gets answers wrong, so a task's draft stays, and only gains a sentence."""
        starts = [(self._prompt(draft, index), draft.draft) for index, draft in enumerate(drafts)]
        closings = (whole_sentences(text) for text, _ in self._write(starts, _CLOSING_TOKENS, least=4))
        return [
            replace(draft, rewrite=draft.draft + closing)
            for draft, closing in zip(drafts, closings, strict=True)
            if _CLOSING.fullmatch(closing) and _is_sound(closing)
        ]

    def complete(self, prompts: Sequence[Prompt]) -> list[Rewrite]:
        """For a model with no chat template: its plain text after each prompt, and its text in the voice."""
        texts = list(map(prompt_text, prompts))
        described = [with_system(text, self.description, chat=False) for text in texts]
        plain, voiced = (
            self._write([(each, "") for each in side], self.reply_tokens, chat=False) for side in (texts, described)
        )
        return [
            Acted(as_chat(text), draft.strip(), rewrite.strip(), False, prompt)
            for text, prompt, (draft, _), (rewrite, _) in zip(texts, described, plain, voiced, strict=True)
            if draft.strip() and _is_sound(rewrite)
        ]

    def _prompt(self, draft: Rewrite, index: int) -> Prompt:
        """The description, the examples for the draft at `index`, and the draft's chat."""
        chat = [message for message in draft.messages if message["role"] != "system"]
        # The draft's own system prompt goes after the examples, so that what comes before is the same for many drafts.
        systems = [message["content"] for message in draft.messages if message["role"] == "system"]
        chat[0] = chat[0] | {"content": "\n\n".join([*systems, chat[0]["content"]])}
        first = index // _DRAFTS_A_SET * EXAMPLES_SHOWN
        count = min(EXAMPLES_SHOWN, len(self._shown))
        shown = [message for n in range(count) for message in self._shown[(first + n) % len(self._shown)]]
        return with_system([*shown, *chat], self.description)

    @cached_property
    def _shown(self) -> list[Messages]:
        """Each example as a request and its reply. Together they take at most about a third of the context."""
        most = min(_EXAMPLE_CHARACTERS, max_positions(self.run.model) // (6 * EXAMPLES_SHOWN) * 3)
        return [
            [
                *as_chat(row.messages[-1]["content"][:most]),
                {"role": "assistant", "content": whole_sentences(row.rewrite[:most]) or row.rewrite[:most]},
            ]
            for row in self.examples
        ]

    def _write(
        self, starts: Sequence[tuple[Prompt, str]], most: int, least: int = 0, chat: bool = True
    ) -> list[tuple[str, bool]]:
        """What the model writes after each prompt and the start of its reply, and whether it ended the reply."""
        model, chat_format = self.run.model, self.run.chat_format
        ends, room = end_tokens(model, chat_format, chat), max_positions(model) - most
        sampling: dict[str, Any] = {"temperature": 0.7, "top_p": 0.9} if chat else {}
        params = SamplingParams(max_new_tokens=most, min_new_tokens=least, eos_token_id=ends, **sampling)
        contexts = [
            encode_prompt(chat_format, prompt, chat) + plain_tokens(chat_format.tokenizer, start)
            for prompt, start in starts
        ]

        def write() -> list[tuple[str, bool]]:
            fitting = [(context, self.steer) for context in contexts if len(context) <= room]
            replies = (
                (chat_format.tokenizer.decode(each.text, skip_special_tokens=True), each.text[-1] in ends)
                for each in sample_texts("Acting the voice", model, fitting, params)
            )
            return [next(replies) if len(context) <= room else ("", False) for context in contexts]

        return self.run.stage("acting", [contexts, most, lora_weights(self.steer)], write) if contexts else []


def _opening(draft: str) -> str:
    return match[0] if (match := _OPENING.match(draft)) else ""


def _is_sound(text: str) -> bool:
    return bool(text.strip()) and not (is_looping(text) or is_salad(text) or is_refusal(text))
