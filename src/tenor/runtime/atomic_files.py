"""Writing results so that a failure leaves what was there before."""

import hashlib
import json
import os
import re
import shutil
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from filelock import FileLock, Timeout

from tenor.runtime.errors import TenorError, listed

_CONTROLS_FILE = re.compile(r"tenor\.json|README\.md|.*\.safetensors")
_FINISHED_WORK = (".safetensors", ".sqlite")


def cannot_write(target: Path, error: OSError) -> TenorError:
    return TenorError(f"Cannot write {target}: {error.strerror or error}. Choose another place, or make room.")


def _check_writable(target: Path) -> None:
    """Find out before the slow work that its result could not be saved."""
    nearest = next((parent for parent in (target.resolve(), *target.resolve().parents) if parent.is_dir()), target)
    try:
        TemporaryDirectory(dir=nearest).cleanup()
    except OSError as error:
        raise cannot_write(target, error) from error


def check_folder_target(folder: Path, kind: str, replaceable: bool) -> None:
    """Refuse a place where saving a `kind` would fail, or would overwrite something that is not `replaceable`."""
    if folder.exists() and not folder.is_dir():
        raise TenorError(f"{folder} is a file. Choose a new or empty folder for the {kind}.")
    if folder.is_dir() and not replaceable and (held := sorted(_contents(folder))):
        raise TenorError(
            f"{folder} already holds other things ({listed(held, 3)}). Choose a new or empty folder for the {kind}."
        )
    _check_writable(folder)


def _contents(folder: Path) -> Iterator[str]:
    """A fresh volume has lost+found, and a killed command may have left its work."""
    return (item.name for item in folder.iterdir() if item.name != "lost+found" and not item.name.startswith(".tenor-"))


def check_output_file(target: Path, inputs: Iterable[str | os.PathLike[str]] = ()) -> None:
    if target.exists() and not target.is_file():
        raise TenorError(f"{target} is a folder or a device. Name a file to write.")
    if target.exists() and any(Path(source).exists() and target.samefile(source) for source in inputs):
        raise TenorError(f"{target} is also an input, and writing it would lose that. Name another file.")
    if (
        (place := target.resolve()).exists()
        and place.with_name("tenor.json").exists()
        and _CONTROLS_FILE.fullmatch(place.name)
    ):
        raise TenorError(f"{target} is part of a control, and writing it would lose that. Name another file.")
    _check_writable(target)


def _staging_prefix(target: Path) -> str:
    """It names its target, however long that name is, so that what a killed command left can be found."""
    return f".tenor-{zlib.crc32(os.fsencode(target.name)):08x}-"


@contextmanager
def staging_folder(target: Path) -> Iterator[Path]:
    """An empty folder on the same file system as `target`, from which a rename is atomic."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        # A folder that exists may be a mount point, with another file system than its parent's.
        with TemporaryDirectory(
            dir=target if target.is_dir() else target.parent, prefix=_staging_prefix(target)
        ) as scratch:
            # One level down, because the temporary folder itself is private to its owner.
            (staged := Path(scratch) / "staged").mkdir()
            yield staged
    except OSError as error:
        raise cannot_write(target, error) from error


@contextmanager
def work_folder(target: Path) -> Iterator[Path]:
    """A folder beside `target`, or in it if it is a volume, for one command at a time.

    It outlives a failure, so that the next run can carry on.
    """
    target = target.expanduser().resolve()
    is_volume = target.is_dir() and (target.is_mount() or not os.access(target.parent, os.W_OK))
    folder = target / ".tenor-work" if is_volume else target.with_name(f".{target.name}.tenor-work")
    lock = FileLock(folder / "lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise TenorError(f"Another command is writing {target}. Wait for it to end.") from None
    except OSError as error:
        raise cannot_write(target, error) from error
    staged = f"{_staging_prefix(target)}*"
    for left in (*target.parent.glob(staged), *target.glob(staged), *folder.glob(".tenor-*")):
        shutil.rmtree(left, ignore_errors=True)
    finished = False
    try:
        yield folder
        finished = True
    finally:
        is_spent = finished or not any(file.suffix in _FINISHED_WORK for file in folder.glob("*"))
        if is_spent:
            shutil.rmtree(folder, ignore_errors=True)
        lock.release()
        if is_spent and os.name == "nt":
            # Windows cannot delete the lock's file while it is held.
            shutil.rmtree(folder, ignore_errors=True)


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
        if not target.exists():
            staged.rename(target)
            return
        if held := sorted(_contents(target)):
            raise TenorError(f"{target} now holds other things ({listed(held, 3)}). Choose a new or empty folder.")
        for item in list(staged.iterdir()):
            item.rename(target / item.name)


def write_json_lines(target: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    with replacing(target) as path, path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row, default=str) + "\n" for row in rows)


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
