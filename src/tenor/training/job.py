"""`tenor.train`: from a user's data to a checked control."""

import os
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tenor.core.card import check_summary
from tenor.core.console import note
from tenor.core.control import Control
from tenor.core.errors import TenorError, listed, warn, whole_number
from tenor.core.files.examples import Example, LabelledData, read_corpus, read_examples
from tenor.core.manifest import Checks, Description
from tenor.core.method import TrainingJob
from tenor.core.model.encoding import Encoded, encode_example
from tenor.core.model.fingerprint import record_model
from tenor.core.model.head import Head
from tenor.core.model.loading import ModelName, base_model, context_length, load_model, load_tokenizer
from tenor.core.optimiser import seeded
from tenor.core.options import Options
from tenor.core.registry import find_method
from tenor.core.version import VERSION
from tenor.training.check import check_control
from tenor.training.selection import Selection, select_rows

_ENOUGH_ROWS = 100


def train(
    data: Any,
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
) -> Control:
    """Train a control that steers `model` toward each label in `data`. The model is left as it is.

    Args:
        data: A path or several, a Hub dataset's name, a `datasets.Dataset`, a DataFrame, or {"label": [texts]}.
        model: A Hub id, a folder or a loaded model.
        tokenizer: Needed only where the model's own cannot be loaded by the model's name.
        corpus: Unlabelled text, for a method that uses some.
        options: The method's own settings, which `tenor methods NAME` lists.
        device: Where to load a model that is given by name.
        dtype: "float32", "bfloat16" or "float16", for a model that is given by name.
    """
    recipe = find_method(method)
    settings = recipe.options.parse(options)
    seed = whole_number("seed", seed, 0)
    if corpus is not None and not recipe.takes_corpus:
        raise TenorError(f"{method} learns from labelled rows alone, and would ignore the corpus. Leave it out.")
    examples = read_examples(data, text_column, label_column, prompt_column)
    unlabelled = [] if corpus is None else list(read_corpus(corpus))
    model = load_model(model, device, dtype) if isinstance(model, str | os.PathLike) else base_model(model)
    encoder = _tokenizer_for(model, tokenizer)
    # Refuses a model whose logits cannot be reproduced, before the slow work.
    Head(model)
    if settings.chat == "auto":
        settings = settings.model_copy(update={"chat": bool(encoder.chat_template)})
    selection = _select(examples, model, encoder, settings, seed)
    early_warnings = _warn_of_little_data(examples)
    with seeded(seed):
        trained = recipe.train(TrainingJob(model, encoder, selection.train, unlabelled, settings))
    description = Description(
        tenor_version=VERSION,
        method=method,
        labels=examples.counts,
        base_model=record_model(model, encoder),
        options=trained.options.model_dump(),
        seed=seed,
        data=selection.summary,
        checks=Checks(accuracy=None, chance=0, divergence=None, passed=False, warnings=[]),
    )
    checks = check_control(Control(description, trained.weights), model, selection.held_out)
    note(check_summary(checks))
    for message in checks.warnings:
        warn(message)
    checks.warnings[:0] = early_warnings
    return Control(description.model_copy(update={"checks": checks}), trained.weights)


def _tokenizer_for(model: PreTrainedModel, given: Any) -> PreTrainedTokenizerBase:
    if isinstance(given, PreTrainedTokenizerBase):
        return given
    if not (name := given or model.name_or_path):
        raise TenorError("This model was not loaded by name, so its tokenizer cannot be found. Pass tokenizer=.")
    return load_tokenizer(name)


def _select(
    examples: LabelledData, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, options: Options, seed: int
) -> Selection:
    context = context_length(model)
    max_length = min(options.max_length, context - 1) if context else options.max_length
    embedded = model.get_input_embeddings().weight.shape[0]

    def encode(example: Example) -> Encoded:
        encoded = encode_example(tokenizer, example.text, example.prompt, bool(options.chat), max_length)
        if max(encoded.context + encoded.text) >= embedded:
            raise TenorError("The tokenizer makes tokens that the model lacks. Use the model's own tokenizer.")
        if context and len(encoded) > context:
            return Encoded(encoded.context[len(encoded) - context :], encoded.text, was_cut=True)
        return encoded

    selection = select_rows(examples, encode, options.token_budget, seed)
    summary = selection.summary
    turns = " as the assistant's turns" if options.chat else ""
    note(
        f"Training on {summary.rows_trained:,} rows{turns} ({summary.tokens_trained:,} tokens), "
        f"and holding out {summary.rows_held_out:,}."
    )
    if unused := sum(examples.counts.values()) - summary.rows_trained - summary.rows_held_out:
        note(f"Left out {unused:,} rows that are past token_budget={options.token_budget} or repeat a held-out text.")
    if summary.texts_cut:
        note(f"Cut {summary.texts_cut:,} of the training texts to {max_length} tokens (option max_length).")
    return selection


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
