"""A teacher made from a sentence: the model itself, with that sentence as its system prompt."""

import json
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel

from tenor.chat.encoding import encode_prompt, end_tokens
from tenor.chat.format import ChatFormat
from tenor.control.method import TrainingJob, Voice
from tenor.data.samples import Prompt, as_chat, with_system
from tenor.engine.sampling_params import SamplingParams
from tenor.engine.scoring import sample_base_model
from tenor.methods.common.reading import read_each, token_log_probs
from tenor.methods.layers.options import LayersOptions
from tenor.methods.layers.prompts import MAX_PROMPT_TOKENS, PromptSampler, finished_exchange, stock_prompts
from tenor.models.encoding import Encoded, plain_tokens
from tenor.models.fingerprint import model_checksum
from tenor.models.head import Head
from tenor.models.loading import context_length, load_model, load_tokenizer
from tenor.runtime.distributed import on_main_process
from tenor.runtime.errors import TenorError

Exchange = list[dict[str, Any]]

# The description's effect is measured over this many replies of this many tokens, before the slow work.
_PROBES, _PROBE_TOKENS = 8, 24
# In nats a token. On SmolLM2-135M-Instruct, nonsense words measure about half of this, and "Be formal." about twice.
MIN_EFFECT = 0.02
# A small model keeps to a voice only once it has spoken in it. So the teacher is given an example, or that example's
# greeting. An example is one of its own few best replies, out of this many, to a request this short.
_EXAMPLES, _CANDIDATES, _EXAMPLE_TOKENS, _EXAMPLE_REQUEST_CHARACTERS = 4, 32, 80, 70
# A token is a mark of the voice by the nats, past these, by which the description makes it likelier. Every reply
# has some in its first few tokens.
_MARKED_NATS, _GREETING_TOKENS = 1.0, 2
# A first sentence of up to four words.
_GREETING = re.compile(r"(?:[^\s.!?]+ ){0,3}[^\s.!?]+[.!?]+(?= )")


