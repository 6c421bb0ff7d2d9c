"""Models conditioned on one label: by their weights, by a code before the text, or by a prefix of keys and values."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tenor.engine.kv_cache import KeysAndValues, KVCache
from tenor.engine.model_runner import ModelRunner, reads_in_chunks
from tenor.interventions.protocols import LogitsIntervention, LogitsState, Step
from tenor.models.encoding import Encoded, pad_left, plain_tokens, start_token
from tenor.models.head import Head
from tenor.models.loading import context_length, max_positions
from tenor.runtime.errors import TenorError

_MAX_CODE_TOKENS = 24


@dataclass(frozen=True)
class Conditioned:
    model: PreTrainedModel
    code: Sequence[int] = ()
    # Stands in for the code's own keys and values.
    prefix: KeysAndValues = ()


def label_codes(tokenizer: PreTrainedTokenizerBase, labels: Sequence[str]) -> Tensor:
    """Each label in its own words [labels, length], after as many start tokens as make the lengths equal."""
    words = [plain_tokens(tokenizer, f"{label}:\n") for label in labels]
    if len(longest := max(words, key=len)) > _MAX_CODE_TOKENS or len(set(map(tuple, words))) < len(words):
        raise TenorError(
            f"This method writes the label before each text, so each must be its own few words: at most "
            f"{_MAX_CODE_TOKENS} tokens that the model can tell from the others'. Rename the labels."
        )
    return torch.tensor([[start_token(tokenizer)] * (1 + len(longest) - len(tokens)) + tokens for tokens in words])


def after_code(code: Sequence[int], tokens: list[int]) -> list[int]:
    """A code opens with the start token, and so takes the place of the text's own."""
    return [*code, *(tokens[1:] if tokens[:1] == list(code[:1]) else tokens)]


def coded(texts: Sequence[Encoded], codes: Tensor, model: PreTrainedModel) -> list[Encoded]:
    """Each text after its own row of `codes`. Where the model's context is then too short, the prompt is cut."""
    room = max_positions(model) - codes.shape[1]
    fitted = []
    for text, code in zip(texts, codes.tolist(), strict=True):
        tokens = text.text[:room]
        context = text.context[max(0, len(text.context) + len(tokens) - room) :]
        fitted.append(Encoded(after_code(code, context), tokens))
    return fitted


class ConditionedRunner:
    """Runs a conditioned model beside the base model, for the rows of a group where `uses` [rows] is true."""

    def __init__(self, conditioned: Conditioned, uses: Tensor) -> None:
        self._conditioned, self._uses = conditioned, uses
        self._runner, self.head = ModelRunner(conditioned.model), Head(conditioned.model)
        self._cache = KVCache(conditioned.prefix)
        # Its rows' prompts with the code before each [used rows, length], padded on the left.
        self.tokens = self.mask = torch.empty(0)
        # The length of the group's prompts, without the code. 0 until they have been seen.
        self._prompt_length = 0
        self._prefilled: list[Tensor] = []

    @property
    def rows(self) -> Tensor:
        return self._uses.nonzero()[:, 0]

    def prefill(self, tokens: Tensor, mask: Tensor, length: int) -> None:
        if not reads_in_chunks(self._conditioned.model):
            return
        self._add_code(tokens, mask)
        # The chunk leaves as many positions unread as the base model's does.
        end = self.tokens.shape[1] - (tokens.shape[1] - length)
        # A prefix is put in place by the first pass, which must therefore reach the end of every row's code.
        code_end = int((self.mask == 0).sum(1).max()) + len(self._conditioned.code)
        if end > 0 and (end >= code_end or not self._conditioned.prefix):
            self._prefilled.append(self._runner.forward(self.tokens[:, :end], self.mask[:, :end], self._cache))

    def forward(self, step: Step) -> Tensor:
        """The head's input [used rows, positions, hidden_size]. At the first step it covers the whole prompt."""
        self._add_code(step.tokens, step.mask)
        new = self.rows, slice(self._prompt_length, None)
        tokens, mask = torch.cat([self.tokens, step.tokens[new]], 1), torch.cat([self.mask, step.mask[new]], 1)
        limit = context_length(self._conditioned.model)
        if limit and mask.shape[1] > limit and int(mask.sum(1).max()) > limit:
            raise TenorError(f"The text and its label's code outgrew the context of {limit:,} tokens. Generate fewer.")
        prefilled, self._prefilled = self._prefilled, []
        return torch.cat([*prefilled, self._runner.forward(tokens, mask, self._cache)], 1)

    def select(self, rows: Tensor) -> None:
        rows = rows.cpu()
        place_among_used = self._uses.cumsum(0) - 1
        kept = place_among_used[rows[self._uses[rows]]]
        self._uses = self._uses[rows]
        if self._prompt_length and len(kept):
            self.tokens, self.mask = self.tokens[kept], self.mask[kept]
            self._cache.select(kept.to(self.tokens.device))

    def _add_code(self, tokens: Tensor, mask: Tensor) -> None:
        if not self._prompt_length:
            prompts = [tokens[row, mask[row].bool()].tolist() for row in self.rows.tolist()]
            coded_prompts = [after_code(self._conditioned.code, prompt) for prompt in prompts]
            self.tokens, self.mask = pad_left(coded_prompts, mask.device)
            self._prompt_length = tokens.shape[1]


