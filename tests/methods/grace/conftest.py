from functools import cache

import pytest

from tests import tiny


@pytest.fixture
def model():
    return tiny.trained("grace")[0]


@cache
def trained(rule, architecture="gpt2"):
    model, control = tiny.trained("grace", architecture)
    return model, control if rule == "states" else tiny.train(model, "grace", rule=rule, revisions=0)


@pytest.fixture(params=["states", "probabilities"])
def rule(request):
    return request.param


@pytest.fixture
def control(rule):
    return trained(rule)[1]


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "assets"))
