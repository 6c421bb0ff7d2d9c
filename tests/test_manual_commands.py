"""Runs the manual's commands in order, in one folder, with tiny models in place of the named ones."""

import json
import random
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from typer.main import get_command

import tenor
from tenor.cli import app
from tenor.data.draft_sheets import write_drafts
from tenor.data.practice import practice_drafts, preset_rewrites
from tenor.judges.training import train_judge
from tenor.presets import find_preset, rewrites_file
from tests import tiny
from tests.evaluation.test_ratings import fill
from tests.exporting.gguf_files import write_base
from tests.server.conftest import named, running
from tests.server.test_stopping import serving_command
from tests.test_docs import PAGES, blocks

# A later page uses the controls and files that an earlier one made.
ORDER = ["docs/guides/make.md", "README.md", "docs/commands.md", "docs/evaluation.md"]
RUN_ELSEWHERE = {
    "pip": ".ci/run",
    "scripts/test": ".ci/run",
    "scripts/demo": "tests/test_real.py",
    "vllm": "benchmarks/engines",
    "llama-server": "tests/exporting/test_llama_cpp.py",
    **dict.fromkeys(("tar", "hf", "python"), "benchmarks/engines, which runs llama.cpp's converter"),
    "ollama": "benchmarks/engines",
    "mlx_lm.generate": "benchmarks/engines",
}
CHAT, PLAIN = "ibm-granite/granite-4.0-350m", "distilbert/distilgpt2"
SENTIMENT, ZERO_SHOT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "facebook/bart-large-mnli"


def commands():
    pages = sorted(PAGES, key=lambda page: (ORDER.index(page) if page in ORDER else len(ORDER), page))
    lines = [line for page in pages for own in blocks(page, "sh") for line in own.replace("\\\n", " ").splitlines()]
    found = (tuple(word for word in shlex.split(line, True) if not word.startswith("TENOR_")) for line in lines)
    return [list(words) for words in dict.fromkeys(found)]


def test_every_command_has_the_flags_that_it_shows():
    assert {words[0] for words in commands()} == {"tenor", "torchrun", *RUN_ELSEWHERE}
    for words in commands():
        if "tenor" in words:
            command, words = (
                get_command(app),
                words[words.index("tenor") + 1 : words.index(">") if ">" in words else None],
            )
            while hasattr(command, "commands"):
                command = command.commands[words.pop(0)]
            command.make_context("tenor", words)


def pirate_rewrites(*_):
    return preset_rewrites(rewrites_file(find_preset("pirate")))[:60]


def write_users_files():
    draw = random.Random(0)

    def text(alphabet):
        return " ".join("".join(draw.choices(alphabet, k=6)) for _ in range(10))

    alphabets = {"positive": "0123456789", "negative": "abcdefghij"}
    for name in ("reviews.csv", "rated.csv"):
        rows = (f"{text(alphabet)},{label}" for label, alphabet in alphabets.items() for _ in range(150))
        Path(name).write_text("\n".join(["text,label", *rows]))
    for name in ("posts.txt", "more-posts.txt"):
        Path(name).write_text("\n".join(text(alphabet) for _ in range(150) for alphabet in alphabets.values()))
    Path("prompts.txt").write_text("123\nabc\n4567\ndefg\n")
    chats = ([*row.messages, {"role": "assistant", "content": row.rewrite}] for row in pirate_rewrites())
    Path("transcripts.jsonl").write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    Path("questions.csv").write_text("prompt,answers\nOne and one?,2\n")


