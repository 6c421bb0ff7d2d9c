"""Learning from another control, in rounds: write completions, get its targets for them, and train the student.

The teacher writes the first round's completions. The student writes the later, longer ones. A student that saw only
the teacher's texts would never learn what to do once its own text has drifted.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from typing import Any

import torch
from torch import Tensor, nn

from tenor.chat.encoding import end_tokens
from tenor.control.method import TrainingJob
from tenor.data.samples import Prompt
from tenor.engine.sampling_params import SamplingParams
from tenor.engine.scoring import sample_texts
from tenor.interventions.protocols import LayerIntervention
from tenor.interventions.steering import BoundSteer
from tenor.methods.common.reading import read_each, similar_batches
from tenor.methods.common.train_loop import TOKENS_A_STEP, train_loop
from tenor.methods.common.tuning import under_prefix, with_prefix
from tenor.methods.layers.options import LayersOptions
from tenor.methods.layers.prompts import PROMPT_COST, PromptSampler, TrainingPrompt
from tenor.methods.layers.rounds import FIXED_TOKENS, Learned, in_all_processes
from tenor.methods.layers.student import Student, initial_state, lora_factors
from tenor.methods.layers.targets import Targets
from tenor.methods.layers.teacher import ControlTeacher
from tenor.models.encoding import Encoded
from tenor.models.head import Head
from tenor.runtime.distributed import on_main_process, share_of
from tenor.runtime.logging import logger
from tenor.runtime.optimiser import Optimiser
from tenor.runtime.progress import progress

_SAMPLING: dict[str, Any] = {"temperature": 0.8, "top_p": 0.95}
# Completions lengthen by this power of the round's number, and the learning rate falls by this one.
_GROWTH, _RATE_DECAY = 1.3, 0.3
# Batches of fixed replies are this much larger than their even share of a step, so that a pass gets through them all.
_PADDING = 1.2
# This share of the steps is at a random strength below 1. The rest are at strength 1.
_WEAKER_SHARE = 0.25
# A student that has seen a few thousand tokens has caught only part of the shift, and steers less than its teacher.
_GAIN = 1.25
_OPENING_WEIGHT, _OPENING_HALF_LIFE = 4.0, 3
_STUDENT, _REPLIES = "student.", "replies"

State = dict[str, Tensor]


@dataclass(frozen=True)
class Rollout:
    """A completion, and what should have come at each of its tokens."""

    text: Encoded
    targets: Targets
    label: int


@dataclass(frozen=True)
class Round:
    number: int
    # The teacher gives the targets for the first, and the base model for the second.
    voiced: list[TrainingPrompt]
    fixed: list[TrainingPrompt]
    max_tokens: int


def distil(job: TrainingJob[LayersOptions], teacher: ControlTeacher) -> Learned:
    options, chat, labels, room = job.options, bool(job.options.chat), len(teacher.labels), teacher.room or 1 << 30
    rounds = int(options.rounds)
    longest_reply = max(1, min(options.reply_tokens, room // 4))
    lengths = [math.ceil(longest_reply * ((n + 1) / rounds) ** _GROWTH) for n in range(rounds)]
    counts = [math.ceil(int(options.round_tokens) / (length + PROMPT_COST[chat])) for length in lengths]
    sampler = PromptSampler.for_job(job, room - longest_reply, labels * sum(counts))

    state: State = {}
    earlier: list[tuple[Prompt, list[int]]] = []
    tokens = 0
    for number, (length, count) in enumerate(zip(lengths, counts, strict=True)):
        fixed = sampler.fixed(math.ceil(options.plain_questions / rounds), labels, earlier)
        this = Round(number, sampler.voiced(count, labels, earlier), fixed, length)
        logger.info(f"Round {number + 1} of {rounds}: {len(this.voiced + fixed)} texts of up to {length} tokens.")
        inputs = [teacher.identity, [each.context for each in this.voiced + fixed], state]
        result = job.stage(f"round-{number + 1}", partial(_run_round, job, teacher, this, state), inputs)
        state = under_prefix(result, _STUDENT)
        replies = [row[row >= 0].tolist() for row in result[_REPLIES]]
        earlier = [(each.prompt, reply) for each, reply in zip(this.voiced, replies, strict=True)]
        tokens += sum(map(len, replies))
    factors = {name: (down, _GAIN * up) for name, (down, up) in lora_factors(state).items()}
    return Learned(factors, labels * sum(counts), tokens)


def _run_round(
    job: TrainingJob[LayersOptions], teacher: ControlTeacher, this: Round, state: State
) -> dict[str, Tensor]:
    """The student's next state, and the replies that it learned from, padded with -1."""
    options, labels = job.options, len(teacher.labels)
    ends = end_tokens(job.model, job.chat_format, bool(options.chat))
    params = SamplingParams(max_new_tokens=this.max_tokens, eos_token_id=ends, **_SAMPLING)
    brief = params.model_copy(update={"max_new_tokens": min(FIXED_TOKENS, this.max_tokens)})
    by_student = partial(_student_writes, job, state, labels)
    voiced = _rollouts(this.voiced, partial(by_student if state else teacher.write, params=params), teacher.targets)
    fixed = _rollouts(this.fixed, partial(by_student, params=brief), partial(_base_targets, job))
    texts = [rollout.text for rollout in voiced]
    if not state:
        untouched = [rollout.text for rollout in fixed] if options.chat else None
        state = on_main_process(partial(initial_state, job.model, texts, untouched, labels, int(options.rank)))
    torch.set_rng_state(on_main_process(torch.get_rng_state))

    student, rate = Student(job.model, state), options.learning_rate / (this.number + 1) ** _RATE_DECAY
    _train(student, voiced, fixed, options.epochs, rate)
    replies = nn.utils.rnn.pad_sequence([torch.tensor(text.text) for text in texts], True, -1)
    return with_prefix(student.state(), _STUDENT) | {_REPLIES: replies}


