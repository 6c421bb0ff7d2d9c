"""Fitting a LoRA in closed form, layer by layer, so that the model's hidden states match a teacher's.

Each layer's factors are a reduced-rank ridge regression from its projection's input to what its state still lacks.
The layers before it are steered already, so each also corrects their errors. A token thus teaches a whole vector in
every layer, where gradient descent on its next token would need many times the text.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tenor.methods.layers.states import LayerCall, LayerRecorder, LayerResult
from tenor.models.encoding import Encoded, by_length
from tenor.models.onednn import linear
from tenor.runtime.progress import progress

_TOKENS_A_PASS = 1024
_GRAM_BLOCK = 512
# How much a token of a prompt counts, and one of a reply that must stay as it is, beside one that has the voice.
_PROMPT_WEIGHT, _KEPT_WEIGHT = 0.5, 2.0
_RIDGE = 0.1
# A text's first token has enormous inputs in some layers. No token counts for more than this many typical ones.
_MAX_SIZE = 3.0


@dataclass(frozen=True)
class Lesson:
    text: Encoded
    # Before each token [tokens], how many times the teacher's difference from the base model to learn. It may be 0.
    # It is worked out from the base model's head input [tokens, hidden_size], which spares a reading of the text.
    guidance: Callable[[Tensor], Tensor] = lambda head_input: torch.zeros(len(head_input))
    # For each layer, the teacher's state [tokens, features] before each token, and the state that it is measured
    # from. With none of the second, that is the base model's own.
    taught: Sequence[Tensor] = ()
    opposite: Sequence[Tensor] = ()

    @property
    def span(self) -> slice:
        """The positions before each token of the text."""
        return slice(len(self.text.context) - 1, len(self.text) - 1)


@dataclass
class _Batch:
    calls: list[LayerCall]
    # The student's, after the layers fitted so far.
    hidden: Tensor
    # The positions that count, among all of the batch's, with their weights and their wanted state in each layer.
    places: Tensor
    weights: Tensor
    wanted: list[Tensor]


class StateMatcher:
    """With `keeps_prompts`, a prompt is to be read as the base model reads it. Only a chat marks where one ends."""

    def __init__(self, model: PreTrainedModel, keeps_prompts: bool) -> None:
        self.recorder = LayerRecorder(model)
        self._prompt_weight = _PROMPT_WEIGHT * keeps_prompts

    @torch.no_grad()
    def fit(self, lessons: Sequence[Lesson], rank: int) -> dict[str, tuple[Tensor, Tensor]]:
        """Each projection's A [rank, in_features] and B [out_features, rank]."""
        batches, factors = self._read(lessons), dict[str, tuple[Tensor, Tensor]]()
        with progress("Fitting", len(batches[0].calls)) as advance:
            for index, call in enumerate(batches[0].calls):
                if (name := call.projection) and name not in factors:
                    factors[name] = self._fit_layer(batches, index, rank)
                else:
                    # A layer with nothing to shift, or one that the model runs a second time.
                    shift = partial(_shift, *factors[name]) if name else None
                    for batch in batches:
                        batch.hidden = self.recorder.run(batch.calls[index], batch.hidden, shift).output
                advance(1)
        return {name: (down.cpu(), up.cpu()) for name, (down, up) in factors.items()}

    def _read(self, lessons: Sequence[Lesson]) -> list[_Batch]:
        batches, recorder, openings = [], self.recorder, set[tuple[int, ...]]()
        with progress("Reading", len(lessons)) as advance:
            for members in by_length([len(lesson.text) for lesson in lessons], _TOKENS_A_PASS):
                own = [lessons[index] for index in members]
                rows = [torch.tensor(each.text.context + each.text.text[:-1]) for each in own]
                head_inputs = recorder.read(tokens := torch.nn.utils.rnn.pad_sequence(rows, batch_first=True))
                guided = [(each, each.guidance(row[each.span])) for each, row in zip(own, head_inputs, strict=True)]
                weights = torch.stack([self._weights(*each, tokens.shape[1], openings) for each in guided]).flatten()
                places = weights.nonzero()[:, 0]
                wanted = [self._wanted(guided, index, state)[places] for index, state in enumerate(recorder.states)]
                batches.append(_Batch(recorder.calls, recorder.first_input, places, weights[places], wanted))
                advance(len(own))
        return batches

    def _weights(self, lesson: Lesson, guidance: Tensor, length: int, openings: set[tuple[int, ...]]) -> Tensor:
        """For each position. One that an earlier text had too, as in a system prompt, counts only there."""
        context, weights = lesson.text.context, torch.zeros(length)
        for end in range(1, len(context)):
            if (opening := tuple(context[:end])) not in openings:
                openings.add(opening)
                weights[end - 1] = self._prompt_weight
        weights[lesson.span] = torch.where(guidance > 0, 1.0, _KEPT_WEIGHT)
        return weights

    def _wanted(self, guided: Sequence[tuple[Lesson, Tensor]], layer: int, base: Tensor) -> Tensor:
        wanted = base.to("cpu", copy=True)
        for (lesson, guidance), row in zip(guided, wanted.unflatten(0, (len(guided), -1)), strict=True):
            if lesson.taught:
                reply = row[lesson.span]
                difference = lesson.taught[layer] - (lesson.opposite[layer] if lesson.opposite else reply)
                reply += guidance[:, None] * difference
        return wanted

    def _fit_layer(self, batches: list[_Batch], index: int, rank: int) -> tuple[Tensor, Tensor]:
        results = [self.recorder.run(batch.calls[index], batch.hidden) for batch in batches]
        gain, is_additive = self._gain(batches[0], index, results[0])
        pairs = list(zip(batches, results, strict=True))
        features = torch.cat([result.features[batch.places].float() for batch, result in pairs])
        lacking = torch.cat([batch.wanted[index].to(gain) - result.state[batch.places] for batch, result in pairs])
        down, up = reduced_rank_ridge(features, lacking, torch.cat([batch.weights for batch in batches]), rank)
        # A feature that the layer's norm all but drops cannot be made up for.
        up *= (gain / gain.square().clamp(min=0.01 * float(gain.square().mean()) + 1e-12))[:, None]
        for batch, result in pairs:
            if is_additive:
                change = (gain * _shift(down, up, result.features)).view(result.output.shape)
                batch.hidden = (result.output + change).to(result.output.dtype)
            else:
                batch.hidden = self.recorder.run(batch.calls[index], batch.hidden, partial(_shift, down, up)).output
        return down, up

    def _gain(self, batch: _Batch, index: int, plain: LayerResult) -> tuple[Tensor, bool]:
        """What a shift of each of the projection's outputs does to the state, and whether that is all that it does.

        Granite scales the projection's output, and Gemma normalises it. A nudge measures either.
        """
        size = 0.1 * plain.projected.float().square().mean(1).sqrt().median().clamp(min=1e-6)
        signs = torch.randn(plain.projected.shape, generator=torch.Generator().manual_seed(0)).sign()
        nudge = size * signs.to(size.device)
        nudged = self.recorder.run(batch.calls[index], batch.hidden, lambda _: nudge)
        change = (nudged.state - plain.state).float()
        gain = (change / nudge).median(0).values
        is_exact = (change - gain * nudge).norm() <= 0.01 * change.norm()
        return gain, bool(is_exact) and plain.state is not plain.projected


