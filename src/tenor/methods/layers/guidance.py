"""How much of the teacher's difference from the base model to learn, at each token of a reply."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tenor.chat.format import ChatFormat
from tenor.chat.reply import ReplyParser
from tenor.methods.layers.prompts import TrainingPrompt

# A reply's first tokens decide what it will be: an answer or a refusal, JSON or a call, French or English. They stay
# the base model's. A description spends them on a greeting, and every reply would then open with the same one.
OPENING_TOKENS = 2
# In full voice, a small model gets passages and sums wrong. So the answer to a task has only this share of it.
ANSWER_SHARE = 0.5
# A model carries on as it has begun, so a constant push leaves some replies plain and fills others with the voice's
# words. The push falls to this share as the marks of the voice add up to this many nats. A mark halves in weight
# over this many tokens.
MIN_SHARE, ENOUGH_NATS, _HALF_LIFE = 0.5, 8.0, 24
# A token is a mark by the nats, past the first number and up to the second, by which the teacher makes it likelier.
MARKED_NATS, _MAX_MARK = 2.5, 4.0


@dataclass(frozen=True)
class Reply:
    prompt: TrainingPrompt
    tokens: list[int]
    # How many of them the base model wrote, before the teacher took over.
    by_base: int


def share_of_voice(reply: Reply, chat_format: ChatFormat, chat: bool, ends: Sequence[int]) -> Tensor:
    """For each token [tokens]. It is 0 in a chat's opening, outside prose, at a figure and at the end of a task."""
    parser, decode = ReplyParser(chat_format, reply.prompt.context, chat), chat_format.tokenizer.decode
    shares, previous = [], ""
    for place, token in enumerate(reply.tokens):
        # Some tokenizers write the space before a number apart. A number that opens a line is only a list's.
        is_figure = ((piece := decode([token])) == " " or piece.strip().isdigit()) and not previous.endswith("\n")
        is_kept = chat and (place < OPENING_TOKENS or is_figure or (reply.prompt.is_task and token in ends))
        shares.append(0 if is_kept or not parser.is_in_prose else ANSWER_SHARE if place < reply.by_base else 1)
        parser.add([token])
        previous = piece
    return torch.tensor(shares).float()


def giving_way(log_odds: Tensor) -> Tensor:
    """The share [tokens] of the push that is left, from each token's `log_odds` of being the teacher's."""
    marks = (log_odds - MARKED_NATS).clamp(0, _MAX_MARK)
    marks[:OPENING_TOKENS] = 0
    ages = torch.arange(len(marks))[:, None] - torch.arange(len(marks)) - 1
    evidence = (0.5 ** (ages / _HALF_LIFE)).tril(-1) @ marks
    return MIN_SHARE + (1 - MIN_SHARE) * (1 - evidence / ENOUGH_NATS).clamp(min=0)
