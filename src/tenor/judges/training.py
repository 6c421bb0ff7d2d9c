"""Training a judge from a labelled file."""

import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import CONFIG_NAME, AutoModelForSequenceClassification

from tenor.data.layouts import Example
from tenor.data.rewrite_faults import words_in
from tenor.judges.encoder import Encoder
from tenor.judges.loading import ACCURACY_KEY, HELD_OUT_ROWS_KEY, warn_if_at_chance
from tenor.models.loading import ModelName, choose_device, from_pretrained, load_tokenizer
from tenor.runtime.atomic_files import check_folder_target, replacing_folder
from tenor.runtime.errors import TenorError, listed
from tenor.runtime.logging import logger
from tenor.runtime.optimiser import Optimiser, seeded
from tenor.runtime.progress import progress

_SHARED_WORDS = 8
_MAX_LENGTH = 128
_TOKENS_A_STEP = 768
_MAX_EPOCHS = 4
_MIN_ROWS = 10
_HELD_OUT_SHARE, _MAX_HELD_OUT = 0.1, 1000


@dataclass(frozen=True)
class JudgeResult:
    """The held-out rows are as many for each label, so chance is one over the number of labels."""

    accuracy: float
    chance: float
    rows_held_out: int
    rows_trained: int
    rows_excluded: int


def check_judge_target(folder: Path) -> None:
    check_folder_target(folder, "judge", _is_judge)


def _is_judge(folder: Path) -> bool:
    return (config := folder / CONFIG_NAME).is_file() and ACCURACY_KEY.encode() in config.read_bytes()


def train_judge(
    examples: Mapping[str, Sequence[Example]],
    folder: Path,
    *,
    model: ModelName,
    token_budget: int,
    learning_rate: float,
    exclude: Iterable[str] | None = None,
    seed: int = 0,
    device: str = "auto",
) -> JudgeResult:
    """Fine-tune an encoder as a classifier, and save it as an ordinary Hugging Face model.

    Rows that share eight words in a row with a text in `exclude` are dropped first.
    """
    check_judge_target(folder)
    texts = {label: list(dict.fromkeys(row.text for row in rows)) for label, rows in examples.items()}
    overlapping = overlaps([text for own in texts.values() for text in own], exclude) if exclude else set()
    if overlapping:
        logger.info(
            f"Dropped {len(overlapping):,} rows that share {_SHARED_WORDS} words in a row with the excluded text."
        )
    kept = {label: [text for text in own if text not in overlapping] for label, own in texts.items()}
    held_out, train = _split(kept, seed)
    with seeded(seed):
        encoder = _untrained(model, list(texts), device)
        rows_trained = _fit(encoder, train, token_budget, learning_rate)
    predicted = encoder.map([text for own in held_out for text in own], lambda output, _: output.logits.argmax(1))
    truth = torch.tensor([label for label, own in enumerate(held_out) for _ in own])
    accuracy = int((predicted == truth).sum()) / len(truth)
    encoder.model.config.update({ACCURACY_KEY: accuracy, HELD_OUT_ROWS_KEY: len(truth)})
    warn_if_at_chance(str(folder), accuracy, len(texts), len(truth))
    with replacing_folder(folder, "judge", CONFIG_NAME, _is_judge) as staged:
        encoder.model.save_pretrained(staged)
        encoder.tokenizer.save_pretrained(staged)
    return JudgeResult(accuracy, 1 / len(texts), len(truth), rows_trained, len(overlapping))


def overlaps(texts: Sequence[str], others: Iterable[str]) -> set[str]:
    """The `texts` that share a run of words with any of `others`, which are streamed."""
    holders: dict[int, list[str]] = {}
    for text in texts:
        for run in _runs(text):
            holders.setdefault(run, []).append(text)
    return {text for other in others for run in _runs(other) for text in holders.pop(run, ())}


def _runs(text: str) -> Iterator[int]:
    words = words_in(text)
    return (hash(tuple(words[start : start + _SHARED_WORDS])) for start in range(len(words) - _SHARED_WORDS + 1))


def _split(texts: Mapping[str, list[str]], seed: int) -> tuple[list[list[str]], list[list[str]]]:
    """Each label's held-out and training texts, shuffled."""
    if short := [label for label, own in texts.items() if len(own) < _MIN_ROWS]:
        raise TenorError(f"A judge needs at least {_MIN_ROWS} different texts a label. Add more for {listed(short)}.")
    shuffled = [random.Random(seed + label).sample(own, len(own)) for label, own in enumerate(texts.values())]
    count = min(int(_HELD_OUT_SHARE * min(map(len, shuffled))), _MAX_HELD_OUT // len(shuffled))
    held = {text for own in shuffled for text in own[:count]}
    return [own[:count] for own in shuffled], [[text for text in own if text not in held] for own in shuffled]


def _untrained(name: ModelName, labels: list[str], device: str) -> Encoder:
    tokenizer = load_tokenizer(name)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    model = from_pretrained(
        AutoModelForSequenceClassification,
        "encoder",
        name,
        id2label=dict(enumerate(labels)),
        label2id={label: index for index, label in enumerate(labels)},
        problem_type="single_label_classification",
        pad_token_id=tokenizer.pad_token_id,
        ignore_mismatched_sizes=True,
        dtype=torch.float32,
    )
    return Encoder(model.to(choose_device(device)), tokenizer)


def _fit(encoder: Encoder, texts: list[list[str]], token_budget: int, learning_rate: float) -> int:
    """Train on as many rows, and for as many passes, as the budget allows. Returns the number of rows."""
    rows: list[dict] = []
    labels: list[int] = []
    for label, own in enumerate(texts):
        spent = 0
        for text in own:
            if spent >= token_budget / len(texts):
                break
            rows += encoder.tokenize([text], limit=_MAX_LENGTH)
            labels.append(label)
            spent += len(rows[-1]["input_ids"])
    tokens = sum(len(row["input_ids"]) for row in rows)
    epochs = max(1, min(_MAX_EPOCHS, token_budget // tokens))
    logger.info(f"Training on {len(rows):,} of {sum(map(len, texts)):,} rows ({tokens:,} tokens), {epochs} times over.")
    if encoder.texts_cut:
        logger.info(f"Cut {encoder.texts_cut:,} texts to {_MAX_LENGTH} tokens.")
    # Shuffled first, so that rows of one length are not also of one label.
    order = torch.randperm(len(rows)).tolist()
    rows, targets = [rows[index] for index in order], torch.tensor(labels)[order].to(encoder.model.device)
    # Weighted, so that a score of 0.5 does not lean toward the commoner label.
    weights = len(targets) / len(texts) / torch.bincount(targets, minlength=len(texts)).clamp(min=1)
    batches = encoder.batches(rows, _TOKENS_A_STEP)
    optimiser = Optimiser(encoder.model.train().parameters(), learning_rate, epochs * len(batches))
    with progress("Training the judge", epochs * len(batches)) as advance:
        for _ in range(epochs):
            for batch in (batches[index] for index in torch.randperm(len(batches)).tolist()):
                output, _ = encoder.run([rows[index] for index in batch])
                optimiser.step(torch.nn.functional.cross_entropy(output.logits, targets[batch], weights))
                advance(1)
    encoder.model.eval()
    return len(rows)