def reduced_rank_ridge(features: Tensor, wanted: Tensor, weights: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """A [rank, inputs] and B [outputs, rank], such that B·A·x is nearest to `wanted` for each row x of `features`."""
    sizes = features.norm(dim=1).clamp(min=1e-12)
    scale = (weights.to(sizes).sqrt() * (_MAX_SIZE * sizes.median() / sizes).clamp(max=1))[:, None]
    # Each feature is measured in its own units, so that one penalty suits them all.
    spread = (features := features * scale).square().mean(0).sqrt()
    unit = 1 / (spread + spread.median()).clamp(min=1e-12)
    columns = features.mul_(unit).T.contiguous()
    gram, cross = _lower_gram(columns), linear(columns, (wanted * scale).T.contiguous())
    gram.diagonal().add_(_RIDGE * gram.diagonal().mean() + 1e-12)
    full = torch.cholesky_solve(cross, torch.linalg.cholesky(gram))
    # The directions in which the full regression explains most.
    up = torch.linalg.eigh(full.T @ cross).eigenvectors[:, -rank:]
    up = torch.nn.functional.pad(up, (0, rank - up.shape[1]))
    return ((full @ up).T * unit).contiguous(), up


def _lower_gram(columns: Tensor) -> Tensor:
    """The lower triangle of `columns @ columns.T`. Cholesky reads no more, and the whole would take twice as long."""
    gram = columns.new_zeros(len(columns), len(columns))
    for start in range(0, len(columns), _GRAM_BLOCK):
        end = start + _GRAM_BLOCK
        gram[start:end, :end] = linear(columns[start:end], columns[:end])
    return gram


def _shift(down: Tensor, up: Tensor, features: Tensor) -> Tensor:
    return features.float() @ down.T @ up.T
