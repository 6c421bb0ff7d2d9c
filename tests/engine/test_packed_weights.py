"""A server's copies of the weights change its speed and nothing else."""

from copy import deepcopy

import pytest
import torch

from tenor.engine.engine import Engine
from tenor.engine.memory import Budget
from tenor.engine.sampling_params import SamplingParams
from tenor.engine.sequence import Sequence
from tenor.interventions.shifts import LayerHooks
from tenor.interventions.steering import BoundSteer
from tenor.models import onednn
from tests import tiny
from tests.engine.steers import random_lora

pytestmark = pytest.mark.skipif(not onednn._HAS_ONEDNN, reason="torch has no oneDNN for this processor")


def wide(architecture):
    model = tiny.model(architecture, hidden_size=256, intermediate_size=256, initializer_range=0.1)
    for name, bias in model.named_parameters():
        if name.endswith("bias"):
            bias.data = torch.linspace(-0.1, 0.1, len(bias))
    return model, random_lora(model)


def log_probs(model, budget, steers):
    sequences = [Sequence([5, 6, 7][row:], steer, row, forced_tokens=[8, 9]) for row, steer in enumerate(steers)]
    engine = Engine(model, budget)
    list(engine.run(engine.add_request(sequences, SamplingParams(max_new_tokens=2), num_logprobs=0)))
    return [each.log_prob for sequence in sequences for each in sequence.log_probs]


def test_copies_take_at_most_half_of_the_memory():
    model, lora = wide("qwen2")
    usual, packed = BoundSteer({lora: [0.1, 0.0]}), onednn.packed_bytes(model)
    both = packed + sum(model.get_submodule(name).weight.nbytes for name in lora.factors)
    budgets = [Budget.for_serving(model, None, size, usual) for size in (2 * packed - 1, 2 * both - 1, 2 * both)]
    # So small a budget keeps a quarter of what is left for caches.
    assert [(each.packs_weights, each.merged, each.memory) for each in budgets] == [
        (False, None, (2 * packed - 1) // 4),
        (True, None, (2 * both - 1 - packed) // 4),
        (True, usual, both // 4),
    ]


@pytest.mark.parametrize("given, for_caches", [(256, 112), (4096, 3472)])
def test_a_cpus_budget_leaves_room_for_its_kernels_and_its_allocator(given, for_caches):
    model, _ = wide("qwen2")
    memory = Budget.for_serving(model, None, (given << 20) + onednn.packed_bytes(model)).memory
    assert memory == for_caches << 20


@pytest.mark.parametrize("architecture", ["gpt2", "qwen2"])
@pytest.mark.parametrize("other", [[0.1, 0.2], [0.1, 0.3], [0.1, 0.0], [0.0, 0.0]])
def test_the_merged_copy_serves_only_a_batch_of_its_own_steer(architecture, other, monkeypatch):
    model, lora = wide(architecture)
    steers, before = [BoundSteer({lora: [0.1, 0.2]}), BoundSteer({lora: other})], deepcopy(model.state_dict())
    expected, shifts, scale = log_probs(model, None, steers), [], LayerHooks._scale
    monkeypatch.setattr(LayerHooks, "_scale", lambda *arguments: shifts.append(1) or scale(*arguments))
    found = log_probs(model, Budget.for_serving(model, None, 1 << 30, steers[0]), steers)
    assert found == pytest.approx(expected, abs=1e-4)
    assert bool(shifts) == (other != [0.1, 0.2])
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
