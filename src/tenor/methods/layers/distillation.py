"""Fitting the student to its teacher, in rounds of writing, marking and learning.

The teacher writes the first round's texts. The student writes the later, longer ones, and the teacher marks those. A
student that saw only the teacher's texts would never learn what to do once its own text has drifted.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain, cycle, islice
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from tenor.chat.encoding import end_tokens
from tenor.control.method import TrainingJob
from tenor.data.samples import Prompt
from tenor.engine.sampling_params import SamplingParams
from tenor.engine.scoring import sample_texts
from tenor.interventions.protocols import LayerIntervention
from tenor.interventions.steering import BoundSteer
from tenor.methods.common.own_text import answer_plain_questions
from tenor.methods.common.reading import read_each
from tenor.methods.common.train_loop import train_loop
from tenor.methods.common.tuning import under_prefix, with_prefix
from tenor.methods.layers.exercises import MAX_PROMPT_TOKENS, Exercises
from tenor.methods.layers.options import LayersOptions
from tenor.methods.layers.student import Student, initial_state, lora_factors
from tenor.methods.layers.targets import Targets
from tenor.methods.layers.teacher import Exercise, Teacher
from tenor.models.encoding import Encoded
from tenor.models.head import Head
from tenor.runtime.distributed import gather, on_main_process, share_of
from tenor.runtime.logging import logger
from tenor.runtime.optimiser import Optimiser, seeded
from tenor.runtime.progress import progress

T = TypeVar("T")

_SAMPLING: dict[str, Any] = {"temperature": 0.8, "top_p": 0.95}
# Texts lengthen by this power of the round's number, and the learning rate falls by this one.
_GROWTH, _RATE_DECAY = 1.3, 0.3
# Reading a text's prompt takes time too, so it counts as this many tokens of a round.
_PROMPT_COST = 8
# These shares of the steps are at a random strength below 1, and at a negative one where a label's LoRA is also its
# opposite's. The rest are at strength 1.
_WEAKER_SHARE, _NEGATIVE_SHARE = 0.25, 0.1
_OPENING_WEIGHT, _OPENING_HALF_LIFE = 4.0, 3
_STUDENT, _REPLIES = "student.", "replies"


@dataclass(frozen=True)
class Lesson:
    text: Encoded
    targets: Targets
    # A plain answer has none of its own: every label's LoRA must leave it as it is.
    label: int = 0


@dataclass(frozen=True)
class Distilled:
    factors: dict[str, tuple[Tensor, Tensor]]
    # Written in all the rounds.
    texts: int
    tokens: int


def distil(job: TrainingJob[LayersOptions], teacher: Teacher) -> Distilled:
    options, labels, room = job.options, len(teacher.labels), teacher.room or 1 << 30
    longest_reply = max(1, min(options.reply_tokens, room // 4))
    lengths = [math.ceil(longest_reply * ((n + 1) / options.rounds) ** _GROWTH) for n in range(options.rounds)]
    counts = [math.ceil(options.round_tokens / (length + _PROMPT_COST)) for length in lengths]
    longest_prompt = min(MAX_PROMPT_TOKENS, room - longest_reply)
    source = Exercises(job.prompts, job.chat_format, bool(options.chat), longest_prompt, labels * sum(counts))
    # Made on first use, so that a job which carries on after its last round does not wait for them.
    answers = cache(partial(_divided, partial(_plain_answers, job), range(options.plain_questions)))

    state: dict[str, Tensor] = {}
    earlier: list[tuple[Prompt, list[int]]] = []
    tokens = 0
    for number, (length, count) in enumerate(zip(lengths, counts, strict=True)):
        exercises = source.deal(count, labels, earlier)
        logger.info(f"Round {number + 1} of {options.rounds}: {len(exercises)} texts of up to {length} tokens.")
        inputs = [teacher.identity, [exercise.context for exercise in exercises], state]
        run_round = partial(_round, job, teacher, number, state, exercises, length, answers)
        result = job.stage(f"round-{number + 1}", run_round, inputs)
        state = under_prefix(result, _STUDENT)
        replies = [row[row >= 0].tolist() for row in result[_REPLIES]]
        earlier = [(exercise.prompt, reply) for exercise, reply in zip(exercises, replies, strict=True)]
        tokens += sum(map(len, replies))
    factors = {name: (down, teacher.gain * up) for name, (down, up) in lora_factors(state).items()}
    return Distilled(factors, labels * sum(counts), tokens)


def _round(
    job: TrainingJob[LayersOptions],
    teacher: Teacher,
    number: int,
    state: dict[str, Tensor],
    exercises: list[Exercise],
    length: int,
    plain_answers: Callable[[], list[Lesson]],
) -> dict[str, Tensor]:
    """The student's next state, and the replies that it learned from, padded with -1."""
    options, labels = job.options, len(teacher.labels)
    params = SamplingParams(
        max_new_tokens=length, eos_token_id=end_tokens(job.model, job.chat_format, bool(options.chat)), **_SAMPLING
    )
    lessons, answers = _divided(partial(_write_and_mark, job, teacher, state, params), exercises), plain_answers()
    texts = [lesson.text for lesson in lessons]
    if not state:
        answer_texts = [answer.text for answer in answers] if options.chat else None
        state = on_main_process(partial(initial_state, job.model, texts, answer_texts, labels, options.rank))
    torch.set_rng_state(on_main_process(torch.get_rng_state))

    student, rate = Student(job.model, state), options.learning_rate / (number + 1) ** _RATE_DECAY
    _learn(student, lessons, answers[number :: options.rounds], labels, options, rate)
    replies = nn.utils.rnn.pad_sequence([torch.tensor(text.text) for text in texts], True, -1)
    return with_prefix(student.state(), _STUDENT) | {_REPLIES: replies}


