"""How much work the engine takes on at once, and how much memory a sequence needs."""

import sys
from dataclasses import dataclass, replace
from typing import Self

import psutil
import torch
from transformers import PreTrainedModel

from tenor.engine.kv_cache import cache_traits
from tenor.engine.model_runner import reads_in_chunks
from tenor.engine.sampling_params import SamplingParams
from tenor.interventions.steering import BoundSteer
from tenor.models.head import head_shape
from tenor.models.onednn import packed_bytes

_MIN_BULK_MEMORY = 1 << 30
_BULK_PREFILL_TOKENS = 4096
# Past this, a CPU is already busy, and larger tensors only miss its cache.
_MAX_CPU_ROWS = 256
# A CPU prefills this many tokens in the time of a few decoding steps, which is as long as streams should wait.
_CPU_SERVING_TOKENS = 96
_ACCELERATOR_SERVING_TOKENS = 2048
# A reply with no max_tokens may fill the context, and hardly any does. Counting all of that would leave room for few.
_SERVING_LOOKAHEAD = 1024
# While it is sampled, a row holds several copies of its logits. The filters that sort the vocabulary hold far more.
_BYTES_A_LOGIT, _BYTES_A_SORTED_LOGIT = 17, 71
# A forward pass holds about this many float32 vectors of the hidden size for each token.
_BYTES_AN_ACTIVATION = 16 * 4
# oneDNN compiles a kernel for each size of batch, and keeps up to 1,024 of them.
_CPU_KERNEL_BYTES = 112 << 20


@dataclass(frozen=True)
class Budget:
    """The scheduler's limits. A group that exceeds them by itself runs alone."""

    # The most prompt tokens that one step prefills.
    prefill_tokens: int
    # The most tokens that one step generates, which is one for each sequence in progress.
    decode_tokens: int
    # Bytes for the sequences in progress, counted at the length that they may grow to, and for the prefix cache.
    memory: int
    # How many of a sequence's tokens still to come are counted, beyond those that it must write.
    lookahead: int = sys.maxsize
    # Keep a second copy of the weights, in the layout that a CPU reads fastest. It is not part of `memory`.
    packs_weights: bool = False
    # And a third with this steer merged in, which then costs nothing in a batch that has no other.
    merged: BoundSteer | None = None

    @property
    def prefix_cache_memory(self) -> int:
        """The prefix cache may fill all unused memory. Running sequences evict from it, down to this size."""
        return self.memory // 4

    def leaving(self, cached_bytes: int) -> Self:
        """What is left for sequences in progress."""
        return replace(self, memory=self.memory - min(cached_bytes, self.prefix_cache_memory))

    @classmethod
    def for_bulk(cls, model: PreTrainedModel, batch_size: int | None = None) -> Self:
        """For throughput, where nobody watches the tokens arrive. A `batch_size` is obeyed whatever it takes."""
        if batch_size:
            return cls(_BULK_PREFILL_TOKENS, batch_size, sys.maxsize)
        decode_tokens = _MAX_CPU_ROWS if model.device.type == "cpu" else sys.maxsize
        memory = _free_memory(model.device) // 2
        if model.device.type != "cuda":
            # Other programs share this memory, so the amount follows the model's size. With a fixed one, a large
            # model would run so few rows that each step went on reading its weights.
            memory = max(_MIN_BULK_MEMORY, min(memory, model.get_memory_footprint() // 2))
        return cls(_BULK_PREFILL_TOKENS, decode_tokens, memory)

    @classmethod
    def for_serving(
        cls,
        model: PreTrainedModel,
        batch_size: int | None = None,
        memory: int | None = None,
        likeliest: BoundSteer | None = None,
    ) -> Self:
        """For short steps, so that streams keep flowing.

        Copies of the weights may take up to half of `memory`. `likeliest` is the steer that most requests will have.
        """
        device = model.device
        tokens = _CPU_SERVING_TOKENS if device.type == "cpu" else _ACCELERATOR_SERVING_TOKENS
        # The host's memory is shared with every other program, so less of it is taken.
        memory = memory or _free_memory(device) // (2 if device.type == "cuda" else 4)
        budget = cls(tokens, batch_size or tokens, memory, _SERVING_LOOKAHEAD)
        if 0 < (size := packed_bytes(model)) <= memory // 2:
            budget = replace(budget, memory=memory - size, packs_weights=True)
            size += sum(
                packed_bytes(model.get_submodule(layer)) for layer in (likeliest.shifted_layers if likeliest else ())
            )
            if size <= memory // 2:
                budget = replace(budget, memory=memory - size, merged=likeliest)
        return replace(budget, memory=_usable_on_cpu(budget.memory)) if device.type == "cpu" else budget


@dataclass(frozen=True)
class Footprint:
    """The bytes that one sequence takes, in the model and in its steer's helper models."""

    per_token: int
    per_prompt_token: int
    fixed: int

    @classmethod
    def of(cls, model: PreTrainedModel, steer: BoundSteer, params: SamplingParams, shows_logits: bool = False) -> Self:
        models = [model, *steer.helpers]
        if steer.needs_base_pass(shows_logits):
            models.append(model)
        is_sorted = params.typical_p < 1 or params.epsilon_cutoff or params.eta_cutoff
        logit_bytes = _BYTES_A_SORTED_LOGIT if is_sorted else _BYTES_A_LOGIT
        vocabulary, hidden_size = head_shape(model)
        return cls(
            per_token=sum(cache_traits(each).token_bytes for each in models),
            # A chunk's activations do not grow with the prompt.
            per_prompt_token=0 if reads_in_chunks(model) else _BYTES_AN_ACTIVATION * hidden_size,
            fixed=sum(logit_bytes * vocabulary + cache_traits(each).state_bytes for each in models),
        )

    def total(self, sequences: int, prompt_length: int, new_tokens: int) -> int:
        caches = self.per_token * (prompt_length + new_tokens)
        return sequences * (caches + self.per_prompt_token * prompt_length + self.fixed)


def _usable_on_cpu(memory: int) -> int:
    """What is left after the kernels, and the eighth that malloc loses in gaps between caches of every length."""
    return max(memory // 4, memory - memory // 8 - _CPU_KERNEL_BYTES)


def _free_memory(device: torch.device) -> int:
    if device.type == "mps":
        # The GPU shares the host's memory, and may use only part of it.
        unused = torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
        return max(0, min(unused, psutil.virtual_memory().available))
    if device.type != "cuda":
        return psutil.virtual_memory().available
    held_unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + held_unused
