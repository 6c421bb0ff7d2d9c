"""`tenor export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import tenor
from tenor.cli import flags
from tenor.runtime.atomic_files import check_folder_target
from tenor.runtime.logging import printable


def export(
    controls: Annotated[list[str], Option("--control", metavar="DIR", help="A linear control. Repeatable.")],
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="A new or empty folder for the checkpoint.")],
    toward: flags.Toward = None,
    away_from: flags.AwayFrom = None,
    model: flags.Model = None,
    dtype: Annotated[
        str, Option(metavar="T", help="float32, bfloat16, float16, or auto for that of the base checkpoint.")
    ] = "auto",
) -> None:
    """Fold linear steers into the model, and write a checkpoint that runs without Tenor."""
    check_folder_target(output.expanduser(), "checkpoint", replaceable=False)

    from tenor.cli.steers import base_name, load_base, load_controls, parse_steer
    from tenor.models.loading import stored_dtype

    loaded = load_controls(controls, {})
    steer, name = parse_steer(loaded, toward, away_from), base_name(loaded, model)
    tenor.export(*load_base(loaded, name, "cpu", stored_dtype(name) if dtype == "auto" else dtype), steer, output)
    print(printable(f"Saved {output}. It loads as any Hugging Face checkpoint does."))
