"""The tools that a caller offers to a model."""

import re
from collections.abc import Mapping
from typing import Any

from transformers.utils import get_json_schema

from tenor.runtime.errors import TenorError, first_line, shortened

MAX_TOOLS = 128
_NAME = re.compile(r"[\w.-]{1,64}")
_EXAMPLE = '{"type": "function", "function": {"name": ..., "parameters": {...}}}'


def check_tools(tools: object) -> list[dict[str, Any]]:
    """Each in OpenAI's form, which chat templates expect too."""
    if tools is None:
        return []
    if not isinstance(tools, list | tuple) or len(tools) > MAX_TOOLS:
        raise TenorError(f"tools must be a list of at most {MAX_TOOLS}, each such as {_EXAMPLE}.")
    checked: dict[str, dict[str, Any]] = {}
    for index, tool in enumerate(tools):
        function = _function_of(tool, f"tools[{index}]")
        if function["name"] in checked:
            raise TenorError(f"tools[{index}]: another tool is called {function['name']!r} too. Rename one.")
        checked[function["name"]] = {"type": "function", "function": function}
    return list(checked.values())


def _function_of(tool: Any, where: str) -> dict[str, Any]:
    if callable(tool):
        try:
            tool = get_json_schema(tool)
        # transformers has an exception of its own for each thing that a docstring or a signature can lack.
        except Exception as error:
            raise TenorError(f"{where}: {first_line(error)}") from error
    function = tool.get("function") if isinstance(tool, Mapping) and tool.get("type") == "function" else None
    if not isinstance(function, Mapping):
        raise TenorError(f"{where} must be a function, such as {_EXAMPLE}.")
    name, parameters = function.get("name"), function.get("parameters") or {"type": "object", "properties": {}}
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise TenorError(f"{where}: the name {shortened(repr(name))} must be 1 to 64 letters, digits, _, . or -.")
    if not isinstance(parameters, Mapping) or parameters.get("type", "object") != "object":
        raise TenorError(f"{where}: parameters must be the JSON schema of an object.")
    if not isinstance(description := function.get("description") or "", str):
        raise TenorError(f"{where}: the description must be text.")
    return {"name": name, "description": description, "parameters": dict(parameters)}