class DescriptionTeacher:
    def __init__(self, voice: Voice, model: PreTrainedModel, chat_format: ChatFormat, chat: bool) -> None:
        self.voice, self._model, self._format, self._chat = voice, model, chat_format, chat
        self.examples: list[Exchange] = []

    @property
    def room(self) -> int:
        """The most tokens that a prompt and its reply may have together."""
        described = [self.context("Hello", each) for each in (self.voice.description, self.voice.opposite)]
        described += [self.context([*each, *as_chat("Hello")], self.voice.description) for each in self.examples]
        added = max(map(len, described)) - len(self.context("Hello", None))
        # A description may tokenize a little differently beside another prompt.
        return (context_length(self._model) or 1 << 30) - max(added, 0) - 4

    def context(self, prompt: Prompt, system: str | None) -> list[int]:
        return encode_prompt(self._format, with_system(prompt, system, self._chat, first=False), self._chat)

    def after_example(self, prompt: Prompt) -> list[int]:
        """The description, an example, and the prompt."""
        if example := self._example_for(prompt):
            chat = as_chat(prompt)
            start = next((place for place, message in enumerate(chat) if message["role"] == "user"), len(chat))
            prompt = [*chat[:start], *example, *chat[start:]]
        return self.context(prompt, self.voice.description)

    def greeted(self, prompt: Prompt, opening: list[int]) -> list[int]:
        """The description and the prompt, and a reply that has any example's greeting before its `opening` tokens."""
        tokenizer, example = self._format.tokenizer, self._example_for(prompt)
        if example and (greeting := _GREETING.match(example[-1]["content"])):
            opening = plain_tokens(tokenizer, f"{greeting[0]} {tokenizer.decode(opening)}".removesuffix(" "))
        return self.context(prompt, self.voice.description) + opening

    def after_greeting(self, prompt: Prompt, reply: list[int]) -> Encoded:
        """`reply` as the teacher reads it. Only its first token may differ, by the space after the greeting."""
        *context, first = self.greeted(prompt, reply[:1])
        return Encoded(context, [first, *reply[1:]])

    def without_greeting(self, rest: list[int]) -> list[int]:
        """What the teacher wrote after a greeting, as a reply of its own."""
        first = self._format.tokenizer.decode(rest[:1])
        has_space = self._chat and len(rest) > 1 and first != first.lstrip()
        return plain_tokens(self._format.tokenizer, first.lstrip()) + rest[1:] if has_space else rest

    def _example_for(self, prompt: Prompt) -> Exchange | None:
        """Chosen by the prompt alone, so that it is the same in writing and in reading, and in every process."""
        return self.examples[sum(self.context(prompt, None)) % len(self.examples)] if self.examples else None

    @torch.no_grad()
    def effect(self, prompts: Sequence[Prompt], replies: Sequence[list[int]]) -> float:
        """How far the description moves the model along the replies: the mean KL divergence, in nats a token.

        It is measured from no system prompt, from a blank one and from any opposite, and the least counts. Many
        templates have a system prompt of their own, and any text at all has an effect by replacing that.
        """
        head, others = Head(self._model), dict.fromkeys([None, " ", self.voice.opposite])
        totals, systems = torch.zeros(len(others)), (self.voice.description, *others)
        readings = (read_each(self._model, self._texts(prompts, replies, system)) for system in systems)
        for states in zip(*readings, strict=True):
            prompted, *rest = (head(hidden).log_softmax(1) for hidden in states)
            totals += torch.stack([(prompted.exp() * (prompted - other)).sum() for other in rest]).cpu()
        return float(totals.min()) / sum(map(len, replies))

    def write_examples(self, requests: Sequence[str]) -> list[Exchange]:
        """The exchanges in which the description shows most, of the half that have most to do with their request.

        The most marked of all are patter and refusals, which the teacher would then copy.
        """
        ends = end_tokens(self._model, self._format, self._chat)
        params = SamplingParams(max_new_tokens=_EXAMPLE_TOKENS, eos_token_id=ends, temperature=0.7, top_p=0.9)
        contexts = [self.context(request, self.voice.description) for request in requests]
        replies = [each.text for each in sample_base_model(self._model, contexts, params)]

        described = token_log_probs(self._model, self._texts(requests, replies, self.voice.description))
        greetings = ["Hello"] * len(requests)
        unasked = token_log_probs(self._model, self._texts(greetings, replies, self.voice.description))
        order = sorted(range(len(replies)), key=lambda index: -float((described[index] - unasked[index]).sum()))
        relevant = order[: max(_EXAMPLES, len(order) // 2)]
        undescribed = self._texts(requests, replies, self.voice.opposite)
        plain = token_log_probs(self._model, [undescribed[index] for index in relevant])
        marks = {
            index: float((described[index] - own - _MARKED_NATS).clamp(min=0)[_GREETING_TOKENS:].sum())
            for index, own in zip(relevant, plain, strict=True)
        }
        best = sorted(relevant, key=lambda index: -marks[index])[:_EXAMPLES]
        decode = self._format.tokenizer.decode
        return [finished_exchange(requests[index], decode(replies[index], skip_special_tokens=True)) for index in best]

    def _texts(self, prompts: Sequence[Prompt], replies: Sequence[list[int]], system: str | None) -> list[Encoded]:
        return [Encoded(self.context(prompt, system), reply) for prompt, reply in zip(prompts, replies, strict=True)]


def teacher_of(voice: Voice, job: TrainingJob[LayersOptions]) -> DescriptionTeacher:
    """Refuses a description that the model does not respond to."""
    chat, writer = bool(job.options.chat), job.options.writer
    if writer and not chat:
        raise TenorError("The option writer needs a chat model, and this one is not trained as a chat. Leave it out.")
    teacher = DescriptionTeacher(voice, job.model, job.chat_format, chat)
    room, ends = teacher.room, end_tokens(job.model, job.chat_format, chat)
    params = SamplingParams(max_new_tokens=max(1, min(_PROBE_TOKENS, room // 4)), eos_token_id=ends)
    # Open requests show a voice best.
    sampler = PromptSampler(
        job.prompts or stock_prompts(chat), job.chat_format, chat, room - params.max_new_tokens, 10 * _PROBES
    )
    probes = [each.prompt for each in sampler.voiced(_PROBES, 1, [])]
    replies = [each.text for each in sample_base_model(job.model, list(map(teacher.after_example, probes)), params)]
    if (effect := on_main_process(lambda: teacher.effect(probes, replies))) < MIN_EFFECT and not writer:
        raise TenorError(
            f"The model does not understand this description: it writes almost the same with it as without "
            f"({effect:.3f} nats a token). Say plainly how replies should sound, with a few typical words, or let a "
            "larger chat model show it how: --set writer=MODEL."
        )
    last_messages = (as_chat(each)[-1]["content"] for each in sampler.prompts)
    requests = [each for each in last_messages if len(each) <= _EXAMPLE_REQUEST_CHARACTERS][:_CANDIDATES]
    # An example takes up context, which a very small one cannot spare.
    if chat and requests and room >= MAX_PROMPT_TOKENS:
        teacher.examples = _stored_examples(teacher, job, requests)
    return teacher


def _stored_examples(
    teacher: DescriptionTeacher, job: TrainingJob[LayersOptions], requests: list[str]
) -> list[Exchange]:
    """They take minutes on a larger model, so they are a stage that a killed run does not repeat."""
    writer = teacher
    inputs: list[object] = [vars(teacher.voice), requests]
    if name := job.options.writer:
        tokenizer = load_tokenizer(name)
        model = load_model(name, str(job.model.device), str(job.model.dtype).removeprefix("torch."))
        writer = DescriptionTeacher(teacher.voice, model, ChatFormat(tokenizer).without_thinking(), chat=True)
        # Its name is not enough, since a folder may hold other weights by the next run.
        inputs.append(model_checksum(model, tokenizer))

    def write() -> dict[str, torch.Tensor]:
        examples = on_main_process(partial(writer.write_examples, requests))
        return {"json": torch.tensor(list(json.dumps(examples).encode()), dtype=torch.uint8)}

    return json.loads(bytes(job.stage("examples", write, inputs)["json"].tolist()))
