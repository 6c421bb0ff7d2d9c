"""The keys and values of earlier texts, so that a prompt with the same prefix skips that much of its prefill."""

from bisect import bisect_left
from collections.abc import Hashable
from dataclasses import dataclass, field

from tenor.engine.kv_cache import RowCache
from tenor.engine.sequence import Sequence
from tenor.models.encoding import shared_length

# A match that ends inside a cached text counts in whole blocks, as in vLLM. Otherwise `cached_tokens` would let one
# client spell out another's chat, a token at a time.
_BLOCK = 16
# A shorter shared prefix is not worth a pass of its own, or a wait.
MIN_SHARED_TOKENS = 48


@dataclass(eq=False)
class _Entry:
    key: Hashable
    tokens: list[int]
    cache: RowCache


class PrefixCache:
    """Texts are kept apart by a key, which stands for all else that their keys and values depend on."""

    def __init__(self) -> None:
        self.nbytes = 0
        # Sorted by their tokens, so the text that shares most with a prompt is next to where the prompt would go.
        self._by_key: dict[Hashable, list[_Entry]] = {}
        # Each entry's bytes, with the least recently used first.
        self._sizes: dict[_Entry, int] = {}

    def find(self, key: Hashable, tokens: list[int]) -> tuple[int, RowCache]:
        """How many of the first `tokens` are cached, and a cache that starts with them."""
        length, entry = self._nearest(key, tokens)
        if entry and length < min(len(entry.tokens), len(tokens)):
            length -= length % _BLOCK
        if not (entry and length):
            return 0, {}
        self._sizes[entry] = self._sizes.pop(entry)
        return length, entry.cache

    def keep(self, key: Hashable, tokens: list[int], cache: RowCache, most_bytes: int) -> None:
        """Keep a copy of `cache` if it fits in `most_bytes`, for which the least recently used make room."""
        length, nearest = self._nearest(key, tokens)
        size = sum(keys.nbytes + values.nbytes for keys, values in cache.values())
        if length == len(tokens) or size > most_bytes:
            return
        if nearest and length == len(nearest.tokens):
            self._drop(nearest)
        self.shrink_to(most_bytes - size)
        entry = _Entry(key, tokens, {layer: (keys.clone(), values.clone()) for layer, (keys, values) in cache.items()})
        entries = self._by_key.setdefault(key, [])
        entries.insert(_place(entries, tokens), entry)
        self._sizes[entry] = size
        self.nbytes += size

    def shrink_to(self, most_bytes: int) -> None:
        while self._sizes and self.nbytes > most_bytes:
            self._drop(next(iter(self._sizes)))

    def _nearest(self, key: Hashable, tokens: list[int]) -> tuple[int, _Entry | None]:
        entries = self._by_key.get(key, [])
        place = _place(entries, tokens)
        neighbours = [(shared_length(each.tokens, tokens), each) for each in entries[max(0, place - 1) : place + 1]]
        return max(neighbours, key=lambda pair: pair[0], default=(0, None))

    def _drop(self, entry: _Entry) -> None:
        self.nbytes -= self._sizes.pop(entry)
        entries = self._by_key[entry.key]
        del entries[_place(entries, entry.tokens)]
        if not entries:
            del self._by_key[entry.key]


@dataclass
class Wave:
    """Prompts whose shared prefixes fit in the cache together. Each sequence maps to how much of it is read earlier."""

    # Sequences that only prefill, by depth: a system prompt is at 0, and each set of examples that follows it at 1.
    prefixes: dict[int, dict[Sequence, int]] = field(default_factory=dict)
    prompts: dict[Sequence, int] = field(default_factory=dict)
    prefix_tokens: int = 0


def split_into_waves(sequences: list[Sequence], most_tokens: int) -> list[Wave]:
    """Walk the tree of long prefixes that several prompts share. A wave's prefixes have at most `most_tokens`."""
    waves, stack = [Wave()], [(-1, 0, 0, sequences)]
    while stack:
        depth, parent_length, length, members = stack.pop()
        if waves[-1].prefix_tokens + length > most_tokens:
            waves.append(Wave())
        wave = waves[-1]
        if length:
            first, wave.prefix_tokens = members[0], wave.prefix_tokens + length
            prefix = Sequence(first.prompt_tokens[:length], first.steer, first.prompt_index, forced_tokens=[0])
            prefix.cache_salt = first.cache_salt
            wave.prefixes.setdefault(depth, {})[prefix] = parent_length
        branches: dict[Hashable, list[Sequence]] = {}
        for each in members:
            following = each.prompt_tokens[length : length + MIN_SHARED_TOKENS]
            branches.setdefault((each.cache_key, *following), []).append(each)
        for branch in branches.values():
            prompts = {each.prompt_index: each.prompt_tokens for each in branch}.values()
            shared = min(shared_length(*prompts), most_tokens) if len(prompts) > 1 else 0
            # A prefix takes memory from the batch, so it must save as many tokens as it holds.
            if shared >= length + MIN_SHARED_TOKENS and (len(prompts) - 1) * (shared - length) >= shared:
                stack.append((depth + 1, length, shared, branch))
            else:
                wave.prompts |= dict.fromkeys(branch, length)
    return waves


def _place(entries: list[_Entry], tokens: list[int]) -> int:
    return bisect_left(entries, tokens, key=lambda entry: entry.tokens)
