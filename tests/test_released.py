"""A control saved by a release gives the same tokens for the same seed, with no sampling setting pinned."""

import json

import pytest

import tenor
from tests.saved_controls import ROUTES, SAVED


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("folder", sorted(SAVED.glob("format-*/*")), ids=lambda path: f"{path.parent.name}-{path.name}")
def test_a_saved_control_gives_the_tokens_that_its_release_gave(folder, route):
    recorded = json.loads((folder / "tokens.json").read_text())
    assert ROUTES[route](tenor.load(folder)) == recorded[route]
