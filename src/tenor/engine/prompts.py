"""From a prompt to the sequences that sample it: its tokens, checked against the context, and their random keys."""

import secrets
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache, partial
from numbers import Integral
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tenor.data.samples import Prompt
from tenor.engine.rng import row_key
from tenor.engine.sequence import Sequence
from tenor.interventions.steering import BoundSteer
from tenor.models.chat import TemplateArguments, open_reply, with_template_arguments
from tenor.models.encoding import encode_prompt, is_far_longer, with_system
from tenor.models.loading import context_length
from tenor.runtime.errors import TenorError, shortened

_TOKENS_OF_CONTEXT = 8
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


def room_after(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    steer: BoundSteer,
    prompts: Iterable[Prompt],
    wanted: int,
    chat: bool,
    system: str | None = None,
) -> int:
    """As many of the `wanted` new tokens as fit after the longest prompt. A prompt that leaves none is refused."""
    encoder = PromptEncoder(model, tokenizer, 1, 1, chat, 0, system)
    longest = max((len(encoder.tokens(index, prompt, steer)) for index, prompt in enumerate(prompts)), default=0)
    limit = context_limit(model, steer)
    return min(wanted, limit - longest) if limit else wanted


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
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        new_tokens: int,
        n: int,
        chat: bool,
        seed: Any,
        system: str | None = None,
    ) -> None:
        self._model, self._tokenizer, self._new_tokens = model, tokenizer, new_tokens
        self._n, self._chat, self._system = n, chat, system
        self._seed = secrets.randbits(63) if seed is None else seed
        self._limit_of = cache(partial(context_limit, model))
        self._times_seen: Counter[int] = Counter()

    def sequences(
        self,
        index: int,
        prompt: Prompt,
        steer: BoundSteer,
        seed: Any = None,
        arguments: TemplateArguments | None = None,
    ) -> Iterator[Sequence]:
        """They are made as they are asked for, since `n` may be millions. `arguments` go to the chat template."""
        return self.sequences_after(index, self.tokens(index, prompt, steer, arguments), steer, seed)

    def sequences_after(self, index: int, tokens: list[int], steer: BoundSteer, seed: Any = None) -> Iterator[Sequence]:
        prompt_key = self._prompt_key(tokens, seed)
        return (Sequence(tokens, steer, index, sample, row_key(prompt_key, sample)) for sample in range(self._n))

    def tokens(
        self,
        index: int,
        prompt: Prompt,
        steer: BoundSteer,
        arguments: TemplateArguments | None = None,
        most: int | None = None,
    ) -> list[int]:
        prompt = with_system(prompt, self._system, self._chat)
        most = most or self._limit_of(steer) or MAX_PROMPT_WITH_NO_CONTEXT
        tokenizer = with_template_arguments(self._tokenizer, arguments or {})
        text = prompt if isinstance(prompt, str) else open_reply(tokenizer, prompt)
        if is_far_longer(tokenizer, text, most):
            raise PromptTooLong(
                f"Prompt {index + 1} is too long: {len(text):,} characters, for a context of {most:,} tokens. "
                "Shorten it."
            )
        return self.checked(index, encode_prompt(tokenizer, prompt, self._chat), steer)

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


def decoding_context(sequence: Sequence, prompt: Prompt, chat: bool) -> list[int]:
    """The tokens to decode the new text after. There are none where it starts a turn of a chat."""
    return sequence.prompt_tokens[-_TOKENS_OF_CONTEXT:] if isinstance(prompt, str) and not chat else []
