"""GRACE (Wen et al. 2023): retrieval from an unlabelled corpus, guided by a discriminator's gradient."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor
from transformers import PreTrainedModel

from tenor.control.method import RetrievalMethod, Trained, TrainingJob
from tenor.interventions.protocols import LogitsIntervention
from tenor.methods.common.discriminator import (
    DiscriminatorOptions,
    measure_standardiser,
    resolve_discriminator_auto,
    restore_discriminator,
    train_discriminator,
)
from tenor.methods.grace.intervention import GraceIntervention
from tenor.methods.grace.options import GraceOptions
from tenor.methods.grace.repository import Repository, grow
from tenor.methods.grace.retriever import Retriever, restore_encoders, scarcity_warnings
from tenor.methods.grace.shards import passages_of
from tenor.models.encoding import Encoded
from tenor.runtime.checkpoints import CheckpointStore
from tenor.runtime.errors import TenorError
from tenor.runtime.tensor_files import digest


class Grace(RetrievalMethod[GraceOptions]):
    summary = "Retrieves words from an unlabelled corpus, less the corpus's domain. The control contains that corpus."
    options = GraceOptions
    # The ablations would hide what the control has learned.
    untruncated: ClassVar[Mapping[str, Any]] = {"revisions": 0, "without": None}
    # Each token costs a search for every label.
    checked_tokens = 12

    def train(self, job: TrainingJob[GraceOptions]) -> Trained[GraceOptions]:
        options = resolve_discriminator_auto(job.options, job.model, job.texts)
        _check_size(sum(len(passage.text) for passage in job.corpus), options)

        def train() -> dict[str, Tensor]:
            weights = train_discriminator(job.model, job.texts, options)
            encoder = restore_discriminator(job.model, options, weights).encoder
            return weights | measure_standardiser(encoder, job.texts).weights("encoder_states.")

        inputs = [
            list(job.texts.values()),
            options.model_dump(include={*DiscriminatorOptions.model_fields} - {"guard"}),
        ]
        weights = job.checkpoints.train("discriminator", inputs, train)
        trained = Trained({name: tensor.clone() for name, tensor in weights.items()}, options)
        return self.add_corpus(trained, job.model, job.corpus, job.checkpoints)

    def bind(self, trained: Trained[GraceOptions], labels: Sequence[str], model: PreTrainedModel) -> LogitsIntervention:
        _check_size(len(Repository(trained.parts)), trained.options)
        return GraceIntervention(Retriever(trained, labels, model))

    def stored_corpus(self, trained: Trained[GraceOptions]) -> Iterable[Encoded]:
        return (passage for shard in Repository(trained.parts).shards for passage in passages_of(shard))

    def add_corpus(
        self,
        trained: Trained[GraceOptions],
        model: PreTrainedModel,
        corpus: list[Encoded],
        checkpoints: CheckpointStore,
    ) -> Trained[GraceOptions]:
        encoders, checksum = restore_encoders(trained, model), digest(trained.weights)
        return replace(trained, parts=grow(trained.parts, corpus, encoders, checksum, trained.options, checkpoints))

    def corpus_warnings(self, trained: Trained[GraceOptions], labels: Sequence[str]) -> list[str]:
        return list(scarcity_warnings(Repository(trained.parts), labels, trained.options.threshold).values())


def _check_size(items: int, options: GraceOptions) -> None:
    if items < options.neighbours:
        raise TenorError(
            f"The corpus has {items:,} items (one a token), fewer than the {options.neighbours:,} neighbours that each "
            "step retrieves. Give more text with --corpus or `tenor corpus add`, or lower the option neighbours."
        )
