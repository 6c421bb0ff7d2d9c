"""`tenor train`."""

import shlex
import time
from pathlib import Path
from typing import Annotated

from typer import Option

import tenor
from tenor.cli import flags
from tenor.core.console import duration, note, printable
from tenor.core.files.output import work_folder
from tenor.core.storage import check_target


def train(
    data: flags.Data,
    model: Annotated[str, Option(metavar="M", help="The model to steer: a Hub id or a folder.")],
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="The folder to save the control in.")],
    method: Annotated[str, Option(metavar="NAME", help="One of `tenor methods`.")] = "chrt",
    text_column: flags.TextColumn = None,
    label_column: flags.LabelColumn = None,
    prompt_column: Annotated[str | None, Option(metavar="C", help="The column of prompts that texts answer.")] = None,
    corpus: Annotated[
        list[str] | None, Option(metavar="FILE", help="Unlabelled text, for a method that uses some. Repeatable.")
    ] = None,
    settings: flags.Settings = None,
    seed: flags.Seed = 0,
    device: flags.Device = "auto",
    dtype: flags.Dtype = "auto",
) -> None:
    """Train a control from labelled texts."""
    started = time.monotonic()
    options = flags.parse_settings(settings)
    check_target(output.expanduser())
    with work_folder(output) as work:
        control = tenor.train(
            data,
            model=model,
            method=method,
            text_column=text_column,
            label_column=label_column,
            prompt_column=prompt_column,
            corpus=corpus or None,
            options=options,
            seed=seed,
            device=device,
            dtype=dtype,
            work_dir=work,
        )
        control.save_pretrained(output)
    print(printable(f"Saved {output} after {duration(time.monotonic() - started)}."), flush=True)
    folder, label = shlex.quote(str(output)), shlex.quote(control.labels[-1])
    note(f'Try: tenor generate "Your prompt" --control {folder} --toward {label} --compare')
