"""Prompts that are read once and kept on disk, so that any number can be gone through twice, even from a pipe."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile, gettempdir
from typing import IO

from tenor.data.samples import Prompt
from tenor.runtime.atomic_files import cannot_write
from tenor.runtime.errors import TenorError


@dataclass(frozen=True)
class Spool:
    file: IO[bytes]
    count: int
    sha256: str

    def __iter__(self) -> Iterator[Prompt]:
        self.file.seek(0)
        return map(json.loads, self.file)


@contextmanager
def spooled(prompts: Iterable[Prompt]) -> Iterator[Spool]:
    checksum, count = hashlib.sha256(), 0
    with ExitStack() as stack:
        try:
            # Unbuffered, or a write that found no room would be tried again as the file closes.
            raw = stack.enter_context(TemporaryFile(buffering=0))
            with open(raw.fileno(), "wb", closefd=False) as file:
                for prompt in prompts:
                    text = prompt.encode(errors="replace").decode() if isinstance(prompt, str) else prompt
                    file.write(line := json.dumps(text).encode() + b"\n")
                    checksum.update(line)
                    count += 1
        except OSError as error:
            raise cannot_write(Path(gettempdir()), error) from error
        if not count:
            raise TenorError("The prompts file has no prompts.")
        with open(raw.fileno(), "rb", closefd=False) as reader:
            yield Spool(reader, count, checksum.hexdigest())
