"""Prompts and training texts as tokens, with or without a chat template."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, takewhile

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from tenor.data.samples import Messages, Prompt
from tenor.models.chat import around_reply, open_reply
from tenor.runtime.errors import TenorError

# Many templates refuse an assistant's turn that answers nothing.
_STAND_IN_REQUEST = "Say something."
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


def encode_prompt(tokenizer: PreTrainedTokenizerBase, prompt: Prompt, chat: bool) -> list[int]:
    if chat or not isinstance(prompt, str):
        return plain_tokens(tokenizer, open_reply(tokenizer, as_chat(prompt)))
    tokens = tokenizer(prompt, verbose=False)["input_ids"]
    # A tokenizer that closes every text with its end token would make the model start a new one.
    if tokens[-1:] == [tokenizer.eos_token_id] and not prompt.endswith(tokenizer.eos_token):
        tokens = tokens[:-1]
    return tokens or [start_token(tokenizer)]


def with_system(prompt: Prompt, system: str | None, chat: bool) -> Prompt:
    """`system` as a chat's system message, ahead of any that it has. For plain text, as an opening paragraph."""
    if not system:
        return prompt
    if isinstance(prompt, str) and not chat:
        return f"{system}\n\n{prompt}"
    first, *rest = messages = as_chat(prompt)
    if first["role"] == "system":
        return [{"role": "system", "content": f"{system}\n\n{first['content']}"}, *rest]
    return [{"role": "system", "content": system}, *messages]


def encode_example(
    tokenizer: PreTrainedTokenizerBase, text: str, prompt: Prompt | None, chat: bool, max_length: int
) -> Encoded:
    """A chat model reads the text as the assistant's turn, end of turn included. Any other continues the prompt."""
    most_characters = max_length * MAX_CHARACTERS_A_TOKEN
    text = text[:most_characters]
    if chat:
        messages = as_chat(prompt or _STAND_IN_REQUEST)
        opening, (before, after) = open_reply(tokenizer, messages), around_reply(tokenizer, messages)
        if not before:
            raise TenorError("The chat template does not write the assistant's text out. Train with chat=false.")
        # A text is learned where generation would put it, whatever else a complete turn has before its reply.
        gap = before.removeprefix(opening)
        reply = (gap if gap.isspace() else "") + text + after
        if len(opening) > _SLICE + most_characters:
            opening = opening[:_SLICE] + opening[-most_characters:]
        context, tokens = plain_tokens(tokenizer, opening), plain_tokens(tokenizer, reply.rstrip())
        # The template's own opening, such as its system prompt, does not count as the prompt.
        fixed = _fixed_opening(tokenizer, context) if len(context) > max_length else 0
    else:
        lead = prompt_text(prompt)[-most_characters:] if prompt else ""
        context = [start_token(tokenizer), *plain_tokens(tokenizer, lead)]
        tokens = plain_tokens(tokenizer, f" {text}" if lead else text)
        fixed = 0
    kept = context[:fixed] + context[fixed:][-max_length:]
    return Encoded(kept, tokens[:max_length], len(kept) < len(context) or len(tokens) > max_length)


def _fixed_opening(tokenizer: PreTrainedTokenizerBase, context: list[int]) -> int:
    pairs = zip(context, encode_prompt(tokenizer, "?", chat=True), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def prompt_text(prompt: Prompt) -> str:
    return prompt if isinstance(prompt, str) else "\n".join(message["content"] for message in prompt)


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


def as_chat(prompt: Prompt) -> Messages:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
