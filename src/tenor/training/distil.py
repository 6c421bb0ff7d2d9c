"""Training a `layers` control from a teacher: a description, or another control."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tenor.control.control import Control
from tenor.control.manifest import Checks, DataSummary, Description
from tenor.data.labels import normal_label
from tenor.data.samples import Prompt
from tenor.data.values import as_text
from tenor.engine.sampling_params import SamplingParams
from tenor.methods.common.own_text import end_tokens
from tenor.methods.common.tuning import check_not_offloaded
from tenor.methods.layers import Layers
from tenor.methods.layers.description import DescriptionTeacher
from tenor.methods.layers.distillation import DistillationJob
from tenor.methods.layers.exercises import Exercises, stock_prompts
from tenor.methods.layers.options import LayersOptions
from tenor.methods.layers.teacher import ControlTeacher, Teacher
from tenor.models.chat import arguments_of, with_template_arguments, without_thinking
from tenor.models.encoding import plain_tokens
from tenor.models.fingerprint import check_model, record_model
from tenor.models.head import head_shape
from tenor.models.loading import context_length, load_model, load_tokenizer
from tenor.runtime.distributed import on_main_process
from tenor.runtime.errors import TenorError
from tenor.runtime.optimiser import seeded
from tenor.runtime.version import VERSION
from tenor.training.levels import with_levels
from tenor.training.setup import checkpoints_in

MAX_DESCRIPTION_CHARACTERS = 4000
# The description's effect is measured over this many replies of this many tokens, before the slow work.
_PROBES, _PROBE_TOKENS = 8, 24
# In nats a token. On SmolLM2-135M-Instruct, nonsense words measure about half of this, and "Be formal." about twice.
MIN_EFFECT = 0.02


@dataclass(frozen=True)
class Described:
    """A description of a voice, and the label to give it."""

    text: str
    label: str

    @classmethod
    def checked(cls, text: object, label: object) -> "Described":
        if not isinstance(text, str):
            raise TenorError(f"The description must be text, not {type(text).__name__}.")
        if len(text) > MAX_DESCRIPTION_CHARACTERS:
            raise TenorError(
                f"The description has {len(text):,} characters, and the limit is {MAX_DESCRIPTION_CHARACTERS:,}. "
                "Keep what it says of the voice: a steer learns a manner, and no facts or rules."
            )
        if not any(map(str.isalnum, text)):
            raise TenorError('The description is empty. Write it as a system prompt, such as "You are a pirate."')
        if label is None or not normal_label(label):
            raise TenorError("Name the voice that is described, as in --label pirate.")
        return cls(as_text(text).strip(), normal_label(label))


def train_student(
    source: Described | Control,
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prompts: Sequence[Prompt] | None,
    options: LayersOptions,
    seed: int,
    work_dir: str | os.PathLike[str] | None,
) -> Control:
    """With no `prompts`, it learns on stock ones."""
    check_not_offloaded(model)
    chat = options.chat
    if chat == "auto":
        chat = source.options["chat"] is True if isinstance(source, Control) else bool(tokenizer.chat_template)
    options = options.model_copy(update={"chat": chat, "plain_questions": options.plain_questions if chat else 0})
    prompts, base = prompts or stock_prompts(chat), record_model(model, tokenizer)
    with seeded(seed), checkpoints_in(work_dir, model, tokenizer, seed) as checkpoints:
        teacher: Teacher
        if isinstance(source, Control):
            check_model(source._description.base_model, model, tokenizer)
            teacher = ControlTeacher(source, model)
        else:
            teacher = _description_teacher(source, model, tokenizer, prompts, options)
        trained = Layers().train(DistillationJob(model, tokenizer, {}, [], options, checkpoints, teacher, prompts))
        # A larger writer's memory is free again for the closing check.
        del teacher

    data = DataSummary(
        rows_trained=trained.texts, tokens_trained=trained.tokens, rows_skipped=0, rows_held_out=0, texts_cut=0
    )
    if isinstance(source, Control):
        labels = dict(source._description.labels)
        data.taught_by, data.labelled_by = source.method, source._description.data.labelled_by
    else:
        labels, data.described_as = {f"not {source.label}": 0, source.label: 0}, source.text
    description = Description(
        tenor_version=VERSION,
        method="layers",
        labels=labels,
        base_model=base,
        options=options.model_dump(),
        seed=seed,
        data=data,
        checks=Checks(accuracy=None, chance=1 / len(labels), divergence=None, passed=True, warnings=[]),
        chat_template_kwargs=arguments_of(tokenizer),
    )
    return with_levels(Control(description, trained.weights), model, tokenizer)


def _description_teacher(
    source: Described,
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prompts: Sequence[Prompt],
    options: LayersOptions,
) -> DescriptionTeacher:
    length, context = len(plain_tokens(tokenizer, source.text)), context_length(model)
    if context and length > context // 4:
        raise TenorError(
            f"The description has {length:,} tokens, and may fill a quarter of this model's context: "
            f"{context // 4:,}. Shorten it."
        )
    writer = _load_writer(options.writer, model, tokenizer) if options.writer else (model, tokenizer)
    teacher = DescriptionTeacher(source.text, source.label, model, writer, bool(options.chat), options.guidance)

    room = teacher.room or 1 << 30
    params = SamplingParams(
        max_new_tokens=max(1, min(_PROBE_TOKENS, room // 4)), eos_token_id=end_tokens(model, tokenizer)
    )
    probes = Exercises(prompts, tokenizer, bool(options.chat), room - params.max_new_tokens, 10 * _PROBES)
    exercises = probes.deal(_PROBES, 1, [])
    replies = teacher.write(exercises, params)
    if (effect := on_main_process(lambda: teacher.effect(exercises, replies))) < MIN_EFFECT:
        raise TenorError(
            f"The model does not understand this description: it writes almost the same with it as without "
            f"({effect:.3f} nats a token). Say plainly how replies should sound, with a few typical words, or let a "
            "larger chat model of the same family read it: --set writer=MODEL."
        )
    return teacher


def _load_writer(
    name: str, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    other_vocabulary = TenorError(f"The writer {name} has another vocabulary. Use a larger model of the same family.")
    if (writer_tokenizer := load_tokenizer(name)).get_vocab() != tokenizer.get_vocab():
        raise other_vocabulary
    writer = load_model(name, str(model.device), str(model.dtype).removeprefix("torch."))
    if head_shape(writer)[0] != head_shape(model)[0]:
        raise other_vocabulary
    return writer, with_template_arguments(writer_tokenizer, without_thinking(writer_tokenizer))
