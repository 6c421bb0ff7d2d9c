"""How much of a described voice a text has, by how much likelier the description makes its words to the model."""

import re
from collections.abc import Sequence

import torch
from transformers import PreTrainedModel

from tenor.chat.encoding import encode_prompt
from tenor.chat.format import ChatFormat
from tenor.data.samples import Prompt, with_system
from tenor.methods.common.reading import token_log_probs
from tenor.models.encoding import Encoded, plain_tokens
from tenor.models.loading import max_positions

# A token counts by how much the description raises its log-probability, less this margin.
_NATS_A_TOKEN = 1.0
# A greeting alone is not a voice. So a first sentence of up to six words is skipped, or else the first two words.
_GREETING = re.compile(r"\s*(?:(?:\S+\s+){0,5}?\S*[.!?]+(?=\s+\S)|\S+\s+\S+)")


@torch.inference_mode()
def voice_in_nats(
    model: PreTrainedModel,
    chat_format: ChatFormat,
    chat: bool,
    description: str,
    replies: Sequence[tuple[Prompt, str]],
    opposite: str | None = None,
) -> list[float | None]:
    """Each reply's gain in log-probability over the `opposite` or no description. None if it is too long."""
    tokenizer, limit = chat_format.tokenizer, max_positions(model)
    pairs: dict[int, list[Encoded]] = {}
    for index, (prompt, text) in enumerate(replies):
        contexts = [
            encode_prompt(chat_format, with_system(prompt, each, chat), chat) for each in (description, opposite)
        ]
        if tokens := plain_tokens(tokenizer, text)[: max(0, limit - max(map(len, contexts)))]:
            pairs[index] = [Encoded(context, tokens) for context in contexts]
    found: list[float | None] = [None if text else 0 for _, text in replies]
    readings = (token_log_probs(model, [pair[side] for pair in pairs.values()]) for side in (0, 1))
    for index, described, plain in zip(pairs, *readings, strict=True):
        greeting = _GREETING.match(replies[index][1])
        gains = (described - plain)[len(plain_tokens(tokenizer, greeting[0])) if greeting else 0 :]
        found[index] = float((gains - _NATS_A_TOKEN).clamp(min=0).sum())
    return found