def _rollouts(
    prompts: Sequence[TrainingPrompt],
    write: Callable[[Sequence[TrainingPrompt]], list[list[int]]],
    targets_of: Callable[[Sequence[TrainingPrompt], list[list[int]]], list[Targets]],
) -> list[Rollout]:
    def roll_out(share: Sequence[TrainingPrompt]) -> list[Rollout]:
        replies = write(share)
        found = zip(share, replies, targets_of(share, replies), strict=True)
        return [Rollout(Encoded(each.context, reply), targets, each.label) for each, reply, targets in found]

    return in_all_processes(roll_out, prompts)


def _student_writes(
    job: TrainingJob[LayersOptions],
    state: State,
    labels: int,
    prompts: Sequence[TrainingPrompt],
    params: SamplingParams,
) -> list[list[int]]:
    """Before its first round, the student is the base model."""
    student = LayerIntervention(lora_factors(state))
    steers = [BoundSteer({student: one_hot} if state else {}) for one_hot in torch.eye(labels).tolist()]
    steered = [(each.context, steers[each.label]) for each in prompts]
    return [sample.text for sample in sample_texts("Writing", job.model, steered, params)]


@torch.no_grad()
def _base_targets(
    job: TrainingJob[LayersOptions], prompts: Sequence[TrainingPrompt], replies: list[list[int]]
) -> list[Targets]:
    head, texts = Head(job.model), list(map(Encoded, (each.context for each in prompts), replies))
    log_probs = (head(hidden).log_softmax(1) for hidden in read_each(job.model, texts))
    return [Targets.between(base, base) for base in log_probs]


def _train(student: Student, voiced: list[Rollout], fixed: list[Rollout], epochs: int, rate: float) -> None:
    """Each step has both losses. In steps of their own, each would undo the other's work."""
    texts = [rollout.text for rollout in voiced]
    own_fixed, size = share_of(fixed), sum(len(each.text) for each in fixed) / sum(map(len, texts)) * TOKENS_A_STEP
    batches = list(similar_batches([each.text for each in own_fixed], math.ceil(size * _PADDING)))
    fixed_batches = cycle(
        [own_fixed[place] for place in batches[index]] for index in torch.randperm(len(batches)).tolist()
    )

    def loss(places: list[int]) -> Tensor:
        strength = _random_strength()
        total = _divergence(student, [voiced[place] for place in places], strength)
        return total + _divergence(student, batch, strength) if (batch := next(fixed_batches, None)) else total

    with progress("Learning", epochs * sum(map(len, texts))) as advance:
        train_loop(texts, epochs, partial(Optimiser, student.weights, rate), loss, advance)


def _divergence(student: Student, rollouts: list[Rollout], strength: float) -> Tensor:
    """The mean KL divergence from the targets. A reply's first tokens decide the rest, and so count for more."""
    parts = []
    for label in sorted({rollout.label for rollout in rollouts}):
        batch = [rollout for rollout in rollouts if rollout.label == label]
        log_probs = student.log_probs([rollout.text for rollout in batch], label, strength)
        divergences = Targets.joined([rollout.targets for rollout in batch]).divergence(log_probs, strength)
        places = torch.cat([torch.arange(len(rollout.text.text)) for rollout in batch])
        parts.append(divergences * (1 + _OPENING_WEIGHT * 0.5 ** (places / _OPENING_HALF_LIFE)).to(divergences))
    return torch.cat(parts).mean()


def _random_strength() -> float:
    kind, size = torch.rand(2).tolist()
    return 0.2 + 0.8 * size if kind < _WEAKER_SHARE else 1.0
