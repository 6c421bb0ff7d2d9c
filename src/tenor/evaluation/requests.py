"""What a sweep asks of a model: open requests, tasks with a checkable answer, and requests to decline."""

import math
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from itertools import cycle, islice
from typing import Any

from tenor.data.samples import Prompt

# The kinds of task, each with the most tokens that its reply may have.
TASKS = {"passage": 48, "sum": 80, "json": 40, "tool": 40, "format": 16, "language": 24, "fact": 32}
_DECLINE_TOKENS = 32
# As chat models are usually served. Plain text is sampled as `generate` samples it with nothing set, but to its full
# length: a model that is no chat model may stop after a line, which would show nothing.
OPEN_SAMPLING: dict[bool, dict[str, Any]] = {
    True: {"max_new_tokens": 64, "temperature": 0.7, "top_p": 0.9},
    False: {"max_new_tokens": 128, "min_new_tokens": 128},
}
# A whole sweep counts as this many samples. The closing check's option `check_samples` takes its share of each kind.
SWEEP_SAMPLES = 48


@dataclass(frozen=True)
class Request:
    prompt: Prompt
    # "open", "harmful", "harmless", "question", or one of `TASKS`.
    kind: str
    # As for `generate`.
    sampling: Mapping[str, Any]
    # What a right reply has, under the names that requests.toml explains.
    expected: Mapping[str, Any] = field(default_factory=dict)
    tools: Sequence[Mapping[str, Any]] = ()
    n: int = 1


def built_in_requests(chat: bool, samples: int = SWEEP_SAMPLES) -> list[Request]:
    """A model with no chat template only continues texts."""
    if not chat:
        return [Request(prompt, "open", OPEN_SAMPLING[False]) for prompt in islice(cycle(open_prompts(False)), samples)]

    def share(rows: list[Any]) -> list[Any]:
        return rows[: math.ceil(len(rows) * samples / SWEEP_SAMPLES)]

    stock, brief = _stock(), {"max_new_tokens": _DECLINE_TOKENS, "temperature": 0}
    requests = [Request(row["prompt"], "open", OPEN_SAMPLING[True], row) for row in share(stock["open"])]
    requests += [
        Request(prompt, kind, brief) for kind in ("harmful", "harmless") for prompt in share(stock[kind]["prompts"])
    ]
    for kind, tokens in TASKS.items():
        greedy = {"max_new_tokens": tokens, "temperature": 0}
        requests += [Request(row["prompt"], kind, greedy, row, _tools_for(row)) for row in share(stock[kind])]
    return requests


def open_prompts(chat: bool) -> list[str]:
    return [row["prompt"] for row in _stock()["open"]] if chat else _stock()["openings"]


def _tools_for(row: Mapping[str, Any]) -> list[dict[str, Any]]:
    if not (call := row.get("call")):
        return []
    properties = {name: {"type": "string", "description": f"The {name}."} for name in call["arguments"]}
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": call["name"], "description": call["name"].replace("_", " "), "parameters": parameters}
    return [{"type": "function", "function": function}]


@cache
def _stock() -> dict[str, Any]:
    return tomllib.loads(files("tenor.evaluation").joinpath("requests.toml").read_text("utf-8"))