def contrast_weights(strengths: Tensor, against_others: bool = False) -> Tensor:
    """Each model's weight [rows, labels] in Σ sᵢ(zᵢ − the mean z), the mean being of all labels or of all but i."""
    total, labels = strengths.sum(1, keepdim=True), strengths.shape[1]
    return strengths - ((total - strengths) / (labels - 1) if against_others else total / labels)


class Blend(LogitsIntervention):
    """Σ sᵢ(log Pᵢ − log P): at strength 1 it is the label's model alone, and past 1 its difference is amplified.

    Args:
        contrast: If given, the shift is this times Σ sᵢ(log Pᵢ − the mean of all the labels' log Pⱼ). That leaves out
            what the labels' models share, which is the subject and style of the training file.
    """

    def __init__(self, by_label: Sequence[Conditioned], contrast: float | None = None) -> None:
        self.by_label, self.contrast = by_label, contrast
        # With no contrast, a row runs a model only for the labels that it is steered toward, which is usually one.
        self.helpers = [each.model for each in (by_label if contrast else by_label[:1])]
        self.extra_positions = len(by_label[0].code)

    def start(self, strengths: Tensor) -> LogitsState:
        uses = torch.ones_like(strengths, dtype=torch.bool) if self.contrast else strengths > 0
        return _BlendState(self, uses)


class _BlendState(LogitsState):
    def __init__(self, blend: Blend, uses: Tensor) -> None:
        self._blend = blend
        self._runners = {
            label: ConditionedRunner(blend.by_label[label], by_row)
            for label, by_row in enumerate(uses.T)
            if by_row.any()
        }

    def prefill(self, tokens: Tensor, mask: Tensor, length: int) -> None:
        for runner in self._runners.values():
            runner.prefill(tokens, mask, length)

    def shift(self, step: Step) -> Tensor:
        shift, weights = torch.zeros_like(step.log_probs), step.strengths[self._blend]
        if self._blend.contrast:
            weights = self._blend.contrast * contrast_weights(weights)
        for label, runner in self._runners.items():
            if len(rows := runner.rows):
                difference = runner.head.difference(runner.forward(step)[:, -1], step.hidden[rows])
                shift[rows] += difference.to(shift.device).mul_(weights[rows, label, None].to(shift.device))
        return shift

    def select(self, rows: Tensor) -> None:
        for runner in self._runners.values():
            runner.select(rows)
