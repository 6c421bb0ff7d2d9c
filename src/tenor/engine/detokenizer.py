"""New tokens as text: all at once, or in pieces that are safe to send."""

from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

_UNFINISHED_CHARACTER = "\ufffd"


def continuation(tokenizer: PreTrainedTokenizerBase, context: Sequence[int], new: Sequence[int]) -> str:
    """Decoded after its context, since SentencePiece drops the space before the first word of a text."""

    def text(tokens: Sequence[int]) -> str:
        return tokenizer.decode(list(tokens), skip_special_tokens=True, clean_up_tokenization_spaces=False)

    before, whole = text(context), text([*context, *new])
    return whole[len(before) :] if whole.startswith(before) else text(new)


def token_text(tokenizer: PreTrainedTokenizerBase, token: int) -> str:
    """As it reads in the middle of a text. A special token is spelled out."""
    lead = tokenizer.encode("a", add_special_tokens=False)
    before, whole = tokenizer.batch_decode([lead, [*lead, token]], clean_up_tokenization_spaces=False)
    return whole.removeprefix(before)


class Detokenizer:
    """Turns a sequence's tokens into text as they come, and finds its stop strings.

    Args:
        context: The last tokens of the prompt, if the text continues it.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, context: Sequence[int], stops: Sequence[str]) -> None:
        self._tokenizer, self._context, self._stops = tokenizer, list(context), stops
        # Tokens that end in the middle of a character.
        self._pending: list[int] = []
        # Text that `take` has not given out yet.
        self._held = ""
        self.has_stopped = False
        # A special token has no text, unless a stop string has it. Then it is held like text, and never given out.
        added = tokenizer.added_tokens_decoder if stops else {}
        self._special = {
            index: token.content
            for index, token in added.items()
            if token.special and any(token.content in stop for stop in stops)
        }

    def add(self, token: int) -> None:
        if token in self._special:
            self._commit(continuation(self._tokenizer, self._context, self._pending) + self._special[token])
            return
        self._pending.append(token)
        text = continuation(self._tokenizer, self._context, self._pending)
        if not text.endswith(_UNFINISHED_CHARACTER):
            # The context is always whole characters, and never tokens that have no text alone.
            self._context = self._pending if text else self._context + self._pending
            self._commit(text)
        elif self._first_stop(self._held + text.removesuffix(_UNFINISHED_CHARACTER)) is not None:
            # One token can finish a stop string and begin another character.
            self._commit(text)

    def take(self, is_last: bool) -> str:
        """The text since the last call, up to any stop string. What could still become one is held back."""
        if is_last and self._pending:
            self._commit(continuation(self._tokenizer, self._context, self._pending))
        ready = len(self._held) if is_last or self.has_stopped else self._start_of_possible_stop()
        text, self._held = self._held[:ready], self._held[ready:]
        for special in self._special.values():
            text = text.replace(special, "")
        return text

    def _commit(self, text: str) -> None:
        self._held, self._pending = self._held + text, []
        if (stop := self._first_stop(self._held)) is not None:
            self._held, self.has_stopped = self._held[:stop], True

    def _first_stop(self, text: str) -> int | None:
        return min((text.index(stop) for stop in self._stops if stop in text), default=None)

    def _start_of_possible_stop(self) -> int:
        longest = max(map(len, self._stops), default=0)
        for start in range(max(0, len(self._held) - longest), len(self._held)):
            if any(stop.startswith(self._held[start:]) for stop in self._stops):
                return start
        return len(self._held)
