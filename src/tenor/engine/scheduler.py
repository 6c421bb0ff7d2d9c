"""Deciding what each step runs: which groups start, which share a batch, and how much of a prompt is prefilled."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from transformers import PreTrainedModel

from tenor.engine.batch import Batch
from tenor.engine.memory import Budget
from tenor.engine.model_runner import can_join_batches, reads_in_chunks
from tenor.engine.prefix_cache import MIN_SHARED_TOKENS, PrefixCache
from tenor.engine.sequence import SequenceGroup
from tenor.models.encoding import shared_length
from tenor.runtime.logging import logger

# Padding up to this many positions costs less than the second forward pass that it saves.
_CPU_FREE_PADDING = 64
# An accelerator's step is spent on launching kernels and reading weights, whatever the rows' length.
_ACCELERATOR_FREE_PADDING = 2048


def can_share_batch(shortest: int, longest: int, device: torch.device) -> bool:
    """Padding costs as much memory and attention as text, so a far longer row runs in a batch of its own."""
    return longest <= 2 * shortest + (_CPU_FREE_PADDING if device.type == "cpu" else _ACCELERATOR_FREE_PADDING)


class Scheduler:
    def __init__(self, model: PreTrainedModel, budget: Budget) -> None:
        self._device, self._budget = model.device, budget
        self._can_chunk = reads_in_chunks(model)
        self._joinable_for = model.config if can_join_batches(model) else None
        self.waiting: deque[SequenceGroup] = deque()
        self.batches: list[Batch] = []
        self.prefixes = PrefixCache()

    def schedule(self) -> list[tuple[Batch, int]]:
        """The batches to run in this step, each with the length that its forward pass reaches."""
        self.drop_finished()
        self._join_batches()
        self._admit()
        if self.prefixes.nbytes:
            self.prefixes.shrink_to(self._unused_memory())
        decoding = [(batch, batch.length) for batch in self.batches if not batch.is_prefilling]
        return decoding + self._prefill_chunks()

    @contextmanager
    def isolating_failure(self, batch: Batch) -> Iterator[None]:
        """Work on a batch's cache. If that fails, only the group at fault is to end.

        The cache is then in no known state, and nothing says which group was the cause. So each starts again from its
        tokens in a batch of its own, where the same failure can have only one cause.
        """
        try:
            yield
        except Exception as error:
            self.batches.remove(batch)
            if len(batch.groups) == 1:
                batch.groups[0].end(error)
            else:
                logger.warning("A batch failed. Each of its requests continues alone.", exc_info=error)
                self.batches += [Batch([group], None) for group in batch.groups]

    def drop_finished(self) -> None:
        for batch in list(self.batches):
            with self.isolating_failure(batch):
                for sequence, tokens, cache in batch.prefixes_to_cache():
                    self.prefixes.keep(sequence.cache_key, tokens, cache, self._unused_memory())
                batch.drop_finished()
        self.batches = [batch for batch in self.batches if batch.groups]

    def _join_batches(self) -> None:
        """Join decoding batches of similar length, so that they share one pass through the weights."""
        candidates = [batch for batch in self.batches if batch.joinable and not batch.is_prefilling]
        candidates.sort(key=lambda batch: batch.length)
        while len(candidates) > 1:
            first, joining = candidates.pop(0), list[Batch]()
            while candidates and self._is_worth_joining([first, *joining, candidates[0]]):
                joining.append(candidates.pop(0))
            if joining:
                self.batches = [batch for batch in self.batches if batch not in joining]
                with self.isolating_failure(first):
                    first.join(joining)

    def _is_worth_joining(self, batches: list[Batch]) -> bool:
        groups = [group for batch in batches for group in batch.groups]
        others = [batch.groups for batch in self.batches if batch not in batches]
        return self._are_of_similar_length(groups) and self._fit_in_memory([groups, *others])

    def _admit(self) -> None:
        """Start groups in order of arrival, so that small requests cannot keep a large one waiting for ever."""
        starting: list[list[SequenceGroup]] = []
        prefilling = [
            group for batch in self.batches if batch.is_prefilling for group in batch.groups if group.caches_prefix
        ]
        deferred: list[SequenceGroup] = []
        while self.waiting:
            group = self.waiting[0]
            if not group.sequences:
                self.waiting.popleft()
                continue
            if self._gains_by_waiting(group, prefilling):
                deferred.append(self.waiting.popleft())
                continue
            # Short prompts that arrive together are prefilled in one pass.
            if starting and self._fit_one_pass([*starting[-1], group]):
                proposed = [*starting[:-1], [*starting[-1], group]]
            else:
                proposed = [*starting, [group]]
            if (self.batches or starting) and not self._has_room_for(proposed):
                break
            self.waiting.popleft()
            try:
                group.start(self._device)
            except Exception as error:
                group.end(error)
            else:
                starting = proposed
                prefilling += [group] if group.caches_prefix else []
        self.waiting.extendleft(reversed(deferred))
        for groups in starting:
            self.batches.append(batch := Batch(groups, self._joinable_for))
            if self.prefixes.nbytes:
                with self.isolating_failure(batch):
                    batch.load_prefixes(self.prefixes)

    def _gains_by_waiting(self, group: SequenceGroup, prefilling: list[SequenceGroup]) -> bool:
        """Whether a prompt that is yet to be prefilled will save the group much more than the prefix cache does."""
        if any(prefix.sequences for prefix in reversed(group.shared_prefixes)):
            return True
        for other in prefilling if group.can_use_prefix_cache else ():
            for key in group.prompt_of_key.keys() & other.prompt_of_key.keys():
                shared = shared_length(prompt := group.prompt_of_key[key], other.prompt_of_key[key])
                if shared >= MIN_SHARED_TOKENS and shared >= MIN_SHARED_TOKENS + self.prefixes.find(key, prompt)[0]:
                    return True
        return False

    def _fit_one_pass(self, groups: list[SequenceGroup]) -> bool:
        tokens = sum(len(group.rows) for group in groups) * max(group.length for group in groups)
        fits = self._joinable_for is not None and tokens <= self._budget.prefill_tokens
        return fits and self._are_of_similar_length(groups)

    def _has_room_for(self, starting: list[list[SequenceGroup]]) -> bool:
        batches = [*(batch.groups for batch in self.batches), *starting]
        decode_tokens = sum(len(group.sequences) for groups in batches for group in groups)
        return decode_tokens <= self._budget.decode_tokens and self._fit_in_memory(batches)

    def _fit_in_memory(self, batches: list[list[SequenceGroup]]) -> bool:
        return _memory(batches, self._budget) <= self._budget.leaving(self.prefixes.nbytes).memory

    def _unused_memory(self) -> int:
        return self._budget.memory - _memory((batch.groups for batch in self.batches), self._budget)

    def _prefill_chunks(self) -> list[tuple[Batch, int]]:
        """Share the step's prompt tokens. Batches take turns, so a short prompt does not wait for all of a long one."""
        chunks: list[tuple[Batch, int]] = []
        tokens_left = self._budget.prefill_tokens
        for batch in [batch for batch in self.batches if batch.is_prefilling]:
            positions = batch.length - batch.cache.length
            if positions * batch.num_rows > tokens_left:
                if chunks:
                    break
                if self._can_chunk:
                    positions = max(1, tokens_left // batch.num_rows)
            chunks.append((batch, batch.cache.length + positions))
            tokens_left -= positions * batch.num_rows
            self.batches.remove(batch)
            self.batches.append(batch)
        return chunks

    def _are_of_similar_length(self, groups: list[SequenceGroup]) -> bool:
        lengths = [group.length for group in groups]
        return can_share_batch(min(lengths), max(lengths), self._device)


def _memory(batches: Iterable[list[SequenceGroup]], budget: Budget) -> int:
    """The bytes that batches of these groups may grow to, padding included."""
    total = 0
    for groups in batches:
        length = max((group.length for group in groups), default=0)
        for group in groups:
            # The tokens that it must write, or those that it may, up to the lookahead.
            must, may = group.params.min_new_tokens - group.generated, group.params.max_new_tokens - group.generated
            total += group.footprint.total(len(group.sequences), length, max(must, min(may, budget.lookahead)))
    return total
