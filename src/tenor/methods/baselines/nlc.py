"""Negative lexically constrained decoding (Kajiwara 2019): words that go with an unwanted label are banned."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import torch
from pydantic import Field
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tenor.control.method import Method, Trained, TrainingJob
from tenor.control.options import Number, Options, generation_option
from tenor.interventions.protocols import RULED_OUT, LogitsIntervention, LogitsState, Step
from tenor.methods.baselines.words import within_text
from tenor.models.head import head_shape

_WORD = re.compile(r"\w+(?:['’]\w+)*")
_MAX_TOKENS_A_WORD = 16
_NO_TOKEN = -1
# Thirds do not quite add up to a full ban.
_ROUNDING = 1e-6


def pointwise_mutual_information(counts: Tensor, smoothing: float) -> Tensor:
    """log P(w | label) / P(w), from `counts` [labels, words]. The labels are taken as equally likely."""
    totals = counts.sum(1, keepdim=True).clamp(min=1)
    given_label = counts / totals + smoothing / totals.mean()
    return (given_label / given_label.mean(0)).log()


def penalties(strengths: Tensor) -> Tensor:
    """The shift [rows, labels] of each label's words: log(1 − s) for the labels that a row is not steered toward."""
    unwanted = strengths.sum(1, keepdim=True) * (1 - strengths / strengths.amax(1, keepdim=True))
    return torch.where(unwanted > 1 - _ROUNDING, RULED_OUT, torch.log1p(-unwanted))


class NlcOptions(Options):
    token_budget: int = Field(2_000_000, ge=1, description="Most tokens to count words in, shared by the labels.")
    smoothing: Number = Field(1.0, gt=0, description="Added to each word's count, so that rare words need more proof.")
    threshold: Number = generation_option(
        0.25, "θ: ban words with this much mutual information, in nats, or more.", gt=0
    )


class Nlc(Method[NlcOptions]):
    summary = "Bans the words that go with the unwanted labels. Trains in a moment."
    options = NlcOptions
    max_strength = 1.0

    def train(self, job: TrainingJob[NlcOptions]) -> Trained[NlcOptions]:
        written = [
            _WORD.findall(" ".join(job.tokenizer.batch_decode([text.text for text in texts], skip_special_tokens=True)))
            for texts in job.texts.values()
        ]
        counters = [Counter(map(str.lower, label_words)) for label_words in written]
        words = {word: index for index, word in enumerate(sorted(set().union(*counters)))}
        counts = torch.tensor([[float(counter[word]) for word in words] for counter in counters])
        # A word belongs to one label only, so that steering toward a label never bans its own words.
        information, labels = pointwise_mutual_information(counts, job.options.smoothing).max(0)
        spellings = {
            spelling: words[word.lower()]
            for word in sorted(set().union(*written))
            for spelling in _spellings(job.tokenizer, word)
        }
        padded = [[_NO_TOKEN] * (_MAX_TOKENS_A_WORD - len(tokens)) + list(tokens) for tokens in spellings]
        spelled = list(spellings.values())
        tokens = torch.tensor(padded, dtype=torch.int32).view(-1, _MAX_TOKENS_A_WORD)
        return Trained({"tokens": tokens, "information": information[spelled], "labels": labels[spelled]}, job.options)

    def bind(self, trained: Trained[NlcOptions], labels: Sequence[str], model: PreTrainedModel) -> LogitsIntervention:
        return _Bans(trained.weights, trained.options.threshold, head_shape(model)[0])


def _spellings(tokenizer: PreTrainedTokenizerBase, word: str) -> Iterator[tuple[int, ...]]:
    """As it was written, in lower case and with a capital; after a space, and at the start of a line."""
    for form in dict.fromkeys((word, word.lower(), word.capitalize())):
        for before in " \n":
            if 0 < len(tokens := within_text(tokenizer, form, before)) <= _MAX_TOKENS_A_WORD:
                yield tuple(tokens)


class _Bans(LogitsIntervention, LogitsState):
    """A word of several tokens is stopped at its last, so that other words may still begin as it does."""

    def __init__(self, weights: Mapping[str, Tensor], threshold: float, vocabulary: int) -> None:
        banned = weights["information"] >= threshold
        # For each opening, the tokens that would finish a word, and the words' labels.
        self.endings: dict[tuple[int, ...], dict[int, int]] = {}
        for padded, label in zip(weights["tokens"][banned].tolist(), weights["labels"][banned].tolist(), strict=True):
            *opening, last = (token for token in padded if token != _NO_TOKEN)
            if last < vocabulary:
                self.endings.setdefault(tuple(opening), {})[last] = label
        whole = self.endings.pop((), {})
        self.whole_words = torch.tensor(list(whole), dtype=torch.long)
        self.their_labels = torch.tensor(list(whole.values()), dtype=torch.long)

    def start(self, strengths: Tensor) -> LogitsState:
        return self

    def shift(self, step: Step) -> Tensor:
        by_label = penalties(step.strengths[self])
        shift = torch.zeros(step.log_probs.shape)
        shift[:, self.whole_words] = by_label[:, self.their_labels]
        recent = step.tokens.masked_fill(step.mask == 0, _NO_TOKEN)[:, 1 - _MAX_TOKENS_A_WORD :].tolist()
        for row, tokens in enumerate(recent):
            for start in range(len(tokens)):
                if endings := self.endings.get(tuple(tokens[start:])):
                    last = list(endings)
                    shift[row, last] = shift[row, last].minimum(by_label[row, list(endings.values())])
        return shift.to(step.log_probs.device)
