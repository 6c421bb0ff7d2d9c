"""A control that would loop brings a repetition penalty, unless someone has chosen one."""

import pytest
from transformers import GenerationConfig

import tenor
from tests import tiny

GREEDY = {"do_sample": False, "max_new_tokens": 30, "min_new_tokens": 30}


def written(model, steer, **arguments):
    found = tiny.texts(tenor.generate(model, tiny.tokenizer(), tiny.PROMPTS, steer, **GREEDY, **arguments))
    view = tenor.apply(model, steer)
    assert found == [tiny.continuations(view, [prompt], **GREEDY, **arguments)[0] for prompt in tiny.PROMPTS]
    return found


@pytest.mark.parametrize(
    ("options", "own", "other"), [({"focus": 0.3}, 1.2, 1.0), ({"sharpness": 0.1}, 1.2, 1.0), ({}, 1.0, 1.2)]
)
def test_it_comes_with_focus_and_sharpness(options, own, other):
    model, control = tiny.trained()
    steer = control.with_options(**options).toward("digits")
    assert written(model, steer) == written(model, steer, repetition_penalty=own)
    assert written(model, steer) != written(model, steer, repetition_penalty=other)
    assert model.generation_config.repetition_penalty is None


def test_the_models_own_setting_stands():
    model, steer = tiny.model(), tiny.trained()[1].with_options(focus=0.3).toward("digits")
    unpenalised = written(model, steer, repetition_penalty=1.0)
    model.generation_config.repetition_penalty = 1.0
    assert written(model, steer) == unpenalised


def test_an_unsteered_row_in_the_same_call_has_none(tokenizer):
    model, control = tiny.trained()
    steers = [control.with_options(focus=0.3).toward("digits"), None]
    together = tenor.generate(model, tokenizer, ["a", "a"], steers, guard=None, **GREEDY)
    alone = [tenor.generate(model, tokenizer, "a", steer, guard=None, **GREEDY)[0] for steer in steers]
    assert tiny.texts(together) == tiny.texts(alone)


@pytest.mark.parametrize(("chat", "penalty"), [(False, 1.2), (True, None)])
def test_an_export_keeps_it_and_a_chat_control_has_none(chat, penalty, model, tmp_path):
    steer = tiny.train(model, "linear", chat=chat, focus=0.3).toward("digits")
    tenor.export(model, tiny.tokenizer(chat), steer, tmp_path)
    assert GenerationConfig.from_pretrained(tmp_path).repetition_penalty == penalty
