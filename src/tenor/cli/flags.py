"""Flags that mean the same in every command."""

import json
from contextlib import suppress
from typing import Annotated, Any

from typer import Argument, Option

from tenor.runtime.atomic_files import user_path
from tenor.runtime.errors import TenorError

DATA_HELP = "CSV, TSV, JSON, JSON Lines, Parquet, Excel, text files, a folder or a Hub dataset."
Data = Annotated[list[str], Argument(metavar="DATA", help=DATA_HELP)]
TextColumn = Annotated[str | None, Option(metavar="C", help="The column of texts, if it has no usual name.")]
PromptColumn = Annotated[str | None, Option(metavar="C", help="The column of prompts that texts answer.")]
LabelColumn = Annotated[str | None, Option(metavar="C", help="The column of labels, if it has no usual name.")]
Encoding = Annotated[str | None, Option(metavar="NAME", help="The files' encoding, such as cp1252. Default: UTF-8.")]
Revision = Annotated[str | None, Option(metavar="REV", help="A branch, tag or commit of the model on the Hub.")]
TemplatePairs = Annotated[
    list[str] | None,
    Option("--template-argument", metavar="NAME=VALUE", help="For the chat template, such as enable_thinking=false."),
]
Device = Annotated[str, Option(metavar="D", help="cpu, cuda, mps, auto (the best at hand) or balanced (all GPUs).")]
Dtype = Annotated[str, Option(metavar="T", help="float32, bfloat16, float16, or auto for the best at hand.")]
Quantize = Annotated[str | None, Option(metavar="Q", help="nf4 loads the model in 4 bits, through bitsandbytes.")]
Seed = Annotated[int, Option(metavar="S", help="The same seed gives the same result.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
OptionPairs = Annotated[
    list[str] | None,
    Option("--set", metavar="NAME=VALUE", help="One of the method's options: see `tenor methods NAME`. Repeatable."),
]

Controls = Annotated[
    list[str] | None, Option("--control", metavar="DIR", help="A control's folder or Hub id. Repeatable.")
]
Toward = Annotated[
    list[str] | None, Option(metavar="LABEL[=STRENGTH]", help="Steer toward a label, by default at 1. Repeatable.")
]
AwayFrom = Annotated[list[str] | None, Option(metavar="LABEL[=STRENGTH]", help="Steer away from a label. Repeatable.")]
Model = Annotated[str | None, Option(metavar="M", help="A Hub id or a folder. Default: the control's own model.")]
SamplesAPrompt = Annotated[int, Option("-n", metavar="N", min=1, help="Samples for each prompt.")]
MaxNewTokens = Annotated[int | None, Option(metavar="N", help="The longest continuation. Default: the model's, or 50.")]
MinNewTokens = Annotated[int | None, Option(metavar="N", help="The shortest continuation.")]
Temperature = Annotated[float | None, Option(metavar="T", help="Higher is more random. 0 always takes the likeliest.")]
TopK = Annotated[
    int | None, Option(metavar="K", help="Draw from the K likeliest tokens, or all if 0. Default: the model's, or 50.")
]
TopP = Annotated[float | None, Option(metavar="P", help="Draw from the likeliest tokens that add up to P. 1 is all.")]
RepetitionPenalty = Annotated[float | None, Option(metavar="R", help="Above 1, used tokens become less likely.")]
GuardSize = Annotated[str, Option(metavar="auto|off|K", help="Keep the steer to the base model's K likeliest tokens.")]
Chat = Annotated[
    bool | None, Option("--chat/--no-chat", help="Use the chat template. Default: if the control trained with it.")
]
System = Annotated[
    str | None, Option(metavar="TEXT", help="A system prompt. With no chat template, it opens each prompt.")
]

JudgeName = Annotated[
    str, Option(metavar="J", help="A classifier or a chat model, by Hub id or folder. Or an API's URL.")
]
JudgeModel = Annotated[str | None, Option(metavar="NAME", help="The model to ask for, where --judge is a URL.")]
Label = Annotated[
    str, Option(metavar="L", help="One of the judge's labels, or a label in words for an NLI or chat model.")
]
PerplexityModel = Annotated[str, Option(metavar="M", help="The model that perplexity is measured under, or off.")]
EmbeddingModel = Annotated[str, Option(metavar="M", help="The sentence encoder that measures similarity, or off.")]


def output(metavar: str, help: str) -> Any:
    """A shell leaves the ~ of --output=~/name as it is."""
    return Option("--output", "-o", metavar=metavar, help=help, parser=user_path)


def unless_off(model: str) -> str | None:
    return None if model.strip().lower() == "off" else model


def parse_pairs(pairs: list[str] | None, usage: str) -> dict[str, str]:
    parsed = {}
    for pair in pairs or []:
        name, equals, value = pair.partition("=")
        if not equals or not name.strip():
            raise TenorError(f"{usage}, not {pair!r}.")
        parsed[name.strip()] = value.strip()
    return parsed


def parse_settings(settings: list[str] | None) -> dict[str, str]:
    return parse_pairs(settings, "--set takes NAME=VALUE for an option in `tenor methods METHOD`")


def parse_template_arguments(pairs: list[str] | None) -> dict[str, Any]:
    """A value is JSON where it reads as that, and otherwise text. To a template, the text "False" would be true."""
    arguments: dict[str, Any] = parse_pairs(pairs, "--template-argument takes NAME=VALUE")
    for name, value in arguments.items():
        with suppress(ValueError):
            arguments[name] = json.loads(value.lower() if value.lower() in ("true", "false") else value)
    return arguments


def parse_guard(guard: str) -> Any:
    word = guard.strip().lower()
    if word in ("auto", "off"):
        return None if word == "off" else word
    if not word.isdecimal() or int(word) < 1:
        raise TenorError(f"--guard takes auto, off or a number of tokens such as 200, not {guard!r}.")
    return int(word)
