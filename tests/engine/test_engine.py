"""The scheduler changes when a token is made, and never which."""

import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tenor.control.binding import bind_steer
from tenor.engine.engine import Engine
from tenor.engine.kv_cache import KVCache, cache_traits
from tenor.engine.memory import Budget
from tenor.engine.sampling_params import SamplingParams
from tenor.engine.sequence import Sequence
from tenor.interventions.protocols import HeadIntervention, LogitsIntervention, LogitsState
from tenor.interventions.steering import BoundSteer
from tests import tiny
from tests.engine.steers import count_passes, random_lora

UNSTEERED = BoundSteer()


class Request:
    def __init__(self, prompt_length, new_tokens=6, steer=UNSTEERED, n=1):
        prompt = [(7 * place + prompt_length) % 250 for place in range(prompt_length)]
        self.sequences = [Sequence(prompt, steer, 0, sample, key=prompt_length + 1000 * sample) for sample in range(n)]
        self.params = SamplingParams(max_new_tokens=new_tokens)
        self.groups = []

    def enter(self, engine):
        self.groups = engine.add_request(self.sequences, self.params)
        return self

    def alone(self, model):
        list((engine := Engine(model)).run(self.enter(engine).groups))
        return self.tokens

    @property
    def tokens(self):
        return [sequence.tokens for sequence in self.sequences]

    @property
    def is_done(self):
        return not any(group.sequences for group in self.groups)


def engine_for(model, prefill_tokens=8, decode_tokens=64, memory=sys.maxsize):
    return Engine(model, Budget(prefill_tokens, decode_tokens, memory))


def finish(engine, *requests):
    for _ in range(1000):
        engine.step()
        if all(request.is_done for request in requests):
            return
    pytest.fail("The engine is stuck.")


ARRIVALS = st.tuples(st.integers(0, 4), st.integers(1, 100), st.integers(1, 9), st.integers(0, 3), st.integers(1, 3))


@given(st.lists(ARRIVALS, min_size=1, max_size=5), st.integers(5, 40), st.integers(3, 8))
def test_a_request_is_the_same_whenever_it_arrives(arrivals, prefill_tokens, decode_tokens):
    model, control = tiny.trained()
    layers = BoundSteer({random_lora(model): [1.0, 0.0]}, guard=30)
    helped = bind_steer(tiny.trained("dexperts")[1].toward("letters"), model)
    steers = [UNSTEERED, bind_steer(control.toward("digits"), model), layers, helped]
    engine, requests, expected = engine_for(model, prefill_tokens, decode_tokens), [], []
    for steps_before, length, new_tokens, steer, n in arrivals:
        for _ in range(steps_before):
            engine.step()
        requests.append(Request(length, new_tokens, steers[steer], n).enter(engine))
        expected.append(Request(length, new_tokens, steers[steer], n).alone(model))
    finish(engine, *requests)
    assert [request.tokens for request in requests] == expected


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES | tiny.ODD_ARCHITECTURES)
def test_a_long_prompt_among_streams_is_the_same_on_every_architecture(architecture):
    model = tiny.model(architecture)
    stream = Request(3, 12).enter(engine := engine_for(model))
    engine.step()
    finish(engine, stream, long := Request(30, n=2).enter(engine))
    assert [stream.tokens, long.tokens] == [Request(3, 12).alone(model), Request(30, n=2).alone(model)]


@pytest.mark.parametrize("method", [None, "dexperts", "gedi"])
def test_a_stream_gets_a_token_for_each_chunk_of_a_long_prompt(method):
    model = tiny.model_for(method or "chrt")
    shapes = count_passes(model)
    steer = bind_steer(tiny.trained(method)[1].toward("digits"), model) if method else UNSTEERED
    stream = Request(2, 40).enter(engine := engine_for(model))
    engine.step()
    shapes.clear()
    finish(engine, Request(100, 1, steer).enter(engine))
    assert len(stream.tokens[0]) == 1 + 13
    # GeDi's helper reads its code with the first chunk.
    assert max(length for _, length in shapes) < 24


def test_short_rows_share_a_pass_and_a_long_row_runs_apart():
    model = tiny.model()
    shapes, engine = count_passes(model), engine_for(model, 128)
    for length in (2, 110, 5, 9):
        Request(length, 12).enter(engine)
        engine.step()
    engine.step()
    shapes.clear()
    engine.step()
    assert sorted(shapes) == [(1, 1), (3, 1)]


def test_requests_wait_for_memory_in_order_of_arrival(model):
    [group] = Request(60, 10).enter(Engine(model)).groups
    engine = engine_for(model, 128, memory=group.footprint.total(1, 60, 10) + group.footprint.total(1, 3, 10))
    requests = [Request(length, 10).enter(engine) for length in (60, 59, 2)]
    engine.step()
    assert [request.groups[0].has_started for request in requests] == [True, False, False]
    finish(engine, *requests)
    assert [len(request.tokens[0]) for request in requests] == [10, 10, 10]


class Failing(LogitsIntervention, LogitsState):
    def __init__(self, where):
        self._where = where

    def _reach(self, where):
        if where == self._where:
            raise RuntimeError(where)

    def start(self, strengths):
        self._reach("start")
        return self

    def prefill(self, tokens, mask, length):
        self._reach("prefill")

    def select(self, rows):
        self._reach("select")

    def shift(self, step):
        self._reach("shift")
        return 0 * step.log_probs


class FailingHead(HeadIntervention):
    def shift(self, hidden, label):
        raise RuntimeError("head")


def failing_at(where, model):
    if where == "layer":
        lora = random_lora(model)
        lora.factors = {name: (down[..., 1:], up) for name, (down, up) in lora.factors.items()}
        # It is in a shared batch by the time that it first acts.
        lora.schedule = lambda texts, generated: torch.full((len(texts), 2), generated > 2)
        return lora
    if where == "schedule":
        lora = random_lora(model)
        lora.schedule = lambda texts, generated: torch.full((len(texts), 2), 1 // (2 - generated))
        return lora
    return FailingHead() if where == "head" else Failing(where)


@pytest.mark.parametrize("where", ["start", "prefill", "select", "shift", "head", "layer", "schedule"])
def test_a_failure_ends_its_own_request_alone(model, where):
    sound = Request(4, 20).enter(engine := engine_for(model))
    engine.step()
    doomed = Request(20, 9, BoundSteer({failing_at(where, model): [1.0, 0.0]}), n=2).enter(engine)
    finish(engine, sound, doomed)
    assert doomed.groups[0].error and not sound.groups[0].error
    assert sound.tokens == Request(4, 20).alone(model)


def test_a_failure_to_join_caches_loses_no_request(model, monkeypatch):
    attempts = []

    def join(cache, others):
        attempts.append(others)
        raise MemoryError

    monkeypatch.setattr(KVCache, "join", join)
    first = Request(4, 12).enter(engine := engine_for(model))
    engine.step()
    finish(engine, first, second := Request(6, 12).enter(engine))
    assert len(attempts) == 1
    assert [first.tokens, second.tokens] == [Request(4, 12).alone(model), Request(6, 12).alone(model)]


def test_a_tokens_cache_is_measured():
    # Two layers, each with a key and a value of one head of 8 float32 numbers.
    assert cache_traits(tiny.model("llama")).token_bytes == 2 * 2 * 8 * 4
    assert cache_traits(tiny.model("mamba")).token_bytes == 0
