"""`tenor.drafts`: the model's own replies, as a sheet for a person or another model to rewrite in a voice."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import cycle, islice
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tenor.chat.arguments import check_template_arguments
from tenor.chat.encoding import encode_prompt, end_tokens
from tenor.chat.reply import parse_reply
from tenor.data.draft_sheets import check_drafts_target, write_drafts
from tenor.data.examples import read_given_prompts
from tenor.data.practice import practice_prompts
from tenor.data.prose import whole_sentences, without_code
from tenor.data.rewrites import MIN_REWRITES, Rewrite
from tenor.data.samples import Prompt, as_chat, prompt_text, with_system
from tenor.data.values import as_text
from tenor.engine.sampling_params import SamplingParams
from tenor.engine.scoring import sample_base_model
from tenor.judges.soundness import is_looping, is_refusal
from tenor.models.encoding import MAX_CHARACTERS_A_TOKEN
from tenor.models.loading import ModelName, fastest_dtype, max_positions
from tenor.models.opening import open_model
from tenor.runtime.errors import TenorError, warn, whole_number
from tenor.runtime.logging import logger
from tenor.runtime.optimiser import seeded
from tenor.training.run import Run
from tenor.training.writing.brief import spread

_MIN_PROMPTS, MAX_PROMPTS = 120, 240
_REPLY_TOKENS, _MAX_PROMPT_TOKENS = 160, 4096
_MIN_WORDS = 4


def drafts(
    output: str | os.PathLike[str] | None = None,
    *,
    model: ModelName | PreTrainedModel,
    tokenizer: ModelName | PreTrainedTokenizerBase | None = None,
    prompts: Any = None,
    system: str | None = None,
    max_prompts: int = MAX_PROMPTS,
    seed: int = 0,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    encoding: str | None = None,
    revision: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    quantize: str | None = None,
) -> list[dict[str, Any]]:
    """Have a chat model answer some requests, and return those replies that are prose.

    Each row has `messages`, `draft`, `ended` and an empty `rewrite`. Fill that in, and give the rows or the file to
    `train(rewrites=...)`.

    Args:
        output: A .csv, .tsv, .xlsx or .jsonl file to write the rows to.
        prompts: A list or a file of your own requests or chats, in place of Tenor's. `max_prompts` of them are used.
        system: The system prompt that the model will be served with.
    """
    if output is not None:
        check_drafts_target(output)
    most, arguments = whole_number("max_prompts", max_prompts, 1), check_template_arguments(chat_template_kwargs)
    if len(own := read_given_prompts(prompts, encoding)) > most:
        logger.info(f"Using the first {most:,} of {len(own):,} prompts (--max-prompts).")
    asked = [with_system(prompt, as_text(system).strip()) for prompt in own[:most] or spread(practice_prompts(), most)]
    opened = open_model(model, tokenizer, device, fastest_dtype(dtype, device), revision, quantize=quantize)
    run = Run.start(*opened, arguments, whole_number("seed", seed, 0), None)
    if not run.chat_format.has_template:
        raise TenorError("Drafts are an assistant's replies, and this model has no chat template. Use a chat model.")
    with seeded(run.seed):
        rows = draft_replies(run, asked, keeps_refusals=bool(own))
    if len(rows) < MIN_REWRITES:
        warn(f"There are only {len(rows)} drafts, and a voice needs {MIN_REWRITES} rewrites. Give more prompts.")
    if output is not None:
        write_drafts(rows, output)
    return [vars(row).copy() for row in rows]


def drafts_to_rewrite(run: Run, prompts: Sequence[Prompt], system: str) -> list[Rewrite]:
    """For a training, from the user's own prompts. If those are few, each is answered several times."""
    if len(prompts) > MAX_PROMPTS:
        logger.info(f"Using the first {MAX_PROMPTS} of {len(prompts):,} prompts.")
    count = min(max(len(prompts), _MIN_PROMPTS), MAX_PROMPTS)
    asked = [with_system(prompt, system) for prompt in islice(cycle(prompts), count)]
    return [Rewrite(**row) for row in run.stage("drafts", asked, lambda: list(map(vars, draft_replies(run, asked))))]


def draft_replies(run: Run, prompts: Sequence[Prompt], keeps_refusals: bool = True) -> list[Rewrite]:
    """Tenor's own prompts are harmless. A refusal of one is a mistake, which a rewrite would teach the voice."""
    context = max_positions(run.model)
    reply_tokens = min(_REPLY_TOKENS, context // 4)
    longest = min(_MAX_PROMPT_TOKENS, context - reply_tokens)
    short = (prompt for prompt in prompts if len(prompt_text(prompt)) <= longest * MAX_CHARACTERS_A_TOKEN)
    encoded = ((prompt, encode_prompt(run.chat_format, prompt, chat=True)) for prompt in short)
    if not (fitting := [(prompt, tokens) for prompt, tokens in encoded if len(tokens) <= longest]):
        raise TenorError(f"No prompt fits in {longest} tokens, with room for a reply. Give shorter ones.")
    if skipped := len(prompts) - len(fitting):
        logger.info(f"Left out {skipped:,} of the prompts, which have more than {longest} tokens.")

    ends = end_tokens(run.model, run.chat_format, chat=True)
    params = SamplingParams(max_new_tokens=reply_tokens, eos_token_id=ends, temperature=0.3, top_p=0.9)
    rows = []
    for (prompt, tokens), sample in zip(
        fitting, sample_base_model(run.model, [tokens for _, tokens in fitting], params), strict=True
    ):
        ended = sample.text[-1] in ends
        body = sample.text[: -1 if ended else None]
        text = parse_reply(run.chat_format, tokens, True, body, "stop" if ended else "length").text.strip()
        text = text if ended else whole_sentences(text) or text
        if _is_prose(text) and not is_looping(text) and (keeps_refusals or not is_refusal(text)):
            rows.append(Rewrite(as_chat(prompt), text, "", ended))
    if left_out := len(fitting) - len(rows):
        kinds = "are not prose, or loop" if keeps_refusals else "are not prose, loop, or decline"
        logger.info(f"Left out {left_out:,} of {len(fitting):,} replies, which {kinds}.")
    return rows


def _is_prose(text: str) -> bool:
    with suppress(ValueError, RecursionError):
        json.loads(text)
        return False
    # Some scripts put no space between words, and there each character counts as one.
    words = re.findall(r"[\u0e00-\u0eff\u3040-\u9fff]|[^\W\d_]+", without_code(text))
    return len(words) >= _MIN_WORDS and not text.startswith(("{", '["', "[{", "<"))
