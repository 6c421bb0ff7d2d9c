"""Text that the base model writes by itself, which is what a steer meets in use."""

import math
from collections.abc import Iterable
from importlib.resources import files
from itertools import cycle, islice
from typing import Any

from transformers import PreTrainedModel

from tenor.chat.encoding import encode_prompt, end_tokens
from tenor.chat.format import ChatFormat
from tenor.engine.sampling_params import SamplingParams
from tenor.engine.scoring import sample_base_model
from tenor.models.encoding import Encoded
from tenor.models.loading import max_positions

LIKELIEST_TOKENS = 200
_SAMPLE_TOKENS, _ANSWER_TOKENS = 40, 24
_SENTENCE_ENDS = (".", "!", "?", "\n")
# Model-written. They leave the tone to the model, so that its replies differ in it.
_SUBJECTS = ("a meal", "a film", "a trip", "a neighbour", "a job", "a purchase", "the news", "a city", "a school day")
_REQUESTS = ("Write a short review of {}.", "Give your frank opinion of {}.", "Tell me about {}.", "Complain about {}.")


def stand_in_prompts(chat: bool) -> list[str]:
    """Varied requests for a chat model, and the start of a text for any other."""
    # The counts share no factor, so this gives every pair, and any few in a row are varied.
    pairs = islice(zip(cycle(_REQUESTS), cycle(_SUBJECTS)), len(_REQUESTS) * len(_SUBJECTS))
    return [request.format(subject) for request, subject in pairs] if chat else [""]


def sample_own_text(model: PreTrainedModel, chat_format: ChatFormat, chat: bool, tokens: int) -> list[Encoded]:
    """At most about `tokens` tokens in short samples, prompts included. Each stops where the model ends its text."""
    prompts, params = _request(model, chat_format, stand_in_prompts(chat), chat, _SAMPLE_TOKENS, top_k=LIKELIEST_TOKENS)
    count = math.ceil(tokens / (params.max_new_tokens + len(prompts[0]) - 1))
    return sample_base_model(model, list(islice(cycle(prompts), count)), params)


def answer_plain_questions(model: PreTrainedModel, chat_format: ChatFormat, numbers: Iterable[int]) -> list[Encoded]:
    """The first sentence of a chat model's greedy answer to each of these stock questions, which are model-written."""
    questions = files("tenor.methods.common").joinpath("plain_questions.txt").read_text("utf-8").splitlines()
    asked = [questions[number] for number in numbers]
    prompts, params = _request(model, chat_format, asked, True, _ANSWER_TOKENS, temperature=0)
    answers, decode = [], chat_format.tokenizer.decode
    for answer in sample_base_model(model, prompts, params):
        ends = (n for n, token in enumerate(answer.text, 1) if decode([token]).endswith(_SENTENCE_ENDS))
        answers.append(Encoded(answer.context, answer.text[: next(ends, None)]))
    return answers


def _request(
    model: PreTrainedModel, chat_format: ChatFormat, texts: list[str], chat: bool, most: int, **sampling: Any
) -> tuple[list[list[int]], SamplingParams]:
    """Prompts and settings for samples of at most `most` tokens, which fit the model's context."""
    context = max_positions(model)
    length = max(1, min(most, context // 4))
    prompts = [encode_prompt(chat_format, text, chat)[length + 1 - context :] for text in texts]
    return prompts, SamplingParams(max_new_tokens=length, eos_token_id=end_tokens(model, chat_format, chat), **sampling)
