"""Training a control from labelled texts, or from texts that a judge labels."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tenor.control.control import Control
from tenor.control.manifest import Checks, Description
from tenor.control.method import RetrievalMethod, TrainingJob
from tenor.control.options import CorpusOptions, Options
from tenor.control.registry import find_method
from tenor.data.examples import Example, LabelledData, read_corpus, read_examples
from tenor.data.samples import Prompt
from tenor.interventions.fade import EVIDENCE
from tenor.judges.loading import JudgeSource, load_labeller
from tenor.models.chat import arguments_of
from tenor.models.fingerprint import record_model
from tenor.models.head import head_shape
from tenor.runtime.distributed import check_same_everywhere, on_main_process
from tenor.runtime.errors import TenorError, listed, warn
from tenor.runtime.logging import logger
from tenor.runtime.optimiser import seeded
from tenor.runtime.tensor_files import digest
from tenor.runtime.version import VERSION
from tenor.training.chat_warnings import chat_warnings
from tenor.training.check import check_control
from tenor.training.corpus import select_corpus, summarise
from tenor.training.evidence import token_evidence
from tenor.training.labelling import corpus_rows, label_rows, sampled_rows
from tenor.training.levels import with_levels
from tenor.training.selection import Selection, row_identity, select_rows
from tenor.training.setup import checkpoints_in, encoder, longest_text

_ENOUGH_ROWS = 100


@dataclass(frozen=True)
class DataSource:
    """The arguments of `tenor.train` that say what to learn from."""

    data: Any
    text_column: str | None
    label_column: str | None
    prompt_column: str | None
    corpus: Any
    judge: JudgeSource | None
    label: str | int | None
    confidence: float
    encoding: str | None


def train_on_data(
    source: DataSource,
    prompts: list[Prompt] | None,
    method: str,
    settings: Options,
    opened: Callable[[], tuple[PreTrainedModel, PreTrainedTokenizerBase]],
    place: tuple[str, str],
    seed: int,
    work_dir: str | os.PathLike[str] | None,
) -> Control:
    """`opened` gives the model and its tokenizer. `place` is the device and dtype for a judge."""
    recipe = find_method(method)
    data, text_column, corpus, judge = source.data, source.text_column, source.corpus, source.judge
    if corpus is not None and not settings.reads_corpus:
        raise TenorError(f"{method} learns from labelled rows alone here, and would ignore the corpus. Leave it out.")
    # What can be refused without the model is read first.
    columns, encoding = (text_column, source.label_column, source.prompt_column), source.encoding
    examples = read_examples(data, *columns, encoding) if judge is None else None
    settings = settings.with_files_read(encoding)
    labeller = None if judge is None else load_labeller(judge, source.label, *place)
    model, tokenizer = opened()
    base = record_model(model, tokenizer)
    if settings.chat == "auto":
        settings = settings.model_copy(update={"chat": bool(tokenizer.chat_template)})
    if labeller:
        if data is None:
            rows = sampled_rows(model, tokenizer, prompts, bool(settings.chat), seed)
        else:
            rows = corpus_rows(read_corpus(data, text_column, encoding), settings.token_budget, seed)
        examples = on_main_process(
            partial(label_rows, rows, labeller, tokenizer, settings.token_budget, source.confidence)
        )
    assert examples
    settings = settings.resolve_auto(examples.by_label)
    encode, max_length = encoder(model, tokenizer, settings), longest_text(model, settings)
    selection = select_rows(examples, encode, recipe, settings, seed)
    _report_selection(selection, examples, settings, recipe.budget_option(settings), max_length)
    passages = []
    if isinstance(settings, CorpusOptions) and settings.reads_corpus and (corpus is not None or settings.own_text):
        given = () if corpus is None else read_corpus(corpus, text_column, encoding, or_usual=True)
        texts = _unlabelled(given, examples if settings.own_text else None, selection)
        passages = select_corpus(texts, encode, max_length, settings.corpus_tokens, seed)
    early_warnings = _warn_of_little_data(examples) if settings.needs_many_rows else []
    for message in chat_warnings(examples, tokenizer) if settings.chat else ():
        warn(message)
        early_warnings.append(message)
    check_same_everywhere(digest([method, base.fingerprint, selection.train, passages, settings.model_dump(), seed]))
    with seeded(seed), checkpoints_in(work_dir, model, tokenizer, seed) as checkpoints:
        trained = recipe.train(TrainingJob(model, tokenizer, selection.train, passages, settings, checkpoints))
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
        chat_template_kwargs=arguments_of(tokenizer),
    )
    evidence = token_evidence(selection.train, head_shape(model)[0], tokenizer.all_special_ids)
    weights = trained.weights | {EVIDENCE: evidence}
    unchecked = Control(description, weights, parts=trained.parts)
    checks = on_main_process(lambda: check_control(unchecked, model, selection.held_out))
    logger.info(checks.held_out_summary())
    checks.warnings += trained.warnings
    if isinstance(recipe, RetrievalMethod):
        checks.warnings += recipe.corpus_warnings(trained, list(examples.counts))
    for message in checks.warnings:
        warn(message)
    checks.warnings[:0] = early_warnings
    checked = Control(description.model_copy(update={"checks": checks}), weights, parts=trained.parts)
    return with_levels(checked, model, tokenizer)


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
    identity = row_identity(examples)
    distinct = {label: len(set(map(identity, rows))) for label, rows in examples.by_label.items()}
    if not (short := [label for label, count in distinct.items() if count < _ENOUGH_ROWS]):
        return []
    message = (
        f"Too little data for {listed(short, 5)}: as few as {min(distinct.values())} different texts. Expect weak "
        f"control. Aim for at least {_ENOUGH_ROWS} a label, and a thousand if you can."
    )
    warn(message)
    return [message]
