"""A causal language model up to its output head."""

import inspect
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from tenor.models.twin import inference_twin
from tenor.runtime.errors import TenorError


class Backbone:
    """Runs a model as far as the vector that enters its head. One thread at a time.

    The vector is taken at the head itself, since some models scale it after their last layer.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = inference_twin(model)
        # A closure and not a method: a cycle through `self` would keep a finished batch's memory alive.
        self._entered = entered = list[Tensor]()

        def record(hidden: Tensor) -> Tensor:
            entered.append(hidden)
            return hidden.new_zeros(*hidden.shape[:-1], 1)

        self.model.get_output_embeddings().forward = record
        # Tenor leaves out the mask only where nothing is padded, but a model may write its padding token as text.
        self.model.base_model.warn_if_padding_and_no_attention_mask = lambda *_: None

    def __call__(self, **inputs: Any) -> tuple[Tensor, Any]:
        """The head's input [rows, positions, hidden_size], and the model's output without its logits."""
        output = self.model(**inputs, return_dict=True)
        if not self._entered:
            raise unsupported_model(self.model, "it does not call its output head as a module")
        # Under a `device_map` the head may be apart from the last layer, as a tied one is. Its own hook was replaced.
        hidden, head = self._entered.pop(), self.model.get_output_embeddings().weight
        return hidden if head.is_meta else hidden.to(head.device), output


def forward_arguments(model: PreTrainedModel) -> set[str]:
    return set(inspect.signature(type(model).forward).parameters)


def unsupported_model(model: PreTrainedModel, reason: str) -> TenorError:
    return TenorError(f"Tenor cannot steer {type(model).__name__}: {reason}. Use another model.")
