"""One call of a view's `generate`: the logits interventions and the guard, as logits processors."""

from collections.abc import Callable
from functools import partial
from itertools import takewhile

import torch
import transformers
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList, PreTrainedModel

from tenor.engine.kv_cache import KVCache
from tenor.engine.model_runner import ModelRunner
from tenor.interventions.protocols import SCHEDULE_WINDOW, Strengths
from tenor.interventions.shifts import shift_hidden
from tenor.interventions.steering import BoundSteer, Steering
from tenor.models.head import Head
from tenor.runtime.errors import TenorError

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


class _Processor(LogitsProcessor):
    def __init__(self, run: Callable[[Tensor, Tensor], Tensor]) -> None:
        self._run = run

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        return self._run(input_ids, scores)


class GenerationCall:
    """The state of one call of `generate`, shared by the view's hooks and the logits processors."""

    def __init__(
        self, model: PreTrainedModel, steer: BoundSteer, config: GenerationConfig, prompt_mask: Tensor | None
    ) -> None:
        self._head, self._guard, self._config, self._prompt_mask = Head(model), steer.guard, config, prompt_mask
        self._steering = Steering([steer])
        # Under a layer shift, the base model takes a second pass, and only if something needs it.
        self._base_runner = ModelRunner(model) if steer.needs_base_pass(shows_logits=False) else None
        self._base_cache = KVCache()
        # The tokens that the current step follows.
        self._tokens: Tensor | None = None
        self._generated = 0
        # What the head was given at this step, and the base model's scores for the guard.
        self._hidden: Tensor | None = None
        self._base_scores = torch.empty(0)
        # Where there is a shortlist, `_base_scores` covers only its tokens.
        self._shortlist_size: int | None = None
        self._shortlist: Tensor | None = None

    @property
    def strengths(self) -> Strengths:
        return self._steering.strengths

    def around(self, processors: LogitsProcessorList) -> LogitsProcessorList:
        """The steer, then `processors`' penalties and bans, then the guard, then their temperature and truncations."""
        if self._guard is None:
            return LogitsProcessorList([_Processor(self._steer), *processors])
        split = len(processors)
        while split and type(processors[split - 1]).__name__ in _AFTER_GUARD:
            split -= 1
        early, late = processors[:split], processors[split:]
        if self._can_use_shortlist(early):
            end_tokens = self._config.eos_token_id
            spare = len(end_tokens) if isinstance(end_tokens, list | Tensor) else 1
            self._shortlist_size = min(self._guard + spare, self._head.vocabulary)
        # Warpers ignore which token a score is for, so they run on the guard's few, and sort no vocabulary.
        warpers = list(takewhile(lambda processor: type(processor).__name__ in _WARPERS, late))
        guard = _Processor(partial(self._keep_likeliest, self._guard, warpers))
        return LogitsProcessorList([_Processor(self._steer), *early, guard, *late[len(warpers) :]])

    def begin_step(self, tokens: Tensor) -> None:
        """Line the steer's state up with the rows of `tokens`, and set the strengths for the token after them."""
        if self._tokens is None:
            self._steering.select(tokens.new_zeros(len(tokens)))
        else:
            self._generated += 1
            if (self._config.num_beams or 1) > 1:
                parents = _parent_beams(tokens, self._tokens, self._config.num_beams)
                self._steering.select(parents)
                self._base_cache.select(parents)
        self._tokens = tokens.clone()
        if self._steering.is_scheduled:
            latest, mask = (each[:, -SCHEDULE_WINDOW:].cpu() for each in (tokens, self._mask_for(tokens)))
            texts = [row[is_text].tolist() for row, is_text in zip(latest, mask.bool(), strict=True)]
            self._steering.update_strengths(texts, self._generated)

    def before_head(self, hidden: Tensor) -> Tensor:
        self._hidden = hidden[:, -1]
        return hidden if self._shortlist_size else shift_hidden(hidden, self.strengths)

    def _can_use_shortlist(self, early: list[LogitsProcessor]) -> bool:
        """Whether the head can run unsteered, and only its likeliest tokens be scored again under the steer.

        That spares the guard a second pass through the head. It is safe where few tokens can be banned.
        """
        if self._steering.shifts_logits or self._steering.shifts_layers:
            return False
        if (self._config.num_beams or 1) > 1 or self._config.output_logits:
            return False
        return all(type(processor) in _BAN_ONLY_END_TOKENS for processor in early)

    def _steer(self, tokens: Tensor, scores: Tensor) -> Tensor:
        hidden, self._hidden = self._hidden, None
        if hidden is None:
            raise TenorError(
                "The model ran without its steer, as a compiled one does. Apply the steer before compiling."
            )
        steering = self._steering
        # A schedule's step has begun already, since the forward pass needed its strengths.
        if not steering.is_scheduled and (steering.shifts_logits or self._base_runner):
            self.begin_step(tokens)
        if self._shortlist_size:
            return self._steer_shortlist(hidden, scores)
        mask, base_hidden = self._mask_for(tokens), hidden
        if self._base_runner:
            base_hidden = self._base_runner.last_hidden(tokens, mask, self._base_cache)
        if self._guard is not None:
            is_shifted = steering.shifts_hidden or steering.shifts_layers
            self._base_scores = self._head(base_hidden).to(scores.device) if is_shifted else scores.clone()
        return steering.shift_logits(base_hidden, scores, tokens, mask)

    def _steer_shortlist(self, hidden: Tensor, base_scores: Tensor) -> Tensor:
        self._base_scores, self._shortlist = base_scores.topk(self._shortlist_size or 0)
        steered = self._base_scores
        if self._steering.shifts_hidden:
            steered = self._head.logits_of(shift_hidden(hidden, self.strengths), self._shortlist.to(hidden.device))
        return base_scores.fill_(-torch.inf).scatter_(1, self._shortlist, steered.to(base_scores.device))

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

    def _mask_for(self, tokens: Tensor) -> Tensor:
        mask = torch.ones_like(tokens)
        if self._prompt_mask is not None:
            mask[:, : self._prompt_mask.shape[1]] = self._prompt_mask
        return mask


def _parent_beams(tokens: Tensor, previous: Tensor, beams: int) -> Tensor:
    """Beam search reorders rows and tells no processor. A row's parent is a beam of its prompt with the same past."""
    pasts = tokens[:, :-1].reshape(-1, beams, previous.shape[1])
    candidates = previous.view(-1, beams, previous.shape[1])
    has_same_past = (pasts[:, :, None] == candidates[:, None]).all(3)
    first_beams = torch.arange(0, len(tokens), beams, device=tokens.device)
    return (has_same_past.int().argmax(2) + first_beams[:, None]).flatten()
