"""The decoding loop for one batch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tenor.core.model.encoding import pad_left
from tenor.core.model.head import Head
from tenor.core.model.runner import Runner
from tenor.decoding.batching import Row
from tenor.decoding.draws import fork
from tenor.decoding.penalties import ban, penalise_repeats
from tenor.decoding.sampler import Candidates, sample
from tenor.decoding.settings import Settings
from tenor.decoding.steering import Steering

# Counts down from here. A first draw forks its key by token ids, and by -2.
_FIRST_REDRAW = -3


class Batch:
    """Sequences that grow together, with everything that must follow when rows are repeated or dropped."""

    def __init__(self, model: PreTrainedModel, prompts: Sequence[Row], explains: bool) -> None:
        self._runner = Runner(model)
        self._head = Head(model)
        self._steering = Steering(model, [row.steer for row in prompts], explains)
        self._guard = prompts[0].guard
        self._tokens, self._mask = pad_left([row.tokens for row in prompts], model.device)
        self._hidden = torch.empty(0)
        self._step = 0

    def candidates(self, settings: Settings) -> Candidates:
        """Model, hidden seam, head, scores seam, bans, guard and penalty: all of a step that comes before sampling."""
        self._hidden = hidden = self._runner.advance(self._tokens, self._mask)
        shifted = self._steering.shift_hidden(hidden)
        base = steered = None
        if self._guard is not None:
            base = self._head(hidden)
        if base is None or self._steering.shifts_scores:
            logits = self._head(shifted) if base is None or self._steering.shifts_hidden else base
            steered = self._steering.shift_scores(hidden, logits, self._tokens, self._mask)
        elif not self._steering.shifts_hidden:
            steered = base
        return self._narrowed(slice(None), base, steered, shifted, settings)

    def revised(self, drawn: Tensor, settings: Settings, keys: Tensor) -> Tensor:
        """The tokens [rows] that the steers keep, in place of those `drawn` with `keys`."""

        def draw(row: int, steered: Tensor, attempt: int) -> int:
            own = slice(row, row + 1)
            base = None if self._guard is None else self._head(self._hidden[own])
            candidates = self._narrowed(own, base, steered, self._hidden[own], settings)
            return int(sample(candidates, settings, fork(keys[own], _FIRST_REDRAW - attempt)))

        return self._steering.revise(drawn, draw) if self._steering.revises else drawn

    def explain(self, drawn: Tensor, kept: Tensor, tokenizer: PreTrainedTokenizerBase) -> list[dict[str, Any]]:
        """What the steer did to each row's token. Probabilities are from before penalties, the guard and top-k."""
        steered = self._steering.latest_log_probs()
        if steered is None:
            steered = self._head(self._steering.shift_hidden(self._hidden)).log_softmax(1)
        base = self._head(self._hidden).log_softmax(1)
        return [
            {
                "token": tokenizer.decode([token]),
                "base_probability": float(base[row, token].exp()),
                "steered_probability": float(steered[row, token].exp()),
                "revised_from": None if token == first else tokenizer.decode([first]),
                "revised": token != first,
                **evidence,
            }
            for row, (first, token, evidence) in enumerate(
                zip(drawn.tolist(), kept.tolist(), self._steering.evidence(kept, tokenizer), strict=True)
            )
        ]

    def extend(self, tokens: Tensor) -> None:
        self._tokens = torch.cat([self._tokens, tokens[:, None].to(self._tokens.device)], 1)
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        self._step += 1

    def select(self, rows: Tensor) -> None:
        rows = rows.to(self._tokens.device)
        self._tokens, self._mask = self._tokens[rows], self._mask[rows]
        self._hidden = self._hidden[rows.to(self._hidden.device)]
        self._runner.select(rows)
        self._steering.select(rows)

    def _narrowed(
        self, rows: slice, base: Tensor | None, steered: Tensor | None, shifted: Tensor, settings: Settings
    ) -> Candidates:
        """Bans, guard and penalty. A guard needs the `base` logits, and can score its few tokens from `shifted`."""
        scores = steered if base is None else base
        assert scores is not None
        tokens = self._tokens[rows].to(scores.device)
        ban(scores, tokens, self._mask[rows].to(scores.device), self._step, settings)
        candidates = Candidates(scores)
        if self._guard is not None:
            likeliest, kept = scores.topk(self._guard, sorted=False)
            scores = self._head.own_tokens(shifted, kept) if steered is None else steered.gather(1, kept)
            candidates = Candidates(scores.masked_fill(likeliest == -torch.inf, -torch.inf), kept)
        penalise_repeats(candidates, tokens, settings.repetition_penalty)
        return candidates


@dataclass
class Continuation:
    """A row's new tokens, without an end token, and an explanation of each if that was asked for."""

    row: Row
    tokens: list[int] = field(default_factory=list)
    explanation: list[dict[str, Any]] = field(default_factory=list)


def decode(
    model: PreTrainedModel,
    rows: Sequence[Row],
    settings: Settings,
    has_stopped: Callable[[Row, list[int]], bool],
    on_tokens: Callable[[float], None],
    explain_with: PreTrainedTokenizerBase | None = None,
) -> Iterator[tuple[Continuation, str]]:
    """Yield each row's continuation and finish reason, as it finishes."""
    prompts = {row.prompt_index: row for row in rows}
    batch = Batch(model, list(prompts.values()), explain_with is not None)
    candidates = batch.candidates(settings)
    device = candidates.scores.device
    if len(prompts) < len(rows):
        position = {prompt_index: index for index, prompt_index in enumerate(prompts)}
        parents = torch.tensor([position[row.prompt_index] for row in rows], device=device)
        batch.select(parents)
        candidates = candidates.select(parents)
    keys = torch.tensor([row.key for row in rows], device=device)
    live = [Continuation(row) for row in rows]
    for step in range(settings.max_new_tokens):
        step_keys = fork(keys, step)
        drawn = sample(candidates, settings, step_keys)
        tokens = batch.revised(drawn, settings, step_keys)
        explained = [] if explain_with is None else batch.explain(drawn, tokens, explain_with)
        on_tokens(len(live))
        steps_left = settings.max_new_tokens - step - 1
        going = []
        for index, (own, token) in enumerate(zip(live, tokens.tolist(), strict=True)):
            ended = token in settings.eos_token_id
            if not ended:
                own.tokens.append(token)
                own.explanation += explained[index : index + 1]
            if ended or has_stopped(own.row, own.tokens):
                on_tokens(steps_left)
                yield own, "stop"
            elif not steps_left:
                yield own, "length"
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
