"""FUDGE (Yang and Klein 2021): P(x | prefix, a) ∝ P(x | prefix) · P(a | prefix, x)^λ, over the likeliest tokens."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import normalize
from transformers import PreTrainedModel

from tenor.control.method import Method, Trained, TrainingJob
from tenor.control.options import CorpusOptions, Number, generation_option
from tenor.interventions.protocols import RULED_OUT, LogitsIntervention, LogitsState, Step
from tenor.methods.baselines.fudge.predictors import Embeddings, Predictor, word_list_log_probability
from tenor.methods.baselines.words import WordOptions, of_several_tokens, spell_lists
from tenor.methods.common.calibration import Calibrated, calibrated, calibrated_field, measured_value
from tenor.methods.common.discriminator import fit_prefix_classifier
from tenor.methods.common.train_loop import train_loop
from tenor.methods.common.tuning import restore_module, under_prefix, with_prefix
from tenor.models.encoding import Encoded
from tenor.runtime.errors import TenorError
from tenor.runtime.optimiser import Optimiser
from tenor.runtime.progress import progress

_FIRST_GUESS = 4.0
_MIN_CORPUS_TOKENS = 1000
_CANDIDATES_AT_A_TIME = 4096


class FudgeOptions(WordOptions, CorpusOptions):
    inner_width: int = Field(64, ge=1, le=4096, description="The width of the predictor's state.")
    epochs: int = Field(3, ge=1, le=1000, description="Passes over the text.")
    learning_rate: Number = Field(2e-3, gt=0, le=1, description="The predictor's peak learning rate.")
    lambda_: Calibrated = calibrated_field("λ: the predictor's weight", alias="lambda")
    candidates: int = generation_option(200, "How many of the likeliest tokens the predictor judges.", ge=1, le=10_000)
    only_candidates: bool = generation_option(True, "Rule out all other tokens. If not, they keep their odds.")

    @property
    def reads_corpus(self) -> bool:
        return self.words is not None


class Fudge(Method[FudgeOptions]):
    summary = "A small classifier of prefixes reweighs the likeliest tokens. It can also work from lists of words."
    options = FudgeOptions
    untruncated: ClassVar[Mapping[str, Any]] = {"only_candidates": False}

    def train(self, job: TrainingJob[FudgeOptions]) -> Trained[FudgeOptions]:
        options, embed = job.options, Embeddings(job.model)
        predictor = _blank_predictor(options, embed, len(job.texts)).to(embed.device)
        optimiser_for = partial(Optimiser, list(predictor.parameters()), options.learning_rate)
        spelled = spell_lists(job.tokenizer, options.word_lists)
        weights = {"centre": embed.centre.cpu()}
        if spelled:
            _fit_words(predictor, embed, job.corpus, options.epochs, optimiser_for)
            weights |= _word_weights(embed, spelled)
        else:

            def classify(batch: list[Encoded]) -> Tensor:
                embedded, real = embed.of_texts(batch)
                return predictor.output(predictor.read(embedded)[real])

            fit_prefix_classifier(job.texts, options.epochs, optimiser_for, classify)
        weights |= with_prefix(predictor.cpu().state_dict(), "predictor.")
        trained = Trained(weights, options, warnings=of_several_tokens(spelled, "stand as the mean of their tokens"))
        return calibrated(self, job, trained, "lambda_", _FIRST_GUESS)

    def bind(self, trained: Trained[FudgeOptions], labels: Sequence[str], model: PreTrainedModel) -> LogitsIntervention:
        return _Reweighing(model, trained.options, trained.weights, len(labels))


def _blank_predictor(options: FudgeOptions, embed: Embeddings, labels: int) -> Predictor:
    return Predictor(len(embed.centre), options.inner_width, options.inner_width if options.words else labels)


def _fit_words(predictor: Predictor, embed: Embeddings, corpus: list[Encoded], epochs: int, optimiser_for: Any) -> None:
    """It learns of any word whether it is to come, so the corpus need not hold the listed ones."""
    tokens = torch.tensor([token for text in corpus for token in text.text])
    if len(tokens) < _MIN_CORPUS_TOKENS:
        raise TenorError(
            f"From word lists, fudge learns which words follow which from a corpus, and has only {len(tokens):,} "
            f"tokens. Give at least {_MIN_CORPUS_TOKENS:,} of any text with --corpus."
        )

    def loss(batch: list[int]) -> Tensor:
        embedded, real = embed.of_texts([corpus[index] for index in batch])
        return predictor.word_loss(embedded, real, embed(tokens[torch.randint(len(tokens), real.shape)]))

    with progress("Training the predictor", epochs * sum(map(len, corpus))) as advance:
        train_loop(corpus, epochs, optimiser_for, loss, advance)


def _word_weights(embed: Embeddings, spelled: list[dict[str, list[int]]]) -> dict[str, Tensor]:
    means = [embed(torch.tensor(tokens)).mean(0) for words in spelled for tokens in words.values()]
    lists = torch.eye(len(spelled)).repeat_interleave(torch.tensor(list(map(len, spelled))), 0)
    return {"words": normalize(torch.stack(means), dim=1).cpu(), "lists": lists}


class _Reweighing(LogitsIntervention):
    def __init__(
        self, model: PreTrainedModel, options: FudgeOptions, weights: Mapping[str, Tensor], labels: int
    ) -> None:
        self.options, self.weight = options, measured_value("lambda", options.lambda_)
        self.embed = Embeddings(model, weights["centre"])
        blank = partial(_blank_predictor, options, self.embed, labels)
        self.predictor = restore_module(blank, under_prefix(weights, "predictor.")).to(model.device)
        self._words = [weights[name].to(model.device) for name in ("words", "lists") if options.words]

    def start(self, strengths: Tensor) -> LogitsState:
        return _PredictorState(self, len(strengths))

    def judge(self, states: Tensor, candidates: Tensor) -> Tensor:
        """log P(a | prefix, x) [rows, k, labels], from each prefix's state [rows, width] and `candidates` [rows, k]."""
        embedded = self.embed(candidates.flatten())
        after = self.predictor.read(embedded[:, None], states.repeat_interleave(candidates.shape[1], 0))[:, 0]
        if not self._words:
            return self.predictor.output(after).log_softmax(1).unflatten(0, candidates.shape)
        words, lists = self._words
        logits = self.predictor.word_logits(after, embedded, words)
        return word_list_log_probability(logits, lists).unflatten(0, candidates.shape)


