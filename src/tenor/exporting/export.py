"""`tenor.export`: a steer as a checkpoint or an adapter that runs without Tenor."""

import os
from pathlib import Path

from safetensors import SafetensorError
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tenor.control.binding import bind_steer, check_controls, check_steer
from tenor.control.steer import Steer
from tenor.exporting.checkpoint import write_checkpoint
from tenor.exporting.formats import check_format
from tenor.exporting.gguf_adapter import write_gguf
from tenor.exporting.peft_adapter import write_peft
from tenor.exporting.weights import check_exportable
from tenor.models.loading import base_model, check_tokenizer
from tenor.runtime.atomic_files import check_folder_target, new_folder, work_folder
from tenor.runtime.errors import TenorError, first_line, warn

_WRITERS = {"checkpoint": write_checkpoint, "peft": write_peft, "gguf": write_gguf}


def export(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    steer: Steer,
    folder: str | os.PathLike[str],
    format: str = "checkpoint",
) -> None:
    """Write `steer` in a form that runs without Tenor, with a card that has the commands for each engine.

    Args:
        steer: Any mix of steers from controls of the method "layers". A checkpoint takes "linear" ones too.
        folder: A new or empty folder.
        format: "checkpoint" is the whole model with the steer folded in, in the dtype that `model` is in. "peft" is a
            LoRA adapter for vLLM or PEFT, and "gguf" is one for llama.cpp or Ollama.
    """
    model, steer, target = base_model(model), check_steer(steer), Path(folder).expanduser()
    check_format(format)
    check_folder_target(target, "export", replaceable=False)
    check_controls([steer], model, check_tokenizer(tokenizer))
    check_exportable(steer, format)
    if getattr(model, "peft_config", None):
        raise TenorError("This model has an adapter. Merge it first, with merge_and_unload().")
    if bind_steer(steer, model).guard:
        warn("An export cannot hold this steer's guard. Measure it without one first: tenor sweep --guard off.")
    # The work folder is for its lock, under which what a killed export left is cleared away.
    with work_folder(target), new_folder(target) as staged:
        try:
            card = _WRITERS[format](model, tokenizer, steer, staged)
        # `tokenizers` reports a failed write as a bare Exception.
        except Exception as error:
            if type(error) not in (SafetensorError, Exception):
                raise
            raise TenorError(f"Could not write {target} ({first_line(error)}). Is the disk full?") from error
        (staged / "README.md").write_text(card, encoding="utf-8")
