"""Writing results so that a failure leaves what was there before."""

import hashlib
import json
import os
import shutil
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from filelock import FileLock, Timeout

from tenor.runtime.errors import TenorError, listed

_FINISHED_WORK = (".safetensors", ".sqlite")


def cannot_write(target: Path, error: OSError) -> TenorError:
    return TenorError(f"Cannot write {target}: {error.strerror or error}. Choose another place, or make room.")


def _check_writable(target: Path) -> None:
    """Find out before the slow work that its result could not be saved."""
    nearest = next((parent for parent in target.resolve().parents if parent.exists()), target)
    try:
        TemporaryDirectory(dir=nearest).cleanup()
    except OSError as error:
        raise cannot_write(target, error) from error


def check_folder_target(folder: Path, kind: str, replaceable: bool) -> None:
    """Refuse a place where saving a `kind` would fail, or would overwrite something that is not `replaceable`."""
    if folder.exists() and not folder.is_dir():
        raise TenorError(f"{folder} is a file. Choose a new or empty folder for the {kind}.")
    if folder.is_dir() and not replaceable and (held := sorted(item.name for item in folder.iterdir())):
        raise TenorError(
            f"{folder} already holds other things ({listed(held, 3)}). Choose a new or empty folder for the {kind}."
        )
    _check_writable(folder)


def check_output_file(target: Path, inputs: Iterable[str | os.PathLike[str]] = ()) -> None:
    if target.exists() and not target.is_file():
        raise TenorError(f"{target} is a folder or a device. Name a file to write.")
    if target.exists() and any(Path(source).exists() and target.samefile(source) for source in inputs):
        raise TenorError(f"{target} is also an input, and writing it would lose that. Name another file.")
    _check_writable(target)


def _staging_prefix(target: Path) -> str:
    """It names its target, however long that name is, so that what a killed command left can be found."""
    return f".tenor-{zlib.crc32(os.fsencode(target.name)):08x}-"


@contextmanager
def staging_folder(target: Path) -> Iterator[Path]:
    """An empty folder on the same file system as `target`, from which a rename is atomic."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=target.parent, prefix=_staging_prefix(target)) as scratch:
            # One level down, because the temporary folder itself is private to its owner.
            (staged := Path(scratch) / "staged").mkdir()
            yield staged
    except OSError as error:
        raise cannot_write(target, error) from error


@contextmanager
def work_folder(target: Path) -> Iterator[Path]:
    """A folder beside `target` for one command at a time. It outlives a failure, so that the next run can carry on."""
    target = target.expanduser().resolve()
    folder = target.with_name(f".{target.name}.tenor-work")
    lock = FileLock(folder / "lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise TenorError(f"Another command is writing {target}. Wait for it to end.") from None
    except OSError as error:
        raise cannot_write(target, error) from error
    for left in (*target.parent.glob(f"{_staging_prefix(target)}*"), *folder.glob(".tenor-*")):
        shutil.rmtree(left, ignore_errors=True)
    finished = False
    try:
        yield folder
        finished = True
    finally:
        if finished or not any(file.suffix in _FINISHED_WORK for file in folder.glob("*")):
            shutil.rmtree(folder, ignore_errors=True)
        lock.release()


def flush_to_disk(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """A path to write, which becomes `target` when the block ends without an error."""
    target = target.resolve()
    with staging_folder(target) as staged:
        yield staged / target.name
        flush_to_disk(staged / target.name)
        (staged / target.name).replace(target)


@contextmanager
def new_folder(target: Path) -> Iterator[Path]:
    """A folder to fill, which becomes `target` when the block ends without an error. That may be there, but empty."""
    target = target.resolve()
    with staging_folder(target) as staged:
        yield staged
        for file in filter(Path.is_file, staged.iterdir()):
            # safetensors writes for its owner alone, whatever the umask.
            file.chmod(staged.stat().st_mode & 0o666)
            flush_to_disk(file)
        if target.exists():
            target.rmdir()
        staged.rename(target)


def write_json_lines(target: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    with replacing(target) as path, path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row, default=str) + "\n" for row in rows)


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
