"""A batch: groups that share a KV cache, and so go through the model in one forward pass."""

import torch
from transformers import PreTrainedConfig

from tenor.engine.kv_cache import KVCache
from tenor.engine.sequence import Sequence, SequenceGroup


class Batch:
    """Its rows are those of its groups in order, padded on the left to the longest."""

    def __init__(self, groups: list[SequenceGroup], joinable_for: PreTrainedConfig | None) -> None:
        self.groups, self.joinable = groups, joinable_for is not None
        self.cache = KVCache(joinable_for=joinable_for)
        # True until the model has read the prompts to their end.
        self.is_prefilling = True
        self._index_rows()

    @property
    def length(self) -> int:
        return max(group.length for group in self.groups)

    def drop_finished(self) -> None:
        """Bring the cache in line with the groups, whose sequences may have forked, finished or been cancelled."""
        self.groups = [group for group in self.groups if group.sequences]
        rows = [self._row_of[sequence] for group in self.groups for sequence in group.rows]
        if rows and rows != list(range(self.num_rows)):
            # Each row has one token that the model has yet to read.
            self.cache.keep_last(self.length - 1)
            self.cache.select(torch.tensor(rows, device=self.groups[0].tokens.device))
            self._index_rows()

    def join(self, others: list["Batch"]) -> None:
        """Take over the rows of `others`. All of the batches are joinable, and past their prompts."""
        self.groups += [group for other in others for group in other.groups]
        self.cache.join([other.cache for other in others])
        self._index_rows()

    def _index_rows(self) -> None:
        self._row_of: dict[Sequence, int] = {}
        self.num_rows = 0
        for group in self.groups:
            for sequence, row in zip(group.sequences, group.row_indices(), strict=True):
                self._row_of[sequence] = self.num_rows + row
            self.num_rows += len(group.rows)
