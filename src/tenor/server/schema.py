"""The body of a request for a completion, and the parameters that are refused by name."""

from abc import abstractmethod
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_core import from_json

from tenor.data.samples import Prompt
from tenor.data.values import as_messages
from tenor.runtime.errors import TenorError, shortened
from tenor.server.errors import ApiError
from tenor.server.limits import MAX_STOP_STRING_LENGTH, MAX_STOP_STRINGS

_MAX_LABELS_IN_A_STEER = 256
# They tell OpenAI about the caller, or matter only with tools. None changes an answer.
_IGNORED = {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key", "parallel_tool_calls"}
# Clients send these unasked, with the values at which they do nothing.
_IDLE_VALUES: dict[str, list[Any]] = {
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "logit_bias": [{}],
    "logprobs": [False],
    "top_logprobs": [0],
    "echo": [False],
    "best_of": [1],
    "suffix": [""],
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
}
_ONE_OR_MANY = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
_Stop = Annotated[str, Field(max_length=MAX_STOP_STRING_LENGTH)]


class StreamOptions(BaseModel):
    include_usage: bool = False


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    model: str | None = Field(None, max_length=4096)
    max_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, ge=0, le=1)
    n: int = Field(1, ge=1)
    stop: Annotated[list[_Stop], _ONE_OR_MANY] = Field([], max_length=MAX_STOP_STRINGS)
    seed: int | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # The rest are not OpenAI's.
    steer: dict[Annotated[str, Field(max_length=1024)], float] | None = Field(None, max_length=_MAX_LABELS_IN_A_STEER)
    guard: Literal["auto", "off"] | Annotated[int, Field(ge=1)] = "auto"
    explain: bool = False
    top_k: int | None = Field(None, ge=0)
    min_p: float | None = Field(None, ge=0, le=1)
    min_tokens: int = Field(0, ge=0)
    repetition_penalty: float | None = Field(None, gt=0)

    @abstractmethod
    def prompts(self) -> list[Prompt]: ...


class CompletionBody(Body):
    prompt: Annotated[list[str], _ONE_OR_MANY] = Field(min_length=1, fail_fast=True)

    def prompts(self) -> list[Prompt]:
        return list(self.prompt)


class ChatBody(Body):
    messages: list[dict[str, Any]] = Field(min_length=1, fail_fast=True)

    def prompts(self) -> list[Prompt]:
        if any(message.get("tool_calls") or message.get("function_call") for message in self.messages):
            raise _unsupported("tool_calls")
        try:
            messages = as_messages(self.messages, "messages")
        except TenorError as error:
            raise ApiError(400, str(error), "messages") from error
        return [[message | {"role": "system"} if message["role"] == "developer" else message for message in messages]]


BodyT = TypeVar("BodyT", bound=Body)


def parse_body(raw: bytes, kind: type[BodyT]) -> BodyT:
    try:
        fields = from_json(raw, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "The body must be a JSON object.")
    given = {name: value for name, value in fields.items() if value is not None and not _does_nothing(name, value)}
    if (newer := given.pop("max_completion_tokens", None)) is not None and given.setdefault(
        "max_tokens", newer
    ) != newer:
        raise ApiError(400, "max_tokens and max_completion_tokens differ. Give one.", "max_tokens")
    if strangers := [name for name in given if name not in kind.model_fields]:
        raise _unsupported(strangers[0])
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        fault = error.errors()[0]
        name = shortened(fault["loc"][0])
        raise ApiError(400, f"Invalid {name!r}: {fault['msg'].lower()}.", name) from None


def _does_nothing(name: str, value: Any) -> bool:
    # For a completion, logprobs=0 asks for the chosen tokens' own.
    is_a_count = name == "logprobs" and not isinstance(value, bool)
    return name in _IGNORED or (value in _IDLE_VALUES.get(name, []) and not is_a_count)


def _unsupported(name: str) -> ApiError:
    message = f"The parameter {shortened(name)!r} is not supported. Leave it out."
    return ApiError(400, message, shortened(name), "unsupported_parameter")
