"""The decoding loop for one batch."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tenor.core.model.encoding import pad_left
from tenor.core.model.head import Head
from tenor.core.model.runner import Runner
from tenor.decoding.batching import Row
from tenor.decoding.draws import fork
from tenor.decoding.penalties import ban, penalise_repeats
from tenor.decoding.sampler import Candidates, sample
from tenor.decoding.settings import Settings
from tenor.decoding.steering import Steering


class Batch:
    """Sequences that grow together, with everything that must follow when rows are repeated or dropped."""

    def __init__(self, model: PreTrainedModel, prompts: Sequence[Row]) -> None:
        self._runner = Runner(model)
        self._head = Head(model)
        self._steering = Steering(model, [row.steer for row in prompts])
        self._guard = prompts[0].guard
        self._tokens, self._mask = pad_left([row.tokens for row in prompts], model.device)
        self._step = 0

    def candidates(self, settings: Settings) -> Candidates:
        """Model, hidden seam, head, scores seam, bans, guard and penalty: all of a step that comes before sampling."""
        hidden = self._runner.advance(self._tokens, self._mask)
        shifted = self._steering.shift_hidden(hidden)
        if self._guard is None:
            candidates = Candidates(self._banned(self._all_scores(self._head(shifted)), settings))
        else:
            candidates = self._guarded(hidden, shifted, self._guard, settings)
        penalise_repeats(candidates, self._tokens.to(candidates.scores.device), settings.repetition_penalty)
        return candidates

    def extend(self, tokens: Tensor) -> None:
        self._tokens = torch.cat([self._tokens, tokens[:, None].to(self._tokens.device)], 1)
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        self._step += 1

    def select(self, rows: Tensor) -> None:
        rows = rows.to(self._tokens.device)
        self._tokens, self._mask = self._tokens[rows], self._mask[rows]
        self._runner.select(rows)
        self._steering.select(rows)

    def _guarded(self, hidden: Tensor, shifted: Tensor, guard: int, settings: Settings) -> Candidates:
        base, steered = self._head(hidden), None
        if self._steering.shifts_scores:
            steered = self._all_scores(self._head(shifted) if self._steering.shifts_hidden else base)
        likeliest, tokens = self._banned(base, settings).topk(guard, sorted=False)
        if steered is not None:
            scores = steered.gather(1, tokens)
        else:
            scores = self._head.own_tokens(shifted, tokens) if self._steering.shifts_hidden else likeliest
        return Candidates(scores.masked_fill(likeliest == -torch.inf, -torch.inf), tokens)

    def _all_scores(self, logits: Tensor) -> Tensor:
        return self._steering.shift_scores(logits, self._tokens, self._mask)

    def _banned(self, scores: Tensor, settings: Settings) -> Tensor:
        ban(scores, self._tokens.to(scores.device), self._mask.to(scores.device), self._step, settings)
        return scores


def decode(
    model: PreTrainedModel,
    rows: Sequence[Row],
    settings: Settings,
    has_stopped: Callable[[Row, list[int]], bool],
    on_tokens: Callable[[float], None],
) -> Iterator[tuple[Row, list[int], str]]:
    """Yield each row with its new tokens and its finish reason, as it finishes."""
    prompts = {row.prompt_index: row for row in rows}
    batch = Batch(model, list(prompts.values()))
    candidates = batch.candidates(settings)
    device = candidates.scores.device
    if len(prompts) < len(rows):
        position = {prompt_index: index for index, prompt_index in enumerate(prompts)}
        parents = torch.tensor([position[row.prompt_index] for row in rows], device=device)
        batch.select(parents)
        candidates = candidates.select(parents)
    keys = torch.tensor([row.key for row in rows], device=device)
    live: list[tuple[Row, list[int]]] = [(row, []) for row in rows]
    for step in range(settings.max_new_tokens):
        tokens = sample(candidates, settings, fork(keys, step))
        on_tokens(len(live))
        steps_left = settings.max_new_tokens - step - 1
        going = []
        for index, ((row, new), token) in enumerate(zip(live, tokens.tolist(), strict=True)):
            ended = token in settings.eos_token_id
            if not ended:
                new.append(token)
            if ended or has_stopped(row, new):
                on_tokens(steps_left)
                yield row, new, "stop"
            elif not steps_left:
                yield row, new, "length"
            else:
                going.append(index)
        if not going:
            return
        batch.extend(tokens)
        if len(going) < len(live):
            kept = torch.tensor(going, device=device)
            batch.select(kept)
            keys, live = keys[kept], [live[index] for index in going]
        candidates = batch.candidates(settings)
