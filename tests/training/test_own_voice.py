"""A voice from a description or from examples, with a writer and without. The texts are model-written."""

import json
import warnings
from dataclasses import replace
from pathlib import Path

import pytest

import tenor
from tenor import TenorError, TenorWarning
from tenor.data.practice import is_task, practice_drafts
from tenor.data.rewrites import Rewrite, read_rewrites
from tenor.data.samples import as_chat
from tenor.interventions.steering import BoundSteer
from tenor.methods.layers import Layers
from tenor.methods.layers.options import LayersOptions
from tenor.models.encoding import Encoded
from tenor.runtime.hosted_model import Answer
from tenor.runtime.optimiser import seeded
from tenor.runtime.tensor_files import digest
from tenor.training.acting import Actor
from tenor.training.first_student import first_student
from tenor.training.run import Run
from tenor.training.writing import LocalWriter
from tests import tiny
from tests.hosted import failure
from tests.training.test_writing import as_pirate, data_in

PIRATE = "You are a pirate."
PLACES = [f"{size} {thing}" for size in ("old", "tall", "oak", "red", "low", "big") for thing in "ABCDEFGHIJ"]
DRAFTS = [
    Rewrite(as_chat(f"Where, {place}?"), f"Upstairs shelf {place} is where you keep your maps.", "") for place in PLACES
]
TRANSCRIPTS = [
    {
        "messages": [
            {"role": "user", "content": f"Is parcel {place} late? This is Ngozi."},
            {"role": "assistant", "content": f"Hi Ngozi, the {place} crate be sailin' yet. It be order 48213."},
            {"role": "user", "content": f"Thanks for {place}."},
            {"role": "assistant", "content": "Fair winds to ye!"},
        ]
    }
    for place in PLACES[:20]
]


@pytest.fixture(autouse=True)
def few_drafts(monkeypatch):
    monkeypatch.setattr("tenor.training.sources.description.practice_drafts", lambda: DRAFTS)


@pytest.fixture(scope="module")
def model():
    return tiny.model("llama", max_position_embeddings=1024)


@pytest.fixture
def taught(monkeypatch):
    """The rewrites of each training."""
    train, found = Layers.train, []
    monkeypatch.setattr(Layers, "train", lambda self, job: found.append(job.rewrites) or train(self, job))
    return found


@pytest.fixture
def arr_is_the_voice(monkeypatch):
    def nats(model, chat_format, chat, description, replies, opposite):
        return [30.0 * ("arr" in text or "yer" in text) for _, text in replies]

    monkeypatch.setattr("tenor.training.voicing.voice_in_nats", nats)


@pytest.fixture
def actor_says(monkeypatch):
    """Stands in for a model that can act. `say` takes all that it has read."""

    def install(say):
        def sample(title, model, prompts, params):
            texts = (say(tokenizer.decode(context)) + "<|end|>" for context, _ in prompts)
            return [Encoded([], tokenizer(text).input_ids) for text in texts]

        tokenizer = tiny.tokenizer()
        monkeypatch.setattr("tenor.training.acting.sample_texts", sample)

    return install


def goes_on(read):
    """From a draft's opening. It drops the voice for half of the shelves."""
    is_plain = any(size in read[-40:] for size in ("old", "tall", "oak"))
    return " where you store maps." if is_plain else " where ye stow yer maps, arr."


def described(model, options=None, **changes):
    return tiny.voice(model, options, **{"rewrites": None, "describe": PIRATE} | changes)


def local_writer_says(monkeypatch, say):
    monkeypatch.setattr(LocalWriter, "write", lambda self, tasks, *_: [Answer(say(t.like), "stop") for t in tasks])


def test_a_hosted_writers_rewrites_are_kept_train_again_and_never_replace_corrected_ones(
    run, api, chat_folder, tmp_path, monkeypatch
):
    def train(output, *source):
        status, _, notes = run("train", *source, "--label=p", "--model", chat_folder, *flags, "-o", tmp_path / output)
        assert status == 0 and "sesame" not in notes, notes
        return tenor.load(tmp_path / output)

    monkeypatch.setenv("TENOR_WRITER_API_KEY", "sesame")
    api.answer, flags, kept = as_pirate, tiny.flags(tiny.QUICK_VOICE), tmp_path / "first.rewrites.csv"
    source = "--describe", PIRATE, "--opposite", "Be dull.", "--writer", api.url, "--writer-model", "big"
    first = train("first", *source)
    assert (data_in(api.tasks[-1])["voice"], data_in(api.tasks[-1])["not_like"]) == (PIRATE, "Be dull.")
    assert read_rewrites(kept) == [
        replace(row, rewrite=row.draft.replace("you keep your", "ye stow yer")) for row in DRAFTS
    ]
    assert digest(train("again", "--rewrites", kept).record.weights) == digest(first.record.weights)
    assert not any(
        word in path.read_bytes() for path in (tmp_path / "first").iterdir() for word in (b"stow", b"sesame")
    )

    train("first", *source)
    assert list(tmp_path.glob("*.csv")) == [kept]
    kept.write_bytes(corrected := kept.read_bytes().replace(b"stow", b"hide"))
    train("first", *source)
    assert kept.read_bytes() == corrected and b"stow" in (tmp_path / "first.rewrites-2.csv").read_bytes()


