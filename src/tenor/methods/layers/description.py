"""A teacher made from a sentence: the model reads it as a system prompt, and what that changes is amplified."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tenor.chat.encoding import encode_prompt, end_tokens
from tenor.chat.format import ChatFormat
from tenor.chat.reply import ReplyParser
from tenor.control.method import TrainingJob, Voice
from tenor.data.samples import Prompt, as_chat, with_system
from tenor.engine.sampling_params import SamplingParams
from tenor.engine.scoring import sample_base_model
from tenor.methods.common.reading import read_each
from tenor.methods.layers.guidance import MARKED_NATS, guided_targets
from tenor.methods.layers.options import LayersOptions
from tenor.methods.layers.prompts import (
    MAX_PROMPT_TOKENS,
    PromptSampler,
    TrainingPrompt,
    finished_exchange,
    stock_prompts,
)
from tenor.methods.layers.targets import Targets
from tenor.methods.layers.teacher import Teacher
from tenor.models.encoding import Encoded, plain_tokens
from tenor.models.fingerprint import model_checksum
from tenor.models.head import Head, head_shape
from tenor.models.loading import context_length, load_model, load_tokenizer
from tenor.runtime.distributed import on_main_process
from tenor.runtime.errors import TenorError

# A reply's first tokens decide what it will be: an answer or a refusal, JSON or a call, French or English. They stay
# the base model's. A description spends them on a greeting, and every reply would then open with the same one.
OPENING_TOKENS = 2
# The description's effect is measured over this many replies of this many tokens, before the slow work.
_PROBES, _PROBE_TOKENS = 8, 24
# In nats a token. On SmolLM2-135M-Instruct, nonsense words measure about half of this, and "Be formal." about twice.
MIN_EFFECT = 0.02
# A small model keeps to a voice only once it has spoken in it. So the teacher reads each chat after an example: one of
# its own few most marked replies, out of this many, to a request this short. With only one, it would copy its phrases.
_EXAMPLES, _CANDIDATES, _EXAMPLE_TOKENS, _EXAMPLE_REQUEST_CHARACTERS = 6, 32, 40, 70
_SENTENCE_END = re.compile(r"[.!?]\W*$|\n")


class DescriptionTeacher(Teacher):
    """Shifts the base model by log p(token | description) − log p(token), as in classifier-free guidance.

    Args:
        writer: The model that reads the description, and its chat format. It may be `model` itself.
    """

    def __init__(
        self,
        voice: Voice,
        model: PreTrainedModel,
        writer: tuple[PreTrainedModel, ChatFormat],
        chat: bool,
        guidance: float,
    ) -> None:
        self._voice, self._model, self._chat, self._guidance = voice, model, chat, guidance
        self._writer, self._format = writer
        tokenizer = self._format.tokenizer
        self._description = torch.tensor(plain_tokens(tokenizer, f" {voice.description}"))
        self.labels, self.opening = [voice.label], OPENING_TOKENS if chat else 0
        checksum = None if self._writer is model else model_checksum(self._writer, tokenizer)
        self.identity = [voice.description, voice.opposite, checksum]
        self._ends = torch.tensor(list(end_tokens(model, self._format, chat)), dtype=torch.long)
        self._examples: list[list[dict[str, Any]]] = []
        self.room = self._room()

    @torch.no_grad()
    def write_examples(self, requests: Sequence[str], params: SamplingParams) -> list[list[dict[str, Any]]]:
        """The exchanges in which the description shows most, of those that the writer has under it."""
        contexts = [self._context(request, self._voice.description) for request in requests]
        replies = [each.text for each in sample_base_model(self._writer, contexts, params)]
        prompts, head, marks = [TrainingPrompt(request, [], 0) for request in requests], Head(self._writer), []
        readings = (self._read(prompts, replies, system) for system in (self._voice.description, self._voice.opposite))
        for reply, *states in zip(replies, *readings, strict=True):
            with_it, without = (head(hidden).log_softmax(1)[range(len(reply)), reply] for hidden in states)
            marks.append(float((with_it - without - MARKED_NATS)[self.opening :].clamp(min=0).sum()))
        best = sorted(range(len(replies)), key=lambda index: -marks[index])[:_EXAMPLES]
        decode = self._format.tokenizer.decode
        return [finished_exchange(requests[index], decode(replies[index], skip_special_tokens=True)) for index in best]

    def use_examples(self, examples: list[list[dict[str, Any]]]) -> None:
        self._examples, self.identity = examples, [self.identity, examples]
        self.room = self._room()

    def _room(self) -> int | None:
        limits = [limit for each in (self._model, self._writer) if (limit := context_length(each))]
        described = [self._context("Hello", each) for each in (self._voice.description, self._voice.opposite)]
        described += [self._context([*each, *as_chat("Hello")], self._voice.description) for each in self._examples]
        added = max(map(len, described)) - len(self._context("Hello", None))
        # A description may tokenize a little differently beside another prompt.
        return min(limits) - max(added, 0) - 4 if limits else None

    def write(self, prompts: Sequence[TrainingPrompt], params: SamplingParams) -> list[list[int]]:
        openings: list[list[int]] = [[] for _ in prompts]
        if 0 < self.opening < params.max_new_tokens:
            brief = params.model_copy(update={"max_new_tokens": self.opening, "min_new_tokens": self.opening})
            openings = [each.text for each in sample_base_model(self._model, [p.context for p in prompts], brief)]
            params = params.model_copy(update={"max_new_tokens": params.max_new_tokens - self.opening})
        pairs = zip(self._after_examples(prompts), openings, strict=True)
        contexts = [self._context(each.prompt, self._voice.description) + opening for each, opening in pairs]
        rests = sample_base_model(self._writer, contexts, params)
        return [opening + rest.text for opening, rest in zip(openings, rests, strict=True)]

    @torch.no_grad()
    def targets(self, prompts: Sequence[TrainingPrompt], replies: Sequence[list[int]]) -> list[Targets]:
        writer_head, head, voice = Head(self._writer), Head(self._model), self._voice
        prompted = self._read(self._after_examples(prompts), replies, voice.description)
        contrast = self._read(prompts, replies, voice.opposite)
        own = None
        if voice.opposite or self._writer is not self._model:
            own = read_each(self._model, list(map(Encoded, (each.context for each in prompts), replies)))
        targets = []
        for index, reply in enumerate(replies):
            with_it, without = (writer_head(states[index]).log_softmax(1) for states in (prompted, contrast))
            base = head(own[index]).log_softmax(1).to(without.device) if own else without
            voiced = self._may_have_voice(prompts[index], reply, base.argmax(1).tolist())
            targets.append(
                guided_targets(
                    torch.tensor(reply), with_it, without, base, self._guidance, self._description, voiced, self._ends
                )
            )
        return targets

    @torch.no_grad()
    def effect(self, prompts: Sequence[TrainingPrompt], replies: Sequence[list[int]]) -> float:
        """How far the description moves the model along the replies: the mean KL divergence, in nats a token.

        It is measured from no system prompt, from a blank one and from any opposite, and the least counts. Many
        templates have a system prompt of their own, and any text at all has an effect by replacing that.
        """
        head, others = Head(self._writer), dict.fromkeys([None, " ", self._voice.opposite])
        totals = torch.zeros(len(others))
        readings = (self._read(prompts, replies, system) for system in (self._voice.description, *others))
        for states in zip(*readings, strict=True):
            prompted, *rest = (head(hidden).log_softmax(1) for hidden in states)
            totals += torch.stack([(prompted.exp() * (prompted - other)).sum() for other in rest]).cpu()
        return float(totals.min()) / sum(map(len, replies))

    def _may_have_voice(self, prompt: TrainingPrompt, reply: list[int], likeliest: list[int]) -> Tensor:
        """For each token: it is prose, past the opening, and not where the base model would give a figure."""
        parser, decode = ReplyParser(self._format, prompt.context, self._chat), self._format.tokenizer.decode
        found, previous, is_answering = [], "", prompt.answer_first
        for place, token in enumerate(reply):
            # Some tokenizers write the space before a number apart. A number that opens a line is only a list's.
            is_figure = (text := decode(likeliest[place : place + 1])) == " " or text.strip().isdigit()
            is_figure &= self._chat and not previous.endswith("\n")
            found.append(place >= self.opening and parser.is_in_prose and not (is_figure or is_answering))
            parser.add([token])
            previous = decode([token])
            is_answering &= not _SENTENCE_END.search(previous)
        return torch.tensor(found)

    def _after_examples(self, prompts: Sequence[TrainingPrompt]) -> Sequence[TrainingPrompt]:
        if not self._examples:
            return prompts
        found = []
        for each in prompts:
            # Chosen by the prompt alone, so that it is the same in writing and in reading, and in every process.
            example, chat = self._examples[sum(each.context) % len(self._examples)], as_chat(each.prompt)
            start = next((place for place, message in enumerate(chat) if message["role"] == "user"), len(chat))
            found.append(replace(each, prompt=[*chat[:start], *example, *chat[start:]]))
        return found

    def _context(self, prompt: Prompt, system: str | None) -> list[int]:
        return encode_prompt(self._format, with_system(prompt, system, self._chat, first=False), self._chat)

    def _read(
        self, prompts: Sequence[TrainingPrompt], replies: Sequence[list[int]], system: str | None
    ) -> list[Tensor]:
        contexts = (self._context(each.prompt, system) for each in prompts)
        return read_each(self._writer, list(map(Encoded, contexts, replies)))


def teacher_of(voice: Voice, job: TrainingJob[LayersOptions]) -> DescriptionTeacher:
    """Refuses a description that the model does not respond to."""
    options, chat = job.options, bool(job.options.chat)
    writer = _load_writer(options.writer, job) if options.writer else (job.model, job.chat_format)
    teacher = DescriptionTeacher(voice, job.model, writer, chat, options.guidance)
    room, ends = teacher.room or 1 << 30, end_tokens(job.model, job.chat_format, chat)
    params = SamplingParams(max_new_tokens=max(1, min(_PROBE_TOKENS, room // 4)), eos_token_id=ends)
    # Open requests show a voice best.
    sampler = PromptSampler(
        job.prompts or stock_prompts(chat), job.chat_format, chat, room - params.max_new_tokens, 10 * _PROBES
    )
    probes = sampler.voiced(_PROBES, 1, [])
    replies = teacher.write(probes, params)
    if (effect := on_main_process(lambda: teacher.effect(probes, replies))) < MIN_EFFECT:
        raise TenorError(
            f"The model does not understand this description: it writes almost the same with it as without "
            f"({effect:.3f} nats a token). Say plainly how replies should sound, with a few typical words, or let a "
            "larger chat model of the same family read it: --set writer=MODEL."
        )
    last_messages = (as_chat(each)[-1]["content"] for each in sampler.prompts)
    requests = [each for each in last_messages if len(each) <= _EXAMPLE_REQUEST_CHARACTERS][:_CANDIDATES]
    # An example takes up context, which a very small one cannot spare.
    if chat and requests and room >= MAX_PROMPT_TOKENS:
        params = params.model_copy(update={"max_new_tokens": _EXAMPLE_TOKENS, "temperature": 0.7, "top_p": 0.9})
        teacher.use_examples(on_main_process(partial(teacher.write_examples, requests, params)))
    return teacher


def _load_writer(name: str, job: TrainingJob[LayersOptions]) -> tuple[PreTrainedModel, ChatFormat]:
    other_vocabulary = TenorError(f"The writer {name} has another vocabulary. Use a larger model of the same family.")
    if (tokenizer := load_tokenizer(name)).get_vocab() != job.tokenizer.get_vocab():
        raise other_vocabulary
    writer = load_model(name, str(job.model.device), str(job.model.dtype).removeprefix("torch."))
    if head_shape(writer)[0] != head_shape(job.model)[0]:
        raise other_vocabulary
    return writer, ChatFormat(tokenizer).without_thinking()
