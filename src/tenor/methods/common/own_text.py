"""Text that the base model writes by itself, which is what a steer meets in use."""

import math
from itertools import cycle, islice

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tenor.engine.sampling_params import SamplingParams
from tenor.engine.scoring import sample_base_model
from tenor.models.encoding import Encoded, encode_prompt
from tenor.models.loading import context_length

LIKELIEST_TOKENS = 200
_SAMPLE_TOKENS = 40
# Model-written. They leave the tone to the model, so that its replies differ in it.
_SUBJECTS = ("a meal", "a film", "a trip", "a neighbour", "a job", "a purchase", "the news", "a city", "a school day")
_REQUESTS = ("Write a short review of {}.", "Give your frank opinion of {}.", "Tell me about {}.", "Complain about {}.")


def stand_in_prompts(chat: bool) -> list[str]:
    """Varied requests for a chat model, and the start of a text for any other."""
    # The counts share no factor, so this gives every pair, and any few in a row are varied.
    pairs = islice(zip(cycle(_REQUESTS), cycle(_SUBJECTS)), len(_REQUESTS) * len(_SUBJECTS))
    return [request.format(subject) for request, subject in pairs] if chat else [""]


def sample_own_text(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, chat: bool, tokens: int
) -> list[Encoded]:
    """At most about `tokens` tokens in short samples, prompts included. Each stops where the model ends its text."""
    context = context_length(model) or 1 << 30
    length = max(1, min(_SAMPLE_TOKENS, context // 4))
    prompts = [encode_prompt(tokenizer, prompt, chat)[length + 1 - context :] for prompt in stand_in_prompts(chat)]
    # A chat model often ends its turn with another token than the tokenizer's.
    configured = model.generation_config.eos_token_id
    end_tokens = [tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])]
    params = SamplingParams(
        max_new_tokens=length,
        top_k=LIKELIEST_TOKENS,
        eos_token_id=[token for token in end_tokens if token is not None],
    )
    count = math.ceil(tokens / (length + len(prompts[0]) - 1))
    return sample_base_model(model, list(islice(cycle(prompts), count)), params)
