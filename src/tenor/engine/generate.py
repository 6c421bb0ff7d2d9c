"""`tenor.generate`: from prompts and steers to samples."""

from collections import abc
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any, NamedTuple

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tenor.control.binding import Guard, bind_steer, check_controls, check_guard, check_steer, template_arguments
from tenor.control.steer import Steer
from tenor.data.samples import ExplainedSample, Prompt, Sample
from tenor.data.values import as_messages, as_text
from tenor.engine.detokenizer import Detokenizer, continuation
from tenor.engine.engine import Engine
from tenor.engine.memory import Budget
from tenor.engine.prompts import PromptEncoder, decoding_context
from tenor.engine.sampling_params import SamplingParams
from tenor.engine.sequence import Sequence
from tenor.models.chat import check_template_arguments
from tenor.models.loading import base_model, check_tokenizer
from tenor.runtime.errors import TenorError, whole_number
from tenor.runtime.progress import Advance, progress

MAX_SAMPLES = 10_000_000


class PromptRequest(NamedTuple):
    """A prompt and its steer as the caller gave them, and the sequences that sample it."""

    prompt: Prompt
    steer: Steer
    sequences: list[Sequence]


def generate(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prompts: Prompt | Iterable[Prompt],
    steer: Steer | abc.Sequence[Steer | None] | None = None,
    *,
    n: int = 1,
    seed: int | abc.Sequence[int] | None = None,
    guard: Guard = "auto",
    chat: bool = False,
    system: str | None = None,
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
    system, chat = as_text(system), chat or bool(as_text(system) and tokenizer.chat_template)
    check_sample_count(n * len(prompt_list))
    if batch_size is not None:
        whole_number("batch_size", batch_size, 1)
    steers = [check_steer(one) for one in _one_a_prompt("steer", steer, len(prompt_list))]
    check_controls(steers, model, tokenizer)
    bound = {one: bind_steer(one, model, guard) for one in dict.fromkeys(steers)}
    arguments = {one: template_arguments(one, check_template_arguments(chat_template_kwargs)) for one in bound}

    shared_seed, prompt_seeds = (None, seed) if isinstance(seed, Iterable) else (seed, None)
    seeds = _one_a_prompt("seed", prompt_seeds, len(prompt_list))
    encoder = PromptEncoder(model, tokenizer, params.max_new_tokens, n, chat, shared_seed, system)
    requests = [
        PromptRequest(prompt, one, list(encoder.sequences(index, prompt, bound[one], seeds[index], arguments[one])))
        for index, (prompt, one) in enumerate(zip(prompt_list, steers, strict=True))
    ]
    engine = Engine(model, Budget.for_bulk(model.device, batch_size))
    with progress("Generating", n * len(requests) * params.max_new_tokens) as advance:
        samples = chain.from_iterable(generate_samples(engine, tokenizer, requests, params, chat, explain, advance))
        return sorted(samples, key=lambda sample: (sample.prompt_index, sample.sample_index))


def check_sample_count(samples: int) -> None:
    if samples > MAX_SAMPLES:
        raise TenorError(f"{samples:,} samples are more than one call holds ({MAX_SAMPLES:,}). Lower n.")


def generate_samples(
    engine: Engine,
    tokenizer: PreTrainedTokenizerBase,
    requests: list[PromptRequest],
    params: SamplingParams,
    chat: bool,
    explain: bool,
    advance: Advance,
) -> Iterator[list[Sample]]:
    """Run the requests, and yield the samples that each step finishes."""
    request_of = {sequence: request for request in requests for sequence in request.sequences}
    if params.stop_strings:
        for sequence, request in request_of.items():
            context = decoding_context(sequence, request.prompt, chat)
            sequence.detokenizer = Detokenizer(tokenizer, context, params.stop_strings)

    def as_sample(sequence: Sequence) -> Sample:
        prompt, steer, _ = request_of[sequence]
        # As in transformers, the text keeps the token that completed a stop string.
        text = continuation(tokenizer, decoding_context(sequence, prompt, chat), sequence.tokens)
        reason = sequence.finish_reason or ""
        fields = prompt, text, sequence.prompt_index, sequence.sample_index, reason, steer._named_strengths()
        return ExplainedSample(*fields, sequence.explanation) if explain else Sample(*fields)

    groups = engine.add_request(request_of, params, tokenizer if explain else None)
    for finished in engine.run(groups, advance):
        yield [as_sample(sequence) for sequence in finished]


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
