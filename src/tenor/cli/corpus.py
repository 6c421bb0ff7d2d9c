"""`tenor corpus`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

import tenor
from tenor.cli import flags
from tenor.cli.early import check_corpus
from tenor.cli.flag_groups import LoadingFlags, with_flag_groups
from tenor.cli.launch import joined_to_write
from tenor.control.storage import check_target, locate
from tenor.runtime.atomic_files import user_path
from tenor.runtime.errors import TenorError
from tenor.runtime.logging import printable

app = Typer(no_args_is_help=True, rich_markup_mode=None, help="Grow the corpus of a control that retrieves.")


@dataclass
class _CorpusFlags:
    text_column: flags.TextColumn = None
    max_tokens: Annotated[
        int | None, Option(metavar="N", min=1, help="Add a random sample of about this size. Default: all of it.")
    ] = None
    model: flags.Model = None
    encoding: flags.Encoding = None


@app.command()
@with_flag_groups
def add(
    control: Annotated[Path, Argument(metavar="DIR", help="The folder of a grace control.", parser=user_path)],
    corpus: Annotated[list[str], Argument(metavar="FILE", help="Unlabelled text, in any form that train reads.")],
    given: _CorpusFlags,
    loading: LoadingFlags,
) -> None:
    """Add text to a control, without training again. After a kill, the same command resumes."""
    if not control.exists():
        raise TenorError(f"There is no control at {control}. Name its folder; download one that is on the Hub first.")
    check_target(folder := locate(control))
    check_corpus(corpus, given.text_column, given.encoding)
    loading.check(given.model)
    with joined_to_write(folder) as (is_main, work):
        old = tenor.load(folder)
        grown = tenor.add_corpus(old, corpus, work_dir=work, **vars(given), **vars(loading))
        is_new, held = grown is not old, grown.record.metadata.corpus
        # Each maps files that are about to be deleted, which Windows would refuse.
        del old
        if is_main and is_new:
            grown.save_pretrained(folder)
        del grown
    if is_main:
        print(printable(f"{control} holds {held}."))
