"""Lists of words that stand for labels, and the tokens that spell a word."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Self

from pydantic import BeforeValidator, Field
from transformers import PreTrainedTokenizerBase

from tenor.control.options import Options, off_is_none
from tenor.data.examples import Example
from tenor.data.labels import normal_label
from tenor.data.word_lists import read_word_lists, split_words
from tenor.models.encoding import plain_tokens
from tenor.runtime.errors import TenorError, listed

_THE_DATA = "data"
MAX_WORDS = 10_000


class WordOptions(Options):
    words: Annotated[dict[str | int, list[str] | str] | str | None, BeforeValidator(off_is_none)] = Field(
        None,
        description="Steer by a list of words for each label: a file or folder of them, a dict, or 'data' if the "
        "labelled rows are themselves the words.",
    )

    def with_files_read(self, encoding: str | None) -> Self:
        if not isinstance(self.words, str) or self.words == _THE_DATA:
            return self
        return self.model_copy(update={"words": read_word_lists(self.words, encoding)})

    def resolve_auto(self, rows: Mapping[str, Sequence[Example]]) -> Self:
        """The lists are stored, so that a control never depends on their file."""
        if self.words is None:
            return self
        texts = {label: [row.text for row in label_rows] for label, label_rows in rows.items()}
        source = texts if self.words == _THE_DATA else self.with_files_read(None).words
        assert isinstance(source, dict)
        lists: dict[str, list[str]] = {}
        for label, words in source.items():
            lists.setdefault(normal_label(label), []).extend(split_words([words] if isinstance(words, str) else words))
        if {label for label, words in lists.items() if words} != set(texts):
            raise TenorError(
                f"There are words for {listed(label for label in lists if lists[label])}, but the data's labels "
                f"are {listed(texts)}. Give a list for each label, or train on the lists alone with words={_THE_DATA}."
            )
        if max(map(len, lists.values())) > MAX_WORDS:
            raise TenorError(f"A label has more than {MAX_WORDS:,} words, which is the limit. Shorten its list.")
        return self.model_copy(update={"words": {label: list(dict.fromkeys(lists[label])) for label in texts}})

    @property
    def word_lists(self) -> dict[str, list[str]]:
        return {str(label): list(words) for label, words in self.words.items()} if isinstance(self.words, dict) else {}

    @property
    def needs_many_rows(self) -> bool:
        return self.words is None


def within_text(tokenizer: PreTrainedTokenizerBase, word: str, after: str = " ") -> list[int]:
    """The tokens of a word that comes `after` a space or a new line. Alone, it may be spelled otherwise."""
    lead = plain_tokens(tokenizer, "a" + after.strip(" "))
    together = plain_tokens(tokenizer, f"a{after}{word}")
    return together[len(lead) :] if together[: len(lead)] == lead else plain_tokens(tokenizer, word)


def spell_lists(tokenizer: PreTrainedTokenizerBase, lists: Mapping[str, Sequence[str]]) -> list[dict[str, list[int]]]:
    """Each label's words with their tokens. A space that is a token of its own is no part of the word."""
    space = within_text(tokenizer, "")

    def spell(word: str) -> list[int]:
        tokens = within_text(tokenizer, word)
        return tokens[1:] if tokens[:1] == space and len(tokens) > 1 else tokens

    return [{word: spell(word) for word in words} for words in lists.values()]


def of_several_tokens(spelled: Sequence[Mapping[str, Sequence[int]]], fate: str) -> list[str]:
    """A warning that names such words and says their `fate`, if there are any."""
    long = list(dict.fromkeys(word for words in spelled for word, tokens in words.items() if len(tokens) > 1))
    return [f"Words that take several tokens {fate}: {listed(long, 100)}."] if long else []