def shortcuts(words):
    """Flags that make a command quick, or that suit it to random models and to text that is no language."""
    if words[0] == "train":
        is_voice = {"--describe", "--preset", "--rewrites", "--examples"} & set(words)
        method = "layers" if "--teacher" in words else "grace" if "grace" in words else "chrt"
        options = (tiny.QUICK_VOICE if is_voice else tiny.QUICK[method]) | {"check_samples": 0}
        options |= {} if is_voice or method == "layers" else {"token_budget": 2000}
        judged = ["--confidence=0.5"] * ("--judge" in words) + ["--prompts=prompts.txt"] * (words[1] == "--judge")
        return [f"--set={name}={value}" for name, value in options.items()] + judged
    return {
        "judge": ["--model=encoder", "--token-budget=50000", "--learning-rate=1e-2"],
        "sweep": ["--max-new-tokens=8", "--perplexity-model=plain-model", "--embedding-model=off"],
        "evaluate": ["--perplexity-model=plain-model", "--embedding-model=off"],
        "build": ["--language=any"],
    }.get(words[words[0] == "prompts"], [])


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore::tenor.TenorWarning")
def test_every_command_runs(run, classifier, api, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # A random model can neither draft nor rewrite. tests/training has those steps.
    monkeypatch.setattr("tenor.training.drafts.draft_replies", lambda *_, **__: practice_drafts()[:60])
    monkeypatch.setattr("tenor.training.sources.description.FromDescription.write", pirate_rewrites)
    api.answer = lambda task: "OK"
    write_users_files()
    chat_model, chat_tokenizer = tiny.model("llama", max_position_embeddings=1024), tiny.tokenizer(chat=True)
    for part in (chat_model, chat_tokenizer):
        part.save_pretrained("chat-model")
    for part in (tiny.literate_model(), tiny.tokenizer()):
        part.save_pretrained("plain-model")
    write_base(chat_model, chat_tokenizer, "base.gguf")
    Path("encoder").symlink_to(classifier("a", "b", "c"))
    judges = {SENTIMENT: ("positive", "negative"), ZERO_SHOT: ("entailment", "contradiction")}
    stand_ins = {CHAT: "./chat-model", PLAIN: "./plain-model"} | {name: f"./{own[0]}" for name, own in judges.items()}
    stand_ins[f"hf://{CHAT}-GGUF/granite-4.0-350m-Q8_0.gguf"] = "base.gguf"
    for name, labels in judges.items():
        examples = tiny.examples(dict(zip(labels, tiny.data(400).values(), strict=True)))
        train_judge(examples, Path(stand_ins[name]), model="encoder", token_budget=50_000, learning_rate=1e-2)
    for name, seed in (("base.jsonl", 0), ("steered.jsonl", 1)):
        run("generate", "--prompts", "prompts.txt", "--model", "./plain-model", "--seed", seed, "-o", name)

    failures = []
    for shown in commands():
        status = 0
        if shown[0] in RUN_ELSEWHERE:
            continue
        words = [stand_ins.get(word, word) for word in shown]
        launcher, words = words[: words.index("tenor")], words[words.index("tenor") + 1 :]
        words += shortcuts(words)
        if "--writer" in words:
            words[words.index("--writer") + 1] = api.url if "--writer-model" in words else "./chat-model"
        if "--rewrites" in words:
            write_drafts(pirate_rewrites(), words[words.index("--rewrites") + 1])
        if launcher:
            subprocess.run([sys.executable, "-m", "torch.distributed.run", *launcher[1:], "tenor", *words], check=True)
        elif words[0] == "serve":
            with serving_command(*words[2:]) as server:
                assert list(server.client.models.list()), shown
        elif "--check" in words:
            with running(chat_model, [named(tenor.load("pirate"), "pirate")]) as server:
                served = f"--served-as={next(iter(server.client.models.list())).id}@pirate"
                status, _, errors = run(*words[: words.index("--check") + 1], server.url, served)
        else:
            if words[:2] == ["rate", "report"]:
                for sheet in Path("study").glob("*.xlsx"):
                    fill(sheet)
            status, output, errors = run(*words[: words.index(">") if ">" in words else None])
            if ">" in words:
                Path(words[-1]).write_text(output)
        if status:
            failures.append(f"{shlex.join(shown)}: {errors.splitlines()[-1:]}")
    assert not failures, "\n".join(failures)
