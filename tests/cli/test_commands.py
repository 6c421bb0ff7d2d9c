import json
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import patch

import pytest

import tenor
from tenor.chat.reply import ReplyParts
from tenor.cli.show import StreamedSample, show_samples, show_side_by_side
from tests import tiny
from tests.exporting.steers import random_control


@pytest.fixture
def data_file(tmp_path):
    (tmp_path / "data.json").write_text(json.dumps(tiny.data()))
    return tmp_path / "data.json"


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_train_then_inspect_then_generate(run, data_file, model_folder, tmp_path):
    folder, out = tmp_path / "new/kind", tmp_path / "out.jsonl"
    assert run("train", data_file, "--model", model_folder, "-o", folder, "--set", "lambda=1/2")[0] == 0
    described = json.loads(run("inspect", folder, "--json")[1])
    assert described["labels"] == {"digits": 120, "letters": 120} and described["options"]["lambda"] == 0.5
    assert "digits (120 rows)" in run("inspect", folder)[1]
    (tmp_path / "prompts.txt").write_text("a long prompt\nb\n")
    steer = ["--control", folder, "--away-from", "Letters=0.5"]
    assert run("generate", "--prompts", tmp_path / "prompts.txt", *steer, "-n", 2, "-o", out)[:2] == (0, "")
    rows = read_lines(out)
    assert list(rows[0]) == ["prompt", "text", "prompt_index", "sample_index", "finish_reason", "steer"]
    assert [row["prompt"] for row in rows] == ["a long prompt"] * 2 + ["b"] * 2
    assert rows[0]["steer"] == {"letters": -0.5}


def test_compare_shows_both_sides(run, control_folder):
    status, out, _ = run("generate", "Hi", "--control", control_folder, "--toward", "digits=2", "--compare")
    assert status == 0 and "Base model" in out and "Steered toward digits ×2" in out and out.count("│ Hi") == 2


@pytest.mark.parametrize(
    ("context", "flags", "tokens"), [(2048, [], 160), (2048, ["--no-chat"], None), (128, [], None)]
)
def test_a_comparison_of_replies_has_room_for_their_endings(run, tmp_path, context, flags, tokens):
    model = tiny.model("llama", max_position_embeddings=context)
    model.save_pretrained(tmp_path / "model")
    tiny.tokenizer(chat=True).save_pretrained(tmp_path / "model")
    random_control(model).save_pretrained(tmp_path / "control")
    command = ["generate", "Hi", "--model", tmp_path / "model", "--control", tmp_path / "control", "--toward", "pirate"]
    with patch("tenor.generate", wraps=tenor.generate) as generate:
        assert run(*command, "--chat", *flags, "--compare")[0] == 0
    assert {call.kwargs.get("max_new_tokens") for call in generate.call_args_list} == {tokens}


def test_no_summary_in_the_list_of_commands_is_cut_short(run):
    assert "..." not in run("--help")[1].partition("Commands:")[2]


def test_with_no_control_the_base_model_runs(run, model_folder, model, tokenizer, tmp_path):
    run("generate", "", "--model", model_folder, "--seed", 1, "--top-k", 0, "--device", "cpu", "-o", tmp_path / "o")
    assert read_lines(tmp_path / "o")[0]["text"] == tenor.generate(model, tokenizer, "", seed=1, top_k=0)[0].text


def test_a_shared_label_or_option_takes_its_folders_name(run, control_folder, tmp_path):
    both = ["--control", control_folder, "--control", shutil.copytree(control_folder, tmp_path / "other")]
    status, _, err = run("generate", "a", *both, "--toward", "digits")
    assert status == 2 and "'kind:digits', 'other:digits'" in err
    steer = ["--toward", "kind:digits", "--away-from", "other:digits=0.2", "--set", "other:guard=5"]
    assert run("generate", "a", *both, *steer, "-o", tmp_path / "o")[0] == 0
    assert read_lines(tmp_path / "o")[0]["steer"] == {"kind:digits": 1, "other:digits": -0.2}


