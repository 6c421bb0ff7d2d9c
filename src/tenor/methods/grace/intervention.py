"""GRACE at generation: retrieve and fuse before each token (Section 3.3), and revise after it (Section 3.4)."""

from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from tenor.engine.kv_cache import KVCache
from tenor.engine.model_runner import ModelRunner
from tenor.interventions.protocols import LogitsIntervention, LogitsState, Resample, Step
from tenor.methods.grace.equations import fusion_shift, target_log_probability
from tenor.methods.grace.evidence import evidence
from tenor.methods.grace.retrieval import Retrieval, retrieve
from tenor.methods.grace.retriever import Retriever
from tenor.methods.grace.revision import stepped
from tenor.runtime.errors import warn


class GraceIntervention(LogitsIntervention):
    def __init__(self, retriever: Retriever) -> None:
        self.retriever = retriever
        if retriever.options.revisions_made:
            self.helpers, self.revision_option = [retriever.encoders.discriminator.encoder], "revisions"

    def start(self, strengths: Tensor) -> LogitsState:
        return _RetrievalState({self: strengths})

    @classmethod
    def start_together(cls, strengths: Mapping[Self, Tensor]) -> list[tuple[LogitsState, list[Self]]]:
        """Several controls retrieve jointly (Appendix D)."""
        return [(_RetrievalState(dict(strengths.items())), list(strengths))]


def _net(strengths: Tensor) -> Tensor:
    """Toward every label equally is toward none."""
    return strengths - strengths.amin(-1, keepdim=True)


class _RetrievalState(LogitsState):
    def __init__(self, strengths: Mapping[GraceIntervention, Tensor]) -> None:
        self._interventions = list(strengths)
        self._retrievers = [intervention.retriever for intervention in strengths]
        for retriever, by_row in zip(self._retrievers, strengths.values(), strict=True):
            for label, is_wanted in zip(retriever.labels, _net(by_row).any(0).tolist(), strict=True):
                if is_wanted and label in retriever.scarce:
                    warn(retriever.scarce[label])
        # The discriminators that read each drawn token, to decide whether to revise it.
        self._judges = {
            retriever: (ModelRunner(retriever.encoders.discriminator.encoder), KVCache())
            for retriever in self._retrievers
            if retriever.options.revisions_made
        }
        self._step = -1
        # Each row's λ, and the neighbours that its token came from by each control, at the latest step.
        self._weights: list[float] = []
        self._neighbours: list[dict[Retriever, Tensor]] = []

    def prefill(self, tokens: Tensor, mask: Tensor, length: int) -> None:
        # The discriminators have the base model's architecture, so they too can read in chunks.
        for runner, cache in self._judges.values():
            runner.forward(tokens[:, :length], mask[:, :length], cache)

    def shift(self, step: Step) -> Tensor:
        self._step += 1
        aims = [self._aims(step, row) for row in range(len(step.tokens))]
        self._weights = [
            max(
                (retriever.weight(self._step, float(strengths.sum())) for retriever, strengths in aim.items()),
                default=0.0,
            )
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
            retriever: retriever.encoders.discriminator.classify(runner.last_hidden(tokens, mask, cache)).cpu()
            for retriever, (runner, cache) in self._judges.items()
        }
        kept = drawn.tolist()
        for row, neighbours in enumerate(self._neighbours):
            if verdicts := {retriever: logits[retriever][row] for retriever in neighbours if retriever in logits}:
                kept[row] = self._revised(step, row, tokens[row, mask[row].bool()], verdicts, resample)
        if kept != drawn.tolist():
            for _, cache in self._judges.values():
                cache.rewind(step.tokens.shape[1])
        return drawn.new_tensor(kept)

    def explain(self, step: Step, row: int, token: int, tokenizer: PreTrainedTokenizerBase) -> dict[str, list[Any]]:
        if not (neighbours := self._neighbours[row]):
            return {}
        repositories = [retriever.repository for retriever in neighbours]
        return evidence(self._retrieval(step, row, neighbours), repositories, token, step.log_probs.shape[1], tokenizer)

    def select(self, rows: Tensor) -> None:
        if self._neighbours:
            self._weights = [self._weights[row] for row in rows.tolist()]
            self._neighbours = [self._neighbours[row] for row in rows.tolist()]
        for _, cache in self._judges.values():
            cache.select(rows)

    def _aims(self, step: Step, row: int) -> dict[Retriever, Tensor]:
        """The row's strengths [labels] for each control that steers it at this step."""
        aims = {each.retriever: _net(step.strengths[each][row]) for each in self._interventions}
        return {retriever: strengths for retriever, strengths in aims.items() if strengths.any()}

    def _retrieval(self, step: Step, row: int, neighbours: dict[Retriever, Tensor]) -> Retrieval:
        aims = self._aims(step, row)
        return retrieve(list(neighbours), [aims[retriever] for retriever in neighbours], list(neighbours.values()))

    def _fused(self, step: Step, row: int, neighbours: dict[Retriever, Tensor]) -> Tensor:
        difference = self._retrieval(step, row, neighbours).difference(step.log_probs.shape[1])
        return fusion_shift(step.log_probs[row], difference.to(step.log_probs.device), self._weights[row])

    def _revised(
        self, step: Step, row: int, tokens: Tensor, verdicts: dict[Retriever, Tensor], resample: Resample
    ) -> int:
        """The last of a row's unpadded `tokens`, or a new draw that the unchanged discriminators like better."""
        aims = self._aims(step, row)
        moved = {retriever: retriever.encoders.discriminator for retriever in verdicts}

        def liking(logits: dict[Retriever, Tensor]) -> float:
            return sum(float(target_log_probability(logits[retriever], aims[retriever])) for retriever in logits)

        for attempt in range(max(retriever.options.revisions_made for retriever in verdicts)):
            if all(aims[retriever][logits.argmax()] > 0 for retriever, logits in verdicts.items()):
                break
            neighbours = dict(self._neighbours[row])
            for retriever in moved:
                moved[retriever] = stepped(moved[retriever], tokens, aims[retriever], retriever.options.revision_rate)
                [neighbours[retriever]] = retriever.neighbours(
                    "attributed", moved[retriever].last_state(tokens[:-1])[None]
                )
            token = resample(row, self._fused(step, row, neighbours), attempt)
            if token == int(tokens[-1]):
                continue
            other = torch.cat([tokens[:-1], tokens.new_tensor([token])])
            judges = {retriever: retriever.encoders.discriminator for retriever in verdicts}
            other_verdicts = {
                retriever: judge.classify(judge.last_state(other)).cpu() for retriever, judge in judges.items()
            }
            if liking(other_verdicts) > liking(verdicts):
                tokens, verdicts, self._neighbours[row] = other, other_verdicts, neighbours
        return int(tokens[-1])
