"""What a training job needs around its method: the model, the encoding of texts, and a checkpoint store."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tenor.control.options import Options
from tenor.control.template_arguments import check_storable
from tenor.data.examples import Example
from tenor.models.chat import TemplateArguments, overridden, with_fixed_date, with_template_arguments, without_thinking
from tenor.models.encoding import Encoded, encode_example
from tenor.models.fingerprint import model_checksum
from tenor.models.head import Head
from tenor.models.loading import base_model, context_length, load_model, load_tokenizer, model_revision
from tenor.runtime.checkpoints import CheckpointStore
from tenor.runtime.errors import TenorError
from tenor.runtime.version import VERSION


def open_model(
    model: Any, tokenizer: Any, device: str, dtype: str, revision: str | None = None
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """The model and its tokenizer, each given loaded or by name."""
    model = load_model(model, device, dtype, revision) if isinstance(model, str | os.PathLike) else base_model(model)
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        if not (name := tokenizer or model.name_or_path):
            raise TenorError("This model was not loaded by name, so its tokenizer cannot be found. Pass tokenizer=.")
        tokenizer = load_tokenizer(name, None if tokenizer else revision or model_revision(model))
    # Refuses a model whose logits cannot be reproduced, before the slow work.
    Head(model)
    return model, tokenizer


def open_for_training(
    model: Any,
    tokenizer: Any,
    device: str,
    dtype: str,
    revision: str | None,
    template_arguments: TemplateArguments,
    work_dir: str | os.PathLike[str] | None,
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """As `open_model`, with a tokenizer that renders every chat of the job alike."""
    model, tokenizer = open_model(model, tokenizer, device, dtype, revision)
    check_storable(template_arguments, tokenizer)
    if not tokenizer.chat_template:
        if template_arguments:
            raise TenorError("This model has no chat template to take arguments. Leave --template-argument out.")
        return model, tokenizer
    dated = with_fixed_date(tokenizer, Path(work_dir).expanduser() if work_dir else None)
    return model, with_template_arguments(dated, overridden(without_thinking(dated), template_arguments))


def longest_text(model: PreTrainedModel, options: Options) -> int:
    context = context_length(model)
    return min(options.max_length, context - 1) if context else options.max_length


def encoder(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, options: Options
) -> Callable[[Example], Encoded]:
    context, max_length = context_length(model), longest_text(model, options)
    embedded = model.get_input_embeddings().weight.shape[0]

    def encode(example: Example) -> Encoded:
        encoded = encode_example(tokenizer, example.text, example.prompt, bool(options.chat), max_length)
        if max(encoded.context + encoded.text) >= embedded:
            raise TenorError("The tokenizer makes tokens that the model lacks. Use the model's own tokenizer.")
        if context and len(encoded) > context:
            return Encoded(encoded.context[len(encoded) - context :], encoded.text, was_cut=True)
        return encoded

    return encode


@contextmanager
def checkpoints_in(
    folder: str | os.PathLike[str] | None, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, seed: int
) -> Iterator[CheckpointStore]:
    """With no `folder`, a temporary one. Files that are mapped into memory stay readable after it is deleted."""
    identity = (VERSION, model_checksum(model, tokenizer), seed) if folder else None
    with TemporaryDirectory(prefix="tenor-", ignore_cleanup_errors=True) as scratch:
        yield CheckpointStore(Path(folder or scratch).expanduser(), identity)
