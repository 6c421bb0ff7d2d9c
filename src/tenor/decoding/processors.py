"""The scores seam and the guard, as logits processors for one call of `transformers`' `generate`."""

from collections.abc import Callable
from functools import partial
from itertools import takewhile

import torch
import transformers
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList, PreTrainedModel

from tenor.core.errors import TenorError
from tenor.core.model.head import Head
from tenor.core.steer import Steer
from tenor.decoding.steering import Steering

# What transformers runs after every penalty and ban, its own and the caller's. Older releases lack some.
_WARPERS = {
    *("TemperatureLogitsWarper", "TopHLogitsWarper", "TopKLogitsWarper", "TopPLogitsWarper", "MinPLogitsWarper"),
    *("TypicalLogitsWarper", "EpsilonLogitsWarper", "EtaLogitsWarper"),
}
_AFTER_GUARD = _WARPERS | {"WatermarkLogitsProcessor", "SynthIDTextWatermarkLogitsProcessor", "LogitNormalization"}
_BAN_ONLY_END_TOKENS = (
    transformers.RepetitionPenaltyLogitsProcessor,
    transformers.MinLengthLogitsProcessor,
    transformers.MinNewTokensLengthLogitsProcessor,
)


class _Step(LogitsProcessor):
    def __init__(self, run: Callable[[Tensor, Tensor], Tensor]) -> None:
        self._run = run

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        return self._run(input_ids, scores)


class GenerationCall:
    """The state of one call, shared by the hook on the head and the processors."""

    def __init__(
        self,
        model: PreTrainedModel,
        head: Head,
        steer: Steer,
        guard: int | None,
        config: GenerationConfig,
        prompt_mask: Tensor | None,
    ) -> None:
        self._head, self._guard, self._config, self._prompt_mask = head, guard, config, prompt_mask
        self._steering = Steering(model, [steer])
        self._shortlist_size: int | None = None
        self._hidden: Tensor | None = None
        self._shortlist: Tensor | None = None
        self._base_scores = torch.empty(0)
        self._previous_tokens: Tensor | None = None

    def around(self, processors: LogitsProcessorList) -> LogitsProcessorList:
        """The steer, then `processors`' penalties and bans, then the guard, then their temperature and truncations."""
        split = len(processors)
        while split and type(processors[split - 1]).__name__ in _AFTER_GUARD:
            split -= 1
        early, late = processors[:split], processors[split:]
        if self._guard is None:
            return LogitsProcessorList([_Step(self._steer), *processors])
        # The guard needs the base model's logits, and a second pass through the head would cost a tenth of a step.
        # Where few tokens can be banned, the head runs unsteered, and only the likeliest are scored again.
        needs_every_token = self._steering.shifts_scores or (self._config.num_beams or 1) > 1
        if not (needs_every_token or self._config.output_logits) and all(
            type(p) in _BAN_ONLY_END_TOKENS for p in early
        ):
            end_tokens = self._config.eos_token_id
            spare = len(end_tokens) if isinstance(end_tokens, list | Tensor) else 1
            self._shortlist_size = min(self._guard + spare, self._head.vocabulary)
        # Warpers ignore which token a score is for, so they run on the guard's few, and sort no vocabulary.
        warpers = list(takewhile(lambda processor: type(processor).__name__ in _WARPERS, late))
        guard = _Step(partial(self._keep_likeliest, self._guard, warpers))
        return LogitsProcessorList([_Step(self._steer), *early, guard, *late[len(warpers) :]])

    def before_head(self, hidden: Tensor) -> Tensor:
        self._hidden = hidden[:, -1]
        return hidden if self._shortlist_size else self._steering.shift_hidden(hidden)

    def _steer(self, tokens: Tensor, scores: Tensor) -> Tensor:
        hidden, self._hidden = self._hidden, None
        if hidden is None:
            raise TenorError(
                "The model ran without its steer, as a compiled one does. Apply the steer before compiling."
            )
        if self._shortlist_size:
            self._base_scores, self._shortlist = scores.topk(self._shortlist_size)
            steered = self._base_scores
            if self._steering.shifts_hidden:
                steered = self._head.own_tokens(self._steering.shift_hidden(hidden), self._shortlist.to(hidden.device))
            return scores.fill_(-torch.inf).scatter_(1, self._shortlist, steered.to(scores.device))
        if self._guard is not None:
            self._base_scores = self._head(hidden).to(scores.device) if self._steering.shifts_hidden else scores.clone()
        if not self._steering.shifts_scores:
            return scores
        self._follow_rows(tokens)
        return self._steering.shift_scores(hidden, scores, tokens, self._mask_for(tokens))

    def _keep_likeliest(self, guard: int, warpers: list[LogitsProcessor], tokens: Tensor, scores: Tensor) -> Tensor:
        listed = scores if self._shortlist is None else scores.gather(1, self._shortlist)
        # Grammars ban with the lowest finite number as often as with -inf.
        allowed = self._base_scores.masked_fill(listed <= torch.finfo(listed.dtype).min, -torch.inf)
        columns = allowed.topk(guard, sorted=False).indices
        kept = listed.gather(1, columns)
        for warper in warpers:
            kept = warper(tokens, kept)
        kept_tokens = columns if self._shortlist is None else self._shortlist.gather(1, columns)
        return scores.fill_(-torch.inf).scatter_(1, kept_tokens, kept)

    def _follow_rows(self, tokens: Tensor) -> None:
        """Beam search reorders rows and tells no processor. A row's parent is one of its beams with the same past."""
        previous, self._previous_tokens = self._previous_tokens, tokens.clone()
        if previous is None:
            self._steering.select(tokens.new_zeros(len(tokens)))
        elif (beams := self._config.num_beams or 1) > 1:
            pasts, parents = (rows.view(-1, beams, previous.shape[1]) for rows in (tokens[:, :-1].clone(), previous))
            same = (pasts[:, :, None] == parents[:, None]).all(3)
            first_beams = torch.arange(0, len(tokens), beams, device=tokens.device)
            self._steering.select((same.int().argmax(2) + first_beams[:, None]).flatten())

    def _mask_for(self, tokens: Tensor) -> Tensor:
        mask = torch.ones_like(tokens)
        if self._prompt_mask is not None:
            mask[:, : self._prompt_mask.shape[1]] = self._prompt_mask
        return mask
