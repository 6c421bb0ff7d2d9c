"""Where commands write: volumes, a control's own files, what a kill left, and a full disk."""

import os
import sys
from pathlib import Path

import pytest
from transformers import GenerationConfig

import tenor
from tests import tiny
from tests.exporting.steers import mix


@pytest.fixture
def export(run, model_folder, tmp_path):
    tiny.train(model_folder, "linear", tiny.data(12), guard=None).save_pretrained(tmp_path / "c")
    return lambda target: run("export", "--control", tmp_path / "c", "--toward", "digits", "-o", target)


@pytest.fixture
def volume(tmp_path, monkeypatch):
    """An empty folder that acts as a mount point: nothing can be renamed into it from outside, or onto it."""
    (folder := tmp_path / "volume").mkdir()
    (folder / "lost+found").mkdir()

    def on_one_file_system(move):
        def checked(source, target, **arguments):
            if Path(target) == folder or (folder in Path(source).parents) != (folder in Path(target).parents):
                raise OSError(18, "Invalid cross-device link")
            return move(source, target, **arguments)

        return checked

    for name in ("rename", "replace", "link"):
        monkeypatch.setattr(os, name, on_one_file_system(getattr(os, name)))
    monkeypatch.setattr(Path, "is_mount", lambda path: path == folder)
    return folder


def test_an_export_fills_an_empty_volume(export, volume):
    assert export(volume)[0] == 0
    assert (volume / "config.json").exists() and not list(volume.glob(".*"))


def test_a_control_is_saved_to_an_empty_volume(control, volume):
    control.save_pretrained(volume)
    assert tenor.load(volume).labels == control.labels and not list(volume.glob(".*"))


def test_samples_cannot_overwrite_a_control(run, control, tmp_path):
    control.save_pretrained(tmp_path)
    for file in tmp_path.iterdir():
        before = file.read_bytes()
        status, _, errors = run("generate", "ab", "--control", tmp_path, "-o", file)
        assert status == 2 and "part of a control" in errors and file.read_bytes() == before


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="no /dev/full")
def test_a_full_disk_under_standard_output_is_one_message(run, control_folder, monkeypatch):
    with monkeypatch.context() as patched, Path("/dev/full").open("w") as full:
        patched.setattr(sys, "stdout", full)
        status, _, errors = run("inspect", control_folder, "--json")
    assert status == 2 and "No space left" in errors


def test_a_full_disk_under_the_tokenizer_is_one_message(tmp_path, monkeypatch):
    def fail(*arguments, **named):
        raise Exception("No space left on device (os error 28)")

    monkeypatch.setattr(tokenizer := tiny.tokenizer(), "save_pretrained", fail)
    with pytest.raises(tenor.TenorError, match="No space left"):
        tenor.export(model := tiny.model(), tokenizer, mix(model), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_temperature_without_do_sample_is_exported_as_it_is(tokenizer, tmp_path):
    (model := tiny.model()).generation_config.temperature = 0.6
    tenor.export(model, tokenizer, mix(model), tmp_path)
    assert GenerationConfig.from_pretrained(tmp_path).temperature == 0.6


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A home folder that holds p.txt, and that is not the working folder."""
    (folder := tmp_path / "home").mkdir()
    (folder / "p.txt").write_text("ab\n")
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(folder))
    monkeypatch.chdir(tmp_path)
    return folder


def test_a_tilde_in_an_output_is_the_home_folder(run, model_folder, home):
    assert run("generate", "ab", "--model", model_folder, "--max-new-tokens", 1, "--output=~/out.jsonl")[0] == 0
    assert (home / "out.jsonl").exists() and not Path("~").exists()


@pytest.mark.parametrize("command", ["generate", "sweep"])
@pytest.mark.parametrize(("prompts", "output"), [("~/p.txt", "home/p.txt"), ("home/p.txt", "~/p.txt")])
def test_a_tilde_does_not_hide_that_an_output_is_an_input(run, control_folder, home, command, prompts, output):
    status, _, errors = run(command, "--control", control_folder, "--prompts", prompts, "-o", output)
    assert status == 2 and "is also an input" in errors and (home / "p.txt").read_text() == "ab\n"
