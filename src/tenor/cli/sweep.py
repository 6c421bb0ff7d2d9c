"""`tenor sweep`."""

import math
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import tenor
from tenor.cli import flags
from tenor.cli.show import show_json, show_table
from tenor.data.examples import read_prompts, read_questions
from tenor.data.samples import Prompt, Sample
from tenor.data.values import as_text
from tenor.evaluation import defaults
from tenor.runtime.atomic_files import check_output_file, replacing
from tenor.runtime.errors import TenorError
from tenor.runtime.logging import logger, printable

if TYPE_CHECKING:
    from tenor.evaluation.sweep import Point, Sweep

_PARAGRAPH_TOKENS, _ANSWER_TOKENS = 150, 48


def sweep(
    controls: Annotated[list[str], Option("--control", metavar="DIR", help="A control to sweep. Repeatable.")],
    prompts: Annotated[str, Option(metavar="FILE", help="The prompts to continue.")],
    judges: Annotated[
        list[str], Option("--judge", metavar="J", help="One judge for all controls, or one for each in their order.")
    ],
    toward: flags.Toward = None,
    away_from: flags.AwayFrom = None,
    labels: Annotated[
        list[str] | None,
        Option("--label", metavar="L", help="The judge's name for the steer's label, if it differs. As for --judge."),
    ] = None,
    strengths: Annotated[str, Option(metavar="S,S,...", help="The strengths to try.")] = "0.5,0.75,1,1.25,1.5",
    perplexity_budget: Annotated[
        float, Option(metavar="RATIO", help="The most perplexity to accept, as a ratio to the base model's.")
    ] = 1.25,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE.html", help="The report.")] = Path("sweep.html"),
    max_prompts: Annotated[int, Option(metavar="N", min=1, help="Use at most the first N prompts.")] = 100,
    model: flags.Model = None,
    against_prompt: Annotated[
        str | None, Option(metavar="TEXT", help="A system prompt to compare with, alone and with the steer.")
    ] = None,
    questions: Annotated[
        str | None, Option(metavar="FILE", help="Rows with a prompt and its answers, to count the right replies.")
    ] = None,
    n: flags.SamplesAPrompt = 1,
    max_new_tokens: Annotated[
        int | None, Option(metavar="N", help=f"The longest continuation. Unset: {_PARAGRAPH_TOKENS}, or what fits.")
    ] = None,
    min_new_tokens: flags.MinNewTokens = None,
    temperature: flags.Temperature = None,
    top_k: flags.TopK = None,
    top_p: flags.TopP = None,
    repetition_penalty: flags.RepetitionPenalty = None,
    guard: flags.Guard = "auto",
    settings: flags.Settings = None,
    seed: flags.Seed = 0,
    chat: flags.Chat = None,
    system: flags.System = None,
    perplexity_model: Annotated[
        str, Option(metavar="M", help="The model that perplexity is measured under.")
    ] = defaults.PERPLEXITY_MODEL,
    embedding_model: flags.EmbeddingModel = defaults.EMBEDDING_MODEL,
    as_json: flags.Json = False,
    template_arguments: flags.TemplateArguments = None,
    encoding: flags.Encoding = None,
    revision: flags.Revision = None,
    device: flags.Device = "auto",
    dtype: flags.Dtype = "auto",
) -> None:
    """Try controls at several strengths, write a report, and recommend a strength.

    Point each control at one label. With two controls for different attributes, it also measures their mixes.
    """
    tried, guard_setting = _parse_strengths(strengths), flags.parse_guard(guard)
    if not 0 < perplexity_budget < math.inf:
        raise TenorError(f"--perplexity-budget is a ratio to the base model, such as 1.25, not {perplexity_budget}.")
    judge_names = _one_each("--judge", judges, len(controls))
    judge_labels = _one_each("--label", labels or [None], len(controls))
    check_output_file(output, [prompts, *filter(None, [questions])])
    system, rival = as_text(system), as_text(against_prompt)
    if against_prompt is not None and not rival:
        raise TenorError("--against-prompt is empty. Give the system prompt to compare with.")
    asked = read_questions(questions, encoding)[:max_prompts] if questions else []
    if len(prompt_list := read_prompts(prompts, encoding)) > max_prompts:
        logger.info(f"Using the first {max_prompts:,} of {len(prompt_list):,} prompts (--max-prompts).")

    from tenor.cli.steers import (
        load_base,
        load_controls,
        one_aim_each,
        parse_template_arguments,
        sampling_arguments,
        uses_chat_under,
    )
    from tenor.control.binding import bind_steer, check_controls
    from tenor.engine.prompts import room_after
    from tenor.evaluation.evaluator import Evaluator
    from tenor.evaluation.sweep import Subject, Trial, run_sweep
    from tenor.evaluation.sweep_page import sweep_page
    from tenor.judges.loading import load_judge
    from tenor.models.chat import with_template_arguments

    sampling = sampling_arguments(max_new_tokens, min_new_tokens, temperature, top_k, top_p, repetition_penalty)
    loaded = load_controls(controls, flags.parse_settings(settings))
    aims = one_aim_each(loaded, toward or [], away_from or [])
    base, tokenizer = load_base(loaded, model, device, dtype, revision)
    # The strongest is built now, so that one too strong is refused before the slow work.
    check_controls([tried[-1] * aim.steer for aim in aims], base, tokenizer)
    wanted = [(name, label or aim.label) for name, label, aim in zip(judge_names, judge_labels, aims, strict=True)]
    scorers = {pair: load_judge(*pair, device, dtype) for pair in dict.fromkeys(wanted)}
    subjects = [
        Subject(aim.title, aim.steer, scorers[pair], aim.strength > 0, bind_steer(aim.steer, base, guard_setting).guard)
        for aim, pair in zip(aims, wanted, strict=True)
    ]
    chat, systems = uses_chat_under(system or rival, tokenizer, loaded, chat), [system, f"{system}\n\n{rival}".strip()]
    prompt_list, question_list = prompt_list[:max_prompts], [question for question, _ in asked]
    together = sum((aim.steer for aim in aims[1:]), aims[0].steer)
    bound, arguments = bind_steer(together, base), parse_template_arguments(together, template_arguments)
    room = partial(
        room_after, base, with_template_arguments(tokenizer, arguments), bound, chat=chat, system=systems[-1]
    )
    sampling["max_new_tokens"] = max_new_tokens or max(room(prompt_list, _PARAGRAPH_TOKENS), min_new_tokens or 0)
    sampling |= {"n": n, "seed": seed, "chat": chat} | ({"chat_template_kwargs": arguments} if arguments else {})
    greedy = {"max_new_tokens": room(question_list, _ANSWER_TOKENS), "min_new_tokens": None, "temperature": 0, "n": 1}

    def run(
        texts: list[Prompt], changes: dict[str, Any], steer: Any, guard: int | None, prompted: bool
    ) -> list[Sample]:
        return tenor.generate(
            base, tokenizer, texts, steer, guard=guard, system=systems[prompted], **sampling | changes
        )

    trial = Trial(
        write=partial(run, prompt_list, {}),
        evaluator=Evaluator(perplexity_model, flags.unless_off(embedding_model), device=device, dtype=dtype),
        has_rival_prompt=bool(rival),
        reply=partial(run, question_list, greedy) if asked else None,
        answers={index: answers for index, (_, answers) in enumerate(asked)},
    )
    result = run_sweep(subjects, tried, perplexity_budget, trial)
    shown = {"model": base.name_or_path, **sampling, "system": system or None, "against_prompt": rival or None}
    with replacing(output) as path:
        path.write_text(sweep_page(result, shown), encoding="utf-8")
    (_show_as_json if as_json else _show_tables)(result)
    logger.info(f"Wrote {output}.")


