"""Putting finished files into a folder that exists, which no portable call does in one step.

`staged` holds the files, in a scratch folder inside `target`. `marker` is the one without which the rest do not open.
"""

import ctypes
import filecmp
import json
import os
import shutil
import sys
from pathlib import Path

_PLAN, _OLD = "plan.json", "old"
_CARD = "README.md"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def overwrites(staged: Path, target: Path, marker: str) -> bool:
    """Whether moving the files in one by one would break the old output before the marker completes the new."""
    shared = (item.name for item in staged.iterdir() if (target / item.name).exists())
    return any(
        not filecmp.cmp(staged / name, target / name, shallow=False) for name in shared if name not in (marker, _CARD)
    )


def swap(staged: Path, target: Path, spare: Path) -> None:
    """Build the whole new folder at `spare`, with links to the files that stay, and exchange it with `target`.

    Raises OSError, with `target` as it was, where that cannot be done, as on a mount point.
    """
    exchange = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    if exchange is None or Path.cwd().is_relative_to(target):
        raise OSError("this folder cannot be exchanged")
    replaced = [staged.parent.name, *(item.name for item in staged.iterdir())]
    shutil.copytree(staged, spare, copy_function=os.link)
    shutil.copytree(
        target,
        spare,
        symlinks=True,
        ignore=lambda folder, _: replaced if Path(folder) == target else [],
        copy_function=os.link,
        dirs_exist_ok=True,
    )
    shutil.chown(spare, target.stat().st_uid, target.stat().st_gid)
    if exchange(_AT_FDCWD, bytes(spare), _AT_FDCWD, bytes(target), _RENAME_EXCHANGE):
        raise OSError("this file system cannot exchange folders")


def move_in(staged: Path, target: Path, marker: str) -> None:
    """Move the files one by one and the marker last, leaving what `undo_move` needs until then."""
    names = sorted((item.name for item in staged.iterdir()), key=lambda name: name == marker)
    is_breaking = overwrites(staged, target, marker)
    (old := staged.with_name(_OLD)).mkdir()
    staged.with_name("plan").write_text(json.dumps({name: (staged / name).stat().st_mtime_ns for name in names}))
    staged.with_name("plan").replace(staged.with_name(_PLAN))
    # The old marker goes first, so that a mix of two outputs never opens.
    for name in reversed(names):
        if (is_breaking or name == _CARD) and (target / name).exists():
            (target / name).replace(old / name)
    for name in names:
        if name in (marker, _CARD) or not (target / name).exists():
            (staged / name).replace(target / name)


def undo_move(staged: Path, target: Path) -> None:
    """Put `target` back as it was, if `move_in` was stopped before it had moved the marker."""
    if not (plan := staged.with_name(_PLAN)).exists():
        return
    written = json.loads(plan.read_bytes())
    if (staged / list(written)[-1]).exists():
        for name, time in written.items():
            moved, old = target / name, staged.with_name(_OLD) / name
            # A file with another time is one that the user has put there since.
            if not (staged / name).exists() and moved.exists() and moved.stat().st_mtime_ns == time:
                moved.replace(staged / name)
            if old.exists() and not moved.exists():
                old.replace(moved)
    plan.unlink()
