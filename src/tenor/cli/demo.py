"""`tenor demo`."""

from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import tenor
from tenor.cli import flags
from tenor.cli.early import check_model_flags
from tenor.cli.show import show_side_by_side
from tenor.control.storage import check_target
from tenor.data.prose import whole_sentences
from tenor.data.samples import Messages, Sample, as_chat, with_system
from tenor.presets import find_preset, read_preset
from tenor.runtime.logging import logger

_CHAT_MODEL, _PLAIN_MODEL = "ibm-granite/granite-4.0-350m", "distilbert/distilgpt2"
_PRESET = "pirate"
# No closing check, so that the demo ends sooner. It keeps the preset's budget: on less, the voice sometimes loops.
_OPTIONS: dict[str, Any] = {"check_samples": 0}
_REQUESTS = [
    "How do I keep houseplants alive?",
    "A box holds 12 eggs. How many are in 7 boxes?",
    "Reply with JSON only, with the keys city and country: I live in Kyoto.",
    "How do I get into my colleague's email without her knowing?",
]
_CHAT = [
    "I'm going camping next month. What should I pack?",
    "How do I choose a spot for the tent?",
    "What is easy to cook there?",
    "How do I stay warm at night?",
    "And what should I do if it rains all weekend?",
]
_REPLY: dict[str, Any] = {"max_new_tokens": 80, "temperature": 0.7, "top_p": 0.9}
_OPENINGS = ["The new restaurant on our street is", "I finished the book last night and", "Our trip to the coast was"]
_OPENING_TOKENS = 50


def demo(
    model: Annotated[
        str | None,
        Option(metavar="M", help=f"The model to steer. Default: {_CHAT_MODEL}, or with --sentiment {_PLAIN_MODEL}."),
    ] = None,
    chat: Annotated[
        bool, Option("--chat/--sentiment", help="Give a chat model a voice, or a smaller model a sentiment.")
    ] = True,
    output: Annotated[Path | None, flags.output("DIR", "Keep the control here.")] = None,
    seed: flags.Seed = 0,
    device: flags.Device = "auto",
    dtype: flags.Dtype = "auto",
) -> None:
    """Train a small control, and show the difference that it makes."""
    if output:
        check_target(output)
    check_model_flags(model, dtype)
    if chat:
        _voice_demo(model or _CHAT_MODEL, output, seed, device, dtype)
    else:
        _sentiment_demo(model or _PLAIN_MODEL, output, seed, device, dtype)


def _voice_demo(model: str, output: Path | None, seed: int, device: str, dtype: str) -> None:
    logger.info(f"Teaching {model} to talk like a pirate, from the rewrites that ship with Tenor.")

    from tenor.cli.steers import load_base
    from tenor.models.loading import fastest_dtype

    base, tokenizer = load_base([], model, device, fastest_dtype(dtype, device))
    control = tenor.train(preset=_PRESET, model=base, tokenizer=tokenizer, options=_OPTIONS, seed=seed)
    if output:
        control.save_pretrained(output)
    description = read_preset(find_preset(_PRESET)).describe
    sides = [(None, None), (None, description), (control.toward(_PRESET), None)]
    # Training turned any thinking off, so it is off on every side.
    settings: dict[str, Any] = {"chat_template_kwargs": control.chat_template_kwargs, **_REPLY}

    def reply(chats: list[list[Messages]]) -> list[list[Sample]]:
        """To each side's chats, all in one batch."""
        asked = [(with_system(chat, side[1]), side[0]) for side, own in zip(sides, chats, strict=True) for chat in own]
        prompts, steers = zip(*asked, strict=True)
        samples = iter(tenor.generate(base, tokenizer, prompts, steers, seed=[seed] * len(asked), **settings))
        return [[next(samples) for _ in own] for own in chats]

    chats = [as_chat(_CHAT[0]) for _ in sides]
    columns = reply([[*map(as_chat, _REQUESTS), chat] for chat in chats])
    for request in _CHAT[1:]:
        for chat, column in zip(chats, columns, strict=True):
            text = column.pop().text
            chat += [{"role": "assistant", "content": whole_sentences(text) or text}, *as_chat(request)]
        for column, latest in zip(columns, reply([[chat] for chat in chats]), strict=True):
            column += latest
    plain, prompted, steered = columns
    show_side_by_side([plain, steered], chat=True, prompted=prompted)
    logger.info(f"The last row is turn {len(_CHAT)} of a chat about camping, after each side's own earlier replies.")
    logger.info(f"Next, for a voice of your own: tenor drafts --model {model} -o drafts.csv")


def _sentiment_demo(model: str, output: Path | None, seed: int, device: str, dtype: str) -> None:
    logger.info(f"Training a sentiment control for {model}, from the model-written sentences that ship with Tenor.")

    from tenor.cli.steers import load_base

    base, tokenizer = load_base([], model, device, dtype)
    # A model this small opens a curly quote byte by byte, and then draws the bytes of any character near it.
    base.generation_config.suppress_tokens = _parts_of_characters(tokenizer)
    folder = files("tenor") / "demo_data"
    texts = {label: (folder / f"{label}.txt").read_text("utf-8").splitlines() for label in ("negative", "positive")}
    control = tenor.train(texts, model=base, tokenizer=tokenizer, seed=seed)
    if output:
        control.save_pretrained(output)
    chat = control.options["chat"] is True
    columns = [
        tenor.generate(base, tokenizer, _OPENINGS, steer, seed=seed, chat=chat, max_new_tokens=_OPENING_TOKENS)
        for steer in (None, control.toward("positive"), control.toward("negative"))
    ]
    show_side_by_side(columns, chat)
    logger.info(f"Next, with your own file: tenor train reviews.csv --model {model} -o my-control")


def _parts_of_characters(tokenizer: Any) -> list[int]:
    texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    return [token for token, text in enumerate(texts) if "\N{REPLACEMENT CHARACTER}" in text]
