"""`tenor.evaluate`."""

import os
import zlib
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import numpy as np

from tenor.data.examples import read_corpus
from tenor.evaluation import metrics
from tenor.evaluation.defaults import EMBEDDING_MODEL, PERPLEXITY_MODEL
from tenor.evaluation.perplexity import PerplexityScorer
from tenor.evaluation.records import Record, read_records
from tenor.evaluation.report import Report
from tenor.evaluation.similarity import Embedder
from tenor.judges.chat import RemoteJudge, keeping_verdicts
from tenor.judges.loading import (
    ACCURACY_KEY,
    THRESHOLD,
    Judge,
    JudgeSource,
    judge_source,
    load_judge,
    warn_of_one_verdict,
)
from tenor.models.loading import ModelName, choose_device, choose_dtype, load_model, load_tokenizer
from tenor.runtime.distributed import check_same_everywhere, gather, share_of
from tenor.runtime.errors import warn
from tenor.runtime.progress import progress
from tenor.runtime.tensor_files import digest
from tenor.runtime.version import VERSION

# Only this many samples' tokens and embeddings are held at once.
_SAMPLES_AT_A_TIME = 512


def evaluate(
    samples: Any,
    *,
    judge: JudgeSource,
    judge_model: str | None = None,
    label: str | int | None = None,
    perplexity_model: ModelName | None = PERPLEXITY_MODEL,
    embedding_model: ModelName | None = EMBEDDING_MODEL,
    corpus: Any = None,
    device: str = "auto",
    dtype: str = "auto",
    encoding: str | None = None,
) -> Any:
    """Measure how often generated text has a label, and how sound, fluent and varied it is.

    Returns a `Report`, or a list of them if `samples` is a list of paths.

    Args:
        samples: `Sample`s, dicts with a `prompt` and a `text`, or a file of those, or a list of files.
            A row may also have `answers`, of which a right text holds one.
        judge: A sequence classifier, an NLI model or a chat model, by Hub id or folder. Or the URL of an OpenAI-style
            API. Or a function from a list of texts to a score for each, from 0 to 1 or None.
        judge_model: The model to ask for at that URL.
        label: One of the classifier's labels, in any case, or the label in words for an NLI or chat model.
        perplexity_model: The causal model that perplexity is measured under. None leaves perplexity out.
        embedding_model: The sentence encoder behind topicality and domain resemblance. None leaves them out.
        corpus: The text that domain resemblance is measured against, in any form that `train` reads.
        encoding: Of the text files among `samples` and `corpus`. By default, UTF-8.
    """
    several = isinstance(samples, list | tuple) and len(samples) > 0 and all(map(_is_path, samples))
    sources = list(samples) if several else [samples]
    record_sets = [read_records(source, encoding) for source in sources]
    judge = judge_source(judge, judge_model)
    scorer = load_judge(judge, label, device, dtype)
    evaluator = Evaluator(perplexity_model, embedding_model, corpus, device, dtype, encoding)
    texts = [record.text for records in record_sets for record in records if not record.is_empty]
    if isinstance(judge, RemoteJudge):
        judge.announce(len(texts), sum(map(len, texts)))
    with keeping_verdicts(judge, [scorer.label, texts]):
        reports = [
            evaluator.measure(records, [scorer], os.fspath(source) if _is_path(source) else None)[0]
            for source, records in zip(sources, record_sets, strict=True)
        ]
    warn_of_one_verdict(scorer, [report.label_rate for report in reports], sum(map(len, record_sets)))
    return reports if several else reports[0]


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


