"""The manual's claims that a test can hold."""

import re
from pathlib import Path

import pytest

import tenor
from tenor.core.registry import find_method, method_names
from tests import tiny

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_python_examples_run(page, model_folder, tmp_path, monkeypatch):
    rows = [
        f"{text},{label}"
        for label, own in zip(("positive", "negative"), tiny.data().values(), strict=True)
        for text in own
    ]
    (tmp_path / "reviews.csv").write_text("\n".join(["text,label", *rows]))
    monkeypatch.chdir(tmp_path)
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    names = {}
    exec(example.replace("distilbert/distilgpt2", model_folder.as_posix()), names)
    assert isinstance(names["steer"], tenor.Steer)


def test_every_public_name_and_every_option_is_documented():
    assert all(
        getattr(tenor, name) and f"`{name}`" in (ROOT / "docs/python.md").read_text("utf-8") for name in tenor.__all__
    )
    options = {option for method in method_names() for option in find_method(method).options.names()}
    assert {option for option in options if f"`{option}`" not in (ROOT / "docs/methods.md").read_text("utf-8")} == set()