def _divided(work: Callable[[Sequence[T]], list[Lesson]], items: Sequence[T]) -> list[Lesson]:
    """Each process does its share, and all get the whole."""
    share = share_of(items)
    return list(chain.from_iterable(gather(work(share) if share else [])))


def _write_and_mark(
    job: TrainingJob[LayersOptions],
    teacher: Teacher,
    state: dict[str, Tensor],
    params: SamplingParams,
    exercises: Sequence[Exercise],
) -> list[Lesson]:
    if state:
        student = LayerIntervention(lora_factors(state))
        steers = [BoundSteer({student: one_hot}) for one_hot in torch.eye(len(teacher.labels)).tolist()]
        prompts = [(exercise.context, steers[exercise.label]) for exercise in exercises]
        replies = [sample.text for sample in sample_texts("Writing", job.model, prompts, params)]
    else:
        replies = teacher.write(exercises, params)
    return [
        Lesson(Encoded(exercise.context, reply), targets, exercise.label)
        for exercise, reply, targets in zip(exercises, replies, teacher.mark(exercises, replies), strict=True)
    ]


@torch.no_grad()
def _plain_answers(job: TrainingJob[LayersOptions], questions: Sequence[int]) -> list[Lesson]:
    # Whichever round asks for them first, its random draws must stay the same.
    with seeded(0):
        answers, head = answer_plain_questions(job.model, job.chat_format, questions), Head(job.model)
    log_probs = (head(hidden).log_softmax(1) for hidden in read_each(job.model, answers))
    return [Lesson(text, Targets.between(base, base)) for text, base in zip(answers, log_probs, strict=True)]


def _learn(
    student: Student, replies: list[Lesson], answers: list[Lesson], labels: int, options: LayersOptions, rate: float
) -> None:
    """Each step has both losses. In steps of their own, each would undo the other's work."""
    texts = [lesson.text for lesson in replies]
    answers_in_turn = cycle(share_of(answers))

    def loss(places: list[int]) -> Tensor:
        strength, attribute = random_strength(may_be_negative=labels == 1), []
        for label in sorted({replies[place].label for place in places}):
            batch = [replies[place] for place in places if replies[place].label == label]
            divergences = _divergences(student, batch, strength, label)
            attribute.append(divergences * torch.cat([_weights_along(each.text) for each in batch]).to(divergences))
        total = torch.cat(attribute).mean()
        if batch := list(islice(answers_in_turn, math.ceil(len(answers) * len(places) / len(replies)))):
            total = total + _divergences(student, batch, strength, int(torch.randint(labels, ()))).mean()
        return total

    with progress("Learning", options.epochs * sum(map(len, texts))) as advance:
        train_loop(texts, options.epochs, partial(Optimiser, student.weights, rate), loss, advance)


def _divergences(student: Student, batch: list[Lesson], strength: float, label: int) -> Tensor:
    log_probs = student.log_probs([lesson.text for lesson in batch], label, strength)
    return Targets.joined([lesson.targets for lesson in batch]).divergence(log_probs, strength)


def _weights_along(text: Encoded) -> Tensor:
    """A reply's first few tokens decide its voice, and would otherwise be lost among the rest."""
    return 1 + _OPENING_WEIGHT * 0.5 ** (torch.arange(len(text.text)) / _OPENING_HALF_LIFE)


def random_strength(may_be_negative: bool) -> float:
    kind, size = torch.rand(2).tolist()
    size = 0.2 + 0.8 * size
    if kind < _NEGATIVE_SHARE and may_be_negative:
        return -size
    return size if kind < _NEGATIVE_SHARE + _WEAKER_SHARE else 1.0
