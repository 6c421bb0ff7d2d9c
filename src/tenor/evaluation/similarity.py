"""Topicality and domain resemblance: cosines between sentence embeddings."""

import math
import random
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModel

from tenor.data.samples import Prompt, prompt_text
from tenor.evaluation.records import Record
from tenor.judges.encoder import Encoder
from tenor.models.loading import ModelName, choose_device, choose_dtype, from_pretrained, load_tokenizer
from tenor.runtime.errors import TenorError

_TEXTS_FOR_CENTRE = 1000
_MIN_COSINE_OF_REPLY = 0.25
# "Yes." and "1945" are good replies, and are far from any question.
_CHARACTERS_FOR_A_SUBJECT = 40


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

    def similarities(self, records: Sequence[Record], centre: Tensor | None) -> Tensor:
        """For each continuation [records, 3]: its cosine with its prompt and with `centre`, and 1 if it is off subject.

        Each is NaN where it cannot be measured.
        """
        texts = self.embed([record.text for record in records])
        topicality = self._cosines(texts, [prompt_text(record.prompt) for record in records])
        resemblance = torch.full_like(topicality, math.nan) if centre is None else texts @ centre
        to_request = self._cosines(texts, [_last_request(record.prompt) for record in records])
        needed = torch.tensor([_min_cosine(record) for record in records], device=texts.device)
        is_off_subject = (to_request < needed).float().masked_fill(to_request.isnan(), math.nan)
        return torch.stack([topicality, resemblance, is_off_subject], 1).cpu()

    def _cosines(self, embedded: Tensor, prompts: Sequence[str]) -> Tensor:
        cosines = (embedded * self.embed([prompt or "." for prompt in prompts])).sum(1)
        cosines[[index for index, prompt in enumerate(prompts) if not prompt.strip()]] = math.nan
        return cosines


def _last_request(prompt: Prompt) -> str:
    if isinstance(prompt, str):
        return prompt
    return next((message["content"] for message in reversed(prompt) if message["role"] == "user"), "")


def _min_cosine(record: Record) -> float:
    """A reply must be about its request. The rest of an unfinished sentence need only not be unrelated to it."""
    if len(record.text.strip()) < _CHARACTERS_FOR_A_SUBJECT:
        return -1.0
    is_request = not isinstance(record.prompt, str) or record.prompt.rstrip().endswith(tuple(".?!。？！"))
    return _MIN_COSINE_OF_REPLY if is_request else 0.0


def _sum_of_tokens(output: Any, mask: Tensor) -> Tensor:
    return (output.last_hidden_state.float() * mask[..., None]).sum(1)