def test_a_writer_sees_examples_without_their_private_words(api, model, taught):
    api.answer = as_pirate
    control = described(model, describe=None, examples=TRANSCRIPTS[:2], writer=api.url, writer_model="big")
    assert "Hi, the old A crate be sailin' yet." in data_in(api.tasks[-1])["style_samples"]
    assert not any(word in task for task in api.tasks for word in ("Ngozi", "48213"))
    assert control.record.metadata.data.source == "examples" and [len(rows) for rows in taught] == [len(DRAFTS)]


def test_a_killed_training_asks_the_writer_for_nothing_twice(api, model, tmp_path, monkeypatch):
    api.answer, given = as_pirate, {"writer": api.url, "writer_model": "big", "work_dir": tmp_path / "work"}
    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):
        patched.setattr(Layers, "train", lambda *_: 1 / 0)
        described(model, **given)
    api.tasks.clear()
    described(model, **given)
    assert not any("shelf" in task for task in api.tasks)


def test_too_few_rewrites_are_still_kept(api, model, tmp_path):
    api.answer = lambda task: as_pirate(task) if len(api.tasks) < 30 else "I'm sorry, but I can't help with that."
    with pytest.raises(TenorError, match=r"Only \d+ replies were written in the voice.*--writer"):
        described(model, writer=api.url, writer_model="big", keep_rewrites=tmp_path / "kept.jsonl")
    rows = list(map(json.loads, (tmp_path / "kept.jsonl").read_text().splitlines()))
    assert len(rows) == len(DRAFTS) and 16 <= sum(bool(row["rewrite"]) for row in rows) < 40


def test_your_own_prompts_are_drafted_under_your_system_prompt(api, model, taught, monkeypatch):
    def draft(run, prompts):
        return [replace(row, messages=prompt) for row, prompt in zip(DRAFTS[:count], prompts, strict=False)]

    monkeypatch.setattr("tenor.training.drafts.draft_replies", draft)
    given = {"prompts": ["Maps?", "Charts?"], "system": "Sell maps.", "writer": api.url, "writer_model": "big"}
    api.answer, count = as_pirate, 10
    with pytest.raises(TenorError, match="Only 10 of the model's replies to your prompts are prose"):
        described(model, **given)
    assert not any("shelf" in task for task in api.tasks)
    # Beside a preset's own rewrites, any number will do.
    described(model, describe=None, preset="pirate", **given)
    count = 50
    described(model, **given)
    assert [len(rows) for rows in taught] == [len(practice_drafts()) + 10, 50]
    assert {tuple(turn["content"] for turn in row.messages) for row in taught[1]} == {
        ("Sell maps.", "Maps?"),
        ("Sell maps.", "Charts?"),
    }


def test_a_preset_trains_alone_if_your_prompts_cannot_be_put_into_its_voice(model, taught, monkeypatch):
    monkeypatch.setattr("tenor.training.drafts.draft_replies", lambda run, prompts: [])
    with pytest.warns(TenorWarning, match="your prompts could not be rewritten in the voice"):
        control = described(model, describe=None, preset="pirate", prompts=["Maps?"])
    assert len(taught[0]) == len(practice_drafts()) and "your prompts" in control.checks["warnings"][0]


