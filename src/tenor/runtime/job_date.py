"""The day on which a job began. A chat template may print the date, and a job must carry on after midnight."""

from datetime import datetime
from functools import partial
from pathlib import Path

from tenor.runtime.atomic_files import replacing
from tenor.runtime.distributed import on_main_process


def job_date(work: Path | None) -> datetime:
    return on_main_process(partial(_when_begun, work))


def _when_begun(work: Path | None) -> datetime:
    if work is None:
        return datetime.now()
    if not (path := work / "began.txt").exists():
        with replacing(path) as staged:
            staged.write_text(datetime.now().isoformat(), encoding="utf-8")
    return datetime.fromisoformat(path.read_text("utf-8"))
