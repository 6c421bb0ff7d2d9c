"""`tenor.generate`: from prompts and steers to samples."""

from collections import abc
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from typing import Any, Literal, NamedTuple

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tenor.chat.arguments import check_template_arguments
from tenor.chat.encoding import end_tokens, is_chat
from tenor.chat.format import ChatFormat
from tenor.chat.reply import ReplyParser, parse_reply
from tenor.chat.tools import check_tools
from tenor.control.binding import (
    Guard,
    bind_steer,
    check_controls,
    check_guard,
    check_steer,
    template_arguments,
    uses_chat,
)
from tenor.control.notices import warn_of_checks
from tenor.control.steer import Steer
from tenor.data.samples import ExplainedSample, Prompt, Sample
from tenor.data.values import as_messages, as_text
from tenor.engine.engine import Engine
from tenor.engine.memory import Budget
from tenor.engine.prompts import PromptEncoder
from tenor.engine.sampling_params import SamplingParams
from tenor.engine.sequence import Sequence
from tenor.models.loading import base_model, check_tokenizer
from tenor.runtime.errors import TenorError, whole_number
from tenor.runtime.progress import Advance, progress

MAX_SAMPLES = 10_000_000


class PromptRequest(NamedTuple):
    """A prompt and its steer as the caller gave them, and the sequences that sample it."""

    prompt: Prompt
    steer: Steer
    sequences: list[Sequence]
    chat_format: ChatFormat
    is_chat: bool
    params: SamplingParams


def generate(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prompts: Prompt | Iterable[Prompt],
    steer: Steer | abc.Sequence[Steer | None] | None = None,
    *,
    n: int = 1,
    seed: int | abc.Sequence[int] | None = None,
    guard: Guard = "auto",
    chat: bool | Literal["auto"] | None = None,
    system: str | None = None,
    tools: abc.Sequence[Mapping[str, Any] | Callable[..., Any]] | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    batch_size: int | None = None,
    explain: bool = False,
    **sampling: Any,
) -> list[Sample]:
    """Generate `n` continuations of each prompt, and return them in prompt order.

    Args:
        prompts: A string or a list of chat messages, or several of those.
        steer: One steer, None for the base model, or one of those for each prompt.
        seed: An integer, one for each prompt, or None for fresh draws.
        guard: "auto" for the control's own setting, a number of tokens, or None for off.
        chat: Send each string as a user's turn through the chat template. Messages always go through it.
            By default it does so if any steer's control was trained through the template. "auto" does so if the
            model has a template, unless a control was trained without it.
        tools: Functions that the model may call: JSON schemas as OpenAI takes them, or Python functions.
        system: A system prompt. It turns `chat` on, or for a model with no chat template opens each prompt.
        chat_template_kwargs: For the chat template, over those that the steer's controls were trained with.
        batch_size: Rows at a time. By default, as many as fit the memory budget.
        explain: Give each sample an `explanation`: for each token, a dict of what the steer did and why.
        **sampling: `max_new_tokens`, `temperature` (0 is greedy), `top_k`, `top_p` and others, as in `transformers`.
            Unset ones follow the model's `generation_config`.
    """
    model, tokenizer = base_model(model), check_tokenizer(tokenizer)
    params = SamplingParams.resolve(sampling, model.generation_config)
    prompt_list = _prompt_list(prompts)
    n, guard = whole_number("n", n, 1), check_guard(guard)
    if not isinstance(system, str | None):
        raise TenorError(f"system must be text, not {type(system).__name__}.")
    system, plain_format = as_text(system), ChatFormat(tokenizer).with_tools(check_tools(tools))
    check_sample_count(n * len(prompt_list))
    if batch_size is not None:
        whole_number("batch_size", batch_size, 1)
    steers = [check_steer(one) for one in _one_a_prompt("steer", steer, len(prompt_list))]
    check_controls(steers, model, tokenizer)
    warn_of_checks(steers)
    bound = {one: bind_steer(one, model, guard) for one in dict.fromkeys(steers)}
    given = check_template_arguments(chat_template_kwargs)
    if chat is None:
        chat = any(uses_chat(one, plain_format.has_template, None, None) for one in steers)
    elif chat == "auto":
        chat = plain_format.has_template and all(c.options.chat is not False for one in steers for c in one.controls)
    chat = bool(chat or tools or (system and plain_format.has_template))
    params_for = {False: params, True: params}
    if sampling.get("eos_token_id") is None and any(is_chat(prompt, chat) for prompt in prompt_list):
        params_for[True] = params.ending_at(end_tokens(model, plain_format, chat=True))

    shared_seed, prompt_seeds = (None, seed) if isinstance(seed, Iterable) else (seed, None)
    seeds = _one_a_prompt("seed", prompt_seeds, len(prompt_list))
    encoder, requests = PromptEncoder(model, params.max_new_tokens, n, chat, shared_seed, system), []
    for index, (prompt, one) in enumerate(zip(prompt_list, steers, strict=True)):
        chat_format, is_turn = plain_format.with_arguments(template_arguments(one, given)), is_chat(prompt, chat)
        tokens = encoder.tokens(index, prompt, bound[one], chat_format)
        sequences = list(encoder.sequences(index, tokens, bound[one], seeds[index]))
        requests.append(PromptRequest(prompt, one, sequences, chat_format, is_turn, params_for[is_turn]))
    engine = Engine(model, Budget.for_bulk(model, batch_size))
    with progress("Generating", n * len(requests) * params.max_new_tokens) as advance:
        samples = chain.from_iterable(generate_samples(engine, requests, explain, advance))
        return sorted(samples, key=lambda sample: (sample.prompt_index, sample.sample_index))


