"""`tenor.export`: a steer as a checkpoint or an adapter that runs without Tenor."""

import os
from collections.abc import Callable
from functools import partial

from transformers import CONFIG_NAME, PreTrainedModel, PreTrainedTokenizerBase

from tenor.control.binding import check_controls, check_steer
from tenor.control.notices import warn_of_checks
from tenor.control.steer import Steer
from tenor.exporting.checkpoint import write_checkpoint
from tenor.exporting.formats import check_format
from tenor.exporting.gguf_adapter import ADAPTER_FILE, write_gguf
from tenor.exporting.gguf_base import BaseGguf
from tenor.exporting.gguf_merge import MERGED_FILE, write_merged
from tenor.exporting.mlx_adapter import MLX_WEIGHTS, write_mlx
from tenor.exporting.peft_adapter import ADAPTER_CONFIG, write_peft
from tenor.exporting.weights import check_exportable
from tenor.models.loading import base_model, check_tokenizer
from tenor.runtime.atomic_files import check_folder_target, replacing_folder, user_path, work_folder
from tenor.runtime.errors import TenorError
from tenor.runtime.hub import local_file

# Each format's writer, and the file that engines open first.
_WRITERS: dict[str, tuple[Callable[..., str], str]] = {
    "checkpoint": (write_checkpoint, CONFIG_NAME),
    "peft": (write_peft, ADAPTER_CONFIG),
    "gguf": (write_gguf, ADAPTER_FILE),
    "mlx": (write_mlx, MLX_WEIGHTS),
}


def export(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    steer: Steer,
    folder: str | os.PathLike[str],
    format: str = "checkpoint",
    base_gguf: str | os.PathLike[str] | None = None,
) -> None:
    """Write `steer` in a form that runs without Tenor, with a card that has the commands for each engine.

    Args:
        steer: Any mix of steers from controls of the method "layers". A checkpoint takes "linear" ones too.
        folder: A new or empty folder.
        format: "checkpoint" is the whole model with the steer folded in, in the dtype that `model` is in. "peft" is a
            LoRA adapter for vLLM or PEFT, "gguf" is one for llama.cpp, and "mlx" is one for mlx-lm.
        base_gguf: With "gguf", the model's own GGUF file, or "hf://OWNER/NAME/FILE" for one on the Hub. The export is
            then a copy of it with the steer merged in, which Ollama runs too. `model`'s weights are not read, so it may
            be on the meta device.
    """
    model, steer, target = base_model(model), check_steer(steer), user_path(folder)
    check_format(format, base_gguf)
    check_folder_target(target, "export")
    check_controls([steer], model, check_tokenizer(tokenizer))
    check_exportable(steer, format)
    warn_of_checks([steer])
    if getattr(model, "peft_config", None):
        raise TenorError("This model has an adapter. Merge it first, with merge_and_unload().")
    write, marker = _WRITERS[format]
    if base_gguf is not None:
        base = BaseGguf(local_file(base_gguf), model.config.get_text_config(), steer)
        write, marker = partial(write_merged, base), MERGED_FILE
    # The work folder is for its lock, which refuses a second export to the same place.
    with work_folder(target), replacing_folder(target, "export", marker) as staged:
        (staged / "README.md").write_text(write(model, tokenizer, steer, staged), encoding="utf-8")
