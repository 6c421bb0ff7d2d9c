"""A teacher made from a sentence: the model reads it as a system prompt, and what that changes is amplified."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tenor.chat.encoding import encode_prompt, end_tokens
from tenor.chat.format import ChatFormat
from tenor.control.method import TrainingJob, Voice
from tenor.data.samples import Prompt, as_chat, with_system
from tenor.engine.sampling_params import SamplingParams
from tenor.engine.scoring import sample_base_model
from tenor.methods.common.reading import read_each
from tenor.methods.layers.exercises import Exercises
from tenor.methods.layers.guidance import guided_targets
from tenor.methods.layers.options import LayersOptions
from tenor.methods.layers.targets import Targets
from tenor.methods.layers.teacher import Exercise, Teacher
from tenor.models.encoding import Encoded, plain_tokens
from tenor.models.fingerprint import model_checksum
from tenor.models.head import Head, head_shape
from tenor.models.loading import context_length, load_model, load_tokenizer
from tenor.runtime.distributed import on_main_process
from tenor.runtime.errors import TenorError

_ASIDE = re.compile(r'\s*[(\[*"“]')
# A request's words of this many letters or more are taken for its subject.
_SUBJECT_LETTERS = 4
# The description's effect is measured over this many replies of this many tokens, before the slow work.
_PROBES, _PROBE_TOKENS = 8, 24
# In nats a token. On SmolLM2-135M-Instruct, nonsense words measure about half of this, and "Be formal." about twice.
MIN_EFFECT = 0.02


class DescriptionTeacher(Teacher):
    """Shifts the base model by log p(token | description) − log p(token), amplified.

    Args:
        writer: The model that reads the description, and its tokenizer. It may be `model` itself.
    """

    def __init__(
        self,
        description: str,
        label: str,
        model: PreTrainedModel,
        writer: tuple[PreTrainedModel, ChatFormat],
        chat: bool,
        guidance: float,
    ) -> None:
        self._description, self._model, self._chat, self._guidance = description, model, chat, guidance
        self._writer, self._format = writer
        self._tokenizer = self._format.tokenizer
        self._quoted = torch.tensor(plain_tokens(self._tokenizer, f" {description}"))
        texts = self._tokenizer.batch_decode([[token] for token in range(len(self._tokenizer))])
        self._asides = torch.tensor([token for token, text in enumerate(texts) if _ASIDE.match(text)], dtype=torch.long)
        self.labels = [label]
        self.identity = [description, None if self._writer is model else model_checksum(self._writer, self._tokenizer)]
        limits = [limit for each in (model, self._writer) if (limit := context_length(each))]
        added = len(self._context("Hello", description)) - len(self._context("Hello", None))
        # A description may tokenize a little differently beside another prompt.
        self.room = min(limits) - max(added, 0) - 4 if limits else None

    def write(self, exercises: Sequence[Exercise], params: SamplingParams) -> list[list[int]]:
        prompts = [self._context(exercise.prompt, self._description) for exercise in exercises]
        return [sample.text for sample in sample_base_model(self._writer, prompts, params)]

    @torch.no_grad()
    def mark(self, exercises: Sequence[Exercise], replies: Sequence[list[int]]) -> list[Targets]:
        prompted, plain = (self._read(exercises, replies, system) for system in (self._description, None))
        writer_head, head, targets = Head(self._writer), Head(self._model), []
        own_states = None
        if self._writer is not self._model:
            own_states = read_each(self._model, list(map(Encoded, (each.context for each in exercises), replies)))
        for index, reply in enumerate(replies):
            with_it, without = (writer_head(states[index]).log_softmax(1) for states in (prompted, plain))
            base = head(own_states[index]).log_softmax(1).to(without.device) if own_states else without
            subject = self._subject(exercises[index].prompt)
            targets.append(
                guided_targets(
                    torch.tensor(reply), with_it, without, base, self._guidance, subject, self._quoted, self._asides
                )
            )
        return targets

    @torch.no_grad()
    def effect(self, exercises: Sequence[Exercise], replies: Sequence[list[int]]) -> float:
        """How far the description moves the model along the replies: the mean KL divergence, in nats a token.

        It is measured from no system prompt and from a blank one, and the lesser counts. Many templates have a system
        prompt of their own, and any text at all has an effect by replacing that.
        """
        head, totals = Head(self._writer), torch.zeros(2)
        readings = (self._read(exercises, replies, system) for system in (self._description, None, " "))
        for states in zip(*readings, strict=True):
            prompted, *others = (head(hidden).log_softmax(1) for hidden in states)
            totals += torch.stack([(prompted.exp() * (prompted - other)).sum() for other in others]).cpu()
        return float(totals.min()) / sum(map(len, replies))

    def _subject(self, prompt: Prompt) -> Tensor:
        """The first token of each longer word of a chat's last request. A voice tends to crowd these out."""
        words = re.findall(rf"\w{{{_SUBJECT_LETTERS},}}", as_chat(prompt)[-1]["content"]) if self._chat else []
        return torch.tensor([plain_tokens(self._tokenizer, f" {word}")[0] for word in words], dtype=torch.long)

    def _context(self, prompt: Prompt, system: str | None) -> list[int]:
        return encode_prompt(self._format, with_system(prompt, system, self._chat), self._chat)

    def _read(self, exercises: Sequence[Exercise], replies: Sequence[list[int]], system: str | None) -> list[Tensor]:
        contexts = (self._context(exercise.prompt, system) for exercise in exercises)
        return read_each(self._writer, list(map(Encoded, contexts, replies)))


def teacher_of(voice: Voice, job: TrainingJob[LayersOptions]) -> DescriptionTeacher:
    """Refuses a description that the model does not respond to."""
    options, chat = job.options, bool(job.options.chat)
    writer = _load_writer(options.writer, job) if options.writer else (job.model, job.chat_format)
    teacher = DescriptionTeacher(voice.description, voice.label, job.model, writer, chat, options.guidance)
    room, ends = teacher.room or 1 << 30, end_tokens(job.model, job.chat_format, chat)
    params = SamplingParams(max_new_tokens=max(1, min(_PROBE_TOKENS, room // 4)), eos_token_id=ends)
    probes = Exercises(job.prompts, job.chat_format, chat, room - params.max_new_tokens, 10 * _PROBES)
    exercises = probes.deal(_PROBES, 1, [])
    replies = teacher.write(exercises, params)
    if (effect := on_main_process(lambda: teacher.effect(exercises, replies))) < MIN_EFFECT:
        raise TenorError(
            f"The model does not understand this description: it writes almost the same with it as without "
            f"({effect:.3f} nats a token). Say plainly how replies should sound, with a few typical words, or let a "
            "larger chat model of the same family read it: --set writer=MODEL."
        )
    return teacher


def _load_writer(name: str, job: TrainingJob[LayersOptions]) -> tuple[PreTrainedModel, ChatFormat]:
    other_vocabulary = TenorError(f"The writer {name} has another vocabulary. Use a larger model of the same family.")
    if (tokenizer := load_tokenizer(name)).get_vocab() != job.tokenizer.get_vocab():
        raise other_vocabulary
    writer = load_model(name, str(job.model.device), str(job.model.dtype).removeprefix("torch."))
    if head_shape(writer)[0] != head_shape(job.model)[0]:
        raise other_vocabulary
    return writer, ChatFormat(tokenizer).without_thinking()
