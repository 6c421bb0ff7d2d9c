"""`tenor.train`: choosing what a control learns from, and refusing arguments that do not go together."""

import os
from collections.abc import Mapping
from functools import cache, partial
from numbers import Real
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tenor.control.control import Control, load
from tenor.control.registry import find_method
from tenor.data.examples import read_prompts
from tenor.data.samples import Prompt
from tenor.judges.loading import JudgeSource
from tenor.methods.layers.options import LayersOptions
from tenor.models.chat import check_template_arguments, overridden
from tenor.models.loading import ModelName
from tenor.runtime.errors import TenorError, whole_number
from tenor.runtime.logging import logger
from tenor.training.distil import Described, train_student
from tenor.training.from_data import DataSource, train_on_data
from tenor.training.setup import open_for_training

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
    label: str | int | None = None,
    confidence: float = 0.9,
    prompts: Any = None,
    describe: str | None = None,
    teacher: Control | str | os.PathLike[str] | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    encoding: str | None = None,
    revision: str | None = None,
) -> Control:
    """Train a control that steers `model` toward each label in `data`, or toward a described voice.

    The model is left as it is.

    Args:
        data: A path or several, a Hub dataset's name, a `datasets.Dataset`, a DataFrame, or {"label": [texts]}.
        model: A Hub id, a folder or a loaded model. By default, the teacher's.
        method: By default "chrt", or "layers" with `describe` or `teacher`.
        tokenizer: Needed only where the model's own cannot be loaded by the model's name.
        corpus: Unlabelled text for a method that uses some: in any of those forms, or {"text": [texts]}.
        options: The method's own settings, which `tenor methods NAME` lists.
        device: Where to load a model that is given by name.
        dtype: "float32", "bfloat16" or "float16", for a model that is given by name.
        work_dir: A folder for finished stages, from which the same call carries on after a kill.
        judge: Labels the texts, as in `evaluate`. `data` is then unlabelled, or None for the model's own samples.
        label: The name of the described voice. Or the judge's label to learn, where the default is all of them.
        confidence: Keep the texts that the judge is at least this sure of.
        prompts: What the model's own samples continue or answer: a list, or a file.
        describe: A system prompt to learn, in place of `data`.
        teacher: A control to learn from, in place of `data`, or its folder or Hub id.
        chat_template_kwargs: For the chat template. The control remembers them. By default, thinking is off.
        encoding: Of the text files among the data, corpus and prompts. By default, UTF-8.
        revision: A branch, tag or commit of a model that is given by its Hub id. The control remembers it.
    """
    is_taught = describe is not None or teacher is not None
    method = method or ("layers" if is_taught else "chrt")
    source = DataSource(data, text_column, label_column, prompt_column, corpus, judge, label, confidence, encoding)
    learn_from = _teacher(describe, teacher, source, method) if is_taught else None
    settings = find_method(method).options.parse(options)
    seed = whole_number("seed", seed, 0)
    if learn_from is None:
        _check_source(source, has_prompts=prompts is not None and method != "layers")
    if isinstance(settings, LayersOptions):
        _check_options_apply(settings, learn_from)
    arguments = check_template_arguments(chat_template_kwargs)
    if isinstance(learn_from, Control):
        arguments = overridden(learn_from.chat_template_kwargs, arguments)
        if model is None:
            model, revision = learn_from.base_model, revision or learn_from._description.base_model.revision
    if model is None:
        raise TenorError("Name the model to steer, with --model.")
    prompt_list = _prompts(prompts, encoding)
    # Called late, so that a fault in the user's files is reported without waiting for the model.
    opened = cache(partial(open_for_training, model, tokenizer, device, dtype, revision, arguments, work_dir))
    if not isinstance(settings, LayersOptions):
        return train_on_data(source, prompt_list, method, settings, opened, (device, dtype), seed, work_dir)

    if learn_from is None:
        logger.info("Training a chrt control first, as the teacher.")
        shared = settings.model_dump(include=_TEACHERS_OPTIONS & settings.model_fields_set)
        chrt = find_method("chrt").options.parse(shared)
        learn_from = train_on_data(source, prompt_list, "chrt", chrt, opened, (device, dtype), seed, work_dir)
    return train_student(learn_from, *opened(), prompt_list, settings, seed, work_dir)


def _teacher(describe: Any, teacher: Any, source: DataSource, method: str) -> Described | Control:
    flag = "--teacher" if describe is None else "--describe"
    unused = {
        "--teacher": teacher if describe is not None else None,
        "labelled data": source.data,
        "--judge": source.judge,
        "--corpus": source.corpus,
        "a column": source.text_column or source.label_column or source.prompt_column,
        "--label": source.label if describe is None else None,
    }
    if given := [name for name, value in unused.items() if value is not None]:
        raise TenorError(f"With {flag}, {given[0]} has no use. Give only one of them.")
    if method != "layers":
        raise TenorError(f"Only the method layers learns from {flag}. Leave --method {method} out.")
    if describe is not None:
        return Described.checked(describe, source.label)
    if not isinstance(teacher, Control | str | os.PathLike):
        raise TenorError(f"teacher must be a control, or its folder or Hub id, not {type(teacher).__name__}.")
    return teacher if isinstance(teacher, Control) else load(teacher)


def _check_options_apply(options: LayersOptions, learn_from: Described | Control | None) -> None:
    given = options.model_fields_set
    if not isinstance(learn_from, Described) and (idle := sorted({"writer", "guidance"} & given)):
        raise TenorError(f"Option {idle[0]} is for training with --describe. Leave it out.")
    if learn_from is not None and (idle := sorted({"token_budget", "max_length"} & given)):
        raise TenorError(f"Option {idle[0]} is for labelled data. Here, set round_tokens or reply_tokens instead.")


def _check_source(source: DataSource, has_prompts: bool) -> None:
    if source.judge is None and source.data is None:
        raise TenorError(
            "Give labelled data, a system prompt with --describe, or a classifier with --judge to label the model's "
            "own samples."
        )
    if source.judge is None and (source.label is not None or has_prompts):
        flag = "--prompts" if source.label is None else "--label"
        raise TenorError(f"{flag} is for training with --judge or --describe. Give one of those, or leave it out.")
    if source.judge is not None and (column := source.label_column or source.prompt_column):
        raise TenorError(f"With --judge, only the texts are read, so the column {column!r} has no use. Leave it out.")
    if source.data is not None and has_prompts:
        raise TenorError(
            "--prompts is for the model's own samples, which are used only without data. Give one of them."
        )
    if not isinstance(source.confidence, Real) or not 0.5 <= float(source.confidence) < 1:
        raise TenorError(f"confidence must be at least 0.5 and below 1, not {source.confidence!r}.")


def _prompts(prompts: Any, encoding: str | None) -> list[Prompt] | None:
    if prompts is None:
        return None
    return read_prompts(
        [{"prompt": each} for each in prompts] if isinstance(prompts, list | tuple) else prompts, encoding
    )
