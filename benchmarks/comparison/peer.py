"""The `steering-vectors` package as a method, so that it is sampled, guarded and scored as every other is."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch

from tenor.control import registry
from tenor.control.method import Method, Trained, TrainingJob
from tenor.control.options import Options, generation_option
from tenor.methods.baselines.conditioned import Blend, Conditioned
from tenor.models.twin import inference_twin

NAME = "steering-vectors"


class PeerOptions(Options):
    layer: int = generation_option(3, "The decoder block that the vector is added after.")
    multiplier: float = generation_option(1.0, "The package's own strength.")


class Peer(Method[PeerOptions]):
    summary = "The mean difference of the labels' activations, added to one layer."
    options = PeerOptions

    def train(self, job: TrainingJob[PeerOptions]) -> Trained[PeerOptions]:
        from steering_vectors import train_steering_vector

        texts = [job.tokenizer.batch_decode([text.text for text in own]) for own in job.texts.values()]
        vectors = []
        # With two labels, the second vector is the first reversed.
        for own in texts[: 1 if len(texts) == 2 else None]:
            others = [text for other in texts if other is not own for text in other]
            # The package pads each batch, so texts of one length go together.
            count = min(len(own), len(others))
            pairs = list(
                zip(*(sorted(random.Random(0).sample(side, count), key=len) for side in (own, others)), strict=True)
            )
            vector = train_steering_vector(inference_twin(job.model), job.tokenizer, pairs, batch_size=16)
            vectors.append(torch.stack(list(vector.layer_activations.values())).cpu())
        return Trained({"vectors": torch.stack(vectors + [-vectors[0]] * (len(texts) == 2))}, job.options)

    def bind(self, trained: Trained[PeerOptions], labels: Sequence[str], model: Any) -> Blend:
        """The guard needs the unsteered model's scores too, so here the patched model runs beside it."""
        return Blend([Conditioned(patched(model, trained, label)) for label in range(len(labels))])


def patched(model: Any, trained: Trained[PeerOptions], label: int) -> Any:
    """The model as the package's users run it."""
    from steering_vectors import SteeringVector

    twin, options = inference_twin(model), trained.options
    vector = SteeringVector({options.layer: trained.weights["vectors"][label, options.layer]})
    vector.patch_activations(twin, multiplier=options.multiplier)
    return twin


@contextmanager
def registered() -> Iterator[None]:
    with patch.dict(registry._BUILT_IN, {NAME: "benchmarks.comparison.peer:Peer"}):
        yield
