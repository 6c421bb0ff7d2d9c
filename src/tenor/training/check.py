"""The closing check: does the control tell the labels apart, on rows that it never saw?"""

import math
from collections.abc import Mapping, Sequence
from warnings import catch_warnings

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tenor.core.console import progress
from tenor.core.control import Control
from tenor.core.errors import TenorWarning
from tenor.core.manifest import Checks
from tenor.core.model.encoding import Encoded, pad_left
from tenor.core.model.head import Head
from tenor.core.model.runner import Runner
from tenor.core.steer import Steer
from tenor.decoding.batching import Row, plan_batches
from tenor.decoding.steering import Steering, scores_seams

_SIGNIFICANCE = 0.05
_LEAST_DIVERGENCE = 0.005
# One token that a steer rules out must not outweigh all the rest of a text.
_LEAST_GAIN = -20.0


def check_control(control: Control, model: PreTrainedModel, held_out: Mapping[str, Sequence[Encoded]]) -> Checks:
    """Give each row the label whose steer makes it likeliest, and test the share that is right against chance."""
    chance = 1 / len(held_out)
    texts = [text for own in held_out.values() for text in own]
    if not texts:
        return Checks(accuracy=None, chance=chance, divergence=None, passed=False, warnings=[])
    untruncated = control.with_options(**control._method.untruncated)
    steers = [untruncated.toward(label) for label in held_out]
    # What a seam warns of as it starts, training reports once by itself.
    with catch_warnings(action="ignore", category=TenorWarning):
        gains, divergence = _score(model, steers, texts, control._method.checked_tokens)
    truth = torch.tensor([label for label, own in enumerate(held_out.values()) for _ in own])
    # A steer that makes every text less likely should not lose every row for it.
    right = int(((gains - gains.mean(0)).argmax(1) == truth).sum())
    warnings = []
    if divergence < _LEAST_DIVERGENCE:
        warnings.append("The control does nothing: it barely changes the model. Add data, or undo changed options.")
    elif chance_of_at_least(right, len(texts), chance) > _SIGNIFICANCE:
        warnings.append(
            f"The control may do nothing useful: it told {right} of {len(texts)} held-out rows apart, which chance "
            "could do. Check the labels, and add more rows or more clear-cut ones."
        )
    accuracy = right / len(texts)
    return Checks(accuracy=accuracy, chance=chance, divergence=divergence, passed=not warnings, warnings=warnings)


def chance_of_at_least(successes: int, trials: int, rate: float) -> float:
    return sum(math.comb(trials, k) * rate**k * (1 - rate) ** (trials - k) for k in range(successes, trials + 1))


@torch.inference_mode()
def _score(model: PreTrainedModel, steers: list[Steer], texts: Sequence[Encoded], most: int) -> tuple[Tensor, float]:
    """Each steer's gain in log-probability a token on each text [texts, steers], and their mean KL from the base.

    It goes a token at a time through the seams, as generation does, and so works for every method.
    """
    targets = [text.text[:most] for text in texts]
    gains, divergence = torch.zeros(len(texts), len(steers)), 0.0
    rows = [Row(index, 0, text.context, steers[0], None, 0) for index, text in enumerate(texts)]
    # Every steer of a scores method keeps caches of its own.
    batch_size = max(1, 128 // len(steers)) if scores_seams(steers[0], model) else None
    head = Head(model)
    with progress("Checking on held-out rows", sum(map(len, targets))) as advance:
        for batch in plan_batches(model, rows, most, batch_size):
            runner, steerings = Runner(model), [Steering(model, [steer] * len(batch)) for steer in steers]
            tokens, mask = pad_left([row.tokens for row in batch], model.device)
            live = [row.prompt_index for row in batch]
            for step in range(most):
                hidden = runner.advance(tokens, mask)
                logits = head(hidden)
                base = logits.log_softmax(1)
                actual = torch.tensor([[targets[index][step]] for index in live], device=base.device)
                for column, steering in enumerate(steerings):
                    shifted = head(steering.shift_hidden(hidden)) if steering.shifts_hidden else logits
                    steered = steering.shift_scores(hidden, shifted, tokens, mask).log_softmax(1)
                    gain = steered - base
                    gains[live, column] += gain.gather(1, actual)[:, 0].clamp(min=_LEAST_GAIN).cpu()
                    divergence += float(steered.exp_().mul_(gain).sum())
                advance(len(live))
                going = [place for place, index in enumerate(live) if len(targets[index]) > step + 1]
                if not going:
                    break
                kept = torch.tensor(going, device=tokens.device)
                tokens = torch.cat([tokens, actual.to(tokens.device)], 1)[kept]
                mask = torch.nn.functional.pad(mask, (0, 1), value=1)[kept]
                if len(going) < len(live):
                    runner.select(kept)
                    for steering in steerings:
                        steering.select(kept)
                    live = [live[place] for place in going]
    lengths = torch.tensor([len(target) for target in targets])
    return gains / lengths[:, None], divergence / (int(lengths.sum()) * len(steers))
