"""PPLM (Dathathri et al. 2020): gradient steps on the cached keys and values, before each token."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tenor.control.method import Method, Trained, TrainingJob
from tenor.engine.kv_cache import require_keys_and_values
from tenor.interventions.protocols import LogitsIntervention
from tenor.methods.baselines.pplm.intervention import PplmIntervention
from tenor.methods.baselines.pplm.options import PplmOptions
from tenor.methods.baselines.words import of_several_tokens, spell_lists
from tenor.methods.common.calibration import calibrated
from tenor.methods.common.discriminator import fit_prefix_classifier, measure_standardiser
from tenor.methods.common.reading import batches_to_read, read_prefixes
from tenor.methods.common.train_loop import token_count
from tenor.models.backbone import Backbone
from tenor.models.encoding import Encoded
from tenor.runtime.errors import TenorError, listed
from tenor.runtime.optimiser import Optimiser
from tenor.runtime.progress import progress

_FIRST_GUESS = 0.1


class Pplm(Method[PplmOptions]):
    summary = "Gradient steps on the model's cache before each token, from a classifier or lists of words. Slow."
    options = PplmOptions
    # Each token costs several passes forward and back, for every label.
    checked_tokens = 8

    def train(self, job: TrainingJob[PplmOptions]) -> Trained[PplmOptions]:
        require_keys_and_values(job.model, "pplm")
        options, spelled = job.options, spell_lists(job.tokenizer, job.options.word_lists)
        weights = (
            _bags(list(job.texts), spelled) if spelled else job.stage("classifier", partial(_train_classifier, job))
        )
        trained = Trained(weights, options, warnings=of_several_tokens(spelled, "were left out"))
        return calibrated(self, job, trained, "step_size", _FIRST_GUESS)

    def bind(self, trained: Trained[PplmOptions], labels: Sequence[str], model: PreTrainedModel) -> LogitsIntervention:
        return PplmIntervention(model, trained.options, trained.weights)


def _bags(labels: list[str], spelled: list[dict[str, list[int]]]) -> dict[str, Tensor]:
    """A longer word's first token is often a common one, which would take all of the bag's probability."""
    bags = {}
    for index, (label, words) in enumerate(zip(labels, spelled, strict=True)):
        if not (tokens := sorted({tokens[0] for tokens in words.values() if len(tokens) == 1})):
            raise TenorError(
                f"pplm can use only words of one token, and {label!r} has none: {listed(words, 10)}. "
                "Add commoner words, or use fudge."
            )
        bags[f"bag.{index}"] = torch.tensor(tokens)
    return bags


def _train_classifier(job: TrainingJob[PplmOptions]) -> dict[str, Tensor]:
    """One linear layer on the mean of the frozen model's states so far."""
    standardise, backbone = measure_standardiser(job.model, job.texts), Backbone(job.model)
    means: dict[int, Tensor] = {}
    with torch.no_grad(), progress("Reading the texts", token_count(job.texts)) as advance:
        for batch in batches_to_read([text for label_texts in job.texts.values() for text in label_texts]):
            states = standardise(read_prefixes(backbone, batch)[1]).cpu().split([len(text.text) for text in batch])
            for text, of_text in zip(batch, states, strict=True):
                means[id(text)] = (of_text.cumsum(0) / torch.arange(1, len(of_text) + 1)[:, None]).half()
            advance(sum(map(len, batch)))
    layer = nn.Linear(len(standardise.mean), len(job.texts))
    nn.init.zeros_(layer.weight)

    def classify(batch: list[Encoded]) -> Tensor:
        return layer(torch.cat([means[id(text)] for text in batch]).float())

    optimiser_for = partial(Optimiser, list(layer.parameters()), job.options.learning_rate)
    fit_prefix_classifier(job.texts, job.options.epochs, optimiser_for, classify)
    weight = layer.weight.detach() / standardise.deviation
    return {"weight": weight, "bias": layer.bias.detach() - weight @ standardise.mean}
