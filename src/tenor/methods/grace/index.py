"""The compressed index of a large repository: inverted lists of product-quantised keys, searched by FAISS.

It is stored as plain tensors, so it depends on no file format of FAISS. FAISS is imported only here and only when an
index is used, because it has crashed beside torch on macOS.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

# FAISS wants this many points for each list that it trains.
_POINTS_A_LIST = 40
_BITS = 4
_ROUNDS = 10


def list_count(items: int) -> int:
    return max(1, min(round(2 * math.sqrt(items)), items // _POINTS_A_LIST))


def unit(keys: Tensor) -> Tensor:
    return torch.nn.functional.normalize(keys.float(), dim=-1)


def build_index(keys: Sequence[Tensor], earlier: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """An index of each shard's `keys` [items, hidden_size]. An `earlier` one is extended until it is outgrown."""
    import faiss

    items, hidden_size = sum(map(len, keys)), keys[0].shape[1]
    if earlier and 2 * len(earlier["centroids"]) > list_count(items):
        index, codes = _restored(earlier), [earlier["codes"]]
    else:
        index, codes = _untrained(hidden_size, list_count(items)), []
        index.cp.niter = _ROUNDS
        stride = max(1, items // max(4096, _POINTS_A_LIST * index.nlist))
        index.train(torch.cat([unit(shard_keys[::stride]) for shard_keys in keys]).numpy())
    skip = sum(map(len, codes))
    for shard_keys in keys:
        if (skip := skip - len(shard_keys)) < 0:
            codes.append(torch.from_numpy(index.sa_encode(unit(shard_keys).numpy())))
    return {
        "centroids": torch.from_numpy(index.quantizer.reconstruct_n(0, index.nlist)),
        "codebook": torch.from_numpy(faiss.vector_to_array(index.pq.centroids)),
        "codes": torch.cat(codes),
    }


class Index:
    def __init__(self, stored: Mapping[str, Tensor]) -> None:
        import faiss

        # The fast form borrows the plain one's centroids.
        self._plain = _restored(stored)
        self._plain.add_sa_codes(stored["codes"].numpy())
        self._fast = faiss.IndexIVFPQFastScan(self._plain)

    def candidates(self, query: Tensor, count: int, probes: int) -> Tensor:
        """About the `count` nearest items to a unit `query` [hidden_size]. Reads more lists if these hold too few."""
        import faiss

        while True:
            settings = faiss.SearchParametersIVF(nprobe=min(probes, self._fast.nlist))
            found = torch.from_numpy(self._fast.search(query[None].numpy(), count, params=settings)[1][0])
            # FAISS fills what it did not find with -1.
            if bool((found >= 0).all()) or probes >= self._fast.nlist:
                return found[found >= 0]
            probes *= 2


def _untrained(hidden_size: int, lists: int) -> Any:
    import faiss

    pieces = hidden_size // math.gcd(hidden_size, 4)
    return faiss.index_factory(hidden_size, f"IVF{lists},PQ{pieces}x{_BITS}np", faiss.METRIC_INNER_PRODUCT)


def _restored(stored: Mapping[str, Tensor]) -> Any:
    import faiss

    index = _untrained(stored["centroids"].shape[1], len(stored["centroids"]))
    index.quantizer.add(stored["centroids"].numpy())
    faiss.copy_array_to_vector(stored["codebook"].reshape(index.pq.centroids.size()).numpy(), index.pq.centroids)
    index.is_trained = True
    return index
