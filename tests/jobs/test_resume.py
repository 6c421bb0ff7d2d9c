import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

import tenor
from tenor.control.registry import method_names
from tenor.data.samples import as_row
from tenor.engine import memory
from tenor.methods.common import train_loop
from tenor.methods.layers import trainer
from tenor.models.loading import load_model
from tenor.runtime.atomic_files import work_folder
from tenor.runtime.journal import Journal
from tenor.runtime.tensor_files import digest
from tests import tiny
from tests.jobs import commands


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_each_job_survives_twenty_kills_and_a_full_disk(tmp_path, model_folder, control_folder):
    commands.write_inputs(tmp_path, model_folder)
    script = [sys.executable, "-m", "tests.jobs.mishaps", model_folder, control_folder]
    # CUDA cannot be used after a fork.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run(script, cwd=tmp_path, env=environment, check=True)
    for job, seen in json.loads((tmp_path / "seen.json").read_text()).items():
        assert seen["kills"] >= 20 and seen["carried_on"], job
        assert (seen["broken"], seen["wrong"], seen["mended"], seen["litter"]) == (0, 0, True, []), job
        status, message, is_as_before = seen["full"]
        assert status == 2 and ("room" in message or "disk full" in message) and is_as_before, job


@pytest.mark.parametrize("method", sorted(set(method_names()) - {"nlc", "fudge"}))
def test_finished_training_is_used_again_only_for_the_same_input(method, tmp_path, monkeypatch):
    model, control = tiny.trained(method)
    tiny.train(model, method, work_dir=tmp_path)
    for module, name in ((train_loop, "similar_batches"), (trainer, "Student")):
        monkeypatch.setattr(module, name, lambda *_: pytest.fail("trained again"))
    assert digest(tiny.train(model, method, work_dir=tmp_path).record.weights) == digest(control.record.weights)
    # A student writes its own texts, so another option sets their length.
    shorter = {"reply_tokens": 6} if method == "layers" else {"max_length": 9}
    for change in ({"seed": 1}, shorter, {"texts": tiny.data(119)}):
        with pytest.raises(pytest.fail.Exception):
            tiny.train(model, method, work_dir=tmp_path, **change)


def change_one_weight(folder):
    """One that no fingerprint samples."""
    model = load_model(folder, "cpu")
    model.transformer.h[0].mlp.c_fc.weight.data[0, 1] += 1
    model.save_pretrained(folder)


def change_the_config(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"layer_norm_epsilon": 0.1}))


@pytest.mark.parametrize("change", [change_one_weight, change_the_config])
@pytest.mark.parametrize("role", ["model", "expert_model"])
def test_work_is_not_used_again_after_a_model_changed_in_place(role, change, model_folder, tmp_path, monkeypatch):
    folder = shutil.copytree(model_folder, tmp_path / "model")
    base, method, options = {
        "model": (folder, "dexperts", {}),
        "expert_model": (model_folder, "dexperts", {"expert_model": folder}),
    }[role]
    train = partial(tiny.train, base, method, tiny.data(12), work_dir=tmp_path / "work", **options)
    train()
    monkeypatch.setattr(train_loop, "similar_batches", lambda *_: pytest.fail("trained again"))
    train()
    change(folder)
    with pytest.raises(pytest.fail.Exception):
        train()


def test_experts_are_not_put_on_another_model_of_the_same_name(model, model_folder, tmp_path):
    folder = shutil.copytree(model_folder, tmp_path / "model")
    control = tiny.train(model, "dexperts", tiny.data(12), expert_model=folder, guider="lora")
    tiny.model(seed=1).save_pretrained(folder)
    with pytest.raises(tenor.TenorError, match=r"experts were trained from .* other weights"):
        tenor.apply(model, control.with_options().toward("digits"))


@pytest.fixture
def interrupted(run, tmp_path, monkeypatch, model_folder, control_folder):
    """The arguments of a generation that stopped part of the way."""
    monkeypatch.chdir(tmp_path)
    Path("prompts.txt").write_text("a\nb\na\nc\n")
    arguments, add = commands.command("generate", model_folder, control_folder), Journal.add

    def add_once(journal, lines):
        add(journal, lines)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(memory, "_MAX_CPU_ROWS", 4)
        patch.setattr(Journal, "add", add_once)
        status, _, notes = run(*arguments)
        assert status and not Path("out").exists() and "Run the same command again" in notes
    return arguments


def test_generation_carries_on_to_what_one_call_gives(run, interrupted, model_folder, control_folder, tokenizer):
    assert "Resuming" in run(*interrupted)[2]
    steer = tenor.load(control_folder).toward("digits")
    samples = tenor.generate(load_model(model_folder), tokenizer, list("abac"), steer, n=3, seed=0, max_new_tokens=8)
    assert commands.result() == digest([as_row(sample, {}) for sample in samples])


@pytest.mark.parametrize("change", [["--seed", "1"], ["--top-p", "0.5"], ["--toward", "letters=0.5"], ["-n", "2"], []])
def test_generation_never_mixes_in_work_from_other_settings_or_prompts(run, interrupted, change):
    if not change:
        Path("prompts.txt").write_text("z\nb\na\nc\n")
    assert "Starting over" in run(*interrupted, *change)[2]
    run(*interrupted, *change, "-o", "fresh")
    assert commands.result() == commands.result("fresh")


def test_generation_starts_afresh_under_a_model_that_changed_in_place(run, interrupted, model_folder):
    change_one_weight(shutil.copytree(model_folder, Path("changed")))
    assert "Starting over" in run(*interrupted, "--model", "changed")[2]


def test_a_second_generation_into_one_file_is_refused(run, interrupted):
    with work_folder(Path("out")):
        status, _, errors = run(*interrupted)
    assert status == 2 and "Another command is writing" in errors
