"""Reading whole texts in one pass, as training and scoring do."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tenor.engine.kv_cache import KeysAndValues, prefix_inputs
from tenor.models.backbone import Backbone
from tenor.models.encoding import Encoded, by_length

_TOKENS_A_PASS = 1024


def read_texts(backbone: Backbone, texts: Sequence[Encoded], prefix: KeysAndValues = ()) -> tuple[Tensor, Tensor]:
    """The head's input [tokens, hidden_size] before each token of each text in turn, and those tokens [tokens].

    Padding goes on the right, where a causal model never looks, and has no part in the result. A `prefix` stands in
    for the keys and values of each text's first tokens.
    """
    length = max(map(len, texts))
    device = backbone.model.device
    tokens = torch.tensor([text.context + text.text + [0] * (length - len(text)) for text in texts], device=device)
    bounds = torch.tensor([[len(text.context), len(text)] for text in texts], device=device)
    positions = torch.arange(1, length, device=device)
    wanted = (positions >= bounds[:, :1]) & (positions < bounds[:, 1:])
    mask = torch.ones_like(tokens[:, :-1])
    caching = prefix_inputs(backbone.model, prefix, mask) if prefix else {"use_cache": False}
    hidden, _ = backbone(input_ids=tokens[:, :-1], attention_mask=mask, **caching)
    return hidden[wanted.to(hidden.device)], tokens[:, 1:][wanted].to(hidden.device)


def read_prefixes(backbone: Backbone, texts: Sequence[Encoded]) -> tuple[Tensor, Tensor]:
    """The head's input [tokens, hidden_size] before each token of each text in turn, and that after each."""
    hidden, _ = read_texts(backbone, [Encoded(text.context, [*text.text, 0]) for text in texts])
    by_text = hidden.split([len(text.text) + 1 for text in texts])
    return torch.cat([states[:-1] for states in by_text]), torch.cat([states[1:] for states in by_text])


def batches_to_read(texts: Sequence[Encoded]) -> Iterator[list[Encoded]]:
    """Batches of similar length, shortest first. Texts that are in that order already stay in it."""
    return ([texts[index] for index in batch] for batch in by_length(list(map(len, texts)), _TOKENS_A_PASS))


@torch.no_grad()
def read_states(model: PreTrainedModel, texts: Sequence[Encoded]) -> Iterator[Tensor]:
    """The head's input [tokens, hidden_size] over all the texts, a batch at a time, in one order for any model."""
    backbone = Backbone(model)
    for batch in batches_to_read(texts):
        yield read_texts(backbone, batch)[0]
