"""Running a command under `torchrun` or `accelerate launch`. Only the main process speaks."""

import logging
import os
import secrets
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tenor.runtime.atomic_files import work_folder
from tenor.runtime.errors import TenorError, TenorWarning
from tenor.runtime.logging import logger


def is_launched() -> bool:
    """WORLD_SIZE alone is not enough: a command inherits it from any job on a cluster."""
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1


@contextmanager
def joined() -> Iterator[bool]:
    """Join the launcher's other processes, if there are any. Yields whether this is the main one."""
    if not is_launched():
        yield True
        return

    from tenor.runtime.distributed import is_main_process, process_group

    with process_group():
        if not is_main_process():
            logger.setLevel(logging.WARNING)
            warnings.simplefilter("ignore", TenorWarning)
        yield is_main_process()


@contextmanager
def joined_to_write(target: Path) -> Iterator[tuple[bool, Path]]:
    """As `joined`, and also yields the folder that the processes share for work in progress on `target`."""
    from tenor.runtime.distributed import gather, on_main_process, wait_for_everyone

    with joined() as is_main, ExitStack() as stack:

        def open_folder() -> Path:
            folder = stack.enter_context(work_folder(target))
            mark = folder / f"mark-{secrets.token_hex(8)}"
            mark.touch()
            return mark

        mark = on_main_process(open_folder)
        if not all(gather(mark.exists())):
            raise TenorError(f"Not every machine sees {mark.parent.parent}. Put the output on a shared file system.")
        yield is_main, mark.parent
        wait_for_everyone()