def test_the_chat_template_is_used_if_the_control_trained_with_it(run, tmp_path):
    tiny.model().save_pretrained(tmp_path / "model")
    tiny.tokenizer(chat=True).save_pretrained(tmp_path / "model")
    tiny.train(tmp_path / "model", chat=True, epochs=1).save_pretrained(tmp_path / "control")
    command = ["generate", "Hi", "--control", tmp_path / "control", "--toward", "digits", "--seed", 0]
    assert run(*command)[1] == run(*command, "--chat")[1] != run(*command, "--no-chat")[1]


def test_methods_lists_the_methods_and_their_options(run):
    assert "dexperts" in run("methods")[1]
    assert all(name in run("methods", "chrt")[1] for name in ("lambda", "margin", "kappa", "blocks", "guard"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a", "--toward", "words"], "'digits', 'letters'"),
        (["a", "--toward", "digits=nan"], "finite number"),
        (["a", "--toward", "digits=lots"], "not a number"),
        (["a"], "--toward or --away-from"),
        (["--toward", "digits"], "one prompt"),
        (["a" * 200, "--toward", "digits"], "too long"),
        (["a", "--toward", "digits", "--guard", "tight"], "--guard takes"),
        (["a", "--toward", "digits", "--set", "blocks=3"], "fixed in training"),
        (["a", "--toward", "digits", "--set", "guard"], "NAME=VALUE"),
        (["a", "--toward", "digits", "--device", "abacus"], "abacus"),
        (["a", "--toward", "digits", "--dtype", "int3"], "bfloat16"),
        (["a", "--toward", "digits", "--model", "./no/such/model"], "Cannot load the model"),
        (["a", "--toward", "digits", "-o", "."], "is a folder"),
    ],
)
def test_a_users_fault_is_one_message_and_status_2(run, control_folder, arguments, message):
    status, out, err = run("generate", "--control", control_folder, *arguments)
    assert (status, out, err.count("Error: ")) == (2, "", 1) and message in err


def test_an_output_that_would_lose_something_is_refused_first(run, data_file):
    status, _, err = run("train", data_file, "--model", "./no/such/model", "-o", data_file.parent)
    assert status == 2 and "holds other things ('data.json')" in err
    status, _, err = run("generate", "--prompts", data_file, "--model", "./no/such/model", "-o", data_file)
    assert status == 2 and "also an input" in err


def test_generated_text_stays_text_in_a_terminal(capsys):
    sample = tenor.Sample("[bold]a", "\x1b[2J[/red] :smile:\r", 0, 0, "length", {"[/x]": 1})
    show_samples([sample], chat=False)
    show_side_by_side([[sample]], chat=False)
    out = capsys.readouterr().out
    assert out.count(r"[bold]a\x1b[2J[/red] :smile:") == 2 and "[/x]" in out and not {"\x1b", "\r"} & set(out)


def test_help_and_inspect_do_not_import_torch(control_folder):
    for arguments in (["--help"], ["generate", "--help"], ["inspect", control_folder]):
        command = [sys.executable, "-X", "importtime", "-m", "tenor", *arguments]
        imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        assert " tenor.cli\n" in imported and " torch\n" not in imported


