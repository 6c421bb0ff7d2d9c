"""Plain texts as tokens, and tokens as batches."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from tenor.runtime.errors import TenorError

# No vocabulary averages tokens this long, so text past it can be cut or refused without being tokenized.
MAX_CHARACTERS_A_TOKEN = 32
# Tokenizing takes about 250 bytes a token, so a long text is first counted in slices of this many characters.
_SLICE = 1 << 14


@dataclass(frozen=True)
class Encoded:
    """A text to learn or score, after the context that precedes it. The context is never empty."""

    context: list[int]
    text: list[int]
    was_cut: bool = False

    def __len__(self) -> int:
        return len(self.context) + len(self.text)


def start_token(tokenizer: PreTrainedTokenizerBase) -> int:
    for token in (tokenizer.bos_token_id, tokenizer.eos_token_id):
        if token is not None:
            return token
    raise TenorError("This tokenizer has no start or end token to begin a text with. Set its bos_token.")


def encode_text(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    """A text for the model to continue, with any start token."""
    tokens = tokenizer(text, verbose=False)["input_ids"]
    # A tokenizer that closes every text with its end token would make the model start a new one.
    if tokens[-1:] == [tokenizer.eos_token_id] and not text.endswith(tokenizer.eos_token):
        tokens = tokens[:-1]
    # A text that a client has put through the chat template has its start token already.
    if tokens[:2] == [tokenizer.bos_token_id] * 2 and not text.startswith(2 * tokenizer.bos_token):
        tokens = tokens[1:]
    return tokens or [start_token(tokenizer)]


def plain_tokens(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def is_far_longer(tokenizer: PreTrainedTokenizerBase, text: str, most_tokens: int) -> bool:
    """True only of a text that is surely over the limit. It stops counting there, so it needs little memory."""
    if len(text) > most_tokens * MAX_CHARACTERS_A_TOKEN:
        return True
    slices = (text[end - _SLICE : end] for end in range(_SLICE, len(text), _SLICE))
    # A cut through a token makes it several.
    counts = accumulate(len(plain_tokens(tokenizer, each)) - MAX_CHARACTERS_A_TOKEN for each in slices)
    return any(count > most_tokens for count in counts)


def shared_length(*texts: list[int]) -> int:
    """How many first tokens all the texts have in common."""
    first, last = min(texts), max(texts)
    return next((place for place, token in enumerate(first) if token != last[place]), len(first))


def pad_left(rows: Sequence[Sequence[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """Tokens and mask [rows, length]. A row is padded with its own first token, so padding adds none to penalise."""
    length = max(map(len, rows))
    tokens = [[row[0]] * (length - len(row)) + list(row) for row in rows]
    mask = [[0] * (length - len(row)) + [1] * len(row) for row in rows]
    return torch.tensor(tokens, device=device), torch.tensor(mask, device=device)


def by_length(lengths: Sequence[int], max_tokens: int) -> Iterator[list[int]]:
    """Indices in batches of similar length, each of at most `max_tokens` with its padding, or of one row."""
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        if batch and (len(batch) + 1) * lengths[index] > max_tokens:
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch


def token_counts(texts: Iterable[Iterable[int]], vocabulary: int) -> Tensor:
    """How often the texts have each token [vocabulary]."""
    return torch.tensor([token for text in texts for token in text], dtype=torch.long).bincount(minlength=vocabulary)
