"""How surprised a reference model is by each continuation, given its prompt."""

import math
from collections.abc import Sequence

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tenor.chat.format import ChatFormat
from tenor.data.samples import prompt_text
from tenor.engine.kv_cache import KVCache
from tenor.engine.model_runner import ModelRunner, takes_padding
from tenor.evaluation.records import Record
from tenor.judges.encoder import tokens_a_batch
from tenor.methods.common.reading import read_texts
from tenor.models.backbone import Backbone
from tenor.models.encoding import (
    MAX_CHARACTERS_A_TOKEN,
    Encoded,
    by_length,
    encode_text,
    pad_left,
    plain_tokens,
)
from tenor.models.head import Head
from tenor.models.loading import context_length

_LIMIT_WHERE_UNSTATED = 4096


class PerplexityScorer:
    """The model that perplexity is measured under. Where a prompt is too long, it reads the end."""

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        self._model, self._tokenizer, self._head = model, tokenizer, Head(model)
        self._limit = context_length(model) or _LIMIT_WHERE_UNSTATED
        self._format = ChatFormat(tokenizer)
        self.prompts_cut = 0

    @torch.inference_mode()
    def losses(self, records: Sequence[Record]) -> list[tuple[float, int]]:
        """Each continuation's summed negative log-probability and its tokens, or NaN if the context cannot hold it."""
        encoded = [self._encode(record) for record in records]
        texts = {index: text for index, text in enumerate(encoded) if text is not None}
        # Sorted so that a prompt's samples fall in one batch, which reads the prompt once.
        order = sorted(texts, key=lambda index: texts[index].context)
        longest: dict[tuple[int, ...], int] = {}
        for text in texts.values():
            longest[tuple(text.context)] = max(len(text), longest.get(tuple(text.context), 0))
        lengths = [longest[tuple(texts[index].context)] for index in order]
        results = [(math.nan, 0)] * len(records)
        for batch in by_length(lengths, tokens_a_batch(self._model.device)):
            indices = [order[place] for place in batch]
            for index, loss in zip(indices, self._batch_losses([texts[index] for index in indices]), strict=True):
                results[index] = loss, len(texts[index].text)
        return results

    def _encode(self, record: Record) -> Encoded | None:
        tokenizer, max_characters = self._tokenizer, self._limit * MAX_CHARACTERS_A_TOKEN
        if len(record.text) > max_characters:
            return None
        if isinstance(record.prompt, str) or not self._format.has_template:
            prompt = (prompt_text(record.prompt) + "\n" * (not isinstance(record.prompt, str)))[-max_characters:]
            context = encode_text(tokenizer, prompt)
            # Alone, SentencePiece would put a space before the continuation. Together, tokens may merge at the join.
            together = encode_text(tokenizer, prompt + record.text)
            joined_cleanly = prompt and together[: len(context)] == context
            tokens = together[len(context) :] if joined_cleanly else plain_tokens(tokenizer, record.text)
        else:
            context = self._format.encode(self._format.open_reply(record.prompt)[-max_characters:])
            tokens = plain_tokens(tokenizer, record.text)
        room = self._limit - len(tokens)
        if not tokens or room < 1:
            return None
        self.prompts_cut += len(context) > room
        return Encoded(context[-room:], tokens)

    def _batch_losses(self, texts: list[Encoded]) -> list[float]:
        contexts = list(dict.fromkeys(tuple(text.context) for text in texts))
        fits = max(map(len, contexts)) + max(len(text.text) for text in texts) <= self._limit
        if len(contexts) < len(texts) and fits and takes_padding(self._model):
            hidden, targets = self._read_after_shared_contexts(texts, contexts)
        else:
            hidden, targets = read_texts(Backbone(self._model), texts)
        losses = self._head.losses(hidden, targets).cpu().double()
        return [float(of_text.sum()) for of_text in losses.split([len(text.text) for text in texts])]

    def _read_after_shared_contexts(
        self, texts: list[Encoded], contexts: list[tuple[int, ...]]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """What `read_texts` gives, with each distinct context run once."""
        device, length = self._model.device, max(len(text.text) for text in texts)
        tokens, mask = pad_left(contexts, device)
        parents = torch.tensor([contexts.index(tuple(text.context)) for text in texts], device=device)
        new = torch.tensor([text.text + [0] * (length - len(text.text)) for text in texts], device=device)
        runner, cache = ModelRunner(self._model), KVCache()
        hidden = runner.last_hidden(tokens, mask, cache)[parents, None]
        if length > 1:
            cache.select(parents)
            grown_mask = torch.nn.functional.pad(mask[parents], (0, length - 1), value=1)
            later = runner.forward(torch.cat([tokens[parents], new[:, :-1]], 1), grown_mask, cache)
            hidden = torch.cat([hidden, later[:, 1 - length :]], 1)
        wanted = torch.arange(length, device=device) < new.new_tensor([[len(text.text)] for text in texts])
        return hidden[wanted], new[wanted]
