import pytest

from tests import tiny


@pytest.fixture
def model():
    return tiny.trained("grace")[0]


@pytest.fixture
def control():
    return tiny.trained("grace")[1]


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "assets"))
