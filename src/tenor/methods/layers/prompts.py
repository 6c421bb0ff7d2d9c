"""The prompts of each round: stock ones or the user's, and later turns that follow the student's own replies."""

from collections.abc import Iterator, Sequence
from importlib.resources import files
from itertools import cycle, islice

import torch

from tenor.chat.encoding import encode_prompt
from tenor.chat.format import ChatFormat
from tenor.data.samples import Prompt, as_chat, prompt_text
from tenor.methods.layers.teacher import Exercise
from tenor.models.encoding import MAX_CHARACTERS_A_TOKEN
from tenor.runtime.errors import TenorError
from tenor.runtime.logging import logger

MAX_PROMPT_TOKENS = 512
# One exercise in this many follows an earlier reply.
_LATER_TURNS = 4
# Without a chat, that reply's first tokens join its prompt, so that some prompts lean toward another label.
_OPENING_TOKENS = 16


def stock_prompts(chat: bool) -> list[Prompt]:
    """Model-written: requests for a chat model, and openings for any other."""
    name = "requests.txt" if chat else "openings.txt"
    return list(files("tenor.methods.layers").joinpath(name).read_text("utf-8").splitlines())


class Exercises:
    """Deals out the prompts in a random order, and all of them before any comes again.

    Args:
        longest: The most tokens that a prompt may have.
        needed: How many will be dealt. No more are tokenized.
    """

    def __init__(
        self, prompts: Sequence[Prompt], chat_format: ChatFormat, chat: bool, longest: int, needed: int
    ) -> None:
        self._format, self._chat, self._longest = chat_format, chat, longest
        chosen = [prompts[index] for index in torch.randperm(len(prompts))[:needed].tolist()]
        self.prompts = [prompt for prompt in chosen if self._fits(prompt)]
        if not self.prompts:
            raise TenorError(f"No prompt fits in {max(longest, 0)} tokens, with room for a reply. Give shorter ones.")
        if skipped := len(chosen) - len(self.prompts):
            logger.info(f"Left out {skipped:,} of the prompts, which have more than {longest} tokens.")
        self._in_turn: Iterator[Prompt] = cycle(self.prompts)

    def deal(self, count: int, labels: int, earlier: Sequence[tuple[Prompt, list[int]]]) -> list[Exercise]:
        """`count` for each label. Some follow the `earlier` prompts and replies."""
        exercises = []
        for number, prompt in enumerate(islice(self._in_turn, count * labels)):
            if earlier and number // labels % _LATER_TURNS == 1:
                later = self._after(*earlier[int(torch.randint(len(earlier), ()))], prompt)
                prompt = later if self._fits(later) else prompt
            exercises.append(Exercise(prompt, encode_prompt(self._format, prompt, self._chat), number % labels))
        return exercises

    def _after(self, first: Prompt, reply: list[int], second: Prompt) -> Prompt:
        if not self._chat:
            return prompt_text(first) + self._format.tokenizer.decode(reply[:_OPENING_TOKENS], skip_special_tokens=True)
        answer = {"role": "assistant", "content": self._format.tokenizer.decode(reply, skip_special_tokens=True)}
        return [*as_chat(first), answer, as_chat(second)[-1]]

    def _fits(self, prompt: Prompt) -> bool:
        if len(prompt_text(prompt)) > self._longest * MAX_CHARACTERS_A_TOKEN:
            return False
        return len(encode_prompt(self._format, prompt, self._chat)) <= self._longest
