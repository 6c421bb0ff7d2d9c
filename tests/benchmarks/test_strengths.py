import pytest

from benchmarks.comparison.strengths import Trial, chosen, search


@pytest.mark.parametrize("limit", [0.3, 0.8, 1.3, 3.1])
def test_the_search_ends_just_below_the_strength_that_costs_fluency(limit):
    trials = search(lambda strength: Trial(strength, strength / 10, strength / limit, 1), 7, 100)
    assert 0.88 * limit <= chosen(trials) <= limit


def test_the_search_stops_at_the_methods_own_limit():
    assert [trial.strength for trial in search(lambda strength: Trial(strength, 0.5, 0.7, 1), 4, 1)] == [1]


def test_repetitive_text_does_not_count_as_fluent():
    assert chosen([Trial(1, 0.6, 0.9, 0.95), Trial(2, 0.9, 0.5, 0.8)]) == 1
