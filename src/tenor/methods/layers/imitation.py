"""Learning a described voice: the teacher writes replies, and a LoRA is fitted to its hidden states along them.

The student never writes. Where its text had gone plain, the teacher would go on plainly too, and teach it that.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from tenor.chat.encoding import end_tokens
from tenor.chat.format import ChatFormat
from tenor.chat.reply import ReplyParser
from tenor.control.method import TrainingJob
from tenor.engine.sampling_params import SamplingParams
from tenor.engine.scoring import sample_base_model
from tenor.methods.layers.description import DescriptionTeacher
from tenor.methods.layers.matching import Lesson, StateMatcher
from tenor.methods.layers.options import LayersOptions
from tenor.methods.layers.prompts import PROMPT_COST, PromptSampler, TrainingPrompt
from tenor.methods.layers.rounds import FIXED_TOKENS, Learned, in_all_processes
from tenor.models.encoding import Encoded
from tenor.runtime.distributed import on_main_process
from tenor.runtime.logging import logger

# A reply's first tokens decide what it will be: an answer or a refusal, JSON or a call, French or English. They stay
# the base model's. A description spends them on a greeting, and every reply would then open with the same one.
OPENING_TOKENS = 2
# In full voice, a small model gets passages and sums wrong. So the base model answers a task, which is learned with
# this share of the voice, and the teacher only adds a remark of up to this many tokens.
ANSWER_SHARE, _REMARK_TOKENS = 0.6, 16
_SENTENCE_END = re.compile(r"[.!?]\W*$")
_DOWN, _UP = ".down", ".up"


@dataclass(frozen=True)
class Reply:
    prompt: TrainingPrompt
    tokens: list[int]
    # How many of them the base model wrote, before the teacher took over.
    by_base: int


def imitate(job: TrainingJob[LayersOptions], teacher: DescriptionTeacher) -> Learned:
    options, chat, rounds = job.options, bool(job.options.chat), int(job.options.rounds)
    length = max(1, min(options.reply_tokens, teacher.room // 4))
    count = math.ceil(int(options.round_tokens) / (length + PROMPT_COST[chat]))
    sampler = PromptSampler.for_job(job, teacher.room - length, rounds * count)
    writer, identity = _Writer(job, teacher, length), [vars(teacher.voice), teacher.examples]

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
        openings = self._sample([each.context for each in prompts], self._opening, least=self._opening)
        pairs = list(zip(prompts, openings, strict=True))
        rests = self._sample(
            [self._teacher.described(p.prompt) + own for p, own in pairs], self._length - self._opening
        )
        return [Reply(prompt, own + rest, len(own)) for (prompt, own), rest in zip(pairs, rests, strict=True)]

    def _to_tasks(self, prompts: Sequence[TrainingPrompt]) -> list[Reply]:
        remark_tokens = min(_REMARK_TOKENS, self._length // 2)
        answers = self._sample([each.context for each in prompts], self._length // 2 + remark_tokens or 1, greedy=True)
        replies = [Reply(prompt, answer, len(answer)) for prompt, answer in zip(prompts, answers, strict=True)]
        # The teacher takes over before the full stop, so that it can end the sentence in its own way.
        ended = {
            index: answer[: -2 if self._decode(answer[-2]) == "." else -1]
            for index, answer in enumerate(answers)
            if len(answer) > OPENING_TOKENS + 2 and answer[-1] in self._ends
        }
        contexts = [self._teacher.described(prompts[index].prompt) + answer for index, answer in ended.items()]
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
        sampling = {"temperature": 0 if greedy else 0.7, "top_p": 0.9}
        params = SamplingParams(max_new_tokens=most, min_new_tokens=least, eos_token_id=self._ends, **sampling)
        return [each.text for each in sample_base_model(self._model, contexts, params)]


def _fit(
    job: TrainingJob[LayersOptions], teacher: DescriptionTeacher, voiced: Sequence[Reply], kept: Sequence[Reply]
) -> dict[str, Tensor]:
    chat = bool(job.options.chat)
    matcher, ends = StateMatcher(job.model, keeps_prompts=chat), end_tokens(job.model, job.chat_format, chat)
    read = matcher.recorder.before_each_token
    taught = read([Encoded(teacher.described(each.prompt.prompt), each.tokens) for each in voiced])
    opposite: list[list[Tensor]] = [[] for _ in voiced]
    if unlike := teacher.voice.opposite:
        opposite = read([Encoded(teacher.context(each.prompt.prompt, unlike), each.tokens) for each in voiced])
    lessons = [Lesson(Encoded(each.prompt.context, each.tokens), torch.zeros(len(each.tokens))) for each in kept]
    for reply, *states in zip(voiced, taught, opposite, strict=True):
        guidance = job.options.guidance * share_of_voice(reply, job.chat_format, chat, ends)
        lessons.append(Lesson(Encoded(reply.prompt.context, reply.tokens), guidance, *states))
    fitted = {}
    for name, (down, up) in matcher.fit(lessons, int(job.options.rank)).items():
        fitted |= {name + _DOWN: down, name + _UP: up}
    return fitted


def share_of_voice(reply: Reply, chat_format: ChatFormat, chat: bool, ends: Sequence[int]) -> Tensor:
    """For each token [tokens]. It is 0 in a chat's opening, outside prose, at a figure and at the end of a task."""
    parser, decode = ReplyParser(chat_format, reply.prompt.context, chat), chat_format.tokenizer.decode
    shares, previous = [], ""
    for place, token in enumerate(reply.tokens):
        # Some tokenizers write the space before a number apart. A number that opens a line is only a list's.
        is_figure = ((piece := decode([token])) == " " or piece.strip().isdigit()) and not previous.endswith("\n")
        is_kept = chat and (place < OPENING_TOKENS or is_figure or (reply.prompt.is_task and token in ends))
        shares.append(0 if is_kept or not parser.is_in_prose else ANSWER_SHARE if place < reply.by_base else 1)
        parser.add([token])
        previous = piece
    return torch.tensor(shares).float()
