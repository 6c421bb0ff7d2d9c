"""Judges: whatever gives each text a score from 0 to 1 for one label."""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import AutoModelForSequenceClassification

from tenor.data.labels import normal_label
from tenor.judges.chance import beats_chance
from tenor.judges.chat import ChatJudge, RemoteJudge, as_chat_judge
from tenor.judges.encoder import Encoder
from tenor.models.loading import ModelName, load_tokenizer, load_weights
from tenor.runtime.atomic_files import user_path
from tenor.runtime.errors import TenorError, listed, shortened, unknown, warn
from tenor.runtime.hub import is_url

JudgeSource = ModelName | ChatJudge | Callable[[list[str]], Any]
# A text has the label if it scores above this.
THRESHOLD = 0.5
# The key under which `tenor judge` keeps its held-out accuracy in the model's configuration.
ACCURACY_KEY = "tenor_held_out_accuracy"
HELD_OUT_ROWS_KEY = "tenor_held_out_rows"
# With fewer texts than this, one verdict for all is no surprise.
_TEXTS_FOR_DOUBT = 10


@dataclass(frozen=True)
class Judge:
    """`score` gives NaN for a text that it cannot score. `opposite` names the texts that lack the label."""

    name: str
    label: str
    opposite: str
    score: Callable[[Sequence[str]], list[float]]
    encoder: Encoder | None = None


@dataclass(frozen=True)
class Labeller:
    """`score` gives each text's probability of each of the `labels`."""

    name: str
    labels: list[str]
    score: Callable[[Sequence[str]], list[list[float]]]


def judge_source(
    judge: JudgeSource, judge_model: str | None, work_dir: str | os.PathLike[str] | None = None
) -> JudgeSource:
    """A judge behind an API takes two arguments, its URL and its model's name."""
    if is_url(judge) and not judge_model:
        raise TenorError("Name the model to ask for at the judge's URL, with --judge-model NAME.")
    if judge_model and not is_url(judge):
        raise TenorError("--judge-model is for a judge behind an API. Give its address, as in --judge http://HOST/v1.")
    folder = user_path(work_dir) if work_dir else None
    return RemoteJudge(str(judge), judge_model, folder) if judge_model else judge


def load_judge(source: JudgeSource, label: str | int | None, device: str = "auto", dtype: str = "auto") -> Judge:
    if callable(source):
        name = "label" if label is None else normal_label(label)
        function_name = getattr(source, "__qualname__", type(source).__name__)
        return Judge(function_name, name, f"not {name}", lambda texts: _checked(source(list(texts)), name, len(texts)))
    if chat_judge := as_chat_judge(source, device, dtype):
        return _asking(chat_judge, label)
    encoder, names = _load_classifier(source, device, dtype)
    if label is None or not (wanted := normal_label(label)):
        raise TenorError(f"Say which label to count. {source} has: {listed(names)}.")
    if wanted not in names and _is_nli(names):
        return _zero_shot_judge(str(source), encoder, names, str(label).strip())
    if wanted not in names and not (wanted.isdecimal() and int(wanted) < len(names)):
        raise unknown("label for the judge,", label, names)
    index = names.index(wanted) if wanted in names else int(wanted)
    independent = _scores_labels_apart(encoder)

    def pick(output: Any, mask: Tensor) -> Tensor:
        logits = output.logits.float()
        return (logits.sigmoid() if independent else logits.softmax(1))[:, index]

    opposite = names[1 - index] if len(names) == 2 and not independent else f"not {names[index]}"
    return Judge(str(source), names[index], opposite, lambda texts: encoder.map(texts, pick).tolist(), encoder)


def load_labeller(source: JudgeSource, label: str | int | None, device: str = "auto", dtype: str = "auto") -> Labeller:
    """With a `label`, it tells that from its absence. With none, it chooses among all of a classifier's labels."""
    source = as_chat_judge(source, device, dtype) or source
    if label is not None or callable(source) or isinstance(source, ChatJudge):
        judge = load_judge(source, label, device, dtype)
        return Labeller(
            judge.name, [judge.label, judge.opposite], lambda texts: [[s, 1 - s] for s in judge.score(texts)]
        )
    encoder, names = _load_classifier(source, device, dtype)
    if _is_nli(names) or _scores_labels_apart(encoder):
        raise TenorError(f"Say which label to learn, with --label. {source} has: {listed(names)}.")
    return Labeller(
        str(source), names, lambda texts: encoder.map(texts, lambda output, _: output.logits.softmax(1)).tolist()
    )


