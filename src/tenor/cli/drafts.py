"""`tenor drafts`."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Option

import tenor
from tenor.cli import flags
from tenor.cli.early import check_files
from tenor.cli.flag_groups import InputFlags, LoadingFlags, with_flag_groups
from tenor.data.draft_sheets import check_drafts_target
from tenor.data.examples import read_given_prompts
from tenor.runtime.logging import logger, printable


@dataclass
class _RequestFlags:
    prompts: Annotated[str | None, Option(metavar="FILE", help="Your own requests or chats, in place of Tenor's.")] = (
        None
    )
    system: Annotated[
        str | None, Option(metavar="TEXT", help="The system prompt that the model will be served with.")
    ] = None
    max_prompts: Annotated[int, Option(metavar="N", help="How many prompts to answer, at most.")] = 240
    seed: flags.Seed = 0


@with_flag_groups
def drafts(
    model: Annotated[str, Option(metavar="M", help="The chat model that answers: a Hub id or a folder.")],
    output: Annotated[Path, flags.output("FILE", "A .csv, .tsv, .xlsx or .jsonl file.")],
    requests: _RequestFlags,
    inputs: InputFlags,
    loading: LoadingFlags,
) -> None:
    """Write the model's replies to a sheet, for you to rewrite."""
    check_drafts_target(output)
    check_files(read_given_prompts, requests.prompts, inputs.encoding)
    loading.check(model)
    rows = tenor.drafts(output, model=model, **vars(requests), **inputs.keywords(), **vars(loading))
    print(printable(f"Wrote {len(rows):,} drafts to {output}."), flush=True)
    logger.info(
        "Fill in the column 'rewrite'. Keep each draft's first few words, facts and figures, and put the voice in "
        f"every sentence. Then: tenor train --rewrites {shlex.quote(str(output))} --label house "
        f"--model {shlex.quote(model)} -o house"
    )
