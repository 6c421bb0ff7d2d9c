"""Learning a described voice: the teacher writes replies, and a LoRA is fitted to its hidden states along them.

The student never writes. Where its text had gone plain, the teacher would go on plainly too, and teach it that.
"""

import math
import re
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from tenor.chat.encoding import end_tokens
from tenor.control.method import TrainingJob
from tenor.engine.sampling_params import SamplingParams
from tenor.engine.scoring import sample_base_model
from tenor.methods.common.reading import log_probs_after
from tenor.methods.layers.description import DescriptionTeacher
from tenor.methods.layers.guidance import OPENING_TOKENS, Reply, giving_way, share_of_voice
from tenor.methods.layers.matching import Lesson, StateMatcher
from tenor.methods.layers.options import LayersOptions
from tenor.methods.layers.prompts import PROMPT_COST, PromptSampler, TrainingPrompt
from tenor.methods.layers.rounds import FIXED_TOKENS, Learned, in_all_processes
from tenor.methods.layers.states import LayerRecorder
from tenor.models.encoding import Encoded
from tenor.models.head import Head
from tenor.runtime.distributed import on_main_process
from tenor.runtime.logging import logger

_SENTENCE_END = re.compile(r"[.!?]\W*$")
_DOWN, _UP = ".down", ".up"


