"""Topicality and domain resemblance: cosines between sentence embeddings."""

import math
import random
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModel

from tenor.evaluation.records import Record
from tenor.judges.encoder import Encoder
from tenor.models.encoding import prompt_text
from tenor.models.loading import ModelName, choose_device, choose_dtype, from_pretrained, load_tokenizer
from tenor.runtime.errors import TenorError

_TEXTS_FOR_CENTRE = 1000


class Embedder:
    """Embeds a text as the mean of its tokens' states, as sentence-transformers' MiniLM and MPNet models do."""

    def __init__(self, name: ModelName, device: str, dtype: str) -> None:
        place = choose_device(device)
        model = from_pretrained(AutoModel, "embedding model", name, dtype=choose_dtype(dtype, place))
        self._encoder = Encoder(model.to(place).eval(), load_tokenizer(name))

    def embed(self, texts: Sequence[str]) -> Tensor:
        """Unit vectors [texts, width]."""
        distinct = {text: index for index, text in enumerate(dict.fromkeys(texts))}
        vectors = self._encoder.map(list(distinct), _sum_of_tokens)
        return torch.nn.functional.normalize(vectors, dim=1)[[distinct[text] for text in texts]]

    def centre(self, corpus: Iterable[str]) -> Tensor:
        """The direction [width] of the mean embedding of a fixed random sample of a streamed corpus."""
        draw, kept = random.Random(0), list[str]()
        for seen, text in enumerate(corpus):
            if seen < _TEXTS_FOR_CENTRE:
                kept.append(text)
            elif (place := draw.randint(0, seen)) < _TEXTS_FOR_CENTRE:
                kept[place] = text
        if not kept:
            raise TenorError("The corpus has no text to compare the samples with.")
        return torch.nn.functional.normalize(self.embed(kept).mean(0), dim=0)

    def similarities(self, records: Sequence[Record], centre: Tensor | None) -> list[tuple[float, float]]:
        """Each continuation's cosine with its prompt, and with `centre`. NaN where either is lacking."""
        prompts = [prompt_text(record.prompt) for record in records]
        texts = self.embed([record.text for record in records])
        topical = (texts * self.embed([prompt or "." for prompt in prompts])).sum(1).tolist()
        resembling = [math.nan] * len(records) if centre is None else (texts @ centre).tolist()
        return [
            (cosine if prompt.strip() else math.nan, resemblance)
            for prompt, cosine, resemblance in zip(prompts, topical, resembling, strict=True)
        ]


def _sum_of_tokens(output: Any, mask: Tensor) -> Tensor:
    return (output.last_hidden_state.float() * mask[..., None]).sum(1)