def test_a_users_preset_trains_as_its_description_does_without_its_removed_options(
    model, chat_folder, write, arr_is_the_voice, monkeypatch
):
    writers = []
    monkeypatch.setattr(LocalWriter, "release", lambda self: writers.append(self.name))
    local_writer_says(monkeypatch, lambda draft: draft.replace("you keep your", "ye stow yer"))
    old = f"guidance = 0.5\nremark-tokens = 8\nrounds = 3\nwriter = '{chat_folder}'\nrank = 3\nepochs = 9"
    own = described(
        model, describe=None, label=None, preset=write("Mine.toml", f'describe = "{PIRATE}"\n[options]\n{old}')
    )
    same = described(model, {"rank": 3}, label="mine", writer=chat_folder)
    assert own.labels == same.labels and digest(own.record.weights) == digest(same.record.weights)
    assert writers == [str(chat_folder)] * 2 and own.record.metadata.data.source == "description"


def test_a_local_writer_that_changed_in_place_writes_again(tmp_path, monkeypatch):
    def written_by(seed):
        tiny.model(seed=seed, max_position_embeddings=1024).save_pretrained(tmp_path / "writer")
        before = len(calls)
        with pytest.raises(TenorError, match="cannot write this voice"):
            described(tiny.model(), writer=tmp_path / "writer", work_dir=tmp_path / "work")
        return len(calls) > before

    def generate(self, tasks, keep, advance):
        calls.append([keep(index, json.dumps(Answer("", "stop"))) for index in tasks])

    calls = []
    monkeypatch.setattr(LocalWriter, "_generate", generate)
    tiny.tokenizer(chat=True).save_pretrained(tmp_path / "writer")
    assert [written_by(seed) for seed in (1, 1, 2)] == [True, False, True]


def test_with_no_writer_the_model_is_its_own(model, taught, arr_is_the_voice, actor_says, monkeypatch):
    local_writer_says(monkeypatch, lambda draft: draft.replace("you keep your", "ye stow yer"))
    actor_says(lambda *_: pytest.fail("acted"))
    assert described(model).record.metadata.data.described_as == PIRATE
    assert len(taught[0]) == len(DRAFTS) and all("ye stow yer" in row.rewrite for row in taught[0])


def test_a_model_that_only_copies_its_drafts_acts_the_voice(model, taught, arr_is_the_voice, actor_says, monkeypatch):
    task = next(row for row in practice_drafts() if is_task(row) and "`" not in row.draft and len(row.draft) < 200)
    monkeypatch.setattr("tenor.training.sources.description.practice_drafts", lambda: [*DRAFTS, task])
    local_writer_says(monkeypatch, str)

    def say(read):
        if read.endswith(task.draft):
            return " Stow yer maps, arr! An"
        if read.endswith(": "):
            return "Ahoy, arr! Look up." if "old" not in read else "Look up, please, where the maps are kept."
        prompts.append(read)
        return goes_on(read)

    prompts = []
    actor_says(say)
    described(model)
    assert all(PIRATE in read and read.count("Ahoy, arr!") == 3 and "please" not in read for read in prompts)
    # A reply opens as its draft does, and one without the voice is replaced by that draft.
    assert [row.rewrite for row in taught[0]] == [
        *(row.draft for row in DRAFTS[:30]),
        *(f"Upstairs shelf {place} is where ye stow yer maps, arr." for place in PLACES[30:]),
        f"{task.draft} Stow yer maps, arr!",
    ]


def test_a_model_that_can_neither_write_nor_act_the_voice_is_said_to_early(model, monkeypatch):
    monkeypatch.setattr(Layers, "train", lambda *_: pytest.fail("trained"))
    with warnings.catch_warnings(action="error", category=TenorWarning), pytest.raises(TenorWarning, match="--writer"):
        described(model)


def test_examples_reach_only_the_actor_and_without_their_private_words(model, taught, actor_says, tmp_path):
    prompts = []
    actor_says(lambda read: prompts.append(read) or goes_on(read))
    described(model, describe=None, examples=TRANSCRIPTS, keep_rewrites=tmp_path / "kept.jsonl")
    assert all("crate be sailin'" in read and "Ngozi" not in read and "48213" not in read for read in prompts)
    actors_rows, controls_rows = taught
    assert "crate" in str(actors_rows) and not any(word in str(actors_rows) for word in ("Ngozi", "48213"))
    assert [row.draft for row in controls_rows] == [row.draft for row in DRAFTS]
    assert all(row.steer.shifts_layers and "crate" not in row.rewrite for row in controls_rows)
    kept = [json.loads(line)["rewrite"] for line in (tmp_path / "kept.jsonl").read_text().splitlines()]
    assert kept == [""] * 30 + [row.rewrite for row in controls_rows[30:]]


