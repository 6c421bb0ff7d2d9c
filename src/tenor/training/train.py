"""`tenor.train`: from a user's data to a checked control."""

import os
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import chain
from numbers import Real
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tenor.control.control import Control
from tenor.control.manifest import Checks, Description
from tenor.control.method import RetrievalMethod, TrainingJob
from tenor.control.options import CorpusOptions, Options
from tenor.control.registry import find_method
from tenor.data.examples import Example, LabelledData, read_corpus, read_examples, read_prompts
from tenor.data.samples import Prompt
from tenor.interventions.fade import EVIDENCE
from tenor.judges.loading import JudgeSource, load_labeller
from tenor.models.fingerprint import record_model
from tenor.models.head import head_shape
from tenor.models.loading import ModelName
from tenor.runtime.distributed import check_same_everywhere, on_main_process
from tenor.runtime.errors import TenorError, listed, warn, whole_number
from tenor.runtime.logging import logger
from tenor.runtime.optimiser import seeded
from tenor.runtime.tensor_files import digest
from tenor.runtime.version import VERSION
from tenor.training.check import check_control
from tenor.training.corpus import select_corpus, summarise
from tenor.training.evidence import token_evidence
from tenor.training.labelling import corpus_rows, label_rows, sampled_rows
from tenor.training.levels import find_levels
from tenor.training.selection import Selection, select_rows
from tenor.training.setup import checkpoints_in, encoder, longest_text, open_model
from tenor.training.trial import Trial

_ENOUGH_ROWS = 100


def train(
    data: Any = None,
    *,
    model: ModelName | PreTrainedModel,
    method: str = "chrt",
    tokenizer: ModelName | PreTrainedTokenizerBase | None = None,
    text_column: str | None = None,
    label_column: str | None = None,
    prompt_column: str | None = None,
    corpus: Any = None,
    options: Mapping[str, Any] | None = None,
    seed: int = 0,
    device: str = "auto",
    dtype: str = "auto",
    work_dir: str | os.PathLike[str] | None = None,
    judge: JudgeSource | None = None,
    label: str | int | None = None,
    confidence: float = 0.9,
    prompts: Any = None,
) -> Control:
    """Train a control that steers `model` toward each label in `data`. The model is left as it is.

    Args:
        data: A path or several, a Hub dataset's name, a `datasets.Dataset`, a DataFrame, or {"label": [texts]}.
        model: A Hub id, a folder or a loaded model.
        tokenizer: Needed only where the model's own cannot be loaded by the model's name.
        corpus: Unlabelled text for a method that uses some: in any of those forms, or {"text": [texts]}.
        options: The method's own settings, which `tenor methods NAME` lists.
        device: Where to load a model that is given by name.
        dtype: "float32", "bfloat16" or "float16", for a model that is given by name.
        work_dir: A folder for finished stages, from which the same call carries on after a kill.
        judge: Labels the texts, as in `evaluate`. `data` is then unlabelled, or None for the model's own samples.
        label: The judge's label to learn, against its absence. By default, all of a classifier's labels.
        confidence: Keep the texts that the judge is at least this sure of.
        prompts: What the model's own samples continue or answer: a list, or a file.
    """
    recipe = find_method(method)
    settings = recipe.options.parse(options)
    seed = whole_number("seed", seed, 0)
    if corpus is not None and not settings.reads_corpus:
        raise TenorError(f"{method} learns from labelled rows alone here, and would ignore the corpus. Leave it out.")
    _check_source(data, judge, confidence, {"label": label, "prompts": prompts}, label_column or prompt_column)
    # What can be refused without the model is read first.
    examples = read_examples(data, text_column, label_column, prompt_column) if judge is None else None
    labeller = None if judge is None else load_labeller(judge, label, device, dtype)
    model, loaded_tokenizer = open_model(model, tokenizer, device, dtype)
    base = record_model(model, loaded_tokenizer)
    if settings.chat == "auto":
        settings = settings.model_copy(update={"chat": bool(loaded_tokenizer.chat_template)})
    if labeller:
        if data is None:
            rows = sampled_rows(model, loaded_tokenizer, _prompts(prompts), bool(settings.chat), seed)
        else:
            rows = corpus_rows(read_corpus(data, text_column), settings.token_budget, seed)
        examples = on_main_process(
            partial(label_rows, rows, labeller, loaded_tokenizer, settings.token_budget, confidence)
        )
    assert examples
    settings = settings.resolve_auto(examples.by_label)
    encode, max_length = encoder(model, loaded_tokenizer, settings), longest_text(model, settings)
    selection = select_rows(examples, encode, recipe, settings, seed)
    _report_selection(selection, examples, settings, recipe.budget_option(settings), max_length)
    passages = []
    if isinstance(settings, CorpusOptions) and settings.reads_corpus and (corpus is not None or settings.own_text):
        given = () if corpus is None else read_corpus(corpus, text_column, or_usual=True)
        texts = _unlabelled(given, examples if settings.own_text else None, selection)
        passages = select_corpus(texts, encode, max_length, settings.corpus_tokens, seed)
    early_warnings = _warn_of_little_data(examples) if settings.needs_many_rows else []
    check_same_everywhere(digest([method, base.fingerprint, selection.train, passages, settings.model_dump(), seed]))
    with seeded(seed), checkpoints_in(work_dir, base, model, seed) as checkpoints:
        trained = recipe.train(TrainingJob(model, loaded_tokenizer, selection.train, passages, settings, checkpoints))
    description = Description(
        tenor_version=VERSION,
        method=method,
        labels=examples.counts,
        base_model=base,
        options=trained.options.model_dump(),
        seed=seed,
        data=selection.summary.model_copy(update={"labelled_by": labeller and labeller.name}),
        checks=Checks(accuracy=None, chance=0, divergence=None, passed=False, warnings=[]),
        corpus=summarise(passages) if isinstance(recipe, RetrievalMethod) else None,
    )
    evidence = token_evidence(selection.train, head_shape(model)[0], loaded_tokenizer.all_special_ids)
    weights = trained.weights | {EVIDENCE: evidence}
    unchecked = Control(description, weights, parts=trained.parts)
    checks = on_main_process(lambda: check_control(unchecked, model, selection.held_out))
    logger.info(checks.held_out_summary())
    samples = settings.check_samples
    trial = Trial(model, loaded_tokenizer, bool(settings.chat), samples) if samples else None
    levels = on_main_process(lambda: find_levels(unchecked, trial))
    checks.generated, checks.passed = levels.checks, checks.passed and not levels.warnings
    checks.warnings += levels.warnings
    checks.warnings += trained.warnings
    if isinstance(recipe, RetrievalMethod):
        checks.warnings += recipe.corpus_warnings(trained, list(examples.counts))
    for message in checks.warnings:
        warn(message)
    checks.warnings[:0] = early_warnings
    final = description.model_copy(update={"checks": checks, "options": description.options | levels.options})
    return Control(final, weights, parts=trained.parts)


