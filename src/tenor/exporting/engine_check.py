"""Whether a running engine is steered as meant, from its log-probabilities beside Tenor's.

Quantisation alone moves a log-probability by as much as a steer may, so a plain tolerance cannot tell. But it moves
them in directions that have nothing to do with the steer. So the engine's change from the base model is split into
the part that follows the steer's own change, and the rest.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tenor.chat.encoding import encode_prompt
from tenor.chat.format import ChatFormat
from tenor.checking.requests import open_prompts
from tenor.control.binding import template_arguments
from tenor.control.steer import Steer
from tenor.engine.view import apply
from tenor.exporting.engine_client import Continuation, EngineClient
from tenor.runtime.errors import TenorError

_PROMPTS, _NEW_TOKENS = 8, 12
# Float16 weights and caches stay below this.
_ROUNDING = 0.05
# How far the share may be from 1, or from 0 for an unsteered engine.
_SHARE_TOLERANCE = 0.15
# The most that the rest may be, against the steer's own change.
_MAX_REST = 0.7
# A voice's effect levels off, so the share hardly tells close strengths apart. These are tried too, and the engine is
# taken to run one if that leaves less than this much of its difference from the steered model.
_OTHER_STRENGTHS, _MAX_LEFT = (0.8, 1.25), 0.5


@dataclass(frozen=True)
class Comparison:
    positions: int
    # In any log-probability that the engine gave.
    largest_difference: float
    largest_difference_from_base: float
    # How much of the steer's change the engine shows: 1 is all of it, and 0 is none.
    share: float
    # The size of the engine's other changes, where the steer's change has size 1.
    rest: float
    # A factor on the steer that fits the engine far better than the steer itself does.
    better_factor: float | None
    # Tenor's count and the engine's, for a prompt where they differ.
    prompt_lengths: tuple[int, int] | None

    @property
    def is_steered_as_meant(self) -> bool:
        is_close = abs(self.share - 1) <= _SHARE_TOLERANCE and self.rest <= _MAX_REST
        return is_close and not self.prompt_lengths and not self.better_factor

    def verdict(self) -> str:
        if self.prompt_lengths:
            return (
                "The engine reads another prompt: {1} tokens where Tenor has {0}. Its chat template, system prompt or "
                "tokenizer is not the model's own."
            ).format(*self.prompt_lengths)
        if self.is_steered_as_meant and self.largest_difference > _ROUNDING:
            return (
                "The engine is steered as meant. It differs by more than rounding, which is right only if its weights "
                "have 8 bits or fewer, or are bfloat16."
            )
        if self.is_steered_as_meant:
            return "The engine is steered as meant."
        if abs(self.share) <= _SHARE_TOLERANCE and self.rest <= _MAX_REST:
            return "The engine is not steered. Check that it has loaded the export, and that --served-as names it."
        if self.better_factor:
            return f"The engine is at another strength, about {self.better_factor:g} times this. Check its strengths."
        if self.rest <= _MAX_REST:
            return f"The engine is at another strength: it shows {self.share:.0%} of this steer. Check its strengths."
        return (
            "The engine is far from both this steer and the base model. It runs another steer or model, or its "
            "quantisation is too coarse for so weak a steer."
        )

    def __str__(self) -> str:
        return (
            f"Over {self.positions} tokens, the engine shows {self.share:.0%} of the steer's effect. Its "
            f"log-probabilities differ by at most {self.largest_difference:.2g} from the steered model's, and "
            f"{self.largest_difference_from_base:.2g} from the base model's.\n{self.verdict()}"
        )


@torch.inference_mode()
def compare_engine(
    engine: EngineClient, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, steer: Steer
) -> Comparison:
    """The engine continues each prompt greedily, and Tenor reads that same text with the steer and without."""
    chat_format = ChatFormat(tokenizer).with_arguments(template_arguments(steer, {}))
    chat, steered, vocabulary = chat_format.has_template, apply(model, steer, guard=None), _Vocabulary(tokenizer)
    others = [apply(model, factor * steer, guard=None) for factor in _OTHER_STRENGTHS]
    rows: list[Tensor] = []
    misread_rows: list[Tensor] = []
    prompt_lengths = None
    for prompt in open_prompts(chat)[:_PROMPTS]:
        continuation = engine.continuation(prompt, chat, _NEW_TOKENS, chat_format.arguments)
        tokens = encode_prompt(chat_format, prompt, chat)
        if chat and continuation.prompt_tokens != len(tokens):
            # Tenor's server and its Modelfile close a thought that the template leaves open. Other engines do not.
            tokens = chat_format.encode(chat_format.render(prompt, open_turn=True))
        compared = _side_by_side(continuation, tokens, vocabulary, steered, model, *others)
        if continuation.prompt_tokens is None or continuation.prompt_tokens == len(tokens):
            rows += compared
        else:
            misread_rows += compared
            prompt_lengths = len(tokens), continuation.prompt_tokens
    # Only a prompt that both read alike shows whether the weights are right.
    if not (rows := rows or misread_rows):
        raise TenorError("The engine gave no log-probabilities for this model's tokens, so it cannot be checked.")
    found, expected, base = torch.cat(rows, dim=1)[:3]
    # Only differences among a position's tokens matter, and a likely token counts for more than a rare one.
    shown, intended = torch.cat([_weighted_changes(*row[:3]) for row in rows], dim=1)
    if not intended.any():
        raise TenorError("This steer does not change the model, so there is nothing to check.")
    share = shown.dot(intended) / intended.dot(intended)
    return Comparison(
        positions=len(rows),
        largest_difference=float((found - expected).abs().max()),
        largest_difference_from_base=float((found - base).abs().max()),
        share=float(share),
        rest=float((shown - share * intended).norm() / intended.norm()),
        better_factor=_better_factor(rows),
        prompt_lengths=prompt_lengths,
    )


def _better_factor(rows: list[Tensor]) -> float | None:
    for place, factor in enumerate(_OTHER_STRENGTHS, start=3):
        # Both are changes from the steered model: the engine's, and that of the steer at this factor.
        shown, predicted = torch.cat([_weighted_changes(row[0], row[place], row[1]) for row in rows], dim=1)
        if (shown - predicted).norm() < _MAX_LEFT * shown.norm():
            return factor
    return None


class _Vocabulary:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer

    def find(self, token: int | str) -> int | None:
        if isinstance(token, int):
            return token if 0 <= token < len(self._tokenizer) else None
        return self._by_text.get(token)

    @cached_property
    def _by_text(self) -> dict[str, int]:
        # Each token is decoded after another, since a tokenizer may drop the space that begins a text.
        first = self._tokenizer.encode("a", add_special_tokens=False)
        pairs = [first, *([*first, token] for token in range(len(self._tokenizer)))]
        lead, *texts = self._tokenizer.batch_decode(pairs, clean_up_tokenization_spaces=False)
        # Part of a character has no text of its own. Where a byte and a whole token share one, the token comes later.
        return {text.removeprefix(lead): token for token, text in enumerate(texts) if "\ufffd" not in text}


def _side_by_side(
    continuation: Continuation, prompt: list[int], vocabulary: _Vocabulary, *models: PreTrainedModel
) -> Iterator[Tensor]:
    """For each position, the engine's log-probabilities and then each model's, of the engine's likeliest tokens."""
    tokens = list(prompt)
    for position in continuation.positions[:-1]:
        if (token := vocabulary.find(position.chosen)) is None:
            break
        tokens.append(token)
    inputs = torch.tensor([tokens], device=models[0].device)
    own = torch.stack([model(inputs).logits[0, len(prompt) - 1 :].float().log_softmax(1).cpu() for model in models], 1)
    for position, log_probs in zip(continuation.positions, own, strict=False):
        known = {index: v for token, v in position.log_probs.items() if (index := vocabulary.find(token)) is not None}
        if known:
            yield torch.cat([torch.tensor([list(known.values())]), log_probs[:, list(known)]])


def _weighted_changes(found: Tensor, expected: Tensor, base: Tensor) -> Tensor:
    """The engine's change from the base model, and the steer's [2, tokens]."""
    changes, weights = torch.stack([found - base, expected - base]), ((expected + base) / 4).softmax(0)
    return (changes - (changes * weights).sum(1, keepdim=True)) * weights.sqrt()
