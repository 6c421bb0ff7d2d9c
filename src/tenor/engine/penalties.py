"""The repetition penalty and the bans as `transformers` defines them, and OpenAI's penalties and bias."""

from functools import lru_cache

import torch
from torch import Tensor

from tenor.engine.sampling import Candidates
from tenor.engine.sampling_params import SamplingParams


def penalise_repeats(candidates: Candidates, tokens: Tensor, penalty: float) -> None:
    """Lower, in place, the score of each candidate that is among the row's `tokens` [rows, length]."""
    if penalty == 1:
        return
    scores = candidates.scores
    if candidates.tokens is None:
        scores.scatter_(1, tokens, _penalised(scores.gather(1, tokens), penalty))
        return
    used = tokens.sort(1).values
    nearest = torch.searchsorted(used, candidates.tokens.contiguous()).clamp(max=used.shape[1] - 1)
    scores.copy_(torch.where(used.gather(1, nearest) == candidates.tokens, _penalised(scores, penalty), scores))


def bias_vector(params: SamplingParams, logits: Tensor) -> Tensor | None:
    """The logit bias [vocabulary], if there is one."""
    if not (known := {token: bias for token, bias in params.logit_bias.items() if token < logits.shape[1]}):
        return None
    tokens = _on_device(tuple(known), logits.device)
    return logits.new_zeros(logits.shape[1]).index_put_((tokens,), logits.new_tensor(list(known.values())))


def penalise_counts(candidates: Candidates, new_tokens: Tensor, params: SamplingParams) -> None:
    """Lower, in place, each candidate's score by how often it is among the row's `new_tokens` [rows, generated]."""
    if not (params.frequency_penalty or params.presence_penalty):
        return
    if candidates.tokens is None:
        ones = candidates.scores.new_ones(new_tokens.shape)
        counts = torch.zeros_like(candidates.scores).scatter_add_(1, new_tokens, ones)
    else:
        counts = (candidates.tokens[:, :, None] == new_tokens[:, None]).sum(2)
    candidates.scores.sub_(params.frequency_penalty * counts + params.presence_penalty * (counts > 0))


def _penalised(scores: Tensor, penalty: float) -> Tensor:
    return torch.where(scores < 0, scores * penalty, scores / penalty)


@lru_cache(maxsize=16)
def _on_device(tokens: tuple[int, ...], device: torch.device) -> Tensor:
    """Copying them to an accelerator at each step would wait for it."""
    return torch.tensor(tokens, device=device)


def ban(scores: Tensor, tokens: Tensor, mask: Tensor, generated: int, params: SamplingParams) -> None:
    """Set to -inf, in place, the `scores` [rows, vocabulary] of the tokens that may not follow `tokens`."""
    vocabulary = scores.shape[1]
    if banned := tuple(token for token in params.banned_tokens(generated) if token < vocabulary):
        scores.index_fill_(1, _on_device(banned, scores.device), -torch.inf)
    if not params.bad_words_ids and not params.no_repeat_ngram_size:
        return
    history = tokens.masked_fill(mask == 0, -1)
    length = history.shape[1]
    for *opening, last in params.bad_words_ids:
        if 0 < len(opening) <= length and last < vocabulary:
            ends_with_opening = (history[:, -len(opening) :] == history.new_tensor(opening)).all(1)
            scores[ends_with_opening, last] = -torch.inf
    if 0 < (size := params.no_repeat_ngram_size) <= length:
        ngrams = history.unfold(1, size, 1)
        starts_like_the_end = (ngrams[..., :-1] == history[:, None, length - size + 1 :]).all(2)
        repeats = starts_like_the_end & (ngrams[..., 0] >= 0)
        scores[repeats.nonzero()[:, 0], ngrams[..., -1][repeats]] = -torch.inf
