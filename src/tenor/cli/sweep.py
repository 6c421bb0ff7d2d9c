"""`tenor sweep`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

import tenor
from tenor.cli import flags
from tenor.cli.early import check_control_flags, check_files, find_aims
from tenor.cli.flag_groups import InputFlags, LoadingFlags, SamplingFlags, with_flag_groups
from tenor.cli.show import show_json, show_table
from tenor.data.examples import read_given_prompts, read_questions
from tenor.evaluation import defaults
from tenor.runtime.atomic_files import check_output_file, work_folder
from tenor.runtime.errors import TenorError
from tenor.runtime.logging import logger, printable


@dataclass
class _MeasureFlags:
    prompts: Annotated[str | None, Option(metavar="FILE", help="Your own prompts. Default: built-in ones.")] = None
    max_prompts: Annotated[int, Option(metavar="N", min=1, help="Use at most the first N prompts.")] = 100
    questions: Annotated[
        str | None, Option(metavar="FILE", help="Rows with a prompt and its answers, to count the right replies.")
    ] = None
    against_prompt: Annotated[
        str | None, Option(metavar="TEXT", help="A system prompt to compare with. Default: the control's description.")
    ] = None
    judge: Annotated[
        list[str] | None,
        Option(metavar="J", help="A classifier, a chat model or a URL: one for all controls, or one each."),
    ] = None
    judge_model: flags.JudgeModel = None
    label: Annotated[
        list[str] | None, Option(metavar="L", help="The judge's name for the label, if it differs. One, or one each.")
    ] = None
    perplexity_budget: Annotated[
        float | None,
        Option(metavar="RATIO", help="The most perplexity to accept, as a multiple of the base's. Default: 1.25."),
    ] = None
    perplexity_model: Annotated[str, Option(metavar="M", help="The model that perplexity is measured under.")] = (
        defaults.PERPLEXITY_MODEL
    )
    model: flags.Model = None
    n: flags.SamplesAPrompt = 1
    seed: flags.Seed = 0
    chat: flags.Chat = None
    system: flags.System = None


@dataclass
class _ReplyFlags(SamplingFlags):
    max_new_tokens: Annotated[int | None, Option(metavar="N", help="The longest reply to an open request.")] = None


@with_flag_groups
def sweep(
    *,
    controls: Annotated[list[str], Option("--control", metavar="DIR", help="A control to sweep. Repeatable.")],
    toward: flags.Toward = None,
    away_from: flags.AwayFrom = None,
    strict: Annotated[bool, Option("--strict", help="Exit with status 1 unless strength 1 passes.")] = False,
    strengths: Annotated[
        str | None, Option(metavar="S,S,...", help="The strengths to try. Default: 1, then others if needed.")
    ] = None,
    output: Annotated[Path, flags.output("FILE.html", "The report.")] = Path("sweep.html"),
    as_json: flags.Json = False,
    measure: _MeasureFlags,
    sampling: _ReplyFlags,
    guard: flags.GuardSize = "auto",
    settings: flags.OptionPairs = None,
    embedding_model: flags.EmbeddingModel = defaults.EMBEDDING_MODEL,
    inputs: InputFlags,
    loading: LoadingFlags,
) -> None:
    """Check what a control gains and what it costs.

    It says whether the control is fit to ship, and recommends a strength.
    With classifiers for two controls of different attributes, it also measures their mixes.
    """
    tried, guard_setting = None if strengths is None else _parse_strengths(strengths), flags.parse_guard(guard)
    check_output_file(output, [measure.prompts, measure.questions])
    check_files(read_given_prompts, measure.prompts, inputs.encoding)
    check_files(read_questions, measure.questions, inputs.encoding)
    loading.check(measure.model)
    check_control_flags(controls, measure.model)

    from tenor.cli.steers import load_controls

    records = load_controls(controls, flags.parse_settings(settings))
    loaded, aims = list(map(tenor.Control, records)), find_aims(records, toward, away_from)
    steers = [
        [each.toward(label, strength) for aimed, label, strength in aims if aimed == index]
        for index, each in enumerate(loaded)
    ]
    with work_folder(output) as work:
        result = tenor.sweep(
            [sum(own[1:], own[0]) if own else control for control, own in zip(loaded, steers, strict=True)],
            strengths=tried,
            embedding_model=flags.unless_off(embedding_model),
            guard=guard_setting,
            work_dir=work,
            **vars(measure),
            **vars(sampling),
            **inputs.keywords(),
            **vars(loading),
        )
        result.save_page(output)
    show_json(result.to_dict()) if as_json else _show(result)
    logger.info(f"Wrote {output}, which has charts and every reply.")
    if strict and not result.passed:
        raise Exit(1)


def _parse_strengths(typed: str) -> list[float]:
    try:
        return [float(word) for word in typed.replace(",", " ").split()]
    except ValueError:
        raise TenorError(f"--strengths takes positive numbers, as in 0.5,1,1.5, not {typed!r}.") from None


def _show(result: "tenor.Sweep") -> None:
    from tenor.checking.display import classifier, tables

    print(printable(str(result)))
    for steer in result.steers:
        print(printable(f"\n{steer.curve.subject.name}" if len(result.steers) > 1 else ""))
        for table in filter(None, [tables.scores_table(steer), classifier.reports_table(steer)]):
            show_table(*table)
        for note in tables.notes(steer):
            print(printable(note))
    if result.trade_off:
        print(printable(classifier.trade_off_title(result.steers)))
        show_table(*classifier.trade_off_table(result.steers, result.trade_off))
