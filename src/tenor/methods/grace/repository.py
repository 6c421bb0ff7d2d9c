"""The repository (Section 3.2): its shards as one list of items, its search, and its growth."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from itertools import accumulate
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from tenor.methods.common.tuning import under_prefix, with_prefix
from tenor.methods.grace.index import Index, build_index, unit
from tenor.methods.grace.options import GraceOptions
from tenor.methods.grace.shards import (
    SPACES,
    Encoders,
    Shard,
    Space,
    build_shard,
    divide,
    is_quantised,
    item_count,
    passages_of,
    quantised,
)
from tenor.models.encoding import Encoded
from tenor.runtime.checkpoints import CheckpointStore
from tenor.runtime.distributed import num_processes
from tenor.runtime.logging import logger
from tenor.runtime.progress import progress
from tenor.runtime.tensor_files import TensorFile

_INDEX = "index"
# The index's distances are rough, so it proposes this many items for each one wanted, and their keys decide.
_CANDIDATES_AN_ITEM = 3
# Equal prefixes are common, and rounding alone would choose among them. Within a step of this grid, the first wins.
_COSINE_STEPS = 4096
_QUERIES_A_PASS = 32
# Controls that differ only in their options share their parts, and so their indexes.
_OPEN_INDEXES: WeakKeyDictionary[TensorFile, dict[Space, Index]] = WeakKeyDictionary()


class Repository:
    """Items are numbered through the shards in order. It lives on the CPU, wherever the model is."""

    def __init__(self, parts: Mapping[str, TensorFile]) -> None:
        self.parts = [part for name, part in parts.items() if name != _INDEX]
        self.shards: list[Shard] = [part.tensors for part in self.parts]
        self._index = parts.get(_INDEX)
        self._starts = list(accumulate(map(item_count, self.shards), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    @cached_property
    def attributes(self) -> Tensor:
        """vᶜ [items, labels]."""
        return torch.cat([shard["attributes"] for shard in self.shards])

    @cached_property
    def next_tokens(self) -> Tensor:
        """The token [items] that really follows each prefix."""
        return torch.tensor([token for shard in self.shards for each in passages_of(shard) for token in each.text])

    def search(self, space: Space, queries: Tensor, count: int, probes: int) -> list[Tensor]:
        """The `count` nearest items by cosine to each standardised query [rows, hidden_size], in order of number."""
        queries = unit(queries.cpu())
        if self._index is None:
            everything = torch.arange(len(self))
            cosines = (row for some in queries.split(_QUERIES_A_PASS) for row in self._all_cosines(space, some))
            return [_nearest(everything, row, count) for row in cosines]
        opened = _OPEN_INDEXES.setdefault(self._index, {})
        if space not in opened:
            opened[space] = Index(under_prefix(self._index.tensors, f"{space}."))
        found = []
        for query in queries:
            items = opened[space].candidates(query, _CANDIDATES_AN_ITEM * count, probes).sort().values
            keys = self.gather(f"{space}.keys", items).float()
            found.append(_nearest(items, keys @ query / keys.norm(dim=1).clamp(min=1e-12), count))
        return found

    def gather(self, name: str, items: Tensor) -> Tensor:
        """The rows of one of the shards' tensors for `items`, which are in rising order."""
        numbers = items.numpy()
        groups = np.split(numbers, np.searchsorted(numbers, self._starts[1:-1]))
        pieces = zip(self.shards, groups, self._starts, strict=False)
        return torch.from_numpy(
            np.concatenate([shard[name].numpy()[members - start] for shard, members, start in pieces])
        )

    def standard_states(self, space: Space, items: Tensor) -> Tensor:
        return unit(self.gather(f"{space}.keys", items)) * self.gather(f"{space}.norms", items)[:, None]

    def text_around(self, item: int) -> tuple[list[int], list[int]]:
        """The tokens of an item's passage before it, and those from its next token on."""
        number = int(np.searchsorted(self._starts, item, "right")) - 1
        shard, item = self.shards[number], item - self._starts[number]
        contexts, lengths = shard["passages.lengths"].numpy().T
        ends = lengths.cumsum()
        passage = int(np.searchsorted(ends, item, "right"))
        tokens, end = shard["passages.tokens"][int(contexts[: passage + 1].sum()) :], int(ends[passage])
        return tokens[end - int(lengths[passage]) : item].tolist(), tokens[item:end].tolist()

    def _all_cosines(self, space: Space, queries: Tensor) -> Tensor:
        by_shard = (
            queries @ shard[f"{space}.keys"].T / shard[f"{space}.norms"].clamp(min=1e-12) for shard in self.shards
        )
        return torch.cat(list(by_shard), 1)


def _nearest(items: Tensor, cosines: Tensor, count: int) -> Tensor:
    ranks = (cosines * _COSINE_STEPS).round().long() * len(items) - torch.arange(len(items))
    return items[ranks.topk(min(count, len(items)), sorted=False).indices.sort().values]


def grow(
    parts: Mapping[str, TensorFile],
    corpus: Sequence[Encoded],
    encoders: Encoders,
    encoders_checksum: str,
    options: GraceOptions,
    checkpoints: CheckpointStore,
) -> dict[str, TensorFile]:
    """The repository's `parts`, with a shard at a time added for `corpus`."""
    shards = (earlier := Repository(parts)).parts
    new_items = sum(len(passage.text) for passage in corpus)
    is_large = new_items + len(earlier) > options.exact_items
    todo = [
        (passages, [encoders_checksum, options.tokens_an_item_stores, is_large, passages])
        for passages in divide(corpus)
    ]
    if done := sum(
        len(passage.text) for passages, inputs in todo if checkpoints.is_done("shard", inputs) for passage in passages
    ):
        logger.info(f"Resuming: an earlier run finished {done:,} of {new_items:,} items.")
    with progress("Building the repository", (new_items - done) / num_processes()) as advance:

        def build(passages: list[Encoded]) -> Shard:
            shard = build_shard(passages, encoders, options.tokens_an_item_stores, advance)
            return quantised(shard) if is_large else shard

        shards += checkpoints.run_each("shard", [(inputs, partial(build, passages)) for passages, inputs in todo])
    return _compressed(shards, parts.get(_INDEX), checkpoints) if is_large else _named(shards)


def _compressed(
    shards: Sequence[TensorFile], earlier_index: TensorFile | None, checkpoints: CheckpointStore
) -> dict[str, TensorFile]:
    """The parts of a large repository: every shard quantised, and an index of each space."""
    shards = [
        shard
        if is_quantised(shard.tensors)
        else checkpoints.run("shard", shard.sha256, partial(quantised, shard.tensors))
        for shard in shards
    ]

    def build() -> dict[str, Tensor]:
        logger.info("Indexing the repository.")
        tensors: dict[str, Tensor] = {}
        for space in SPACES:
            earlier = under_prefix(earlier_index.tensors, f"{space}.") if earlier_index else {}
            index = build_index([shard.tensors[f"{space}.keys"] for shard in shards], earlier)
            tensors |= with_prefix(index, f"{space}.")
        return tensors

    inputs = [part.sha256 for part in (*shards, earlier_index) if part]
    return _named(shards) | {_INDEX: checkpoints.run(_INDEX, inputs, build)}


def _named(shards: Sequence[TensorFile]) -> dict[str, TensorFile]:
    return {f"shard-{number:05}": shard for number, shard in enumerate(shards)}
