"""`tenor.train`: a source gives the data, a method fits it, and one step finishes the control."""

import os
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tenor.chat.arguments import check_template_arguments, overridden
from tenor.control.control import Control
from tenor.control.method import TrainingJob
from tenor.control.options import Options
from tenor.control.registry import find_method, method_names
from tenor.data.draft_sheets import drafts_path
from tenor.judges.loading import JudgeSource, judge_source
from tenor.models.fingerprint import record_model
from tenor.models.loading import ModelName, fastest_dtype
from tenor.models.opening import open_model
from tenor.runtime.distributed import check_same_everywhere
from tenor.runtime.errors import TenorError, whole_number
from tenor.runtime.logging import logger
from tenor.runtime.optimiser import seeded
from tenor.runtime.tensor_files import digest
from tenor.training.finish import finish
from tenor.training.run import Run
from tenor.training.sources import check_all_are_used, choose_source, flag
from tenor.training.sources.source import Arguments, Reading, Source
from tenor.training.sources.teacher import FromTeacher

# What a student's options pass on to the control that is trained first, to teach it.
_TEACHERS_OPTIONS = {"token_budget", "max_length", "chat", "check_samples"}


def train(
    data: Any = None,
    *,
    model: ModelName | PreTrainedModel | None = None,
    method: str | None = None,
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
    judge_model: str | None = None,
    label: str | int | None = None,
    confidence: float = 0.9,
    prompts: Any = None,
    describe: str | None = None,
    preset: str | os.PathLike[str] | None = None,
    rewrites: Any = None,
    examples: Any = None,
    writer: ModelName | None = None,
    writer_model: str | None = None,
    keep_rewrites: str | os.PathLike[str] | None = None,
    opposite: str | None = None,
    system: str | None = None,
    teacher: Control | str | os.PathLike[str] | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    encoding: str | None = None,
    revision: str | None = None,
    quantize: str | None = None,
) -> Control:
    """Train a control that steers `model` toward each label in `data`, or toward a voice.

    The model is left as it is.

    Args:
        data: A path or several, a Hub dataset's name, a `datasets.Dataset`, a DataFrame, or {"label": [texts]}.
        model: A Hub id, a folder or a loaded model. By default, the teacher's.
        method: By default "chrt", or "layers" for a voice or with `teacher`.
        tokenizer: Needed only where the model's own cannot be loaded by the model's name.
        corpus: Unlabelled text for a method that uses some: in any of those forms, or {"text": [texts]}.
        options: The method's own settings, which `tenor methods NAME` lists.
        device: Where to load a model that is given by name.
        dtype: "float32", "bfloat16" or "float16", for a model that is given by name.
        work_dir: A folder for finished stages, from which the same call resumes after a kill.
        judge: Labels the texts, as in `evaluate`. `data` is then unlabelled, or None for the model's own samples.
        judge_model: The model to ask for, where `judge` is the URL of an OpenAI-style API.
        label: The name of the voice. Or the judge's label to learn, where the default is all of them.
        confidence: Keep the texts that the judge is at least this sure of.
        prompts: What the model's own samples continue or answer: a list, or a file.
        describe: A system prompt that asks for the voice, in place of `data`.
        preset: A ready-made voice: a name from `tenor presets`, or the path of your own TOML file.
        rewrites: Drafts and their rewrites in the voice: a file, or the rows from `drafts` once they are filled in.
        examples: Texts in the voice, with no labels: transcripts, prompts with replies, or documents.
        writer: Rewrites drafts from `describe` or `examples`: a chat model's name, or the URL of an OpenAI-style API.
        writer_model: The model to ask for, where `writer` is a URL.
        keep_rewrites: A .csv, .tsv, .xlsx or .jsonl file for the rewrites that training makes.
        opposite: With `describe`, a system prompt for the manner to move away from.
        system: For a voice, the system prompt that the model will be served with.
        teacher: A control to learn from, in place of `data`, or its folder or Hub id.
        chat_template_kwargs: For the chat template. The control remembers them. By default, thinking is off.
        encoding: Of the text files among the data, corpus and prompts. By default, UTF-8.
        revision: A branch, tag or commit of a model that is given by its Hub id. The control remembers it.
        quantize: "nf4" loads a model that is given by name in 4 bits. The control runs on the whole model too.
    """
    judge = None if judge is None else judge_source(judge, judge_model)
    parameters = locals()
    arguments = Arguments(**{each.name: parameters[each.name] for each in fields(Arguments)})
    kept = None if keep_rewrites is None else drafts_path(keep_rewrites)
    reading, kind = Reading(encoding, device, dtype, confidence, kept), choose_source(arguments)
    method = method or kind.usual_method
    first_method = _check_pairing(arguments, kind, method)
    settings = find_method(method).options.parse(options, kind.usual_options(arguments)).with_files_read(encoding)
    settings.check_apply_to(kind.gives)
    if corpus is not None and not settings.reads_corpus:
        raise TenorError(f"{method} learns from labelled rows alone here, and would ignore the corpus. Leave it out.")
    seed, given = whole_number("seed", seed, 0), check_template_arguments(chat_template_kwargs, to_store=True)
    # Beside data, prompts can only be meant for the student.
    source = kind(replace(arguments, prompts=None) if first_method and data is not None else arguments, reading)

    parent = source.teacher
    usual = parent.record.metadata.base_model if parent else None
    dtype = fastest_dtype(dtype, device) if kind.gives == "rewrites" else dtype
    opened = open_model(model, tokenizer, device, dtype, revision, usual, quantize)
    run = Run.start(*opened, overridden(parent.chat_template_kwargs if parent else {}, given), seed, work_dir)
    if first_method:
        logger.info(f"Training a {first_method} control first, as the teacher.")
        shared = settings.model_dump(include=_TEACHERS_OPTIONS & settings.model_fields_set)
        taught = _fit(run, source, first_method, find_method(first_method).options.parse(shared))
        source = FromTeacher(Arguments(teacher=taught, prompts=prompts), reading)
    return _fit(run, source, method, settings)


def _check_pairing(arguments: Arguments, source: type[Source], method_name: str) -> str | None:
    """Refuse what does not go together. Returns the method that must first make a teacher, if one must."""
    method = find_method(method_name)
    first_method = method.teacher_for_texts if source.gives == "texts" else None
    if source.gives not in method.learns_from and not first_method:
        able = " or ".join(name for name in method_names() if source.gives in find_method(name).learns_from)
        raise TenorError(
            f"Only the method {able} learns from {flag(source.chosen_by)}. Leave --method {method_name} out."
        )
    check_all_are_used(arguments, source, FromTeacher.takes if first_method else ())
    return first_method


def _fit(run: Run, source: Source, method_name: str, options: Options) -> Control:
    method = find_method(method_name)
    if options.chat == "auto":
        chat = source.teacher.options["chat"] is True if source.teacher else run.chat_format.has_template
        options = options.model_copy(update={"chat": chat})
    given = source.training_set(run, method, options)
    base = record_model(run.model, run.chat_format.tokenizer).fingerprint
    check_same_everywhere(
        digest([method_name, base, given.data.texts, given.data.corpus, options.model_dump(), run.seed])
    )
    with seeded(run.seed), run.checkpoints() as checkpoints:
        trained = method.train(TrainingJob(run.model, run.chat_format, given.options, checkpoints, **vars(given.data)))
    return finish(run, method_name, given, trained, source.teacher)
