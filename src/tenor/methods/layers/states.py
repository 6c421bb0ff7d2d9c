"""Recording what each of a model's layers puts out, and running the layers again one at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tenor.methods.common.reading import cheapest_batches, read_texts
from tenor.models.backbone import Backbone
from tenor.models.encoding import Encoded
from tenor.models.layers import layer_stack, output_projections
from tenor.runtime.progress import progress


@dataclass(frozen=True)
class LayerCall:
    """One layer's part in a pass, without the hidden state that it was given."""

    layer: nn.Module
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    # The name of the module in it that a LoRA shifts, if it has one.
    projection: str | None


@dataclass(frozen=True)
class LayerResult:
    output: Tensor
    # The projection's input and output, and the state that a LoRA is fitted to. Each is [tokens, features].
    features: Tensor
    projected: Tensor
    state: Tensor


@dataclass(frozen=True)
class Reading:
    """What a model holds before each token of a text."""

    # For each layer [tokens, features], on the host.
    states: list[Tensor]
    head_input: Tensor


class LayerRecorder:
    """A twin of a model that keeps each layer's state in the latest pass.

    The state is the layer's output. Where that has another shape than the projection's, as in Mamba and in models
    with several residual streams, a shift of one does not map to the other, and the state is the projection's output.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self._backbone = Backbone(model)
        twin, names = self._backbone.model, output_projections(model)
        self.calls: list[LayerCall] = []
        self.states: list[Tensor] = []
        self.first_input = torch.zeros(0)
        self._features = self._projected = torch.zeros(0)
        self._shift: Any = None
        twin.register_forward_pre_hook(self._start_pass)
        for layer in layer_stack(twin) or ():
            inside = set(layer.modules())
            name = next((name for name in names if twin.get_submodule(name) in inside), None)
            layer.register_forward_hook(partial(self._after_layer, name), with_kwargs=True)
        for name in dict.fromkeys(names):
            twin.get_submodule(name).register_forward_hook(self._after_projection)

    @torch.no_grad()
    def read(self, tokens: Tensor) -> Tensor:
        """Run `tokens` [rows, positions], padded on the right, so that `calls` can be run again. The head's input."""
        tokens = tokens.to(self._backbone.model.device)
        return self._backbone(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False)[0]

    @torch.no_grad()
    def before_each_token(self, texts: Sequence[Encoded]) -> list[Reading]:
        found: dict[int, Reading] = {}
        with progress("Reading", len(texts)) as advance:
            for places in cheapest_batches(texts):
                found.update(zip(places, self._read_batch([texts[place] for place in places]), strict=True))
                advance(len(places))
        return [found[place] for place in range(len(texts))]

    def _read_batch(self, texts: Sequence[Encoded]) -> Iterator[Reading]:
        hidden, _ = read_texts(self._backbone, texts)
        head_inputs = hidden.split([len(text.text) for text in texts])
        by_row = [state.unflatten(0, (len(texts), -1)) for state in self.states]
        # An opening that the texts share was read in a pass of its own.
        skipped = max(map(len, texts)) - 1 - by_row[0].shape[1]
        for row, text in enumerate(texts):
            span = slice(len(text.context) - 1 - skipped, len(text) - 1 - skipped)
            yield Reading([state[row, span].to("cpu", copy=True) for state in by_row], head_inputs[row])

    @torch.no_grad()
    def run(self, call: LayerCall, hidden: Tensor, shift: Any = None) -> LayerResult:
        """Run one layer on `hidden`. `shift` maps the projection's input to what is added to its output."""
        self._shift = shift
        output = _first(call.layer.forward(hidden, *call.arguments, **call.keywords))
        self._shift = None
        return LayerResult(output, self._features, self._projected, self._state_of(output))

    def _start_pass(self, *_: object) -> None:
        self.calls, self.states = [], []

    def _after_projection(self, module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        self._features = inputs[0].flatten(0, -2)
        if self._shift:
            output = (output + self._shift(self._features).view(output.shape)).to(output.dtype)
        self._projected = output.flatten(0, -2)
        return output

    def _after_layer(
        self, projection: str | None, layer: nn.Module, arguments: tuple[Any, ...], keywords: Any, output: Any
    ) -> None:
        keywords = dict(keywords)
        hidden = arguments[0] if arguments else keywords.pop("hidden_states")
        if not self.calls:
            self.first_input = hidden
        self.calls.append(LayerCall(layer, arguments[1:], keywords, projection))
        self.states.append(self._state_of(_first(output)) if projection else _first(output).flatten(0, -2)[:, :1])

    def _state_of(self, output: Tensor) -> Tensor:
        flat = output.flatten(0, -2)
        return flat if flat.shape == self._projected.shape else self._projected


def _first(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]
