"""A sample of `benchmarks.survey`, which tries every architecture."""

import re
from pathlib import Path

import pytest

from benchmarks.survey.checks import Finding, survey
from benchmarks.survey.models import ARCHITECTURES

# Shared caches, scaling by position, three kinds of recurrent layer, one beside attention, and attention sinks.
SAMPLE = [
    "gemma4_text",
    "gemma3n_text",
    "llama4_text",
    "qwen3_5_text",
    "granitemoehybrid",
    "lfm2",
    "falcon_h1",
    "gpt_oss",
]


@pytest.mark.parametrize("architecture", SAMPLE)
def test_a_recent_architecture_works_and_shares_a_batch(architecture):
    assert survey(architecture) == Finding("works", shares_batch=True)


@pytest.mark.parametrize("architecture", ["bert", "bart", "gemma4_assistant"])
def test_what_cannot_be_steered_is_refused_as_it_is_opened(architecture):
    assert survey(architecture).verdict == "refused"


def test_the_survey_sees_a_reply_that_depends_on_its_neighbour(monkeypatch):
    monkeypatch.setattr("tenor.models.positions.RowPositions.__init__", lambda self, twin: None)
    assert survey("llama4_text").verdict == "wrong"


def test_the_manual_lists_every_architecture_and_none_as_wrong():
    table = (Path(__file__).parents[2] / "docs/models.md").read_text("utf-8").partition("| In transformers")[2]
    assert set(ARCHITECTURES) <= set(re.findall("`(.+?)`", table)) and "| Wrong" not in table
