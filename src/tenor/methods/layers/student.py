"""The LoRAs that learn from a teacher, on a twin of the model whose own weights take no gradient."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tenor.interventions.protocols import LayerIntervention, Strengths
from tenor.interventions.shifts import LayerHooks
from tenor.methods.common.reading import batches_to_read, read_texts
from tenor.models.backbone import Backbone
from tenor.models.encoding import Encoded
from tenor.models.head import Head
from tenor.models.layers import output_projections
from tenor.models.twin import frozen_twin

# The gates are fitted to this many replies and as many answers: at each one's first token, and this share of the rest.
_MEASURED_TEXTS, _SAMPLED_SHARE = 48, 0.3
_OPENING_TOKENS = 4
_RIDGE = 0.3
# A's other rows start at random, and smaller than an open gate.
_RANDOM_SIZE = 0.5
# A's steps add up over all of a layer's inputs, so each is made smaller than B's.
_DOWN_RATE = 0.25


@torch.no_grad()
def initial_state(
    model: PreTrainedModel,
    replies: Sequence[Encoded],
    answers: Sequence[Encoded] | None,
    labels: int,
    rank: int,
) -> dict[str, Tensor]:
    """Each layer's trained `down` and `up`, and the fixed units that make one learning rate suit all of them.

    The shift starts at 0. A's first rows start as gates, so that what is learned first is a few steering vectors that
    act in `replies`, and leave prompts and plain `answers` alone. A short training could not find those gates itself.
    Without a chat, `answers` is None: nothing then marks where a prompt ends, so the one gate is always open.
    """
    inputs, outputs, places = _measure_layers(model, replies, answers or [])
    if answers is None:
        gates = torch.ones(len(places), 1)
    else:
        early = (places > 0) & (places <= _OPENING_TOKENS)
        gates = torch.stack([places >= 0, places == 0, early], 1)[:, :rank].float()
    state = {}
    for name in list(inputs):
        seen, (width, output_size) = inputs.pop(name), outputs[name]
        # A few inputs are enormous at a text's first token. Each is measured in its own units, so these count little.
        sizes = seen.square().mean(0).sqrt()
        input_unit = 1 / ((sizes + sizes.median()).clamp(min=1e-6) * seen.shape[1] ** 0.5)
        down = _RANDOM_SIZE * torch.randn(labels, rank, seen.shape[1])
        down[:, : gates.shape[1]] = _ridge_read_out(seen * input_unit, gates).T
        state[f"{name}.down"] = down / _DOWN_RATE
        state[f"{name}.up"] = torch.zeros(labels, width, rank)
        state[f"{name}.input_unit"] = _DOWN_RATE * input_unit
        state[f"{name}.output_unit"] = output_size
    return state


def _measure_layers(
    model: PreTrainedModel, replies: Sequence[Encoded], answers: Sequence[Encoded]
) -> tuple[dict[str, Tensor], dict[str, tuple[int, Tensor]], Tensor]:
    """Run the texts, and sample their positions.

    Returns:
        Each layer's inputs [positions, in_features], each layer's number of outputs and their typical size, and for
        each position how many tokens of a reply came before it, or a negative number outside one.
    """
    backbone, names = Backbone(model), output_projections(model)
    latest: dict[str, tuple[Tensor, Tensor]] = {}

    def record(name: str, module: nn.Module, given: tuple[Tensor, ...], output: Tensor) -> None:
        latest[name] = given[0], output

    for name in names:
        backbone.model.get_submodule(name).register_forward_hook(partial(record, name))
    inputs: dict[str, list[Tensor]] = {name: [] for name in names}
    sizes: dict[str, list[Tensor]] = {name: [] for name in names}
    all_places: list[Tensor] = []
    replies, answers = replies[:_MEASURED_TEXTS], answers[:_MEASURED_TEXTS]
    # A batch's shared opening is read apart, so one text goes alone for its every position to be seen.
    batches = [(batch, True) for batch in (replies[:1], *batches_to_read(replies[1:]))]
    for batch, is_reply in batches + [(batch, False) for batch in batches_to_read(answers)]:
        read_texts(backbone, batch)
        read = latest[names[0]][0].shape[:-1].numel() // len(batch)
        positions = torch.arange(max(map(len, batch)) - 1)[-read:]
        places = positions + 1 - torch.tensor([[len(text.context)] for text in batch])
        is_kept = (places == 0) | (torch.rand(places.shape) < _SAMPLED_SHARE) | (not all_places)
        is_kept &= places < torch.tensor([[len(text.text)] for text in batch])
        all_places.append(places[is_kept] if is_reply else torch.full_like(places[is_kept], -1))
        for name, (given, output) in latest.items():
            inputs[name].append(given.flatten(0, -2).cpu()[is_kept.flatten()].float())
            sizes[name].append(output.flatten(0, -2).cpu()[is_kept.flatten()].float().square().mean(1).sqrt())
    outputs = {name: (latest[name][1].shape[-1], torch.cat(sizes[name]).median()) for name in names}
    return {name: torch.cat(inputs.pop(name)) for name in names}, outputs, torch.cat(all_places)


def _ridge_read_out(inputs: Tensor, wanted: Tensor) -> Tensor:
    """Ridge regression in its dual form, since there are fewer positions than inputs."""
    gram = (inputs @ inputs.T).double()
    penalty = (_RIDGE * gram.diagonal().median()).clamp(min=1e-9) * torch.eye(len(gram))
    return inputs.T @ torch.linalg.solve(gram + penalty, wanted.double()).float()


def lora_factors(state: Mapping[str, Tensor]) -> dict[str, tuple[Tensor, Tensor]]:
    """Each layer's A [labels, rank, in_features] and B [labels, out_features, rank]."""
    names = [key.removesuffix(".down") for key in state if key.endswith(".down")]
    return {
        name: (state[f"{name}.down"] * state[f"{name}.input_unit"], state[f"{name}.up"] * state[f"{name}.output_unit"])
        for name in sorted(names)
    }


class Student:
    def __init__(self, model: PreTrainedModel, state: Mapping[str, Tensor]) -> None:
        frozen = frozen_twin(model)
        self._backbone, self._head = Backbone(frozen), Head(frozen)
        # In order of their names, since a checkpoint does not keep the order, and sums depend on it.
        self._state = {key: state[key].to(model.device, copy=True) for key in sorted(state)}
        learned = {key: nn.Parameter(value) for key, value in self._state.items() if key.endswith((".down", ".up"))}
        self._state |= learned
        self.weights = list(learned.values())
        self._strengths: Strengths = {}
        self._hooks = LayerHooks(self._backbone.model, lambda: self._strengths)

    def log_probs(self, texts: Sequence[Encoded], label: int, strength: float) -> Tensor:
        """[tokens, vocabulary] before each token of each text in turn."""
        intervention = LayerIntervention(lora_factors(self._state))
        self._hooks.attach(intervention)
        self._strengths = {intervention: strength * torch.eye(len(self.weights[0]))[None, label]}
        return self._head(read_texts(self._backbone, texts)[0]).log_softmax(1)

    def state(self) -> dict[str, Tensor]:
        return {key: value.detach().cpu() for key, value in self._state.items()}
