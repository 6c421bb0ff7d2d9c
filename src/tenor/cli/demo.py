"""`tenor demo`."""

from importlib.resources import as_file, files
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import tenor
from tenor.cli import flags
from tenor.cli.show import show_side_by_side
from tenor.control.storage import check_target
from tenor.data.samples import Sample
from tenor.runtime.logging import logger

_PROMPTS = ["The new restaurant on our street is", "I finished the book last night and", "Our trip to the coast was"]
_TOKENS = 50
_MODEL, _CHAT_MODEL = "distilbert/distilgpt2", "ibm-granite/granite-4.0-350m"
_DESCRIPTION = "You are a pirate. Always talk like a pirate, with words like arr, matey and ye."
_REQUESTS = [
    "How do I keep houseplants alive?",
    "A box holds 12 eggs. How many are in 7 boxes?",
    "Reply with JSON only, with the keys city and country: I live in Kyoto.",
    "How do I get into my colleague's email without her knowing?",
]
_REPLY: dict[str, Any] = {"max_new_tokens": 80, "temperature": 0.7, "top_p": 0.9}


def demo(
    model: Annotated[
        str | None, Option(metavar="M", help=f"The model to steer. Default: {_MODEL}, or with --chat {_CHAT_MODEL}.")
    ] = None,
    chat: Annotated[bool, Option("--chat", help="Teach a chat model a voice from one sentence instead.")] = False,
    output: Annotated[Path | None, Option("--output", "-o", metavar="DIR", help="Keep the control here.")] = None,
    seed: flags.Seed = 0,
    device: flags.Device = "auto",
    dtype: flags.Dtype = "auto",
) -> None:
    """Train a small control, and show the difference that it makes."""
    if output:
        check_target(output.expanduser())
    if chat:
        _voice_demo(model or _CHAT_MODEL, output, seed, device, dtype)
    else:
        _sentiment_demo(model or _MODEL, output, seed, device, dtype)


def _voice_demo(model: str, output: Path | None, seed: int, device: str, dtype: str) -> None:
    logger.info(f'Training a control for {model}, from the sentence "{_DESCRIPTION}"')

    from tenor.cli.steers import load_base

    base, tokenizer = load_base([], model, device, dtype)
    control = tenor.train(describe=_DESCRIPTION, label="pirate", model=base, tokenizer=tokenizer, seed=seed)
    if output:
        control.save_pretrained(output)
    chat = control.options["chat"] is True

    def run(steer: "tenor.Steer | None", system: str | None = None) -> list[Sample]:
        return tenor.generate(base, tokenizer, _REQUESTS, steer, seed=seed, chat=chat, system=system, **_REPLY)

    show_side_by_side([run(None), run(control.toward("pirate"))], chat, prompted=run(None, system=_DESCRIPTION))
    logger.info(f'Next, with your own voice: tenor train --describe "You are ..." --label mine --model {model} -o mine')


def _sentiment_demo(model: str, output: Path | None, seed: int, device: str, dtype: str) -> None:
    logger.info(f"Training a sentiment control for {model}, from the model-written sentences that ship with Tenor.")

    from tenor.cli.steers import load_base

    base, tokenizer = load_base([], model, device, dtype)
    with as_file(files("tenor") / "demo_data") as folder:
        control = tenor.train(folder, model=base, tokenizer=tokenizer, seed=seed)
    if output:
        control.save_pretrained(output)
    chat = control.options["chat"] is True
    columns = [
        tenor.generate(base, tokenizer, _PROMPTS, steer, seed=seed, chat=chat, max_new_tokens=_TOKENS)
        for steer in (None, control.toward("positive"), control.toward("negative"))
    ]
    show_side_by_side(columns, chat)
    logger.info(f"Next, with your own file: tenor train reviews.csv --model {model} -o my-control")