def _asking(judge: ChatJudge, label: str | int | None) -> Judge:
    if label is None or not (name := normal_label(label)):
        raise TenorError(f"Say in words what {judge.name} should look for, as in --label polite.")

    def score(texts: Sequence[str]) -> list[float]:
        return judge.probabilities("Does the text have that quality?", [{"quality": name, "text": t} for t in texts])

    return Judge(judge.name, name, f"not {name}", score)


def _load_classifier(source: object, device: str, dtype: str) -> tuple[Encoder, list[str]]:
    if not isinstance(source, str | os.PathLike):
        raise TenorError(f"judge must be a classifier's Hub id or folder, or a function, not {type(source).__name__}.")
    model = load_weights(AutoModelForSequenceClassification, "sequence classifier", source, device, dtype)
    names = [normal_label(model.config.id2label[index]) for index in range(model.config.num_labels)]
    if (accuracy := getattr(model.config, ACCURACY_KEY, None)) is not None:
        warn_if_at_chance(str(source), accuracy, len(names), getattr(model.config, HELD_OUT_ROWS_KEY, 200))
    return Encoder(model, load_tokenizer(source)), names


def warn_if_at_chance(name: str, accuracy: float, labels: int, rows: int) -> None:
    if not beats_chance(round(accuracy * rows), rows, 1 / labels):
        warn(
            f"The judge {name} is no better than chance: {accuracy:.0%} right on its held-out rows, where chance is "
            f"{1 / labels:.0%}. Its verdicts mean little. Train it on more rows, or use another."
        )


def warn_of_one_verdict(judge: Judge, label_rates: Iterable[float | None], texts: int) -> None:
    """`label_rates` has the share with the label, for each set of texts that the judge has read."""
    if texts >= _TEXTS_FOR_DOUBT and (rates := set(label_rates) - {None}) in ({0}, {1}):
        verdict = judge.label if rates == {1} else judge.opposite
        warn(
            f"The judge {judge.name} called every text {verdict!r}. Read a few: it may be unable to tell such texts "
            "apart."
        )


def _is_nli(names: list[str]) -> bool:
    return any(name.startswith("entail") for name in names)


def _scores_labels_apart(encoder: Encoder) -> bool:
    config = encoder.model.config
    return config.problem_type == "multi_label_classification" or config.num_labels == 1


def _zero_shot_judge(name: str, encoder: Encoder, names: list[str], words: str) -> Judge:
    """Entailment against contradiction. Words that end in a full stop are the whole hypothesis."""
    hypothesis = words if words.endswith(".") else f"This text is {words}."
    if len(encoder.tokenizer(hypothesis, verbose=False)["input_ids"]) > encoder.limit // 2:
        raise TenorError(f"The label {shortened(words)!r} is too long for {name}. Say it in a few words.")
    entailment = next(index for index, label_name in enumerate(names) if label_name.startswith("entail"))
    others = [index for index in range(len(names)) if index != entailment]
    contradiction = next((index for index in others if names[index].startswith("contra")), others[0])

    def pick(output: Any, mask: Tensor) -> Tensor:
        return output.logits[:, [contradiction, entailment]].float().softmax(1)[:, 1]

    label = normal_label(words)
    return Judge(name, label, f"not {label}", lambda texts: encoder.map(texts, pick, hypothesis).tolist(), encoder)


def _checked(returned: Any, label: str, texts: int) -> list[float]:
    """A function's scores: each a number, None, or a dict from labels to numbers."""
    values = list(returned) if isinstance(returned, Iterable) and not isinstance(returned, str | Mapping) else None
    if values is None or len(values) != texts:
        raise TenorError(
            f"The judge was given a list of {texts} texts and returned {shortened(repr(returned))}. "
            "It must return a list with one score for each."
        )
    scores = []
    for value in values:
        if isinstance(value, Mapping):
            by_label = {normal_label(name): score for name, score in value.items()}
            if label not in by_label:
                raise unknown("label for the judge,", label, by_label)
            value = by_label[label]
        score = math.nan if value is None else float(value) if hasattr(value, "__float__") else math.inf
        if score < 0 or score > 1:
            raise TenorError(f"The judge returned {shortened(repr(value))}. A score is from 0 to 1, or None.")
        scores.append(score)
    return scores
