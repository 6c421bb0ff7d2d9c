"""Making a row's result depend on its own positions, in models that count them from the start of the padded batch."""

from typing import Any

from torch import Tensor, nn


class RowPositions:
    """Rewires a twin of Llama 4, which scales the queries of its layers without RoPE by their place in the batch.

    Set `ids` to the position ids [rows, positions] before each pass. Any other model is left as it is.
    """

    def __init__(self, twin: nn.Module) -> None:
        self.ids: Tensor | None = None
        attentions: list[Any] = [each for each in twin.modules() if getattr(each, "attn_temperature_tuning", False)]
        for attention in attentions:
            if not attention.use_rope:
                attention.attn_temperature_tuning = False
                self._floor, self._rate = attention.floor_scale, attention.attn_scale
                attention.q_proj.register_forward_hook(self._scale_queries)

    def _scale_queries(self, module: nn.Module, inputs: object, queries: Tensor) -> Tensor:
        assert self.ids is not None
        scales = ((self.ids.to(queries.device).float() + 1) / self._floor).floor().log1p() * self._rate + 1
        return (queries * scales[..., None]).to(queries.dtype)