def check_sample_count(samples: int) -> None:
    if samples > MAX_SAMPLES:
        raise TenorError(f"{samples:,} samples are over the limit for one call ({MAX_SAMPLES:,}). Lower n.")


def generate_samples(
    engine: Engine, requests: list[PromptRequest], explain: bool, advance: Advance
) -> Iterator[list[Sample]]:
    """Run the requests, and yield the samples that each step finishes."""
    request_of = {sequence: request for request in requests for sequence in request.sequences}
    alike: dict[int, list[Sequence]] = {}
    for sequence, (*_, chat_format, is_turn, params) in request_of.items():
        if params.stop_strings or (is_turn and sequence.steer.shifts_output):
            sequence.reply = ReplyParser(chat_format, sequence.prompt_tokens, is_turn, params.stop_strings)
        alike.setdefault(id(params), []).append(sequence)
    groups = []
    for sequences in alike.values():
        first = request_of[sequences[0]]
        groups += engine.add_request(sequences, first.params, first.chat_format.tokenizer if explain else None)
    for finished in engine.run(groups, advance):
        yield [_as_sample(request_of[sequence], sequence, explain) for sequence in finished]


def _as_sample(request: PromptRequest, sequence: Sequence, explain: bool) -> Sample:
    reason = sequence.finish_reason or ""
    # Read again with no stop strings: as in transformers, the text keeps the token that completed one.
    parts = vars(parse_reply(request.chat_format, sequence.prompt_tokens, request.is_chat, sequence.tokens, reason))
    fields: dict[str, Any] = parts | {
        "prompt": request.prompt,
        "prompt_index": sequence.prompt_index,
        "sample_index": sequence.sample_index,
        "finish_reason": "tool_calls" if parts["tool_calls"] and reason == "stop" else reason,
        "steer": request.steer.named_strengths(),
    }
    return ExplainedSample(**fields, explanation=sequence.explanation) if explain else Sample(**fields)


def _prompt_list(prompts: Any) -> list[Prompt]:
    items = list(prompts) if isinstance(prompts, Iterable) and not isinstance(prompts, str | Mapping) else [prompts]
    if items and all(isinstance(item, Mapping) for item in items):
        items = [items]
    return [
        item.encode(errors="replace").decode() if isinstance(item, str) else as_messages(item, f"Prompt {number}")
        for number, item in enumerate(items, start=1)
    ]


def _one_a_prompt(name: str, value: Any, prompts: int) -> list[Any]:
    if not isinstance(value, Iterable) or isinstance(value, str | Mapping):
        return [value] * prompts
    if len(values := list(value)) != prompts:
        raise TenorError(f"Got {len(values)} {name}s for {prompts} prompts. Give one {name}, or one for each prompt.")
    return values
