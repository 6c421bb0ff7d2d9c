"""A request as work for the engine: its sequences, checked against the limits, and their text as it grows."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tenor.control.binding import bind_steer, check_guard
from tenor.engine.detokenizer import Detokenizer
from tenor.engine.engine import Engine
from tenor.engine.prompts import PromptEncoder, PromptTooLong, context_limit, decoding_context
from tenor.engine.sampling_params import SamplingParams
from tenor.engine.sequence import Sequence, SequenceGroup
from tenor.models.encoding import MAX_CHARACTERS_A_TOKEN, prompt_text
from tenor.server.errors import ApiError
from tenor.server.limits import Limits
from tenor.server.schema import Body, ChatBody
from tenor.server.served_model import ServedModel

# OpenAI's default for a completion. A chat's reply goes on until it ends.
_COMPLETION_TOKENS = 16


@dataclass(frozen=True)
class Piece:
    """More of one choice's text, with the explanations of its tokens if those were asked for."""

    index: int
    text: str
    finish_reason: str | None
    explanation: list[dict[str, Any]] | None


@dataclass(frozen=True)
class Progress:
    pieces: list[Piece] = field(default_factory=list)
    is_last: bool = False
    error: Exception | None = None


class Job:
    """Made and cancelled on any thread. The worker's thread does the rest, and calls `report`."""

    def __init__(self, body: Body, served: ServedModel, limits: Limits, report: Callable[[Progress], None]) -> None:
        self._body, self._tokenizer, self._report = body, served.tokenizer, report
        self._sequences, self._params = _sequences_and_params(body, served, limits)
        self._unreported = self._sequences
        self._groups: list[SequenceGroup] = []
        self.is_cancelled = False
        self.is_done = False

    @property
    def prompt_tokens(self) -> int:
        return sum(len(sequence.prompt_tokens) for sequence in self._sequences if sequence.sample_index == 0)

    @property
    def completion_tokens(self) -> int:
        return sum(len(sequence.tokens) for sequence in self._sequences)

    @property
    def has_started(self) -> bool:
        return any(group.has_started for group in self._groups)

    def before_step(self, engine: Engine) -> None:
        """Enter the engine's queue if the job is new, or leave the engine if the client has gone."""
        if self.is_cancelled:
            self.end()
        elif not self._groups:
            explain_with = self._tokenizer if self._body.explain else None
            self._groups = engine.add_request(self._sequences, self._params, explain_with)

    def after_step(self) -> None:
        """Report the text that the step added, or raise the error that it met."""
        for group in self._groups:
            if group.error:
                raise group.error
        ready = [sequence for sequence in self._unreported if sequence.finish_reason or self._body.stream]
        pieces = [piece for sequence in ready if (piece := self._piece(sequence))]
        self._unreported = [sequence for sequence in self._unreported if not sequence.finish_reason]
        if pieces:
            self._report(Progress(pieces, is_last=not self._unreported))
        if not self._unreported:
            self.end()

    def end(self, error: Exception | None = None) -> None:
        self.is_done = True
        for group in self._groups:
            group.end()
        if error:
            self._report(Progress(is_last=True, error=error))

    def _piece(self, sequence: Sequence) -> Piece | None:
        assert sequence.detokenizer
        text = sequence.detokenizer.take(is_last=bool(sequence.finish_reason))
        if not text and not sequence.finish_reason:
            return None
        explanation, sequence.explanation = sequence.explanation, []
        # The last bytes of a text that ran to its length may yet complete a stop string.
        reason = "stop" if sequence.detokenizer.has_stopped else sequence.finish_reason
        index = sequence.prompt_index * self._body.n + sequence.sample_index
        return Piece(index, text, reason, explanation if self._body.explain else None)


def _sequences_and_params(body: Body, served: ServedModel, limits: Limits) -> tuple[list[Sequence], SamplingParams]:
    model, prompts = served.model, body.prompts()
    steer = bind_steer(served.steer(body.model, body.steer), model, check_guard(body.guard))
    is_chat = isinstance(body, ChatBody)
    source = "messages" if is_chat else "prompt"
    if is_chat and not served.tokenizer.chat_template:
        raise ApiError(400, f"{served.name} has no chat template. Use /v1/completions.", source)
    if (samples := body.n * len(prompts)) > limits.samples:
        raise ApiError(400, f"The request is for {samples:,} samples, and the limit is {limits.samples:,}.", "n")
    if (body.max_tokens or 0) > limits.new_tokens:
        raise ApiError(400, f"max_tokens is over the limit of {limits.new_tokens:,}.", "max_tokens")

    def too_long(message: str) -> ApiError:
        return ApiError(400, message, source, "context_length_exceeded")

    over_limit = f"The prompt is over the limit of {limits.prompt_tokens:,} tokens."
    if max(len(prompt_text(prompt)) for prompt in prompts) > limits.prompt_tokens * MAX_CHARACTERS_A_TOKEN:
        raise too_long(over_limit)
    encoder = PromptEncoder(model, served.tokenizer, new_tokens=1, n=body.n, chat=False, seed=body.seed)
    sequences: list[Sequence] = []
    try:
        for index, prompt in enumerate(prompts):
            sequences += encoder.sequences(index, prompt, steer)
    except PromptTooLong as error:
        raise too_long(str(error)) from None
    stops = [stop for stop in body.stop if stop]
    for sequence in sequences:
        text_context = decoding_context(sequence, prompts[sequence.prompt_index], chat=False)
        sequence.detokenizer = Detokenizer(served.tokenizer, text_context, stops)
    if (longest := max(len(sequence.prompt_tokens) for sequence in sequences)) > limits.prompt_tokens:
        raise too_long(over_limit)
    context = context_limit(model, steer)
    room = min(context - longest, limits.new_tokens) if context else limits.new_tokens
    new_tokens = body.max_tokens or min(room, room if is_chat else max(_COMPLETION_TOKENS, body.min_tokens))
    if new_tokens > room:
        raise too_long(f"The prompt leaves room for {room:,} tokens in the model's context. Lower max_tokens.")
    if body.min_tokens > new_tokens:
        raise ApiError(400, f"min_tokens is more than max_tokens, which is {new_tokens:,}.", "min_tokens")
    sampling = body.model_dump(include={"temperature", "top_p", "top_k", "min_p", "repetition_penalty"})
    lengths = {"max_new_tokens": new_tokens, "min_new_tokens": body.min_tokens}
    return sequences, SamplingParams.resolve(sampling | lengths, model.generation_config)