class Evaluator:
    """Holds the models that every set of samples is measured with."""

    def __init__(
        self,
        perplexity_model: ModelName | None = PERPLEXITY_MODEL,
        embedding_model: ModelName | None = EMBEDDING_MODEL,
        corpus: Any = None,
        device: str = "auto",
        dtype: str = "auto",
        encoding: str | None = None,
    ) -> None:
        self._embedder = None if embedding_model is None else Embedder(embedding_model, device, dtype)
        self._centre = None
        if corpus is not None and self._embedder:
            self._centre = self._embedder.centre(read_corpus(corpus, encoding=encoding))
        elif corpus is not None:
            warn("Domain resemblance needs an embedding model, so the corpus was not read.")
        self._perplexity = None
        if perplexity_model is not None:
            self._perplexity = PerplexityScorer(
                load_model(perplexity_model, device, dtype), load_tokenizer(perplexity_model)
            )
        place = choose_device(device)
        self._settings = {
            "threshold": THRESHOLD,
            "perplexity_model": perplexity_model and os.fspath(perplexity_model),
            "embedding_model": embedding_model and os.fspath(embedding_model),
            "corpus": None if corpus is None else _describe(corpus),
            "device": str(place),
            "dtype": str(choose_dtype(dtype, place)).removeprefix("torch."),
        }

    def measure(self, records: Sequence[Record], judges: Sequence[Judge], source: str | None = None) -> list[Report]:
        """A report under each judge. What no judge bears on is measured once."""
        cut_before = self._cut_counts(judges)
        check_same_everywhere(
            digest([len(records), sum(zlib.crc32(record.text.encode(errors="replace")) for record in records)])
        )
        scores, losses, tokens, topicality, resemblance, is_off_subject = self._score(records, judges)
        *cut_by_judge, prompts_cut = np.sum(gather(self._cut_counts(judges) - cut_before), 0).tolist()
        groups = np.array([record.group for record in records])
        shared = (
            metrics.fluency_metrics(groups, losses, tokens)
            | metrics.soundness_metrics(groups, records, is_off_subject)
            | metrics.diversity_metrics(groups, [record.text for record in records])
            | {
                "topicality": metrics.pooled(groups, topicality),
                "domain_resemblance": metrics.pooled(groups, resemblance),
            }
        )
        empty = sum(record.is_empty for record in records)
        reports = []
        for judge, judge_scores, texts_cut in zip(judges, scores, cut_by_judge, strict=True):
            values, intervals = metrics.estimate(metrics.control_metrics(groups, judge_scores) | shared)
            counts = {
                "samples": len(records),
                "prompts": int(groups.max()) + 1,
                "empty": empty,
                "unscored_by_judge": int(np.isnan(judge_scores).sum()) - empty,
                "unscored_for_perplexity": int(np.isnan(losses).sum()) - empty if self._perplexity else 0,
                "unscored_for_topicality": int(np.isnan(topicality).sum()) - empty if self._embedder else 0,
                "cut_for_judge": texts_cut,
                "prompts_cut_for_perplexity": prompts_cut,
            }
            accuracy = getattr(judge.encoder.model.config, ACCURACY_KEY, None) if judge.encoder else None
            settings = {"judge": judge.name, "label": judge.label, "judge_accuracy": accuracy, **self._settings}
            versions = {"tenor": VERSION} | {name: version(name) for name in ("torch", "transformers")}
            reports.append(
                Report(
                    **values, intervals=intervals, counts=counts, source=source, settings=settings, versions=versions
                )
            )
        return reports

    def _score(self, records: Sequence[Record], judges: Sequence[Judge]) -> tuple[metrics.Floats, ...]:
        """Scores [judges, samples], then losses, tokens and the three similarities [samples]. NaN is unscored."""
        scores = np.full((len(judges), len(records)), np.nan)
        fluency = np.tile([np.nan, 0.0], (len(records), 1))
        similarity = np.full((len(records), 3), np.nan)
        filled = sorted((i for i, record in enumerate(records) if not record.is_empty), key=lambda i: records[i].group)
        share = list(share_of(filled))
        with progress("Evaluating", 2 * len(share)) as advance:
            for start in range(0, len(share), _SAMPLES_AT_A_TIME):
                indices = share[start : start + _SAMPLES_AT_A_TIME]
                chunk = [records[index] for index in indices]
                for judge_scores, judge in zip(scores, judges, strict=True):
                    judge_scores[indices] = judge.score([record.text for record in chunk])
                if self._embedder:
                    similarity[indices] = self._embedder.similarities(chunk, self._centre).numpy()
                advance(len(chunk) * (0.7 if self._perplexity else 2))
                if self._perplexity:
                    fluency[indices] = self._perplexity.losses(chunk)
                    advance(len(chunk) * 1.3)
        for table in (scores.T, fluency, similarity):
            table[filled] = np.concatenate(gather(table[share]))
        return scores, *fluency.T, *similarity.T

    def _cut_counts(self, judges: Sequence[Judge]) -> metrics.Groups:
        by_judge = [judge.encoder.texts_cut if judge.encoder else 0 for judge in judges]
        return np.array([*by_judge, self._perplexity.prompts_cut if self._perplexity else 0])


def _describe(corpus: Any) -> str:
    paths = corpus if isinstance(corpus, list | tuple) else [corpus]
    return ", ".join(map(os.fspath, paths)) if all(map(_is_path, paths)) else type(corpus).__name__