def test_a_wrong_flag_or_file_is_refused_before_torch_is_imported(control_folder, write, tmp_path):
    voice = ["train", "--label", "mine", "--model", "./model", "-o", str(tmp_path / "voice")]
    steer = ["--control", str(control_folder), "--toward", "digits"]
    cases = {
        "There is no control": ["generate", "a", "--control", "nowhere"],
        "is not a control": ["serve", "--port", "0", "--control", str(tmp_path)],
        "Say where": ["generate", "a", *steer[:2], "-o", str(tmp_path / "out.jsonl")],
        "'digit'": ["export", *steer[:3], "digit", "-o", str(tmp_path / "out")],
        "need a control": ["generate", "a", *steer[2:]],
        "Name a control": ["generate", "a"],
        "top_p cannot be": ["generate", "a", *steer, "--top-p", "2"],
        "'half'": ["generate", "a", *steer, "--dtype", "half"],
        "'int3'": ["serve", "--port", "0", *steer[:2], "--quantize", "int3"],
        "no such folder": ["generate", "a", "--model", "./no/such/model"],
        "NAME=VALUE": ["generate", "a", *steer, "--template-argument", "thinking"],
        "no draft or rewrite column": [*voice, "--rewrites", str(write("sheet.csv", "prompt,reply\nHi,Hello"))],
        "missing.jsonl": [*voice, "--examples", "missing.jsonl"],
        "and Tenor found 1.": [*voice, "--examples", str(write("post.md", "Well met, friend."))],
        "give it as --rewrites": ["inspect", str(write("edits.csv", "prompt,draft,rewrite\nHi,Hello,Ahoy"))],
        "no preset 'posh'": [*voice, "--preset", "posh"],
        "what kind of file": ["drafts", "--model", "./model", "-o", "drafts.doc"],
        "no label column": [voice[0], str(tmp_path / "sheet.csv"), *voice[3:], "--text-column", "reply"],
        "posts.txt": [*voice, "posts.txt", "--judge", "./judge"],
        "asks.txt": ["drafts", "--model", "./model", "-o", str(tmp_path / "drafts.csv"), "--prompts", "asks.txt"],
        "samples.jsonl": ["evaluate", "samples.jsonl", "--judge", "./judge", "--label", "a"],
        "rated.csv": ["judge", "rated.csv", "-o", str(tmp_path / "judge")],
        "mine.txt": ["sweep", *steer[:2], "--prompts", "mine.txt"],
        "quiz.csv": ["sweep", *steer[:2], "--questions", "quiz.csv"],
        "more.txt": ["corpus", "add", str(control_folder), "more.txt"],
    }
    script = f"""
import contextlib, sys, tenor.cli
for arguments in {list(cases.values())}:
    with contextlib.suppress(SystemExit):
        tenor.cli.main(arguments)
assert "torch" not in sys.modules and "transformers" not in sys.modules
"""
    errors = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stderr
    for wanted, error in zip(cases, errors.splitlines(), strict=True):
        assert wanted in error


@pytest.mark.parametrize("flags", [[], ["--explain"]])
def test_a_terminal_gets_the_same_text_as_it_is_written(run, control_folder, monkeypatch, flags):
    command = "generate", "ab\x1b", "--control", control_folder, "--toward", "digits", "--seed", 1, *flags
    whole, steps, show = run(*command)[1], [], StreamedSample.show
    monkeypatch.setattr(StreamedSample, "show", lambda self, *step: show(self, *step) or steps.append(step))
    terminal = SimpleNamespace(stdout=SimpleNamespace(isatty=lambda: True))
    monkeypatch.setattr(sys.modules["tenor.cli.generate"], "sys", terminal)
    assert run(*command)[1] == whole
    assert sum(bool(parts.text) for parts, _ in steps) > 5


@pytest.mark.parametrize("answer", ["", "Yes."])
def test_a_streamed_thought_is_set_apart_from_the_answer(capsys, answer):
    shown = StreamedSample("Well?", chat=True)
    for parts in (ReplyParts(reasoning="Let me"), ReplyParts(), ReplyParts(reasoning=" see", text=answer)):
        shown.show(parts, False)
    shown.show(ReplyParts(), True)
    assert capsys.readouterr().out == f"> Well?\n(Thought: Let me see)\n{answer}\n"


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_a_signal_in_training_leaves_the_earlier_control_whole(data_file, model_folder, control_folder, tmp_path, name):
    folder = shutil.copytree(control_folder, tmp_path / "kind")
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    command = ["train", data_file, "--model", model_folder, "-o", folder, "--set", "epochs=1000"]
    with subprocess.Popen(
        [sys.executable, "-m", "tenor", *command],
        stderr=subprocess.PIPE,
        text=True,
        # A shell starts background jobs with SIGINT ignored, and children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        next(line for line in process.stderr if line.startswith("Training on"))
        process.send_signal(getattr(signal, name))
        assert "Traceback" not in process.stderr.read()
    assert process.returncode in (130, -signal.SIGKILL)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before
