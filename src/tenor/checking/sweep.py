"""`tenor.sweep`: what a steer gains and costs at several strengths, beside the base model and a system prompt."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tenor.chat.arguments import check_template_arguments
from tenor.chat.format import ChatFormat
from tenor.checking.classifier import Classified, Classifier, Fluency, Reports, measure_mixes
from tenor.checking.findings import SweptSteer
from tenor.checking.kept_replies import cache_folder
from tenor.checking.requests import Request, built_in_requests, replayed
from tenor.checking.result import Sweep
from tenor.checking.scorers import cost_scorers, gain_scorers
from tenor.checking.scorers.scorer import Scorer
from tenor.checking.search import Curve, Point, Subject, from_one, grid, search
from tenor.checking.trial import BASE, Setting, Trial
from tenor.control.binding import (
    NO_STEER,
    Guard,
    bind_steer,
    check_controls,
    check_guard,
    template_arguments,
    uses_chat,
)
from tenor.control.control import Control
from tenor.control.steer import Steer
from tenor.data.examples import read_given_prompts, read_questions
from tenor.data.values import as_text
from tenor.engine.sampling_params import SamplingParams
from tenor.evaluation.defaults import EMBEDDING_MODEL, PERPLEXITY_MODEL
from tenor.judges.chat import ChatJudge, as_chat_judge
from tenor.judges.loading import JudgeSource, judge_source
from tenor.models.loading import ModelName, fastest_dtype
from tenor.models.opening import open_model
from tenor.runtime.atomic_files import user_path
from tenor.runtime.errors import TenorError, whole_number
from tenor.runtime.logging import logger

# The strengths to try. A caller's own prompts get more of them.
_STRENGTHS, _FINER_STRENGTHS = (0.5, 1.0, 1.5), (0.5, 0.75, 1.0, 1.25, 1.5)
_PARAGRAPH_TOKENS, _ANSWER_TOKENS = 150, 48
_MAX_CHATS = 10


def sweep(
    steers: Control | Steer | Sequence[Control | Steer],
    *,
    model: ModelName | PreTrainedModel | None = None,
    tokenizer: ModelName | PreTrainedTokenizerBase | None = None,
    strengths: Sequence[float] | None = None,
    prompts: Any = None,
    questions: str | os.PathLike[str] | None = None,
    max_prompts: int = 100,
    against_prompt: str | None = None,
    judge: JudgeSource | Sequence[JudgeSource] | None = None,
    judge_model: str | None = None,
    label: str | Sequence[str] | None = None,
    perplexity_budget: float | None = None,
    perplexity_model: ModelName = PERPLEXITY_MODEL,
    embedding_model: ModelName | None = EMBEDDING_MODEL,
    n: int = 1,
    seed: int = 0,
    guard: Guard = "auto",
    chat: bool | None = None,
    system: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    work_dir: str | os.PathLike[str] | None = None,
    encoding: str | None = None,
    revision: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    quantize: str | None = None,
    **sampling: Any,
) -> Sweep:
    """Measure steers at several strengths, say whether each is fit to ship, and recommend a strength.

    Args:
        steers: A control, which is swept toward its voice or toward each of its labels. Or a steer toward or away from
            one label. Or a list of those.
        model: By default, the one that the control names.
        prompts: A list or a file, in place of the built-in open requests. `max_prompts` of them are used. Those
            that are conversations are also replayed, with the model's own replies.
        questions: A file with a prompt column and an answers column, to count the right replies.
        against_prompt: A system prompt to compare with. By default, a described control's description.
        judge: As for `evaluate`: one for all the steers, or one for each. By default, none is needed.
        label: A classifier's name for the steer's label, if it differs. One for all, or one for each.
        perplexity_budget: The most perplexity to accept, as a ratio to the base model's. With a classifier, 1.25.
        work_dir: A folder that keeps the replies, so that the same call after a failure need not generate them again.
        **sampling: For the open requests, as for `generate`. So are `n`, `seed`, `guard`, `chat` and `system`.
    """
    given = list(steers) if isinstance(steers, list | tuple) else [steers]
    if not given:
        raise TenorError("There is nothing to sweep. Give a control or a steer.")
    aims = [(index, steer) for index, each in enumerate(given) for steer in _steers_of(each)]
    most = min(control.method.max_strength for _, steer in aims for control in steer.controls)
    tried, guard, system = _strengths(strengths, prompts is not None, most), check_guard(guard), as_text(system)
    if perplexity_budget is not None and not 0 < perplexity_budget < math.inf:
        raise TenorError(f"--perplexity-budget is a ratio to the base model, such as 1.25, not {perplexity_budget}.")
    if against_prompt is not None and not as_text(against_prompt):
        raise TenorError("--against-prompt is empty. Give the system prompt to compare with.")
    if judge is None and (judge_model or label):
        raise TenorError(f"--{'judge-model' if judge_model else 'label'} is for a judge. Name one with --judge.")
    judges, labels = _one_each("--judge", judge, len(given)), _one_each("--label", label, len(given))
    sources = [each and judge_source(each, judge_model, work_dir) for each in judges]
    sampling = {name: value for name, value in sampling.items() if value is not None}
    SamplingParams.resolve(sampling)
    max_prompts, n = whole_number("max_prompts", max_prompts, 1), whole_number("n", n, 1)
    own_requests = _own_requests(prompts, questions, max_prompts, encoding, sampling, n)

    together = sum((0 * steer for _, steer in aims), NO_STEER)
    are_voices = all(control.metadata.data.is_voice for control in together.controls)
    usual, model_dtype = together.controls[0].metadata.base_model, fastest_dtype(dtype, device) if are_voices else dtype
    model, tokenizer = open_model(model, tokenizer, device, model_dtype, revision, usual, quantize)
    # The strongest is built now, so that one too strong is refused before the slow work.
    check_controls([tried[-1] * steer for _, steer in aims], model, tokenizer)
    chat_format = ChatFormat(tokenizer).with_arguments(
        template_arguments(together, check_template_arguments(chat_template_kwargs))
    )
    chat = uses_chat(together, chat_format.has_template, system or against_prompt, chat)
    requests = _with_built_in(own_requests, chat, sampling, n)
    folder = user_path(work_dir) if work_dir else None
    trial = Trial(model, chat_format, requests, chat, seed, system, folder, cache_folder())
    # Chats take the time that a third strength would.
    plan = from_one(tried[0], tried[-1]) if chat and strengths is None and tried == [*_STRENGTHS] else grid(tried)

    chat_judges = {source: as_chat_judge(source, device, dtype) for source in dict.fromkeys(sources)}
    classifiers = [
        (source, labels[index] or steer.only_term()[1])
        if (source := sources[index]) and not chat_judges[source]
        else None
        for index, steer in aims
    ]
    reports = None
    if any(classifiers) or perplexity_budget:
        reports = Reports(classifiers, perplexity_model, embedding_model, device, dtype)
    subjects, verdict_at = [], min(tried, key=lambda strength: abs(strength - 1))
    for (index, steer), classifier in zip(aims, classifiers, strict=True):
        scorers = _scorers(trial, steer, chat_judges[sources[index]], classifier, reports, perplexity_budget)
        subjects.append(Subject(_title(steer), steer, scorers, plan, bind_steer(steer, model, guard).guard, verdict_at))
    system_prompts = [as_text(against_prompt) or "\n\n".join(subject.steer.descriptions()) for subject in subjects]
    curves = search(
        trial, subjects, also=[Setting(system=system_prompt) for system_prompt in system_prompts if system_prompt]
    )
    for curve in curves:
        curve.points.sort(key=lambda point: point.strength)
    swept = [
        _with_references(trial, curve, system_prompt, against_prompt is not None)
        for curve, system_prompt in zip(curves, system_prompts, strict=True)
    ]
    is_pair = len(given) == len(aims) == len(set(classifiers) - {None}) == 2
    mixes = measure_mixes(trial, curves) if is_pair else []
    if reports:
        reports.warn_of_one_verdict()
    settings = {"model": trial.model.name_or_path, "chat": chat, "system": system or None, "seed": seed, "n": n}
    settings |= {
        **requests[0].sampling,
        "against_prompt": system_prompts[0] or None,
        "chat_template_kwargs": chat_format.arguments or None,
    }
    return Sweep(swept, mixes, settings | {"judge": next((each.name for each in chat_judges.values() if each), None)})


def _steers_of(given: object) -> list[Steer]:
    if isinstance(given, Control):
        return [given.toward(label) for label in given.record.metadata.offered_labels]
    if not isinstance(given, Steer):
        raise TenorError(f"A sweep takes a control from tenor.load, or a steer, not {type(given).__name__}.")
    if [abs(strength) for strength in given.terms.values()] != [1]:
        raise TenorError("Point each control at one label, with no strength. --strengths lists those to try.")
    return [given]


def _title(steer: Steer) -> str:
    control, label, strength = steer.only_term()
    return f"{control.name}, {'toward' if strength > 0 else 'away from'} {label}"


def _strengths(strengths: Sequence[float] | None, has_own_prompts: bool, most: float) -> list[float]:
    """Strength 0 is left out: the base model is always measured."""
    if strengths is None:
        return [strength for strength in (_FINER_STRENGTHS if has_own_prompts else _STRENGTHS) if strength <= most]
    tried = sorted(set(strengths) - {0})
    if not tried or not all(0 < strength < math.inf for strength in tried):
        raise TenorError(f"--strengths takes positive numbers, as in 0.5,1,1.5, not {list(strengths)}.")
    return tried


def _one_each(flag: str, given: Any, count: int) -> list[Any]:
    values = list(given) if isinstance(given, list | tuple) else [given]
    if len(values) not in (1, count):
        raise TenorError(f"Got {flag} {len(values)} times for {count} controls. Give it once, or once for each.")
    return values * (count // len(values))


def _own_requests(
    prompts: Any, questions: Any, most: int, encoding: str | None, sampling: dict[str, Any], n: int
) -> list[Request]:
    if len(prompt_list := read_given_prompts(prompts, encoding)) > most:
        logger.info(f"Using the first {most:,} of {len(prompt_list):,} prompts (--max-prompts).")
    sampling = {"max_new_tokens": max(_PARAGRAPH_TOKENS, sampling.get("min_new_tokens", 0))} | sampling
    greedy = {
        "max_new_tokens": _ANSWER_TOKENS,
        "temperature": 0,
        "repetition_penalty": sampling.get("repetition_penalty"),
    }
    asked = read_questions(os.fspath(questions), encoding) if questions else []
    requests = [Request(prompt, "open", sampling, n=n) for prompt in prompt_list[:most]]
    chats = [turns for prompt in prompt_list[:most] if (turns := replayed(prompt, sampling))]
    if len(chats) > _MAX_CHATS:
        logger.info(f"Replaying the first {_MAX_CHATS} of {len(chats):,} conversations.")
    requests += [turn for turns in chats[:_MAX_CHATS] for turn in turns]
    return requests + [Request(prompt, "question", greedy, {"answers": answers}) for prompt, answers in asked[:most]]


def _with_built_in(own: list[Request], chat: bool, sampling: dict[str, Any], n: int) -> list[Request]:
    """The open requests come first: the caller's, or else the built-in ones under the caller's sampling."""
    # A chat is sampled as the caller says too, but keeps its own lengths.
    drawn = {name: value for name, value in sampling.items() if not name.endswith("_new_tokens")}
    built_in = built_in_requests(chat, chat_sampling=drawn)
    opening = [request for request in built_in if request.kind == "open" and not request.earlier]
    others = [request for request in built_in if request.kind != "open" or request.earlier]
    if own and own[0].kind == "open":
        return own + others
    sampling = {**opening[0].sampling, **sampling}
    return [replace(request, sampling=sampling, n=n) for request in opening] + own + others


def _scorers(
    trial: Trial,
    steer: Steer,
    chat_judge: ChatJudge | None,
    classifier: Classifier | None,
    reports: Reports | None,
    budget: float | None,
) -> list[Scorer]:
    if not reports:
        return gain_scorers(trial, steer, chat_judge) + cost_scorers(trial, chat_judge)
    judge, (_, _, strength) = reports.judges[classifier], steer.only_term()
    gains = [Classified(reports, judge, raises=strength > 0)] if classifier else gain_scorers(trial, steer, chat_judge)
    return [*gains, *cost_scorers(trial, chat_judge), Fluency(reports, judge, budget)]


def _with_references(trial: Trial, curve: Curve, system_prompt: str, also_together: bool) -> SweptSteer:
    """A guard lowers perplexity by itself, so wherever that is measured, the base model is shown under it too."""
    subject, guarded, prompted = curve.subject, None, []
    if subject.guard and "fluency" in curve.base.scores:
        guarded = curve.measure(0, *trial.run([replace(BASE, guard=subject.guard)]))

    def measure(strength: float, setting: Setting) -> Point:
        point = curve.measure(strength, *trial.run([setting]))
        if trial.later and not point.objections:
            curve.add_chats(point, *trial.run([BASE, setting], later=True))
        return point

    if system_prompt:
        prompted.append(measure(0, Setting(system=system_prompt)))
    if also_together:
        best = curve.recommended or min(curve.points, key=lambda point: abs(point.strength - 1))
        prompted.append(measure(best.strength, subject.at(best.strength, system_prompt)))
    return SweptSteer(curve, guarded, prompted)
