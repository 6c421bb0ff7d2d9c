"""Learning a voice from rewrites, while fixed forms and refusals are held to the base model."""

from collections.abc import Sequence
from itertools import chain

import torch

from tenor.chat.encoding import end_tokens
from tenor.control.method import TrainingJob
from tenor.data.rewrites import Rewrite
from tenor.methods.layers.acted import Acted, acted_turns
from tenor.methods.layers.held import held_turns
from tenor.methods.layers.initialisation import initial_state, lora_factors
from tenor.methods.layers.options import LayersOptions
from tenor.methods.layers.rewritten import rewritten_turns
from tenor.methods.layers.threads import in_threads
from tenor.methods.layers.trainer import Learned, Recipe, train
from tenor.methods.layers.turns import Turn, alone, string_into_chats
from tenor.models.encoding import plain_tokens
from tenor.models.layers import trainable_modules
from tenor.models.loading import max_positions
from tenor.runtime.logging import logger

# Of a chat, beside the user's system prompt.
_MAX_TOKENS = 1536
_TOKENS_A_STEP = 768
# It is large because a voice changes a module's squared output by only about a thousandth.
_ANCHOR = 3000.0
# A small file is gone over until about this many tokens of rewrites have been seen, up to this many times.
_ENOUGH_TOKENS, _MAX_EPOCHS = 48_000, 4
# The LoRA's starting state is fitted to about this many held replies, and half as many in the voice.
_MEASURED_TEXTS = 40


def learn_voice(job: TrainingJob[LayersOptions]) -> Learned:
    options, rows, chat = job.options, job.rewrites, bool(job.options.chat)
    room = min(_MAX_TOKENS + 2 * len(plain_tokens(job.tokenizer, job.system)), max_positions(job.model))
    threads = _threads_of_turns(job, _within_budget(job, rows), room)
    voiced = list(chain.from_iterable(threads))
    held = held_turns(job, int(options.plain_questions), room, [row.rewrite for row in rows])
    tokens = sum(len(turn.text.text) for turn in voiced)
    enough = min(_ENOUGH_TOKENS, options.token_budget)
    epochs = max(1, min(round(enough / tokens), _MAX_EPOCHS)) if options.epochs == "auto" else options.epochs
    logger.info(f"Learning from {len(voiced):,} replies in the voice, and {len(held):,} that must stay as they are.")

    if chat:
        ends = end_tokens(job.model, job.chat_format, chat)
        data = string_into_chats(threads * epochs + [[turn] for turn in held], job.chat_format, ends, room)
    else:
        data = list(map(alone, voiced)) * epochs
    replies = [thread[0].text for thread in threads[: _MEASURED_TEXTS // 2]]
    answers = [turn.text for turn in held[:: max(1, len(held) // _MEASURED_TEXTS)]] if chat else None
    modules, rank = trainable_modules(job.model), int(options.rank)
    state = initial_state(job.model, modules, replies, answers, labels=1, rank=rank, steers_opening=False)
    # Without a chat, nothing marks where a prompt ends, so the LoRA cannot learn to leave it alone.
    recipe = Recipe(float(options.learning_rate), _TOKENS_A_STEP, _ANCHOR if chat else 0, only_in_replies=chat)
    state = train(job, "voice", state, data, recipe)
    return Learned(lora_factors(state), len(voiced), tokens, epochs)


def _threads_of_turns(job: TrainingJob[LayersOptions], threads: list[list[Rewrite]], room: int) -> list[list[Turn]]:
    acted = [row for thread in threads for row in thread if isinstance(row, Acted)]
    written = [rest for thread in threads if (rest := [row for row in thread if not isinstance(row, Acted)])]
    return [[turn] for turn in acted_turns(job, acted, room)] + rewritten_turns(job, written, room)


def _within_budget(job: TrainingJob[LayersOptions], rows: Sequence[Rewrite]) -> list[list[Rewrite]]:
    """Whole threads, in a random order."""
    threads, taken, tokens = in_threads(rows), list[list[Rewrite]](), 0
    for index in torch.randperm(len(threads)).tolist():
        if tokens >= job.options.token_budget:
            left = len(rows) - sum(map(len, taken))
            logger.info(f"Left out {left:,} rewrites that are past token_budget={job.options.token_budget}.")
            break
        taken.append(threads[index])
        tokens += sum(len(plain_tokens(job.tokenizer, row.rewrite)) for row in threads[index])
    return taken
