"""GRACE (Wen et al. 2023): retrieval from an unlabelled corpus, guided by a discriminator's gradient."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from transformers import PreTrainedModel

from tenor.control.method import RetrievalMethod, Trained, TrainingJob
from tenor.interventions.protocols import LogitsIntervention
from tenor.methods.common.calibration import calibrate_intervention
from tenor.methods.common.discriminator import DiscriminatorOptions, resolve_discriminator_auto, train_discriminator
from tenor.methods.grace.corpus_checks import check_enough_items, check_fits_memory, check_has_contrast
from tenor.methods.grace.intervention import GraceIntervention
from tenor.methods.grace.options import DIVERGENCE, GraceOptions
from tenor.methods.grace.repository import Repository, grow
from tenor.methods.grace.retriever import Retriever, restore_encoders, scarcity_warnings
from tenor.methods.grace.shards import passages_of
from tenor.models.encoding import Encoded
from tenor.runtime.checkpoints import CheckpointStore
from tenor.runtime.tensor_files import digest


class Grace(RetrievalMethod[GraceOptions]):
    summary = "Steers by similar places in an unlabelled corpus, and can quote them. The control contains that corpus."
    options = GraceOptions
    # The ablations would hide what the control has learned.
    untruncated: ClassVar[Mapping[str, Any]] = {"revisions": 0, "without": None}
    # Each token costs a search for every label.
    checked_tokens = 12

    def train(self, job: TrainingJob[GraceOptions]) -> Trained[GraceOptions]:
        options = resolve_discriminator_auto(job.options, job.model, job.texts)
        check_enough_items(items := sum(len(passage.text) for passage in job.corpus), options)
        check_fits_memory(items, job.model, options)

        settings = options.model_dump(include={*DiscriminatorOptions.model_fields} - {"guard"})
        train = partial(train_discriminator, job.model, job.texts, options)
        stored = job.checkpoints.train("discriminator", [list(job.texts.values()), settings], train)
        trained = Trained({name: tensor.clone() for name, tensor in stored.items()}, options)
        labels, encoders = list(job.texts), restore_encoders(trained, job.model)
        check_has_contrast(job.corpus, encoders.discriminator, labels, options)
        parts = grow({}, job.corpus, encoders, digest(trained.weights), options, job.checkpoints)
        trained = replace(trained, parts=parts)
        if options.rule == "states" and options.alpha == "auto":
            probe = replace(trained, options=options.model_copy(update={"alpha": 1.0, **self.untruncated}))
            # The closing check names a label that has too few items.
            intervention = GraceIntervention(Retriever(probe, labels, job.model), warnings={})
            alpha = calibrate_intervention(intervention, 1.0, job.model, job.texts, DIVERGENCE)
            trained = replace(trained, options=options.model_copy(update={"alpha": alpha}))
        return trained

    def bind(self, trained: Trained[GraceOptions], labels: Sequence[str], model: PreTrainedModel) -> LogitsIntervention:
        check_enough_items(len(Repository(trained.parts)), trained.options)
        retriever = Retriever(trained, labels, model)
        return GraceIntervention(retriever, scarcity_warnings(retriever.repository, labels, trained.options.threshold))

    def stored_corpus(self, trained: Trained[GraceOptions]) -> Iterable[Encoded]:
        return (passage for shard in Repository(trained.parts).shards for passage in passages_of(shard))

    def add_corpus(
        self,
        trained: Trained[GraceOptions],
        model: PreTrainedModel,
        corpus: list[Encoded],
        checkpoints: CheckpointStore,
    ) -> Trained[GraceOptions]:
        items = len(Repository(trained.parts)) + sum(len(passage.text) for passage in corpus)
        check_fits_memory(items, model, trained.options)
        encoders, checksum = restore_encoders(trained, model), digest(trained.weights)
        return replace(trained, parts=grow(trained.parts, corpus, encoders, checksum, trained.options, checkpoints))

    def corpus_warnings(self, trained: Trained[GraceOptions], labels: Sequence[str]) -> list[str]:
        return list(scarcity_warnings(Repository(trained.parts), labels, trained.options.threshold).values())