def _check_source(data: Any, judge: Any, confidence: Any, for_judge: Mapping[str, Any], column: str | None) -> None:
    if judge is None and data is None:
        raise TenorError("Give labelled data, or a classifier with --judge to label the model's own samples.")
    if judge is None and (given := [name for name, value in for_judge.items() if value is not None]):
        raise TenorError(f"--{given[0]} is for training with --judge. Name a judge, or leave it out.")
    if judge is not None and column:
        raise TenorError(f"With --judge, only the texts are read, so the column {column!r} has no use. Leave it out.")
    if data is not None and for_judge["prompts"] is not None:
        raise TenorError(
            "--prompts is for the model's own samples, which are used only without data. Give one of them."
        )
    if not isinstance(confidence, Real) or not 0.5 <= float(confidence) < 1:
        raise TenorError(f"confidence must be at least 0.5 and below 1, not {confidence!r}.")


def _prompts(prompts: Any) -> list[Prompt] | None:
    if prompts is None:
        return None
    return read_prompts([{"prompt": each} for each in prompts] if isinstance(prompts, list | tuple) else prompts)


def _unlabelled(corpus: Iterable[str], examples: LabelledData | None, selection: Selection) -> Iterator[Example]:
    """Held-out rows stay out, or the closing check would retrieve the very text that it scores."""
    labelled = chain.from_iterable(examples.by_label.values() if examples else ())
    return (
        example for example in chain(map(Example, corpus), labelled) if example.text not in selection.held_out_texts
    )


def _report_selection(
    selection: Selection, examples: LabelledData, options: Options, budget_option: str, max_length: int
) -> None:
    summary = selection.summary
    turns = " as the assistant's turns" if options.chat else ""
    logger.info(
        f"Training on {summary.rows_trained:,} rows{turns} ({summary.tokens_trained:,} tokens), "
        f"and holding out {summary.rows_held_out:,}."
    )
    if (sequences := sum(map(len, selection.train.values()))) < summary.rows_trained:
        logger.info(f"Joined short texts into {sequences:,} longer sequences (option packing).")
    if unused := sum(examples.counts.values()) - summary.rows_trained - summary.rows_held_out:
        budget = f"{budget_option}={getattr(options, budget_option)}"
        logger.info(f"Left out {unused:,} rows that are past {budget} or repeat a held-out text.")
    if summary.texts_cut:
        logger.info(f"Cut {summary.texts_cut:,} of the training texts to {max_length} tokens (option max_length).")


def _warn_of_little_data(examples: LabelledData) -> list[str]:
    distinct = {label: len({row.text for row in rows}) for label, rows in examples.by_label.items()}
    if not (short := [label for label, count in distinct.items() if count < _ENOUGH_ROWS]):
        return []
    message = (
        f"Too little data for {listed(short, 5)}: as few as {min(distinct.values())} different texts. Expect weak "
        f"control. Aim for at least {_ENOUGH_ROWS} a label, and a thousand if you can."
    )
    warn(message)
    return [message]
