import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

from tenor.engine.rng import fork
from tenor.engine.sampling import NO_TOKEN, Candidates, sample
from tenor.engine.sampling_params import SamplingParams

WARPERS = {
    "temperature": hf.TemperatureLogitsWarper,
    "top_k": hf.TopKLogitsWarper,
    "top_p": hf.TopPLogitsWarper,
    "min_p": hf.MinPLogitsWarper,
    "typical_p": hf.TypicalLogitsWarper,
}
RANDOM = torch.randn(600, generator=torch.Generator().manual_seed(0))
SHAPES = {
    "peaked": 4 * RANDOM,
    "broad": RANDOM - 100,
    "flat": torch.zeros(599),
    "tied": (1.5 * RANDOM).round(),
    "banned": RANDOM.masked_fill(RANDOM < 2, -torch.inf),
}


def expected_probs(scores, arguments):
    warped = scores[None]
    for name, warper in WARPERS.items():
        warped = warper(arguments[name])(None, warped) if name in arguments else warped
    probs = warped.softmax(1)[0]
    # Which of several equal tokens transformers keeps is an accident of its sort. How many it keeps is not.
    for value in scores.unique():
        probs[scores == value] = probs[scores == value].sort().values
    return probs


def keys(count):
    return fork(torch.zeros(count, dtype=torch.long), torch.arange(count))


def frequencies(scores, arguments, draws, listed=False):
    order = torch.arange(len(scores)).flip(0)
    candidates = Candidates(scores[order].expand(draws, -1), order.expand(draws, -1))
    candidates = candidates if listed else Candidates(scores.expand(draws, -1))
    drawn = sample(candidates, SamplingParams(**{"top_k": 0} | arguments), keys(draws))
    return torch.bincount(drawn, minlength=len(scores)) / draws


def assert_same_distribution(found, expected, draws):
    assert not found[expected == 0].any()
    assert found[expected * draws > 15].all()
    common = expected * draws >= 5
    chi_squared = draws * ((found - expected)[common] ** 2 / expected[common]).sum()
    assert chi_squared < common.sum() + 5 * (2 * common.sum()) ** 0.5 + 5


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"top_p": 0.8},
        {"top_p": 0.01},
        {"top_p": 0.0},
        {"top_k": 20},
        {"top_k": 50, "top_p": 0.71, "temperature": 0.7},
        {"top_p": 0.9, "min_p": 0.1, "temperature": 1.5},
        {"top_k": 100, "typical_p": 0.5},
    ],
    ids=str,
)
def test_the_distribution_is_that_of_transformers(shape, arguments):
    found = frequencies(SHAPES[shape], arguments, 10_000)
    assert_same_distribution(found, expected_probs(SHAPES[shape], arguments), 10_000)


@given(st.lists(st.integers(-2, 2), min_size=2, max_size=12), st.sampled_from([0.137, 0.523, 0.871]), st.booleans())
def test_as_many_ties_stay_at_the_edge_of_the_nucleus_as_in_transformers(values, top_p, listed):
    scores = torch.tensor(values, dtype=torch.float32)
    found = frequencies(scores, {"top_p": top_p}, 4000, listed)
    assert_same_distribution(found, expected_probs(scores, {"top_p": top_p}), 4000)


@pytest.mark.parametrize("top_k", [0, 50])
def test_a_draw_ignores_its_neighbours_and_survives_rounding(top_k):
    generator = torch.Generator().manual_seed(1)
    scores = 2 * torch.randn(500, 5000, generator=generator)
    settings = SamplingParams(top_k=top_k, top_p=0.8)
    together = sample(Candidates(scores), settings, keys(500))
    alone = [sample(Candidates(scores[row, None]), settings, keys(500)[row, None]) for row in range(40)]
    rounded = scores + 1e-4 * torch.randn(scores.shape, generator=generator)
    assert torch.equal(torch.cat(alone), together[:40])
    assert torch.equal(sample(Candidates(rounded), settings, keys(500)), together)


@pytest.mark.parametrize("value", [-torch.inf, torch.nan])
def test_a_row_with_no_possible_token_is_marked(value):
    scores = torch.tensor([[value] * 5, [0, 0, 90, 0, 0]])
    assert sample(Candidates(scores), SamplingParams(top_p=0.5), keys(2)).tolist() == [NO_TOKEN, 2]
