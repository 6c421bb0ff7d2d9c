"""What a chat request asks of the reply's form: thinking, tools and a JSON schema."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tenor.chat.arguments import THINKING_SWITCHES, check_template_arguments
from tenor.chat.encoding import end_tokens
from tenor.chat.format import ChatFormat
from tenor.chat.grammar import Constraint, call_schema, check_schema
from tenor.chat.reply import Expected
from tenor.chat.tools import check_tools
from tenor.control.binding import template_arguments
from tenor.control.steer import Steer
from tenor.runtime.errors import TenorError, shortened
from tenor.server.errors import ApiError
from tenor.server.schema import ChatBody
from tenor.server.served_model import ServedModel


@dataclass(frozen=True)
class AnswerForm:
    chat_format: ChatFormat
    expected: Expected
    # Each sequence takes a copy.
    constraint: Constraint | None = None
    # Tokens that Tenor writes for the model, after the prompt.
    lead: tuple[int, ...] = ()


def answer_form(body: ChatBody, steer: Steer, served: ServedModel) -> AnswerForm:
    with _blaming("chat_template_kwargs"):
        given = _thinking_arguments(body.reasoning_effort) | check_template_arguments(body.chat_template_kwargs)
        chat_format = served.chat_format.with_arguments(template_arguments(steer, given))
    with _blaming("tools"):
        tools = check_tools(body.tools)
        for tool in tools:
            check_schema(tool["function"]["parameters"])
        chat_format = chat_format.with_tools(None if body.tool_choice == "none" else tools)
        strict = _strict_schemas(body, tools, served)

    def accepts(call: Mapping[str, Any]) -> bool:
        return call["name"] not in strict or served.grammars.fits(strict[call["name"]], call["arguments"])

    forced, schema = _forced_tools(body, tools), body.response_format and body.response_format.json_schema_wanted
    if not forced and schema is None:
        return AnswerForm(chat_format, Expected(accepts=accepts, one_call=not body.parallel_tool_calls))
    if body.min_tokens:
        raise ApiError(400, "min_tokens cannot be met where a schema decides when the reply ends.", "min_tokens")
    ends, syntax = end_tokens(served.model, chat_format, chat=True), chat_format.syntax
    way_out = None if forced or not chat_format.tools else _token_that_opens_a_call(chat_format)
    with _blaming("tools" if forced else "response_format"):
        constraint = served.grammars.constraint(call_schema(forced) if forced else schema or {}, ends, way_out)
    # Once the grammar holds, the model could not open a thought or a call by itself.
    lead = chat_format.opening_of_thought() if chat_format.thinks() else syntax.before_json_call * bool(forced)
    expected = Expected("call" if forced else "json", accepts, one_call=not body.parallel_tool_calls)
    return AnswerForm(chat_format, expected, constraint, tuple(chat_format.encode(lead)))


def _thinking_arguments(effort: str | None) -> dict[str, Any]:
    if effort is None:
        return {}
    switches: dict[str, Any] = dict.fromkeys(THINKING_SWITCHES, effort != "none")
    return switches if effort == "none" else switches | {"reasoning_effort": effort}


def _strict_schemas(body: ChatBody, tools: list[dict[str, Any]], served: ServedModel) -> dict[str, Any]:
    """Each is compiled now, so that one which cannot be checked is refused before any work."""
    functions = [
        own["function"] for own, given in zip(tools, body.tools, strict=True) if given["function"].get("strict")
    ]
    for function in functions:
        served.grammars.fits(function["parameters"], {})
    return {function["name"]: function["parameters"] for function in functions}


def _forced_tools(body: ChatBody, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Those of which the reply must call one."""
    if (choice := body.tool_choice) in ("auto", "none"):
        return []
    name = None if isinstance(choice, str) else choice.function.name
    if not (forced := [tool for tool in tools if name in (None, tool["function"]["name"])]):
        lack = (
            f"names {shortened(name)!r}, which is not in tools" if name else "requires a call, and there are no tools"
        )
        raise ApiError(400, f"tool_choice {lack}.", "tool_choice")
    return forced


def _token_that_opens_a_call(chat_format: ChatFormat) -> int:
    if (token := chat_format.syntax.call_token(chat_format.control_tokens.all)) is None:
        message = "With this model, response_format goes with tools only if tool_choice is 'none' or requires a call."
        raise ApiError(400, message, "response_format")
    return token


@contextmanager
def _blaming(field: str) -> Iterator[None]:
    try:
        yield
    except TenorError as error:
        raise ApiError(400, f"Invalid {field!r}: {error}", field) from error
