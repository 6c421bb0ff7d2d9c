"""The one way of saving: a kill or a full disk leaves the old output or the whole new one.

A file goes through `replacing`, and a folder through `replacing_folder`.
"""

import filecmp
import hashlib
import json
import os
import re
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from tenor.runtime.errors import TenorError, first_line, listed
from tenor.runtime.logging import logger

_CONTROLS_FILE = re.compile(r"tenor\.json|README\.md|.*\.safetensors")
_FINISHED_WORK = (".safetensors", ".sqlite", ".replies")

# Whether a folder holds an earlier output of the same kind, which may be replaced.
IsEarlier = Callable[[Path], bool]


def user_path(name: str | os.PathLike[str]) -> Path:
    """With ~ as the home folder."""
    return Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises on an unknown ~name)


def cannot_write(target: Path, error: Exception) -> TenorError:
    reason = getattr(error, "strerror", None) or first_line(error)
    return TenorError(f"Cannot write {target}: {reason}. Choose another place, or make room.")


def _check_writable(target: Path) -> None:
    """Find out before the slow work that its result could not be saved."""
    nearest = next((parent for parent in (target.resolve(), *target.resolve().parents) if parent.is_dir()), target)
    try:
        shutil.rmtree(mkdtemp(dir=nearest, prefix=_staging_prefix(target.resolve())), ignore_errors=True)
    except OSError as error:
        raise cannot_write(target, error) from error


def check_folder_target(folder: Path, kind: str, is_earlier: IsEarlier | None = None) -> None:
    """Refuse a place where saving a `kind` would fail, or would overwrite something else."""
    _clear_killed_saves(folder.resolve())
    if folder.exists() and not folder.is_dir():
        raise TenorError(f"{folder} is a file. Choose a new or empty folder for the {kind}.")
    if folder.is_dir() and not (is_earlier and is_earlier(folder)) and (held := sorted(_contents(folder))):
        raise TenorError(
            f"{folder} already holds other things ({listed(held, 3)}). Choose a new or empty folder for the {kind}."
        )
    _check_writable(folder)


def _contents(folder: Path) -> Iterator[str]:
    """A fresh volume has lost+found, and a killed command may have left its work."""
    return (item.name for item in folder.iterdir() if item.name != "lost+found" and not item.name.startswith(".tenor-"))


def check_output_file(target: Path, inputs: Iterable[str | None] = ()) -> None:
    if target.exists() and not target.is_file():
        raise TenorError(f"{target} is a folder or a device. Name a file to write.")
    sources = [user_path(source) for source in inputs if source]
    if target.exists() and any(source.exists() and target.samefile(source) for source in sources):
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


def _clear_killed_saves(target: Path) -> None:
    pattern = f"{_staging_prefix(target)}*"
    for scratch in (*target.parent.glob(pattern), *target.glob(pattern)):
        # A save that is still running holds its lock, and Timeout is an OSError.
        with suppress(OSError):
            with FileLock(scratch / "lock", timeout=0):
                _move_committed_files(scratch, target)
            shutil.rmtree(scratch)


def _move_committed_files(scratch: Path, target: Path) -> None:
    """Move the staged files into `target`, with the marker last. After a kill, calling it again finishes the move."""
    if not (marker := next(scratch.glob("committed/*"), None)) or not target.is_dir():
        return
    files = list(scratch.glob("staged/*"))
    replaced = [file for file in files if file.name != "README.md" and (target / file.name).exists()]
    if not all(filecmp.cmp(file, target / file.name, shallow=False) for file in replaced):
        # Or a mix of the old output and the new would open.
        (target / marker.name).unlink(missing_ok=True)
    for file in (*files, marker):
        file.replace(target / file.name)


