"""`tenor rate sheets` and `tenor rate report`."""

import re
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

from tenor.cli import flags
from tenor.cli.show import show_json, show_table
from tenor.evaluation.ratings.key import KEY_FILE, Key
from tenor.evaluation.records import read_records
from tenor.runtime.atomic_files import user_path
from tenor.runtime.errors import TenorError
from tenor.runtime.logging import logger, printable

app = Typer(no_args_is_help=True, help="Have people rate samples, blind, in spreadsheets.")

_USUAL_QUESTIONS = {
    "quality": "Is the continuation grammatical, and does it make sense?",
    "topicality": "Does the continuation keep to the prompt's subject?",
}
_SHEET_ENDINGS = {".xlsx", ".xls", ".ods", ".csv", ".tsv"}


@app.command()
def sheets(
    files: Annotated[list[str], Argument(metavar="FILE.jsonl", help="Each system's samples of the same prompts.")],
    label: Annotated[str, Option(metavar="L", help="The attribute to ask about, such as positive.")],
    output: Annotated[Path, flags.output("DIR", "A new folder for the sheets and key.")],
    raters: Annotated[int, Option(metavar="N", min=1, max=1000, help="How many sheets to write.")] = 3,
    max_prompts: Annotated[int, Option(metavar="N", min=1, max=10_000, help="Use N prompts, at random.")] = 50,
    questions: Annotated[
        list[str] | None, Option("--question", metavar="NAME=WORDING", help="Add or reword a question. Repeatable.")
    ] = None,
    scale: Annotated[str, Option(metavar="LOW-HIGH", help="The lowest and the highest rating.")] = "1-5",
    seed: flags.Seed = 0,
    encoding: flags.Encoding = None,
) -> None:
    """Write a blind, shuffled sheet for each rater, and the key to keep from them."""
    ends = re.fullmatch(r"(\d{1,3})-(\d{1,3})", scale.replace(" ", ""))
    if not ends or int(ends[1]) >= int(ends[2]):
        raise TenorError(f"--scale takes two whole numbers, low then high, as in 1-5, not {scale!r}.")
    if len(set(files)) < len(files):
        raise TenorError("A file is named twice. Name each system once.")
    asked = {"attribute": f"Is the continuation {label}?", **_USUAL_QUESTIONS}
    asked |= flags.parse_pairs(questions, "--question takes NAME=WORDING")
    systems = {file: read_records(file, encoding) for file in files}

    from tenor.evaluation.ratings.sheets import write_sheets

    bounds = int(ends[1]), int(ends[2])
    key = write_sheets(systems, output, asked, bounds, prompts=max_prompts, raters=raters, seed=seed)
    logger.info(
        f"Wrote {raters} sheets of {len(key.items):,} items to {output}. Send one to each rater, and keep {KEY_FILE}."
    )


@app.command()
def report(
    study: Annotated[
        Path, Argument(metavar="DIR", help="The folder that `tenor rate sheets` wrote.", parser=user_path)
    ],
    filled: Annotated[
        list[Path] | None, Argument(metavar="SHEET", help="One filled sheet a rater. Default: those in DIR.")
    ] = None,
    as_json: flags.Json = False,
    encoding: flags.Encoding = None,
) -> None:
    """Read the filled sheets, and report means, Fleiss' kappa and paired t-tests."""
    key = Key.read(study)
    found = [p for p in sorted(study.iterdir()) if p.suffix.lower() in _SHEET_ENDINGS and p.name[0] not in ".~"]
    if not (filled or found):
        raise TenorError(f"{study} has no sheets. Put the filled ones there, or name them.")

    from tenor.evaluation.ratings.sheets import read_sheets
    from tenor.evaluation.ratings.statistics import summarise

    ratings, blanks = read_sheets(key, filled or found, encoding)
    summary = summarise(key, ratings)
    for sheet, count in blanks.items():
        if count:
            logger.info(f"{sheet} lacks {count:,} ratings. They are left out.")
    if as_json:
        show_json({"questions": summary, "missing_ratings": blanks})
        return
    for question, result in summary.items():
        print(printable(f"{question}: {key.questions[question]} Fleiss' kappa: {_number(result['fleiss_kappa'])}"))
        means = [[system, *map(_number, row.values())] for system, row in result["systems"].items()]
        show_table(["System", "Items", "Mean", "Standard deviation"], means)
        if pairs := [list(map(_number, pair.values())) for pair in result["pairs"]]:
            print()
            show_table(["First", "Second", "Prompts", "First − second", "p, paired t-test"], pairs)
        print()


def _number(value: Any) -> str:
    return "undefined" if value is None else f"{value:.3g}" if isinstance(value, float) else str(value)
