"""`tenor.export`: linear steers folded into the output head of an ordinary checkpoint."""

import os
from copy import deepcopy
from importlib.resources import files
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tenor.control.binding import bind_steer, check_controls, check_steer, generation_config_for
from tenor.control.card import render_card
from tenor.control.steer import Steer
from tenor.interventions.protocols import HeadIntervention
from tenor.models.head import head_shape
from tenor.models.loading import base_model, check_tokenizer, model_name
from tenor.models.twin import frozen_twin
from tenor.runtime.atomic_files import check_folder_target, new_folder
from tenor.runtime.errors import TenorError, first_line, warn
from tenor.runtime.version import VERSION

_ROWS_AT_A_TIME = 4096


def export(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, steer: Steer, folder: str | os.PathLike[str]
) -> None:
    """Write `model` with `steer` folded into its output head, as a checkpoint that runs without Tenor.

    Args:
        steer: Any mix of steers from controls of the method "linear".
        folder: A new or empty folder. The weights keep the dtype that `model` is in.
    """
    model, steer, target = base_model(model), check_steer(steer), Path(folder).expanduser()
    check_folder_target(target, "checkpoint", replaceable=False)
    check_controls([steer], model, check_tokenizer(tokenizer))
    steered = _with_folded_head(model, _mixed_matrix(model, steer))
    bound = bind_steer(steer, model)
    steered.generation_config = generation_config_for(bound, model)
    if bound.guard:
        warn("A checkpoint cannot hold this steer's guard. Measure it without one first: tenor sweep --guard off.")
    with new_folder(target) as staged:
        try:
            steered.save_pretrained(staged)
        except SafetensorError as error:
            raise TenorError(f"Could not write {target} ({first_line(error)}). Is the disk full?") from error
        tokenizer.save_pretrained(staged)
        (staged / "README.md").write_text(_card(model_name(model), steer), encoding="utf-8")


def _card(model: str | None, steer: Steer) -> str:
    template = files("tenor.exporting").joinpath("card.md.jinja").read_text("utf-8")
    name = Path(model).name if model else "A model"
    return render_card(template, "transformers", model, name=name, version=VERSION, strengths=steer._named_strengths())


def folded(weight: Tensor, matrix: Tensor) -> Tensor:
    """W′ = W + W·Mᵀ [vocabulary, hidden_size], so that W′h is W applied to h + hM."""
    matrix = matrix.to(weight.device)
    return torch.cat([(rows + rows.float() @ matrix.T).to(weight.dtype) for rows in weight.split(_ROWS_AT_A_TIME)])


def _mixed_matrix(model: PreTrainedModel, steer: Steer) -> Tensor:
    if not steer._terms:
        raise TenorError("There is no steer to fold in. Point a linear control at a label, with a strength above 0.")
    hidden_size = head_shape(model)[1]
    mixed = torch.zeros(hidden_size, hidden_size)
    for control, strengths in steer._label_strengths().items():
        for label, strength in enumerate(strengths):
            intervention = control._intervention(model)
            if (matrix := intervention.matrix(label) if isinstance(intervention, HeadIntervention) else None) is None:
                raise TenorError(
                    f"{control._name} is a {control.method} control, which cannot be folded into the model's weights. "
                    "Train one from labelled data with --method linear, and export that."
                )
            mixed += strength * control._generation.level(control.labels[label], constant=True) * matrix.cpu()
    return mixed


@torch.no_grad()
def _with_folded_head(model: PreTrainedModel, matrix: Tensor) -> PreTrainedModel:
    """A twin whose head is untied, since a tied one is the input embedding too."""
    if getattr(model, "peft_config", None):
        raise TenorError("This model has an adapter. Merge it first, with merge_and_unload().")
    weight = model.get_output_embeddings().weight
    is_quantised = type(weight) is not nn.Parameter or not weight.is_floating_point()
    if is_quantised or any(parameter.is_meta for parameter in model.parameters()):
        raise TenorError(
            "A quantised head or an offloaded model cannot be exported. Load it whole, and quantise after."
        )
    steered = frozen_twin(model)
    steered.get_output_embeddings().weight = nn.Parameter(folded(weight, matrix), requires_grad=False)
    steered.config, steered.all_tied_weights_keys = deepcopy(model.config), {}
    steered.config.tie_word_embeddings = steered.config.get_text_config().tie_word_embeddings = False
    return steered
