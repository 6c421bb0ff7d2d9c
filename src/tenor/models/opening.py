"""The model and the tokenizer of a job, which a caller gives loaded or by name."""

import os
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tenor.models.head import Head
from tenor.models.loading import base_model, load_model, load_tokenizer, model_revision
from tenor.models.records import BaseModelRecord
from tenor.runtime.errors import TenorError
from tenor.runtime.logging import logger


def open_model(
    model: Any,
    tokenizer: Any,
    device: str,
    dtype: str,
    revision: str | None,
    usual: BaseModelRecord | None = None,
    quantize: str | None = None,
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """With no `model`, the `usual` one, which a control names."""
    if model is None:
        if not (usual and usual.name):
            raise TenorError("Name the model to steer, with --model, or model= in Python.")
        model = usual.name
    if usual and model == usual.name:
        revision = revision or usual.revision
    if isinstance(model, str | os.PathLike):
        logger.info(f"Loading {model}.")
        model = load_model(model, device, dtype, revision, quantize)
    elif quantize:
        raise TenorError("quantize is for a model that is given by name. Load yours with a quantization_config.")
    model = base_model(model)
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        if not (name := tokenizer or model.name_or_path):
            raise TenorError("This model was not loaded by name, so its tokenizer cannot be found. Pass tokenizer=.")
        tokenizer = load_tokenizer(name, None if tokenizer else revision or model_revision(model))
    # Refuses a model whose logits cannot be reproduced, before the slow work.
    Head(model)
    return model, tokenizer
