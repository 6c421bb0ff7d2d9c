"""What every step of one training shares: the model, how its chats are written, the seed and the work folder."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tenor.chat.arguments import TemplateArguments
from tenor.chat.encoding import encode_example
from tenor.chat.format import ChatFormat
from tenor.control.options import Options
from tenor.data.examples import Example
from tenor.models.encoding import Encoded
from tenor.models.fingerprint import model_checksum
from tenor.models.loading import context_length
from tenor.runtime.atomic_files import user_path
from tenor.runtime.checkpoints import CheckpointStore
from tenor.runtime.distributed import on_main_process
from tenor.runtime.errors import TenorError
from tenor.runtime.job_date import job_date
from tenor.runtime.version import VERSION


@dataclass(frozen=True)
class Run:
    model: PreTrainedModel
    chat_format: ChatFormat
    seed: int
    work_dir: Path | None

    @classmethod
    def start(
        cls,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        template_arguments: TemplateArguments,
        seed: int,
        work_dir: str | os.PathLike[str] | None,
    ) -> Self:
        """A control learns the reply, so thinking is off unless the arguments turn it on."""
        folder, chat_format = user_path(work_dir) if work_dir else None, ChatFormat(tokenizer)
        if chat_format.has_template:
            chat_format = chat_format.on_date(job_date(folder)).without_thinking().with_arguments(template_arguments)
        elif template_arguments:
            raise TenorError("This model has no chat template to take arguments. Leave --template-argument out.")
        return cls(model, chat_format, seed, folder)

    def longest_text(self, options: Options) -> int:
        context = context_length(self.model)
        return min(options.max_length, context - 1) if context else options.max_length

    def encode(self, options: Options, example: Example) -> Encoded:
        chat, context = bool(options.chat), context_length(self.model)
        encoded = encode_example(self.chat_format, example.text, example.prompt, chat, self.longest_text(options))
        if max(encoded.context + encoded.text) >= self.model.get_input_embeddings().weight.shape[0]:
            raise TenorError("The tokenizer makes tokens that the model lacks. Use the model's own tokenizer.")
        if context and len(encoded) > context:
            return Encoded(encoded.context[len(encoded) - context :], encoded.text, was_cut=True)
        return encoded

    def stage(self, name: str, inputs: object, make: Callable[[], Any]) -> Any:
        """What `make` gives in the main process, which must be JSON. A killed run does not make it again."""

        def as_tensors() -> dict[str, torch.Tensor]:
            return {"json": torch.tensor(list(json.dumps(on_main_process(make)).encode()), dtype=torch.uint8)}

        with self.checkpoints() as checkpoints:
            return json.loads(checkpoints.train(name, inputs, as_tensors)["json"].numpy().tobytes())

    @contextmanager
    def checkpoints(self) -> Iterator[CheckpointStore]:
        """With no `work_dir`, in a temporary folder. Files that are mapped into memory outlive it."""
        identity = VERSION, self.work_dir and self._model_checksum, self.chat_format.arguments, self.seed
        with TemporaryDirectory(prefix="tenor-", ignore_cleanup_errors=True) as scratch:
            yield CheckpointStore(self.work_dir or Path(scratch), identity)

    @cached_property
    def _model_checksum(self) -> str:
        return model_checksum(self.model, self.chat_format.tokenizer)
