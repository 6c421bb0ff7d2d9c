"""The body of a request for a completion, and the parameters that are refused by name."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_core import from_json

from tenor.data.samples import Prompt
from tenor.data.values import as_prompt
from tenor.runtime.errors import TenorError, shortened
from tenor.server.errors import ApiError
from tenor.server.limits import (
    MAX_BIASED_TOKENS,
    MAX_MESSAGES,
    MAX_STOP_STRING_LENGTH,
    MAX_STOP_STRINGS,
    MAX_TOP_TOKENS,
)

_MAX_LABELS_IN_A_STEER = 256
# These tell OpenAI about the caller, and change no answer.
_IGNORED = {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"}
# A model is free to call none of the tools that it is offered, and this one is never shown them.
_IGNORED |= {"tools", "functions", "parallel_tool_calls"}
# Clients send these unasked, with the values at which they do nothing.
_IDLE_VALUES: dict[str, list[Any]] = {
    "logprobs": [False],
    "top_logprobs": [0],
    "echo": [False],
    "best_of": [1],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "function_call": ["none", "auto"],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
}


def _as_several(value: Any) -> Any:
    """One text, or one list of token ids, as a list of one."""
    is_token_ids = isinstance(value, list) and value and isinstance(value[0], int)
    return [value] if isinstance(value, str) or is_token_ids else value


_Stop = Annotated[str, Field(max_length=MAX_STOP_STRING_LENGTH)]
_TokenIds = Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1, fail_fast=True)]
# A key in JSON is text.
_BiasedToken = Annotated[int, Field(ge=0, strict=False)]


@dataclass(frozen=True)
class TokenIds:
    ids: list[int]


class StreamOptions(BaseModel):
    include_usage: bool = False


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    model: str | None = Field(None, max_length=4096)
    max_tokens: int | None = Field(None, ge=0)
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, ge=0, le=1)
    n: int = Field(1, ge=1)
    stop: Annotated[list[_Stop], BeforeValidator(_as_several)] = Field([], max_length=MAX_STOP_STRINGS)
    seed: int | None = None
    frequency_penalty: float = Field(0, ge=-2, le=2)
    presence_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: dict[_BiasedToken, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=MAX_BIASED_TOKENS)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # The rest are not OpenAI's.
    steer: dict[Annotated[str, Field(max_length=1024)], float] | None = Field(None, max_length=_MAX_LABELS_IN_A_STEER)
    guard: Literal["auto", "off"] | Annotated[int, Field(ge=1)] = "auto"
    explain: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    top_k: int | None = Field(None, ge=0)
    min_p: float | None = Field(None, ge=0, le=1)
    min_tokens: int = Field(0, ge=0)
    repetition_penalty: float | None = Field(None, gt=0)

    @property
    @abstractmethod
    def prompts(self) -> list[Prompt | TokenIds]: ...

    @property
    @abstractmethod
    def top_tokens(self) -> int | None:
        """How many of the likeliest tokens to list at each place, or None for no log-probabilities at all."""

    @property
    def echoes(self) -> bool:
        return False


class CompletionBody(Body):
    prompt: Annotated[list[str | _TokenIds], BeforeValidator(_as_several)] = Field(min_length=1, fail_fast=True)
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_TOKENS)
    echo: bool = False

    @property
    def prompts(self) -> list[Prompt | TokenIds]:
        return [each if isinstance(each, str) else TokenIds(each) for each in self.prompt]

    @property
    def top_tokens(self) -> int | None:
        return self.logprobs

    @property
    def echoes(self) -> bool:
        return self.echo


class ChatBody(Body):
    messages: list[dict[str, Any]] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_TOKENS)

    @cached_property
    def prompts(self) -> list[Prompt | TokenIds]:
        # A reply that was only a refusal or a call has a null for its content.
        messages = [{"content": ""} | each if each.get("role") == "assistant" else each for each in self.messages]
        try:
            return [as_prompt(messages, "messages")]
        except TenorError as error:
            raise ApiError(400, str(error), "messages") from error

    @property
    def top_tokens(self) -> int | None:
        return self.top_logprobs if self.logprobs or self.top_logprobs else None


BodyT = TypeVar("BodyT", bound=Body)


def parse_body(raw: bytes, kind: type[BodyT]) -> BodyT:
    try:
        fields = from_json(raw, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "The body must be a JSON object.")
    given = {name: value for name, value in _without_nulls(fields).items() if not _does_nothing(name, value)}
    if (newer := given.pop("max_completion_tokens", None)) is not None and given.setdefault(
        "max_tokens", newer
    ) != newer:
        raise ApiError(400, "max_tokens and max_completion_tokens differ. Give one.", "max_tokens")
    if strangers := [name for name in given if name not in kind.model_fields]:
        raise _unsupported(strangers[0])
    if given.get("max_tokens") == 0 and not given.get("echo"):
        raise ApiError(400, "max_tokens must be at least 1, unless echo is true.", "max_tokens")
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        fault = error.errors()[0]
        name = shortened(fault["loc"][0])
        raise ApiError(400, f"Invalid {name!r}: {fault['msg'].lower()}.", name) from None


def _without_nulls(value: Any) -> Any:
    """Clients write null for what they leave unset, at any depth."""
    if isinstance(value, dict):
        return {name: _without_nulls(each) for name, each in value.items() if each is not None}
    return [_without_nulls(each) for each in value if each is not None] if isinstance(value, list) else value


def _does_nothing(name: str, value: Any) -> bool:
    # For a completion, logprobs=0 asks for the chosen tokens' own.
    is_a_count = name == "logprobs" and not isinstance(value, bool)
    return name in _IGNORED or (value in _IDLE_VALUES.get(name, []) and not is_a_count)


def _unsupported(name: str) -> ApiError:
    message = f"The parameter {shortened(name)!r} is not supported. Leave it out."
    return ApiError(400, message, shortened(name), "unsupported_parameter")
