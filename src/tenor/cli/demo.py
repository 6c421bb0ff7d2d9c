"""`tenor demo`."""

from importlib.resources import as_file, files
from pathlib import Path
from typing import Annotated

from typer import Option

import tenor
from tenor.cli import flags
from tenor.cli.show import show_side_by_side
from tenor.control.storage import check_target
from tenor.runtime.logging import logger

_PROMPTS = ["The new restaurant on our street is", "I finished the book last night and", "Our trip to the coast was"]
_TOKENS = 50


def demo(
    model: Annotated[str, Option(metavar="M", help="The model to steer.")] = "distilbert/distilgpt2",
    output: Annotated[Path | None, Option("--output", "-o", metavar="DIR", help="Keep the control here.")] = None,
    seed: flags.Seed = 0,
    device: flags.Device = "auto",
    dtype: flags.Dtype = "auto",
) -> None:
    """Train a small sentiment control, and show the difference that it makes."""
    if output:
        check_target(output.expanduser())
    logger.info(f"Training a sentiment control for {model}, from the model-written sentences that ship with Tenor.")

    from tenor.cli.steers import load_base, uses_chat

    base, tokenizer = load_base([], model, device, dtype)
    with as_file(files("tenor") / "demo_data") as folder:
        control = tenor.train(folder, model=base, tokenizer=tokenizer, seed=seed)
    if output:
        control.save_pretrained(output)
    chat = uses_chat([control], None)
    columns = [
        tenor.generate(base, tokenizer, _PROMPTS, steer, seed=seed, chat=chat, max_new_tokens=_TOKENS)
        for steer in (None, control.toward("positive"), control.toward("negative"))
    ]
    show_side_by_side(columns, chat)
    logger.info(f"Next, with your own file: tenor train reviews.csv --model {model} -o my-control")