@contextmanager
def _staging_folder(target: Path) -> Iterator[Path]:
    """An empty folder on the same file system as `target`, from which a rename is atomic."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        _clear_killed_saves(target)
        # A folder that exists may be a mount point, with another file system than its parent's.
        scratch = Path(mkdtemp(dir=target if target.is_dir() else target.parent, prefix=_staging_prefix(target)))
        try:
            with FileLock(scratch / "lock"):
                # One level down, because the scratch folder itself is private to its owner.
                (staged := scratch / "staged").mkdir()
                yield staged
        finally:
            # A move that failed halfway stays for the next run to finish.
            if not any(scratch.glob("committed/*")):
                shutil.rmtree(scratch, ignore_errors=True)
    except Exception as error:
        # `tokenizers` reports a failed write as a bare Exception.
        if isinstance(error, OSError | SafetensorError) or type(error) is Exception:
            raise cannot_write(target, error) from error
        raise


@contextmanager
def work_folder(target: Path) -> Iterator[Path]:
    """A folder beside `target`, or in it if it is a volume, for one command at a time.

    It outlives a failure, so that the next run can resume.
    """
    target = target.resolve()
    is_volume = target.is_dir() and (target.is_mount() or not os.access(target.parent, os.W_OK))
    folder = target / ".tenor-work" if is_volume else target.with_name(f".{target.name}.tenor-work")
    lock = FileLock(folder / "lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise TenorError(f"Another command is writing {target}. Wait for it to end.") from None
    except OSError as error:
        raise cannot_write(target, error) from error
    for left in folder.glob(".tenor-*"):
        shutil.rmtree(left, ignore_errors=True)
    finished = False
    try:
        yield folder
        finished = True
    finally:
        is_disposable = finished or not any(file.suffix in _FINISHED_WORK for file in folder.glob("*"))
        if is_disposable:
            shutil.rmtree(folder, ignore_errors=True)
        else:
            logger.info(f"The work so far is kept in {folder}. Run the same command again to resume.")
        lock.release()
        if is_disposable and os.name == "nt":
            # Windows cannot delete the lock's file while it is held.
            shutil.rmtree(folder, ignore_errors=True)


def _finish_files(staged: Path, place: Path) -> None:
    """Flush each file, and give it the permissions of the one in `place` that it replaces, which may be private."""
    for file in filter(Path.is_file, staged.rglob("*")):
        with file.open("rb+") as opened:
            os.fsync(opened.fileno())
        # A new file takes its folder's, since safetensors writes for its owner alone, whatever the umask.
        earlier = place / file.relative_to(staged)
        file.chmod((earlier if earlier.is_file() else staged).stat().st_mode & 0o666)


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """A path to write, which becomes `target` when the block ends without an error."""
    target = target.resolve()
    with _staging_folder(target) as staged:
        yield staged / target.name
        _finish_files(staged, target.parent)
        (staged / target.name).replace(target)


@contextmanager
def replacing_folder(target: Path, kind: str, marker: str, is_earlier: IsEarlier | None = None) -> Iterator[Path]:
    """A folder to fill, whose files go to `target` when the block ends without an error. Other files there stay.

    `marker` names the file without which a `kind` does not open.
    """
    check_folder_target(target, kind, is_earlier)
    with _staging_folder(place := target.resolve()) as staged:
        yield staged
        _finish_files(staged, place)
        # Something else may have been put there during the slow work.
        check_folder_target(target, kind, is_earlier)
        if not place.exists():
            staged.rename(place)
            return
        # No portable call fills a folder that exists in one step. So one rename records that the files are complete.
        (committed := staged.with_name("committed")).mkdir()
        (staged / marker).rename(committed / marker)
        _move_committed_files(staged.parent, place)


def write_json_lines(target: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    write_json_lines_together({target: rows})


def write_json_lines_together(files: Mapping[Path, Iterable[Mapping[str, Any]]]) -> None:
    """No file is replaced until all are written."""
    with ExitStack() as stack:
        for target, rows in files.items():
            with stack.enter_context(replacing(target)).open("w", encoding="utf-8") as file:
                file.writelines(json.dumps(row, default=str) + "\n" for row in rows)


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
