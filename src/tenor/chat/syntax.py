"""The markers by which each family of models sets its thoughts and tool calls apart from its prose."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import regex
from transformers import PreTrainedTokenizerBase

from tenor.chat.calls import Call, checked_call, gemma_as_json, write_list, write_python, write_tagged
from tenor.chat.fitting import THOUGHT_NAMES
from tenor.chat.schemas import argument_types
from tenor.runtime.errors import TenorError


class Part(Enum):
    PROSE = auto()
    # A fenced block, or a reply that is JSON. It belongs to the answer, but has no voice.
    CODE = auto()
    THOUGHT = auto()
    TOOL_CALL = auto()


@dataclass(frozen=True)
class Section:
    """A stretch of a reply, between two regular expressions. With no `closes`, it runs to the end."""

    part: Part
    opens: str
    closes: str = "(?!)"
    # It can only come before the answer has begun. Later, the same text is a mention.
    comes_first: bool = False
    # For a thought, the text that opens one.
    opening: str = ""


@dataclass(frozen=True)
class CallFormat:
    """One family's tool calls.

    Args:
        sign: Is found in a conversation with a call, as this family's template renders it.
        field: How to read a call, as a field of a `response_template` of transformers.
        ends: The token with which the model ends a call, if it is not the usual end of a turn.
        before_json: If a call is a JSON object of a name and arguments, what the model writes before that.
        whole: For calls in tags, what one must match. transformers skips whatever it cannot read in those.
        between: Where one call ends, if a section can hold several.
        as_json: Rewrites a call for `field` to read.
        write: Writes calls into an earlier reply, in the families where some templates do not.
    """

    sign: str
    section: Section
    field: Mapping[str, Any]
    ends: str = ""
    before_json: str = ""
    whole: str = ""
    between: str = "(?!)"
    as_json: Callable[[str], str] = str
    write: Callable[[Sequence[Call]], str] | None = None


PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "tenor_probe",
        "description": "A probe.",
        "parameters": {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}},
    },
}
# Mistral's template takes only an id of nine letters and digits.
PROBE_CALL: dict[str, Any] = {
    "role": "assistant",
    "content": "",
    "tool_calls": [
        {"id": "probe0001", "type": "function", "function": {"name": "tenor_probe", "arguments": {"key": "a"}}}
    ],
}

_NAMED = {"transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}}
_TAGGED = Section(Part.TOOL_CALL, r"\s*<tool_call>", "</tool_call>")
_MISTRAL = Section(Part.TOOL_CALL, r"\s*\[TOOL_CALLS\]", r"(?=\[TOOL_CALLS\])")
# In gpt-oss's harmony format, each part of a reply is a message with a header.
_HEADER = r"(?:<\|start\|>assistant)?"
_RECIPIENT = r"(?:<\|channel\|>\w+)? to=functions\."
_LLAMA = (
    r'\s*(?:<\|python_tag\|>)?\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?'
    r'"name"\s*:\s*"[^"]*"\s*,\s*"(?:parameters|arguments)"'
)


def _tagged_arguments(opens: str, closes: str, argument: str) -> dict[str, Any]:
    reading = {"content": "xml-inline", "content_args": {"tag_pattern": argument}}
    return {"open_pattern": opens, "close_pattern": closes, **reading, **_NAMED}


# The first whose sign is found is the model's.
_CALL_FORMATS = [
    # Qwen3.5, Qwen3-Coder and Nemotron.
    CallFormat(
        r"<tool_call>\s*<function=",
        _TAGGED,
        _tagged_arguments(
            r"<function=(?P<name>[^>\n]+)>",
            "</function>",
            r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>",
        ),
        whole=r"(?:<tool_call>)?\s*<function=[^>\n]+>"
        r"(?:\s*<parameter=(?P<key>[^>\n]+)>(?:(?!</parameter>|\n<parameter=).)*+</parameter>)*+"
        r"\s*</function>\s*(?:</tool_call>)?",
        between=r"(?<=</function>)(?!\s*(?:</tool_call>|\Z))",
    ),
    # GLM.
    CallFormat(
        "<arg_key>",
        _TAGGED,
        _tagged_arguments(
            r"<tool_call>\s*(?P<name>[\w.-]+)",
            "</tool_call>",
            r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
        ),
        whole=r"<tool_call>\s*[\w.-]+"
        r"(?:\s*<arg_key>(?P<key>[^<]*)</arg_key>\s*<arg_value>(?:(?!</arg_value>|<arg_key>).)*+</arg_value>)*+"
        r"\s*</tool_call>",
    ),
    # Granite 4, Qwen2.5, Qwen3 and SmolLM3.
    CallFormat(
        "<tool_call>",
        _TAGGED,
        {"open": "<tool_call>", "close_pattern": r"</tool_call>\Z", "content": "json"},
        before_json="<tool_call>\n",
        write=write_tagged,
    ),
    # Granite 3.
    CallFormat(
        r"<\|tool_call\|>",
        Section(Part.TOOL_CALL, r"\s*<\|tool_call\|>"),
        {"open": "<|tool_call|>", "content": "json"},
        write=write_list,
    ),
    # Gemma 4.
    CallFormat(
        r"<\|tool_call>",
        Section(Part.TOOL_CALL, r"\s*<\|tool_call>", r"<tool_call\|>"),
        {"open_pattern": r"call:(?P<name>[\w.-]+)", "close": "<tool_call|>", "content": "json", **_NAMED},
        as_json=gemma_as_json,
        ends="<|tool_response>",
    ),
    # Mistral, and then its older models.
    CallFormat(
        r"\[TOOL_CALLS\]tenor_probe",
        _MISTRAL,
        {"open_pattern": r"\[TOOL_CALLS\](?P<name>[\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]", "content": "json", **_NAMED},
    ),
    CallFormat(r"\[TOOL_CALLS\]", _MISTRAL, {"open": "[TOOL_CALLS]", "content": "json"}),
    # gpt-oss.
    CallFormat(
        r"to=functions\.",
        Section(Part.TOOL_CALL, _HEADER + _RECIPIENT, r"<\|end\|>"),
        {
            "open_pattern": r"functions\.(?P<name>[\w.-]+).*?<\|message\|>",
            "close": "<|end|>",
            "content": "json",
            **_NAMED,
        },
        ends="<|call|>",
    ),
    # LFM2.
    CallFormat(
        r"<\|tool_(?:call|list)_start\|>",
        Section(Part.TOOL_CALL, r"\s*<\|tool_call_start\|>", r"<\|tool_call_end\|>"),
        {"open": "<|tool_call_start|>", "close": "<|tool_call_end|>", "content": "python-call-list"},
        write=write_python,
    ),
    # Llama 3 writes a bare object.
    CallFormat(
        r'\{"name": "tenor_probe", "parameters"',
        Section(Part.TOOL_CALL, _LLAMA, comes_first=True),
        {"open_pattern": r"(?=\{)", "content": "json"},
        ends="<|eom_id|>",
    ),
]
_THINK = Section(Part.THOUGHT, r"\s*<think>", r"\s*</think>", comes_first=True, opening="<think>\n")
# Each family's other sections, by a token that only it has.
_BY_TOKEN = {
    "[THINK]": [Section(Part.THOUGHT, r"\s*\[THINK\]", r"\s*\[/THINK\]", comes_first=True, opening="[THINK]")],
    "<channel|>": [Section(Part.THOUGHT, r"\s*<\|channel>thought", r"\s*<channel\|>", opening="<|channel>thought\n")],
    "<|channel|>": [
        Section(
            Part.THOUGHT,
            _HEADER + r"<\|channel\|>analysis<\|message\|>",
            r"\s*<\|end\|>",
            opening="<|channel|>analysis<|message|>",
        ),
        Section(Part.PROSE, _HEADER + r"<\|channel\|>(?:final|commentary)(?: ?<\|constrain\|> ?\w+)?<\|message\|>"),
    ],
}
_CODE = [
    Section(Part.CODE, "```", "```"),
    Section(Part.CODE, r'\s*(?:\{\s*["}]|\[\s*[\[{"])', comes_first=True),
]
_FIELD_PARTS = {"tool_calls": Part.TOOL_CALL, "content": Part.PROSE} | dict.fromkeys(THOUGHT_NAMES, Part.THOUGHT)


class ReplySyntax:
    """One model's markers.

    Args:
        offered: A chat in which `PROBE_TOOL` is offered, as its template renders it.
        called: The same, with `PROBE_CALL` after it.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, offered: str, called: str) -> None:
        self._tokenizer, self._shows_tools = tokenizer, "tenor_probe" in offered
        self._own_template = getattr(tokenizer, "response_template", None)
        markup = str(tokenizer.chat_template) + "".join(tokenizer.get_added_vocab())
        formats = [each for each in _CALL_FORMATS if regex.search(each.sign, called + offered)]
        self.writes_calls = called.count("tenor_probe") > offered.count("tenor_probe")
        if self._shows_tools and not (self.writes_calls or self._own_template):
            # Such a template may never spell the marker, which is then only among the model's tokens.
            formats += [each for each in _CALL_FORMATS if each.write and regex.search(each.sign, markup)]
        self._calls = next(iter(formats), None)
        self.write_calls = self._calls.write if self._calls and called and not self.writes_calls else None
        known = [_THINK, *(each for token, sections in _BY_TOKEN.items() if token in markup for each in sections)]
        own = _own_sections(self._own_template or {})
        # A family's own marker finds a call from its first token. A response_template's may begin halfway through.
        own = [each for each in own if not (self._calls and each.part is Part.TOOL_CALL)]
        self.sections = [*own, *known, *([self._calls.section] if self._calls else []), *_CODE]
        self.call_ends, self.before_json_call = (self._calls.ends, self._calls.before_json) if self._calls else ("", "")
        self.opening_of_thought = [each.opening for each in known if each.opening][-1]

    def call_token(self, control_tokens: Mapping[int, str]) -> int | None:
        """The one token that opens a call, in the families that have one."""
        markers = [each.opens for each in self.sections if each.part is Part.TOOL_CALL]
        return next((n for n, text in control_tokens.items() if any(regex.fullmatch(m, text) for m in markers)), None)

    def is_within_reply(self, token: str) -> bool:
        """Whether more of the reply may follow this control token."""
        patterns = (s.opens + s.closes * (s.part is Part.THOUGHT) for s in self.sections)
        return any(token in pattern.replace("\\", "") for pattern in patterns)

    def check_reads_calls(self, model: str) -> None:
        if not self._shows_tools:
            raise TenorError(f"The chat template of {model} takes no tools. Leave them out, or use another model.")
        if not any(each.part is Part.TOOL_CALL for each in self.sections):
            raise TenorError(f"Tenor cannot read the tool calls of {model}. Give its tokenizer a response_template.")
        if not hasattr(self._tokenizer, "response_template"):
            raise TenorError("Reading tool calls needs a newer transformers. Run: pip install --upgrade transformers")

    def split_calls(self, text: str) -> list[str]:
        """A section's text, in pieces that can each be read or refused alone."""
        return [each.strip() for each in regex.split(self._calls.between, text)] if self._calls else [text]

    def read_calls(self, text: str, tools: Sequence[Mapping[str, Any]]) -> list[Call]:
        """The name and arguments of each call in a piece, or none if any is garbled or names no such tool."""
        readings = [(text, self._own_template)] if self._own_template else []
        if family := self._calls:
            whole = regex.fullmatch(family.whole, text, regex.DOTALL) if family.whole else None
            if family.whole and not (whole and len(keys := whole.captures("key")) == len(set(keys))):
                return []
            readings.append((family.as_json(text), {"start_anchor": "\0", "fields": {"tool_calls": family.field}}))
        typed = [_with_plain_types(tool["function"], text) for tool in tools if tool["function"]["name"] in text]
        for written, template in readings:
            with suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError, OverflowError):
                found = self._tokenizer.parse_response(written, template, prefix="", tools=typed)["tool_calls"]
                return [checked_call(each, tools) for each in (found if isinstance(found, list) else [found])]
        return []


def _with_plain_types(function: Mapping[str, Any], call: str) -> dict[str, Any]:
    """In tags, only the schema tells an object or a number from text, and transformers follows no $ref."""
    properties = {name: {"type": types} for name, types in argument_types(function["parameters"], call).items()}
    return {"type": "function", "function": {"name": function["name"], "parameters": {"properties": properties}}}


def _own_sections(response_template: Mapping[str, Any]) -> list[Section]:
    """From the description of its replies that a newer tokenizer brings."""

    def pattern(spec: Mapping[str, Any], side: str) -> str:
        texts = [spec[side]] if isinstance(spec.get(side), str) else spec.get(side, [])
        return spec.get(f"{side}_pattern") or "|".join(map(regex.escape, texts)) or "(?!)"

    return [
        Section(_FIELD_PARTS[name], pattern(spec, "open"), pattern(spec, "close"), _FIELD_PARTS[name] is Part.THOUGHT)
        for name, spec in response_template.get("fields", {}).items()
        # A stream cannot wait for a pattern that looks ahead.
        if name in _FIELD_PARTS and spec.keys() & {"open", "open_pattern"} and "(?=" not in pattern(spec, "open")
    ]
