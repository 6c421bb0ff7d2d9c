import pytest
import torch

import tenor
from tenor.control.binding import bind_steer
from tenor.methods.chrt import equations, fitting, recipe, states
from tenor.methods.chrt.options import ChrtOptions
from tenor.methods.chrt.transformation import Transformation
from tenor.methods.common import tuning
from tenor.methods.common.calibration import scale_for_divergence
from tests import tiny


def test_the_losses_equal_values_worked_out_by_hand():
    transformed = torch.tensor([[0.0, 0.0], [0.0, 0.0]])
    positive, negative = torch.tensor([[3.0, 4.0], [1.0, 0.0]]), torch.tensor([[0.0, 2.0], [0.0, 9.0]])
    # (5 − 2 + 1) and max(1 − 9 + 1, 0), averaged.
    contrastive = equations.contrastive_loss(transformed, positive, negative, margin=1)
    preservation = equations.preservation_loss(transformed, positive)
    assert (contrastive, preservation) == (2, (9 + 16 + 1 + 0) / 4)
    assert equations.joint_loss(preservation, contrastive, 1 / 3) == pytest.approx(6.5 / 3 + 4 / 3)


def test_the_negative_state_is_the_mean_of_the_other_guiders():
    positive, negative = equations.contrast_pair(torch.tensor([[[1.0], [10.0], [5.0]]]), label=1)
    assert (positive.item(), negative.item()) == (10, 3)


def test_the_transformation_starts_as_the_identity_and_has_the_asked_shape():
    transformation, hidden = Transformation(8, blocks=3, kappa=2, dropout=0.1), torch.randn(4, 8)
    assert torch.equal(transformation(hidden), hidden)
    assert [block[0].weight.shape for block in transformation.blocks] == [(16, 8)] * 3


@torch.no_grad()
def test_strengths_that_sum_to_one_are_equation_4(model):
    first, second = (tiny.train(model, divergence="off", seed=seed) for seed in (0, 1))
    tokens = torch.arange(8).view(1, 8)
    hidden = model.transformer(tokens).last_hidden_state
    mixed = 0.7 * first.record.intervention(model)._transformations[0](hidden) + 0.3 * second.record.intervention(
        model
    )._transformations[1](hidden)
    view = tenor.apply(model, 0.7 * first.toward("digits") + 0.3 * second.toward("letters"))
    torch.testing.assert_close(view(tokens).logits, model.lm_head(mixed))


def test_the_scale_meets_the_asked_divergence():
    # softmax([ln 3, 0]) is (3/4, 1/4), whose divergence from (1/2, 1/2) is 0.130812.
    scale = scale_for_divergence(torch.zeros(1, 2), torch.tensor([[1.0, 0.0]]), 0.130812)
    assert scale == pytest.approx(1.098612, abs=1e-3)


def test_a_shift_that_only_lowers_a_rare_token_is_scaled_as_its_opposite_is():
    logits = torch.tensor([[0.0, 0.0, -6.0]])
    shifts = torch.tensor([[[0.0, 0.0, -1.0]], [[0.0, 0.0, 1.0]], [[1.0, -1.0, 0.0]]])
    toward, away = ([scale_for_divergence(logits, sign * shift, 0.3) for shift in shifts] for sign in (1, -1))
    scales, shortfall = recipe.balanced_scales(toward, away)
    assert toward[0] > 10 * toward[1]
    assert scales.tolist() == pytest.approx([toward[1], toward[1], toward[2]])
    assert shortfall.tolist() == pytest.approx([1, 0, 0], abs=0.01)


def test_a_label_with_no_words_of_its_own_is_unguarded_unless_the_user_sets_a_guard(model, tmp_path):
    clean = tiny.data()["letters"]
    texts = {"clean": clean[:60], "marked": [f"{text}777" for text in clean[60:]]}
    tiny.train(model, texts=texts, epochs=1, packing="off").save_pretrained(tmp_path / "c")
    control = tenor.load(tmp_path / "c")
    steers = [control.toward("clean"), control.away_from("marked"), control.toward("marked")]
    steers += [tiny.train(model, texts=texts, epochs=1, guard=9).toward("clean")]
    assert [bind_steer(steer, model).guard for steer in steers] == [None, None, 200, 9]


def test_a_label_that_falls_wholly_short_of_the_divergence_is_not_sharpened(model, monkeypatch):
    monkeypatch.setattr(recipe, "balanced_scales", lambda toward, away: (torch.tensor(toward), torch.tensor([1.0, 0])))
    control = tiny.train(model, epochs=1, sharpness=0.1)
    plain, hidden = control.with_options(sharpness=0), torch.randn(3, 16)
    same = [
        torch.equal(*(own.record.intervention(model).shift(hidden, label) for own in (control, plain)))
        for label in (0, 1)
    ]
    assert same == [True, False]


def test_a_larger_lambda_preserves_more(model):
    moved = [tiny.train(model, checked=True, **{"lambda": weight}).checks["divergence"] for weight in ("1/3", 0.9)]
    assert moved[0] > 2 * moved[1]


def test_only_a_dimension_that_the_guiders_move_far_more_than_the_rest_is_cut_down():
    moves = torch.tensor([1.0, -1, 1, 1, 20, -500]).expand(3, 2, 6)
    assert fitting.excess_of_outliers(moves).tolist() == pytest.approx([0, 0, 0, 0, 0, 0.93])


def test_the_papers_shift_does_not_depend_on_the_guiders_drift_in_one_dimension():
    def size_of_shift(drift):
        torch.manual_seed(0)
        hidden, move = torch.randn(2048, 32), torch.tensor([drift] + [0.02] * 31)
        found = states.States(hidden, [hidden + 2 * move, hidden + 4 * move], hidden, hidden[:0])
        options = ChrtOptions(divergence=None, epochs=10, learning_rate=0.02)
        return fitting.fit_transformations(found, options, hidden.device)[1].shift(hidden).norm(dim=1).mean().item()

    assert size_of_shift(50.0) == pytest.approx(size_of_shift(0.7), rel=0.01)


def test_states_that_spill_to_disk_give_the_same_control(model, control, monkeypatch):
    monkeypatch.setattr(states, "MAX_BYTES_IN_MEMORY", 0)
    torch.testing.assert_close(tiny.train(model).record.weights, control.record.weights, atol=0, rtol=0)


def test_a_large_model_gets_lora_unless_the_user_says(model, control, monkeypatch):
    monkeypatch.setattr(tuning, "_MAX_WEIGHTS_FOR_FULL", 10)
    chosen = [tiny.train(model, epochs=1, guider=asked).options["guider"] for asked in ("auto", "full")]
    assert [control.options["guider"], *chosen] == ["full", "lora", "full"]


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_a_guiders_head_is_frozen(architecture):
    model, control = tiny.trained("dexperts", architecture)
    for guider in control.record.intervention(model).helpers:
        assert torch.equal(guider.lm_head.weight, model.lm_head.weight)
        assert not torch.equal(*(torch.cat([p.flatten() for p in each.parameters()]) for each in (guider, model)))