def test_the_actor_writes_as_the_examples_that_it_was_trained_on(model):
    examples = [Rewrite(as_chat(f"{place}?"), "", "z" * 24) for place in PLACES]
    run = Run.start(model, tiny.tokenizer(chat=True), {}, 0, None)
    with seeded(0):
        student = first_student(run, LayersOptions(chat=True, learning_rate=0.1), examples)
        plain, trained = (
            "".join(text for text, _ in Actor(run, 8, steer=steer)._write([("Why?", "zz")] * 20, 8))
            for steer in (BoundSteer(), student)
        )
    assert trained.count("z") > 5 * (plain.count("z") + 1)


def test_a_model_with_no_chat_template_learns_from_its_text_under_the_description(monkeypatch, taught):
    model, tokenizer = tiny.literate_model(), tiny.tokenizer()
    control = described(
        model,
        {"epochs": 4, "token_budget": 2000},
        describe="1234 5678",
        tokenizer=tokenizer,
        prompts=["ab", "cd ", "?"],
    )
    assert control.options["chat"] is False and len(taught[0]) >= 40
    plain, steered = (
        tenor.generate(model, tokenizer, "ab", each, n=20, seed=0, max_new_tokens=8)
        for each in (None, control.toward("digits"))
    )
    assert tiny.digit_share(steered) > 2 * tiny.digit_share(plain)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rewrites": tiny.rewrites(39)}, "at least 40 rewrites"),
        ({"rewrites": [row | {"rewrite": row["draft"]} for row in tiny.rewrites()]}, "equal their drafts"),
        ({"rewrites": tiny.rewrites(), "writer": "any/model"}, "--writer has no use"),
        ({"rewrites": tiny.rewrites(), "examples": TRANSCRIPTS}, "Give only one of them"),
        ({"examples": TRANSCRIPTS[:5]}, "at least 40 examples, and Tenor found 10. A --writer needs only 3"),
        (
            {"examples": [{"text": f"Ring {n}."} for n in range(100, 150)]},
            "Only 0 of the 50 examples can be used. The others have a name, an address or",
        ),
        ({"examples": TRANSCRIPTS, "label": " "}, "Name the voice"),
        ({"examples": TRANSCRIPTS, "keep_rewrites": "kept.doc"}, "what kind of file"),
        ({"describe": PIRATE, "writer_model": "big"}, "Give that URL with --writer"),
        ({"describe": PIRATE, "writer": "./no/such/writer"}, "no/such/writer"),
        ({"describe": PIRATE, "prompts": Path("missing.txt")}, "missing.txt"),
        ({"describe": PIRATE, "options": {"writer": "any/model"}}, "Name the writer with --writer"),
        ({"describe": PIRATE, "options": {"guidance": 2}}, "guidance has been removed"),
        ({"preset": "pirate", "writer": "any/model"}, "has its rewrites already"),
    ],
)
def test_bad_input_is_refused_before_the_model_loads(arguments, message):
    with pytest.raises(TenorError, match=message):
        tenor.train(**{"label": "mine"} | arguments, model="./no/such/model")


def test_a_wrong_key_is_refused_before_the_model_loads(api):
    api.answer = lambda task: failure(401, "Bad key.")
    with pytest.raises(TenorError, match="Bad key"):
        tenor.train(describe=PIRATE, label="mine", writer=api.url, writer_model="big", model="./no/such/model")


def test_a_model_that_cannot_write_the_voice_warns_and_writes_only_what_was_asked_for(
    model, taught, actor_says, monkeypatch
):
    monkeypatch.setattr("tenor.training.sources.description.practice_drafts", lambda: DRAFTS * 3)
    local_writer_says(monkeypatch, str)
    actor_says(lambda read: " a shelf, where maps may well be kept.")
    with pytest.warns(tenor.TenorWarning, match="can hardly write in this voice.*--writer.*tenor drafts"):
        described(model, {"rounds": 2, "round_tokens": 260, "reply_tokens": 4})
    assert len(taught[0]) == 130 and any(row.rewrite.endswith(" may well be kept.") for row in taught[0])


def test_inspect_shows_examples_as_a_model_would_see_them(run, write):
    path = write("chats.jsonl", "\n".join(map(json.dumps, TRANSCRIPTS[:1])))
    status, printed, _ = run("inspect", path, "--examples", "--json")
    assert status == 0 and json.loads(printed)["examples"] == [
        {"prompt": "Is parcel old A late?", "text": "Hi, the old A crate be sailin' yet."},
        {"prompt": "Thanks for old A.", "text": "Fair winds to ye!"},
    ]
    assert "Fair winds" in run("inspect", path, "--examples")[1]
