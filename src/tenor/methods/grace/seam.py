"""GRACE in the decoder: retrieve and fuse before each token (Section 3.3), and revise after it (Section 3.4)."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from tenor.core.errors import warn
from tenor.core.method import Resample, ScoresSeam, ScoresState, Step
from tenor.core.model.runner import Runner
from tenor.methods.grace.equations import fusion_shift, target_log_probability
from tenor.methods.grace.evidence import evidence
from tenor.methods.grace.retrieval import Retrieval, retrieve
from tenor.methods.grace.retriever import Retriever
from tenor.methods.grace.revision import stepped


class GraceSeam(ScoresSeam):
    def __init__(self, retriever: Retriever) -> None:
        self.retriever = retriever
        if retriever.options.revisions_made:
            self.helpers, self.revision_option = [retriever.encoders.discriminator.encoder], "revisions"

    def start(self, strengths: Tensor) -> ScoresState:
        return self.start_together([(self, strengths)])[0]

    @classmethod
    def start_together(cls, aimed: Sequence[tuple[Self, Tensor]]) -> list[ScoresState]:
        """Several controls retrieve jointly (Appendix D)."""
        # Toward every label equally is toward none.
        strengths = [own - own.amin(1, keepdim=True) for _, own in aimed]
        retrievers = [seam.retriever for seam, _ in aimed]
        for retriever, own in zip(retrievers, strengths, strict=True):
            for label, is_wanted in zip(retriever.labels, own.any(0).tolist(), strict=True):
                if is_wanted and label in retriever.scarce:
                    warn(retriever.scarce[label])
        return [_Rows(retrievers, strengths)]


class _Rows(ScoresState):
    def __init__(self, retrievers: list[Retriever], strengths: list[Tensor]) -> None:
        self._retrievers, self._strengths = retrievers, strengths
        self._judges = {
            own: Runner(own.encoders.discriminator.encoder) for own in retrievers if own.options.revisions_made
        }
        self._step = -1
        # Each row's λ, and the neighbours that its token came from by each control, at the latest step.
        self._weights: list[float] = []
        self._neighbours: list[dict[Retriever, Tensor]] = []

    def shift(self, step: Step) -> Tensor:
        self._step += 1
        aims = [self._aims(row) for row in range(len(step.tokens))]
        self._weights = [
            max((retriever.weight(self._step, float(own.sum())) for retriever, own in aim.items()), default=0.0)
            for aim in aims
        ]
        self._neighbours = [{} for _ in aims]
        for retriever in self._retrievers:
            if rows := [row for row, aim in enumerate(aims) if self._weights[row] and retriever in aim]:
                for row, items in zip(rows, retriever.neighbours("semantic", step.hidden[rows]), strict=True):
                    self._neighbours[row][retriever] = items
        shift = torch.zeros_like(step.log_probs)
        for row, neighbours in enumerate(self._neighbours):
            if neighbours:
                shift[row] = self._fused(step, row, neighbours)
        return shift

    def revise(self, step: Step, drawn: Tensor, resample: Resample) -> Tensor:
        if not self._judges or not any(self._weights):
            return drawn
        tokens = torch.cat([step.tokens, drawn[:, None].to(step.tokens.device)], 1)
        mask = torch.nn.functional.pad(step.mask, (0, 1), value=1)
        logits = {
            own: own.encoders.discriminator.classify(judge.advance(tokens, mask)).cpu()
            for own, judge in self._judges.items()
        }
        kept = drawn.tolist()
        for row, neighbours in enumerate(self._neighbours):
            if verdicts := {own: logits[own][row] for own in neighbours if own in logits}:
                kept[row] = self._revised(step, row, tokens[row, mask[row].bool()], verdicts, resample)
        if kept != drawn.tolist():
            for judge in self._judges.values():
                judge.rewind(step.tokens.shape[1])
        return drawn.new_tensor(kept)

    def explain(self, step: Step, row: int, token: int, tokenizer: PreTrainedTokenizerBase) -> dict[str, list[Any]]:
        if not (neighbours := self._neighbours[row]):
            return {}
        repositories = [retriever.repository for retriever in neighbours]
        return evidence(self._retrieval(row, neighbours), repositories, token, step.log_probs.shape[1], tokenizer)

    def select(self, rows: Tensor) -> None:
        self._strengths = [own[rows.cpu()] for own in self._strengths]
        if self._neighbours:
            self._weights = [self._weights[row] for row in rows.tolist()]
            self._neighbours = [self._neighbours[row] for row in rows.tolist()]
        for judge in self._judges.values():
            judge.select(rows)

    def _aims(self, row: int) -> dict[Retriever, Tensor]:
        """The row's strengths [labels] for each control that steers it."""
        return {
            own: every[row] for own, every in zip(self._retrievers, self._strengths, strict=True) if every[row].any()
        }

    def _retrieval(self, row: int, neighbours: dict[Retriever, Tensor]) -> Retrieval:
        aims = self._aims(row)
        return retrieve(list(neighbours), [aims[own] for own in neighbours], list(neighbours.values()))

    def _fused(self, step: Step, row: int, neighbours: dict[Retriever, Tensor]) -> Tensor:
        difference = self._retrieval(row, neighbours).difference(step.log_probs.shape[1])
        return fusion_shift(step.log_probs[row], difference.to(step.log_probs.device), self._weights[row])

    def _revised(
        self, step: Step, row: int, tokens: Tensor, verdicts: dict[Retriever, Tensor], resample: Resample
    ) -> int:
        """The last of a row's unpadded `tokens`, or a new draw that the unchanged discriminators like better."""
        aims = self._aims(row)
        moved = {own: own.encoders.discriminator for own in verdicts}

        def liking(logits: dict[Retriever, Tensor]) -> float:
            return sum(float(target_log_probability(logits[own], aims[own])) for own in logits)

        for attempt in range(max(own.options.revisions_made for own in verdicts)):
            if all(aims[own][logits.argmax()] > 0 for own, logits in verdicts.items()):
                break
            neighbours = dict(self._neighbours[row])
            for own in moved:
                moved[own] = stepped(moved[own], tokens, aims[own], own.options.revision_rate)
                [neighbours[own]] = own.neighbours("attributed", moved[own].last_state(tokens[:-1])[None])
            token = resample(row, self._fused(step, row, neighbours), attempt)
            if token == int(tokens[-1]):
                continue
            other = torch.cat([tokens[:-1], tokens.new_tensor([token])])
            judges = {own: own.encoders.discriminator for own in verdicts}
            other_verdicts = {own: judge.classify(judge.last_state(other)).cpu() for own, judge in judges.items()}
            if liking(other_verdicts) > liking(verdicts):
                tokens, verdicts, self._neighbours[row] = other, other_verdicts, neighbours
        return int(tokens[-1])