class _PredictorState(LogitsState):
    def __init__(self, intervention: _Reweighing, rows: int) -> None:
        self._intervention = intervention
        self._states = torch.zeros(rows, intervention.options.inner_width, device=intervention.embed.device)
        self._read = 0

    def prefill(self, tokens: Tensor, mask: Tensor, length: int) -> None:
        if not self._intervention.options.chat:
            self._catch_up(tokens[:, :length], mask[:, :length])

    def shift(self, step: Step) -> Tensor:
        intervention, options = self._intervention, self._intervention.options
        self._catch_up(step.tokens, step.mask)
        top = step.log_probs.topk(min(options.candidates, step.log_probs.shape[1]), sorted=False)
        rows = max(1, _CANDIDATES_AT_A_TIME // options.candidates)
        judged = torch.cat(list(map(intervention.judge, self._states.split(rows), top.indices.split(rows))))
        strengths = step.strengths[intervention].to(judged.device)
        scores = intervention.weight * (judged * strengths[:, None]).sum(2).to(top.values.device)
        # Together the candidates keep their probability, so that any other token keeps its own.
        scores += top.values.logsumexp(1, keepdim=True) - (top.values + scores).logsumexp(1, keepdim=True)
        others = torch.full_like(step.log_probs, RULED_OUT if options.only_candidates else 0.0)
        return others.scatter_(1, top.indices, scores)

    def select(self, rows: Tensor) -> None:
        self._states = self._states[rows.cpu()]

    def _catch_up(self, tokens: Tensor, mask: Tensor) -> None:
        intervention, length = self._intervention, tokens.shape[1]
        # A chat's label is that of the reply alone.
        first = length if intervention.options.chat and not self._read else self._read
        for place in range(first, length):
            after = intervention.predictor.read(intervention.embed(tokens[:, place, None]), self._states)[:, 0]
            self._states = torch.where(mask[:, place, None].bool().to(after.device), after, self._states)
        self._read = length
