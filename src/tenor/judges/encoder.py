"""Running an encoder over many texts, in batches of similar length."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tenor.models.encoding import MAX_CHARACTERS_A_TOKEN, by_length
from tenor.models.loading import context_length
from tenor.models.onednn import use_fast_matmul

_USUAL_LIMIT = 512
# More than this, and a tokenizer is saying that it has no limit.
_NO_LIMIT = 1_000_000


def tokens_a_batch(device: torch.device) -> int:
    return 1024 if device.type == "cpu" else 16_384


class Encoder:
    """A model with its tokenizer. It reads the start of a text that is too long, and counts those in `texts_cut`."""

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        use_fast_matmul(model)
        self.model, self.tokenizer, self.texts_cut = model, tokenizer, 0
        stated = tokenizer.model_max_length if tokenizer.model_max_length < _NO_LIMIT else _USUAL_LIMIT
        self.limit = min(stated, context_length(model) or stated)
        # A classifier made from a causal model finds each row's end by its padding, and may have none to find.
        self._pads = tokenizer.pad_token_id is not None and getattr(model.config, "pad_token_id", None) is not None

    def tokenize(self, texts: Sequence[str], second: str | None = None, limit: int | None = None) -> list[dict]:
        limit = min(limit or self.limit, self.limit)
        encoded = self.tokenizer(
            [text[: limit * MAX_CHARACTERS_A_TOKEN] for text in texts],
            None if second is None else [second] * len(texts),
            truncation="only_first",
            max_length=limit,
        )
        full = [text for text, tokens in zip(texts, encoded["input_ids"], strict=True) if len(tokens) == limit]
        self.texts_cut += sum(
            len(self.tokenizer(text[: limit * MAX_CHARACTERS_A_TOKEN], second, verbose=False)["input_ids"]) > limit
            for text in full
        )
        return [dict(zip(encoded, values, strict=True)) for values in zip(*encoded.values(), strict=True)]

    def batches(self, rows: Sequence[dict], max_tokens: int) -> list[list[int]]:
        return list(by_length([len(row["input_ids"]) for row in rows], max_tokens if self._pads else 0))

    def run(self, rows: Sequence[dict]) -> tuple[Any, Tensor]:
        """The model's output for one batch, and its attention mask."""
        inputs = self.tokenizer.pad(
            list(rows),
            padding=self._pads,
            padding_side="right",
            return_attention_mask=True,
            return_tensors="pt",
            verbose=False,
        ).to(self.model.device)
        return self.model(**inputs), inputs["attention_mask"]

    @torch.inference_mode()
    def map(self, texts: Sequence[str], pick: Callable[[Any, Tensor], Tensor], second: str | None = None) -> Tensor:
        """What `pick` takes from the output and mask of each batch, in the order of `texts`. There must be some."""
        rows = self.tokenize(texts, second)
        batches = self.batches(rows, tokens_a_batch(self.model.device))
        found = torch.cat([pick(*self.run([rows[index] for index in batch])).float().cpu() for batch in batches])
        return found[torch.tensor([index for batch in batches for index in batch]).argsort()]
