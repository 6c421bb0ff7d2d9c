"""From a prompt to the sequences that sample it: its tokens, checked against the context, and their random keys."""

import secrets
from collections import Counter
from collections.abc import Iterator
from functools import cache, partial
from numbers import Integral
from typing import Any

from transformers import PreTrainedModel

from tenor.chat.encoding import is_chat
from tenor.chat.format import ChatFormat
from tenor.data.samples import Prompt, with_system
from tenor.engine.rng import row_key
from tenor.engine.sequence import Sequence
from tenor.interventions.steering import BoundSteer
from tenor.models.encoding import encode_text, is_far_longer
from tenor.models.loading import context_length
from tenor.runtime.errors import TenorError, shortened

# Attention's memory grows with the square of a prompt, and nothing else would bound it in a model such as BLOOM.
MAX_PROMPT_WITH_NO_CONTEXT = 16_384


class PromptTooLong(TenorError):
    pass


def context_limit(model: PreTrainedModel, steer: BoundSteer) -> int | None:
    """The most tokens that the model, and each helper of the steer, can read."""
    limits = [context_length(model)]
    for intervention in steer.logits_interventions:
        helper_limits = filter(None, map(context_length, intervention.helpers))
        limits += [limit - intervention.extra_positions for limit in helper_limits]
    return min((limit for limit in limits if limit is not None), default=None)


class PromptEncoder:
    """Encodes the prompts of one request, in order.

    Args:
        new_tokens: The room that each prompt must leave in the context.
        n: Samples for each prompt.
        chat: Send each string as a user's turn.
        seed: Serves every prompt that has no seed of its own. None draws a fresh one.
        system: Goes before every prompt.
    """

    def __init__(
        self, model: PreTrainedModel, new_tokens: int, n: int, chat: bool, seed: Any, system: str | None = None
    ) -> None:
        self._model, self._new_tokens, self._n, self._chat, self._system = model, new_tokens, n, chat, system
        self._seed = secrets.randbits(63) if seed is None else seed
        self._limit_of = cache(partial(context_limit, model))
        self._times_seen: Counter[int] = Counter()

    def sequences(self, index: int, tokens: list[int], steer: BoundSteer, seed: Any = None) -> Iterator[Sequence]:
        """They are made as they are asked for, since `n` may be millions."""
        prompt_key = self._prompt_key(tokens, seed)
        return (Sequence(tokens, steer, index, sample, row_key(prompt_key, sample)) for sample in range(self._n))

    def tokens(
        self, index: int, prompt: Prompt, steer: BoundSteer, chat_format: ChatFormat, most: int | None = None
    ) -> list[int]:
        prompt, tokenizer = with_system(prompt, self._system, self._chat), chat_format.tokenizer
        most, is_rendered = most or self._limit_of(steer) or MAX_PROMPT_WITH_NO_CONTEXT, is_chat(prompt, self._chat)
        text = chat_format.open_reply(prompt) if is_rendered else str(prompt)
        if is_far_longer(tokenizer, text, most):
            raise PromptTooLong(
                f"Prompt {index + 1} is too long: {len(text):,} characters, for a context of {most:,} tokens. "
                "Shorten it."
            )
        return self.checked(index, chat_format.encode(text) if is_rendered else encode_text(tokenizer, text), steer)

    def checked(self, index: int, tokens: list[int], steer: BoundSteer) -> list[int]:
        """`tokens`, if the model has them all and they leave room for the new ones."""
        limit, new, too_long = self._limit_of(steer), self._new_tokens, f"Prompt {index + 1} is too long"
        if not limit and len(tokens) > MAX_PROMPT_WITH_NO_CONTEXT:
            raise PromptTooLong(
                f"{too_long}: {len(tokens):,} tokens. For a model that states no context, the limit is "
                f"{MAX_PROMPT_WITH_NO_CONTEXT:,}."
            )
        if limit and len(tokens) + new > limit:
            room = limit - len(tokens)
            alternative = f", or set max_new_tokens to {room:,} or less" if room > 0 else ""
            raise PromptTooLong(
                f"{too_long}: its {len(tokens):,} tokens and {new:,} new ones do not fit the model's context of "
                f"{limit:,}. Shorten it{alternative}."
            )
        if max(tokens) >= self._model.get_input_embeddings().weight.shape[0]:
            raise TenorError(f"Prompt {index + 1} has a token that the model lacks. Use the model's own tokenizer.")
        return tokens

    def _prompt_key(self, tokens: list[int], prompt_seed: Any) -> int:
        """A key from the prompt's seed and tokens and not its place, so that other prompts do not change it.

        Under one seed for all, the copies of a repeated prompt still differ from each other.
        """
        seed = self._seed if prompt_seed is None else prompt_seed
        if not isinstance(seed, Integral):
            raise TenorError(f"A seed must be a whole number, not {shortened(repr(seed))}.")
        identity = row_key(tokens)
        key = row_key(int(seed), tokens, self._times_seen[identity])
        if prompt_seed is None:
            self._times_seen[identity] += 1
        return key