def _parse_strengths(typed: str) -> list[float]:
    """Strength 0 is left out: the base model is always measured."""
    try:
        strengths = sorted({float(word) for word in typed.replace(",", " ").split()} - {0})
    except ValueError:
        strengths = []
    if not strengths or not all(0 < strength < math.inf for strength in strengths):
        raise TenorError(f"--strengths takes positive numbers, as in 0.5,1,1.5, not {typed!r}.")
    return strengths


def _one_each(flag: str, values: list[Any], controls: int) -> list[Any]:
    if len(values) not in (1, controls):
        raise TenorError(f"Got {flag} {len(values)} times for {controls} controls. Give it once, or once for each.")
    return values * (controls // len(values))


def _show_tables(result: "Sweep") -> None:
    from tenor.evaluation import sweep_tables

    for curve in result.curves:
        print(printable(curve.subject.name))
        show_table(*sweep_tables.curve_table(curve))
        print(printable(sweep_tables.recommendation(curve)), end="\n\n")
    if result.trade_off:
        print(printable(sweep_tables.trade_off_title(result)))
        show_table(*sweep_tables.trade_off_table(result))


def _figures(point: "Point") -> dict[str, Any]:
    return point.reports[0].to_dict() | {"right_answer_rate": point.right_answers}


def _show_as_json(result: "Sweep") -> None:
    curves = [
        {
            "name": curve.subject.name,
            "recommended_strength": curve.recommended and curve.recommended.strength,
            "base": _figures(curve.base),
            "guarded_base": curve.guarded_base and _figures(curve.guarded_base),
            "points": [{"strength": point.strength, **_figures(point)} for point in curve.points],
            "against_prompt": [{"strength": point.strength, **_figures(point)} for point in curve.prompted],
        }
        for curve in result.curves
    ]
    mixes = [{"alpha": p.strength, "reports": [report.to_dict() for report in p.reports]} for p in result.trade_off]
    show_json({"curves": curves, "trade_off": mixes})
