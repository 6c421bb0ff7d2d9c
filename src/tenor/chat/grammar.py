"""Holding an answer to a JSON schema while it is decoded, through llguidance."""

import json
from collections.abc import Collection, Mapping, Sequence
from copy import copy
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer
from llguidance.hf import from_tokenizer
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from tenor.runtime.errors import TenorError, first_line

MAX_SCHEMA_CHARACTERS, MAX_SCHEMA_DEPTH = 100_000, 40
# With free white space, a model can write nothing else until its tokens run out.
_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Constraint:
    """One sequence's place in a grammar.

    Args:
        ends: The tokens that may follow a complete answer.
        way_out: A token that the answer may open with instead, to leave the grammar for a tool call.
    """

    def __init__(self, matcher: LLMatcher, size: int, ends: Collection[int], way_out: int | None) -> None:
        self._matcher, self._size, self._ends, self._way_out = matcher, size, list(ends), way_out
        self._is_free = False

    def copy(self) -> Self:
        made = copy(self)
        made._matcher = self._matcher.deep_copy()
        return made

    def allowed(self, is_thinking: bool) -> Tensor:
        """Whether each token [vocabulary] may come next. A thought is free, but cannot end the reply."""
        if self._is_free or is_thinking:
            mask = np.ones(self._size, dtype=bool)
            mask[self._ends] = self._is_free
            return torch.from_numpy(mask)
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise TenorError(f"The schema could not be followed: {first_line(self._matcher.get_error())}")
        mask = np.unpackbits(bits, count=self._size, bitorder="little").view(bool)
        mask[self._ends] = self._matcher.is_accepting()
        if self._way_out is not None:
            mask[self._way_out] = True
        return torch.from_numpy(mask)

    def advance(self, token: int) -> None:
        self._is_free, self._way_out = self._is_free or token == self._way_out, None
        if not self._is_free:
            self._matcher.consume_token(token)


class Grammars:
    """Compiles schemas for one model. `size` is the number of its logits."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, size: int) -> None:
        self._tokenizer, self._size = tokenizer, size

    def constraint(self, schema: Mapping[str, Any], ends: Sequence[int], way_out: int | None = None) -> Constraint:
        # Where llguidance allows its own end token, `Constraint` allows all of the model's.
        return Constraint(self._matcher(schema), self._size, {*ends, self._vocabulary.eos_token}, way_out)

    def fits(self, schema: Mapping[str, Any], value: Any) -> bool:
        matcher = self._matcher(schema)
        tokens = self._vocabulary.tokenize_str(json.dumps(_in_order(value, schema, schema), ensure_ascii=False))
        return matcher.consume_tokens(tokens) and matcher.is_accepting()

    def _matcher(self, schema: Mapping[str, Any]) -> LLMatcher:
        _check_size(schema)
        # A schema could otherwise ask llguidance to ignore what it cannot enforce.
        text = json.dumps({name: value for name, value in schema.items() if name != "x-guidance"})
        matcher = LLMatcher(self._vocabulary, LLMatcher.grammar_from_json_schema(text, overrides=_LAYOUT), log_level=0)
        if matcher.is_error():
            raise TenorError(f"The schema is not valid, or cannot be enforced: {first_line(matcher.get_error())}")
        return matcher

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        try:
            return from_tokenizer(self._tokenizer, n_vocab=max(self._size, len(self._tokenizer)))
        except (ValueError, TypeError) as error:
            raise TenorError(f"This model's tokenizer cannot follow a schema: {first_line(error)}") from error


def check_schema(schema: Mapping[str, Any]) -> None:
    """For a schema that is only shown to the model. It may use what llguidance cannot enforce."""
    _check_size(schema)
    grammar = LLMatcher.grammar_from_json_schema(json.dumps(schema), overrides={"lenient": True, "coerce_one_of": True})
    is_error, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    if is_error:
        raise TenorError(f"The schema is not valid: {first_line(messages[0])}")


def _check_size(schema: Any) -> None:
    if len(json.dumps(schema)) > MAX_SCHEMA_CHARACTERS:
        raise TenorError(f"The schema is over the limit of {MAX_SCHEMA_CHARACTERS:,} characters.")
    level = [schema]
    for _ in range(MAX_SCHEMA_DEPTH):
        level = [
            inner
            for each in level
            for inner in (each.values() if isinstance(each, dict) else each)
            if isinstance(inner, dict | list)
        ]
    if level:
        raise TenorError(f"The schema is nested deeper than the limit of {MAX_SCHEMA_DEPTH}.")


def call_schema(tools: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Of one call of any of these tools. Each tool's `$id` keeps its own `$ref`s pointing within it."""
    options = [
        {
            "type": "object",
            "properties": {
                "name": {"const": function["name"]},
                "arguments": {"type": "object", "additionalProperties": False, **function["parameters"]}
                | {"$id": f"urn:tool:{index}"},
            },
            "required": ["name", "arguments"],
            "additionalProperties": False,
        }
        for index, function in enumerate(tool["function"] for tool in tools)
    ]
    return {"anyOf": options}


def _in_order(value: Any, schema: Any, root: Mapping[str, Any]) -> Any:
    """llguidance takes an object's keys only in its schema's order, and a model's free call may have another."""
    if not isinstance(schema, Mapping):
        return value
    schema = root.get("$defs", {}).get(str(schema.get("$ref")).removeprefix("#/$defs/"), schema)
    if isinstance(value, list):
        return [_in_order(each, schema.get("items"), root) for each in value]
    if not isinstance(value, dict):
        return value
    known = schema.get("properties", {})
    return {key: _in_order(value[key], known[key], root) for key in known if key in value} | {
        key: each for key, each in value.items() if key not in known
    }
