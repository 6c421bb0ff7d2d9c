"""PPLM at generation. It keeps a cache of its own, in which each token's perturbation lasts."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn.functional import linear, normalize, pad
from transformers import PreTrainedModel

from tenor.engine.kv_cache import KeysAndValues
from tenor.engine.model_runner import ModelRunner
from tenor.interventions.protocols import LogitsIntervention, LogitsState, Step
from tenor.methods.baselines.pplm.equations import bag_log_probability, descent_step, divergence, fusion_shift
from tenor.methods.baselines.pplm.options import PplmOptions
from tenor.methods.common.calibration import measured_value
from tenor.methods.common.tuning import under_prefix
from tenor.models.head import Head
from tenor.models.twin import frozen_twin

# The cache, its perturbation, their gradient, and a copy for each pass through the model.
_COPIES_OF_THE_CACHE = 6
_TOKENS_LOOKED_AHEAD_TO = 64


class PplmIntervention(LogitsIntervention):
    # The classifier looks one token ahead.
    extra_positions = 1

    def __init__(self, model: PreTrainedModel, options: PplmOptions, weights: Mapping[str, Tensor]) -> None:
        self.model, self.options, self.weights = frozen_twin(model), options, weights
        self.step_size = measured_value("step_size", options.step_size)
        self.bags = {int(label): bag for label, bag in under_prefix(weights, "bag.").items()}
        self.helpers = [model] * _COPIES_OF_THE_CACHE

    def start(self, strengths: Tensor) -> LogitsState:
        return _PerturbedCache(self)


class _PerturbedCache(LogitsState):
    def __init__(self, intervention: PplmIntervention) -> None:
        self._intervention = intervention
        self._runner, self._head = ModelRunner(intervention.model), Head(intervention.model)
        # These cover all but each row's last token: the cache, and the sum and count of the hidden states.
        self._past: KeysAndValues = ()
        self._sum = self._count = torch.zeros(())

    def prefill(self, tokens: Tensor, mask: Tensor, length: int) -> None:
        with _allowing_gradients():
            self._read_prompts(tokens[:, :length].clone(), mask[:, :length].clone())

    def shift(self, step: Step) -> Tensor:
        with _allowing_gradients():
            # Tensors that were made for inference alone can take no part in a gradient, but their copies can.
            tensors = step.hidden, step.log_probs, step.tokens, step.mask
            hidden, log_probs, tokens, mask = (tensor.clone() for tensor in tensors)
            step = Step(hidden, log_probs, tokens, mask, step.strengths)
            if not self._past or self._past[0].shape[2] < tokens.shape[1] - 1:
                self._read_prompts(tokens, mask)
            unperturbed = self._head(hidden).log_softmax(1)
            past = self._perturbed(step, unperturbed)
            perturbed, self._past = self._runner.forward_from(past, tokens[:, -1:], mask)
            self._sum, self._count = self._sum + hidden.float(), self._count + 1
            fusion = self._intervention.options.fusion
            return fusion_shift(self._head(perturbed[:, -1]).log_softmax(1), unperturbed, fusion)

    def select(self, rows: Tensor) -> None:
        if self._past:
            rows = rows.cpu()
            self._past = [states[rows] for states in self._past]
            self._sum, self._count = self._sum[rows], self._count[rows]

    def _read_prompts(self, tokens: Tensor, mask: Tensor) -> None:
        """Bring the cache and the sums up to the last of `tokens`, and leave that one out."""
        start = self._past[0].shape[2] if self._past else 0
        hidden, whole = self._runner.forward_from(self._past if start else (), tokens[:, start:], mask)
        self._past = [states[:, :, :-1] for states in whole]
        # A chat's label is that of the reply alone.
        counted = mask[:, start:-1, None].to(hidden.device).bool() & (not self._intervention.options.chat)
        self._sum = self._sum + torch.where(counted, hidden[:, :-1].float(), 0).sum(1)
        self._count = self._count + counted.sum(1)

    def _perturbed(self, step: Step, unperturbed: Tensor) -> KeysAndValues:
        """H + ΔH, after m steps."""
        options, length = self._intervention.options, self._past[0].shape[2]
        if not length:
            return ()
        step_size = self._intervention.step_size * step.strengths[self._intervention].sum(1)
        in_window = (torch.arange(length) >= length - (options.window or length))[:, None]
        past = [states.to(torch.float32, copy=True) for states in self._past]
        for _ in range(options.iterations):
            with torch.enable_grad():
                in_models_dtype = [states.requires_grad_().to(self._past[0].dtype) for states in past]
                loss = self._loss(in_models_dtype, step, unperturbed)
            past = [
                states + descent_step(gradient * in_window.to(states.device), step_size.to(states.device))
                for states, gradient in zip(past, torch.autograd.grad(loss, past), strict=True)
            ]
        return [states.to(self._past[0].dtype) for states in past]

    def _loss(self, past: KeysAndValues, step: Step, unperturbed: Tensor) -> Tensor:
        """Summed over rows, which do not touch each other, so that each gets its own gradient."""
        hidden, grown = self._runner.forward_from(past, step.tokens[:, -1:], step.mask)
        log_probs, bags = self._head(hidden[:, -1]).log_softmax(1), self._intervention.bags
        if bags:
            attribute = torch.stack([bag_log_probability(log_probs, bags[label]) for label in range(len(bags))], 1)
        else:
            attribute = self._classified(hidden[:, -1], log_probs, grown, step.mask)
        shares = normalize(step.strengths[self._intervention], p=1).to(attribute.device)
        penalty = self._intervention.options.kl_weight * divergence(log_probs, unperturbed).sum()
        return penalty - (shares * attribute).sum()

    def _classified(self, hidden: Tensor, log_probs: Tensor, past: KeysAndValues, mask: Tensor) -> Tensor:
        """log p(a | x) [rows, labels], after one more token, which is a blend of the likely ones' embeddings."""
        likely = log_probs.topk(min(_TOKENS_LOOKED_AHEAD_TO, log_probs.shape[1]))
        embedded = self._intervention.model.get_input_embeddings()(likely.indices.to(mask.device))
        blend = likely.values.softmax(1)[:, None].to(embedded) @ embedded
        ahead, _ = self._runner.forward_from(past, blend, pad(mask, (0, 1), value=1))
        mean = (self._sum + hidden.float() + ahead[:, -1].float()) / (self._count + 2).float()
        weight, bias = (self._intervention.weights[name].to(mean.device) for name in ("weight", "bias"))
        return linear(mean, weight, bias).log_softmax(1)


@contextmanager
def _allowing_gradients() -> Iterator[None]:
    """Leave the engine's inference mode, so that a gradient can be taken later."""
    with torch.inference_mode(False), torch.no_grad():
        yield
