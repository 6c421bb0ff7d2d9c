"""`tenor evaluate` and `tenor judge`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import tenor
from tenor.cli import flags
from tenor.cli.early import check_corpus, check_files
from tenor.cli.launch import joined
from tenor.cli.show import show_json, show_table
from tenor.data.examples import read_corpus, read_examples
from tenor.evaluation import defaults
from tenor.evaluation.records import read_records
from tenor.evaluation.report import TITLES, figure
from tenor.runtime.errors import TenorError
from tenor.runtime.logging import logger, printable


def evaluate(
    files: Annotated[list[str], Argument(metavar="FILE.jsonl", help="Samples, each with a prompt and a text.")],
    judge: flags.JudgeName,
    label: flags.Label,
    perplexity_model: flags.PerplexityModel = defaults.PERPLEXITY_MODEL,
    embedding_model: flags.EmbeddingModel = defaults.EMBEDDING_MODEL,
    corpus: Annotated[
        list[str] | None, Option(metavar="FILE", help="Measure how much the samples read like this text. Repeatable.")
    ] = None,
    as_json: flags.Json = False,
    judge_model: flags.JudgeModel = None,
    encoding: flags.Encoding = None,
    device: flags.Device = "auto",
    dtype: flags.Dtype = "auto",
) -> None:
    """Score files of samples with a judge.

    It also measures how sound, fluent and varied they are. Several files are shown side by side.
    """
    for file in files:
        check_files(read_records, file, encoding)
    check_corpus(corpus, None, encoding)
    with joined() as is_main:
        reports = tenor.evaluate(
            files,
            judge=judge,
            judge_model=judge_model,
            label=label,
            perplexity_model=flags.unless_off(perplexity_model),
            embedding_model=flags.unless_off(embedding_model),
            corpus=corpus,
            device=device,
            dtype=dtype,
            encoding=encoding,
        )
    if not is_main:
        return None
    if as_json:
        return show_json([report.to_dict() for report in reports] if len(reports) > 1 else reports[0].to_dict())
    measured = [name for name in TITLES if name == "label_rate" or any(getattr(r, name) is not None for r in reports)]
    counted = [name for name in reports[0].counts if any(report.counts[name] for report in reports)]
    rows = [[TITLES[name], *(figure(report, name) for report in reports)] for name in measured]
    rows += [[name.replace("_", " ").capitalize(), *(f"{r.counts[name]:,}" for r in reports)] for name in counted]
    show_table([f"Label: {reports[0].settings['label']}", *files], rows)
    how = {name: value for name, value in (reports[0].settings | reports[0].versions).items() if value is not None}
    print("\nIn brackets: 95% intervals, bootstrapped over prompts. Unscored samples are left out. Empty is unsound.")
    return print(printable(", ".join(f"{name}={value}" for name, value in how.items())))


def judge(
    data: flags.Data,
    output: Annotated[Path, flags.output("DIR", "The folder to save the judge in.")],
    model: Annotated[str, Option(metavar="M", help="The encoder to fine-tune.")] = defaults.JUDGE_BASE_MODEL,
    text_column: flags.TextColumn = None,
    label_column: flags.LabelColumn = None,
    exclude: Annotated[
        list[str] | None,
        Option(metavar="FILE", help="Drop rows that share 8 words in a row with this, such as a control's data."),
    ] = None,
    token_budget: Annotated[
        int, Option(metavar="N", min=1, help="Most tokens to train on, over all passes.")
    ] = defaults.JUDGE_TOKEN_BUDGET,
    learning_rate: Annotated[float, Option(metavar="R", help="The peak rate.")] = defaults.JUDGE_LEARNING_RATE,
    seed: flags.Seed = 0,
    as_json: flags.Json = False,
    encoding: flags.Encoding = None,
    device: flags.Device = "auto",
) -> None:
    """Train a classifier to judge samples with. It reports its accuracy on held-out rows."""
    if not 0 < learning_rate <= 1:
        raise TenorError(f"--learning-rate must be above 0 and at most 1, not {learning_rate}.")
    check_files(read_examples, data, text_column, label_column, encoding=encoding)
    check_corpus(exclude, None, encoding)

    from tenor.judges.training import check_judge_target, train_judge

    check_judge_target(output)
    result = train_judge(
        read_examples(data, text_column, label_column, encoding=encoding).by_label,
        output,
        model=model,
        token_budget=token_budget,
        learning_rate=learning_rate,
        exclude=read_corpus(exclude, encoding=encoding) if exclude else None,
        seed=seed,
        device=device,
    )
    if as_json:
        show_json(asdict(result))
    else:
        print(
            f"Held-out accuracy: {result.accuracy:.1%} of {result.rows_held_out:,} rows (chance: {result.chance:.0%})."
        )
    logger.info(f"Saved {output}. Use it as --judge {output}.")
