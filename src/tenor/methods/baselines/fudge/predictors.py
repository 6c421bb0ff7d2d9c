"""FUDGE's future discriminators: small recurrent networks over the model's own token embeddings."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, logsigmoid, normalize
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from tenor.models.encoding import Encoded

_DROPOUT = 0.3
# A cosine is at most 1, and a word that has just been written is all but certain.
_LIKENESS_AT_FIRST = 5.0


class Embeddings:
    """Stands in for the paper's GloVe vectors: the frozen input embeddings, centred and of length 1."""

    def __init__(self, model: PreTrainedModel, centre: Tensor | None = None) -> None:
        self._module, self.device = model.get_input_embeddings(), model.device
        if centre is None:
            centre = self._raw(torch.randint(self._module.weight.shape[0], (4096,))).mean(0)
        self.centre = centre.to(self.device)

    def __call__(self, tokens: Tensor) -> Tensor:
        return normalize(self._raw(tokens) - self.centre, dim=-1)

    def of_texts(self, texts: Sequence[Encoded]) -> tuple[Tensor, Tensor]:
        """The texts' embeddings [texts, length, width], padded on the right, and which are real [texts, length]."""
        tokens = pad_sequence([torch.tensor(text.text) for text in texts], batch_first=True, padding_value=-1)
        return self(tokens.clamp(min=0)), (tokens >= 0).to(self.device)

    @torch.no_grad()
    def _raw(self, tokens: Tensor) -> Tensor:
        return self._module(tokens.to(self.device)).float()


class Predictor(nn.Module):
    """Reads a prefix, and says of each of `outputs` things how likely it is to hold of the finished text."""

    def __init__(self, embedding_width: int, width: int, outputs: int) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.Dropout(_DROPOUT), nn.Linear(embedding_width, width, bias=False))
        self.recurrent = nn.GRU(width, width, batch_first=True)
        self.output = nn.Linear(width, outputs)
        self.likeness, self.offset = nn.Parameter(torch.tensor(_LIKENESS_AT_FIRST)), nn.Parameter(torch.zeros(()))

    def read(self, embedded: Tensor, state: Tensor | None = None) -> Tensor:
        """The states [rows, length, width] after each of `embedded` [rows, length, ·], from `state` [rows, width]."""
        # Scaled, so that each dimension is about 1 in size, as the layer's first weights expect.
        inputs = self.project(embedded * embedded.shape[-1] ** 0.5)
        return self.recurrent(inputs, None if state is None else state[None].contiguous())[0]

    def word_logits(self, states: Tensor, last: Tensor, words: Tensor) -> Tensor:
        """That each of `words` [..., words, ·] comes from here on [..., places, words], after the tokens `last`."""
        by_context = self.output(states) @ self.project(words).transpose(-1, -2)
        return by_context + self.likeness * (last @ words.transpose(-1, -2)) + self.offset

    def word_loss(self, embedded: Tensor, real: Tensor, others: Tensor) -> Tensor:
        """Each prefix must tell its last token and those still to come from as many `others` [texts, length, ·]."""
        states, length = self.read(embedded), real.shape[1]
        is_to_come = real[:, None] & torch.ones(length, length, dtype=torch.bool, device=real.device).triu()
        coming, absent = (self.word_logits(states, embedded, words)[is_to_come] for words in (embedded, others))
        return binary_cross_entropy_with_logits(torch.cat([coming, -absent]), coming.new_ones(2 * len(coming)))


def word_list_log_probability(word_logits: Tensor, lists: Tensor) -> Tensor:
    """The mean of log P(w is to come) over each label's words [..., labels], which `lists` [words, labels] marks."""
    return logsigmoid(word_logits) @ (lists / lists.sum(0))
