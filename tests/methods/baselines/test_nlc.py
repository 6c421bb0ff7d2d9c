import math

import pytest
import torch
from torch.testing import assert_close

from tenor import TenorError
from tenor.interventions.protocols import RULED_OUT
from tenor.methods.baselines.nlc import penalties, pointwise_mutual_information
from tests import tiny
from tests.tiny import own_log_probs, steered_log_probs


@pytest.fixture(scope="module")
def manners():
    texts = {"kind": [f"so fine {n}" for n in "!?.,;"] * 4, "rude": [f"so ugh {n}" for n in "!?.,;"] * 4}
    return tiny.train(tiny.model(), "nlc", texts)


def test_mutual_information_takes_the_labels_as_equally_likely():
    found = pointwise_mutual_information(torch.tensor([[30.0, 10.0], [1.0, 3.0]]), 1e-9)
    assert_close(found.exp(), torch.tensor([[1.5, 0.5], [0.5, 1.5]]))


def test_a_rare_word_needs_more_proof():
    found = pointwise_mutual_information(torch.tensor([[1.0, 8.0, 0.0], [0.0, 0.0, 9.0]]), 1)[0]
    assert_close(found[:2].exp(), torch.tensor([4 / 3, 1.8]))


def test_only_unwanted_labels_are_penalised_and_at_full_strength_banned():
    strengths = torch.tensor([[1, 0, 0, 0], [0, 1 / 3, 1 / 3, 1 / 3], [0.5, 0, 0, 0]])
    half = math.log(0.5)
    assert_close(penalties(strengths), torch.tensor([[0, *[RULED_OUT] * 3], [RULED_OUT, 0, 0, 0], [0, *[half] * 3]]))


@pytest.mark.parametrize(
    ("prompt", "banned"), [("so ug", "h"), ("Ug", "h"), ("so u", ""), ("so fin", ""), ("ug s", ""), ("g", "")]
)
def test_a_word_of_several_tokens_is_stopped_at_its_last(manners, model, tokenizer, prompt, banned):
    [found], _ = steered_log_probs(model, manners.away_from("rude"), tokenizer.encode(prompt))
    assert tokenizer.decode((found.exp() == 0).nonzero()[:, 0]) == banned


def test_below_full_strength_the_penalty_is_finite(manners, model, tokenizer):
    [found], _ = steered_log_probs(model, manners.toward("kind", 0.75), tokenizer.encode("ug"))
    expected = own_log_probs(model, tokenizer.encode("ug"))[-1].exp()
    expected[tokenizer.encode("h")] /= 4
    assert_close(found.exp(), expected / expected.sum())


def test_the_threshold_decides_which_words_are_banned(manners, model, tokenizer):
    found, _ = steered_log_probs(model, manners.with_options(threshold=0.69).toward("kind"), tokenizer.encode("ug"))
    assert_close(found, own_log_probs(model, tokenizer.encode("ug"))[-1:])


def test_nothing_is_stronger_than_a_ban(manners):
    with pytest.raises(TenorError, match="at most 1"):
        manners.toward("kind", 1.5)