def imitate(job: TrainingJob[LayersOptions], teacher: DescriptionTeacher) -> Learned:
    options, chat, rounds = job.options, bool(job.options.chat), int(job.options.rounds)
    length = max(1, min(options.reply_tokens, teacher.room // 4))
    count = math.ceil(int(options.round_tokens) / (length + PROMPT_COST[chat]))
    sampler = PromptSampler.for_job(job, teacher.room - length, rounds * count)
    writer = _Writer(job, teacher, length)
    identity: list[object] = [vars(teacher.voice), teacher.examples]

    voiced: list[Reply] = []
    kept: list[Reply] = []
    for number in range(1, rounds + 1):
        earlier = [(each.prompt.prompt, each.tokens) for each in voiced]
        prompts = sampler.voiced(count, 1, earlier)
        fixed = sampler.fixed(math.ceil(options.plain_questions / rounds), 1, earlier)
        logger.info(f"Round {number} of {rounds}: {len(prompts + fixed)} texts of up to {length} tokens.")
        identity.append([each.context for each in prompts + fixed])
        stored = job.stage(f"texts-{number}", partial(writer.write, prompts, fixed), identity)
        found = zip(prompts + fixed, stored["tokens"], stored["by_base"].tolist(), strict=True)
        replies = [Reply(prompt, row[row >= 0].tolist(), by_base) for prompt, row, by_base in found]
        voiced, kept = voiced + replies[: len(prompts)], kept + replies[len(prompts) :]
    fitted = job.stage("fit", partial(on_main_process, partial(_fit, job, teacher, voiced, kept)), identity)
    names = sorted(key.removesuffix(_DOWN) for key in fitted if key.endswith(_DOWN))
    factors = {name: (fitted[name + _DOWN][None], fitted[name + _UP][None]) for name in names}
    return Learned(factors, len(voiced), sum(len(each.tokens) for each in voiced))


class _Writer:
    def __init__(self, job: TrainingJob[LayersOptions], teacher: DescriptionTeacher, length: int) -> None:
        self._model, self._teacher, self._length, self._decode = job.model, teacher, length, job.tokenizer.decode
        self._ends = end_tokens(job.model, job.chat_format, bool(job.options.chat))
        self._remark_tokens = job.options.remark_tokens
        self._opening = min(OPENING_TOKENS, length - 1) if job.options.chat else 0

    def write(self, voiced: Sequence[TrainingPrompt], fixed: Sequence[TrainingPrompt]) -> dict[str, Tensor]:
        """A reply to each prompt, padded with -1."""
        replies = in_all_processes(self._in_voice, voiced) + in_all_processes(self._as_ever, fixed)
        tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(each.tokens) for each in replies], True, -1)
        return {"tokens": tokens, "by_base": torch.tensor([each.by_base for each in replies])}

    def _as_ever(self, prompts: Sequence[TrainingPrompt]) -> list[Reply]:
        texts = self._sample([each.context for each in prompts], min(FIXED_TOKENS, self._length))
        return [Reply(prompt, text, len(text)) for prompt, text in zip(prompts, texts, strict=True)]

    def _in_voice(self, prompts: Sequence[TrainingPrompt]) -> list[Reply]:
        requests = iter(self._to_requests([each for each in prompts if not each.is_task]))
        tasks = iter(self._to_tasks([each for each in prompts if each.is_task]))
        return [next(tasks if each.is_task else requests) for each in prompts]

    def _to_requests(self, prompts: Sequence[TrainingPrompt]) -> list[Reply]:
        """The base model opens every other one, as it will open the student's. The rest have more of the voice."""
        opened = iter(self._sample([each.context for each in prompts[::2]], self._opening, least=self._opening))
        pairs = [(prompt, [] if index % 2 else next(opened)) for index, prompt in enumerate(prompts)]
        contexts = [self._teacher.greeted(prompt.prompt, own) for prompt, own in pairs]
        rests = self._sample(contexts, self._length - self._opening)
        return [
            Reply(prompt, own + rest if own else self._teacher.without_greeting(rest), len(own))
            for (prompt, own), rest in zip(pairs, rests, strict=True)
        ]

    def _to_tasks(self, prompts: Sequence[TrainingPrompt]) -> list[Reply]:
        """The base model answers each, and the teacher only adds a remark."""
        remark_tokens = min(self._remark_tokens, self._length // 2)
        answers = self._sample([each.context for each in prompts], self._length // 2 + remark_tokens or 1, greedy=True)
        replies = [Reply(prompt, answer, len(answer)) for prompt, answer in zip(prompts, answers, strict=True)]
        # The teacher takes over before the full stop, so that it can end the sentence in its own way.
        ended = {
            index: answer[: -2 if self._decode(answer[-2]) == "." else -1]
            for index, answer in enumerate(answers)
            if remark_tokens and len(answer) > OPENING_TOKENS + 2 and answer[-1] in self._ends
        }
        contexts = [self._teacher.after_example(prompts[index].prompt) + answer for index, answer in ended.items()]
        remarks = self._sample(contexts, remark_tokens, least=remark_tokens // 4)
        for (index, answer), remark in zip(ended.items(), remarks, strict=True):
            replies[index] = Reply(prompts[index], answer + self._ended(remark, answers[index][-1]), len(answer))
        return replies

    def _ended(self, remark: list[int], end: int) -> list[int]:
        """Up to its last whole sentence. Left to go on, the teacher would take back the answer."""
        stops = [place for place in range(1, len(remark)) if _SENTENCE_END.search(self._decode(remark[place]))]
        return [*remark[: stops[-1] + 1], end] if stops else remark

    def _sample(self, contexts: list[list[int]], most: int, least: int = 0, greedy: bool = False) -> list[list[int]]:
        if not (most and contexts):
            return [[] for _ in contexts]
        params = SamplingParams(
            max_new_tokens=most,
            min_new_tokens=least,
            eos_token_id=self._ends,
            temperature=0 if greedy else 0.7,
            top_p=0.9,
        )
        return [each.text for each in sample_base_model(self._model, contexts, params)]


def _fit(
    job: TrainingJob[LayersOptions], teacher: DescriptionTeacher, voiced: Sequence[Reply], kept: Sequence[Reply]
) -> dict[str, Tensor]:
    matcher = StateMatcher(job.model, keeps_prompts=bool(job.options.chat))
    lessons = [Lesson(Encoded(each.prompt.context, each.tokens)) for each in kept]
    lessons += _lessons(job, teacher, voiced, matcher.recorder)
    fitted: dict[str, Tensor] = {}
    for name, (down, up) in matcher.fit(lessons, int(job.options.rank)).items():
        fitted |= {name + _DOWN: down, name + _UP: up}
    return fitted


def _lessons(
    job: TrainingJob[LayersOptions], teacher: DescriptionTeacher, replies: Sequence[Reply], recorder: LayerRecorder
) -> Iterator[Lesson]:
    logger.info("Reading the replies as the teacher.")
    chat, pairs = bool(job.options.chat), [(each.prompt.prompt, each.tokens) for each in replies]
    greeted = [teacher.after_greeting(prompt, tokens) for prompt, tokens in pairs]
    taught = recorder.before_each_token(greeted)
    if teacher.examples:
        # After an example the teacher repeats itself, and after a greeting it wanders. Their mean does less of both.
        shown = recorder.before_each_token([Encoded(teacher.after_example(prompt), tokens) for prompt, tokens in pairs])
        for one, other in zip(taught, shown, strict=True):
            one.states[:] = [(first + second) / 2 for first, second in zip(one.states, other.states, strict=True)]
        del shown
    opposite: list[list[Tensor]] = [[] for _ in replies]
    if unlike := teacher.voice.opposite:
        texts = [Encoded(teacher.context(prompt, unlike), tokens) for prompt, tokens in pairs]
        opposite = [each.states for each in recorder.before_each_token(texts)]
    head, ends = Head(job.model), end_tokens(job.model, job.chat_format, chat)

    def guidance(reply: Reply, as_teacher: Tensor, head_input: Tensor) -> Tensor:
        left = giving_way(as_teacher - log_probs_after(head, head_input, reply.tokens))
        return job.options.guidance * share_of_voice(reply, job.chat_format, chat, ends) * left

    for reply, text, reading, unlike_states in zip(replies, greeted, taught, opposite, strict=True):
        guide = partial(guidance, reply, log_probs_after(head, reading.head_input, text.text))
        yield Lesson(Encoded(reply.prompt.context, reply.tokens), guide, reading.states, unlike_states)
