"""A control's folder: finding it, reading it whole, and replacing it without a moment in which it is broken."""

import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path

from pydantic import ValidationError

from tenor.core.card import model_card
from tenor.core.errors import TenorError, first_line
from tenor.core.files.output import check_folder_target, flush_to_disk, staging_folder
from tenor.core.hub import download
from tenor.core.manifest import FORMAT_VERSION, Description, Manifest, WeightsFile

MANIFEST = "tenor.json"
CARD = "README.md"
WEIGHTS_PATTERN = "weights-*.safetensors"
_MEND = "Copy or download the control again, or train it again."


def locate(source: str | os.PathLike[str]) -> Path:
    """The local folder of a control that is named by a path or a Hub id."""
    folder = Path(source).expanduser()
    if folder.name == MANIFEST and folder.is_file():
        return folder.parent
    if not folder.exists():
        folder = download(str(source), "control", first=MANIFEST, rest=WEIGHTS_PATTERN)
    if not (folder / MANIFEST).is_file():
        raise TenorError(f"{source} is not a control: it has no {MANIFEST}. Name a folder that `tenor train` wrote.")
    return folder


def read_manifest(folder: Path) -> Manifest:
    """The manifest, once the weights that it names are seen to be there at their full size."""
    path = folder / MANIFEST
    try:
        fields = json.loads(path.read_bytes())
        version = fields.get("format_version") if isinstance(fields, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise TenorError(
                f"{folder} is in format {version}, which is newer than this Tenor reads ({FORMAT_VERSION}). "
                "Upgrade Tenor."
            )
        manifest = Manifest.model_validate(fields)
    except ValidationError as error:
        fault = error.errors()[0]
        raise TenorError(f"{path} is damaged ({'.'.join(map(str, fault['loc']))}: {fault['msg']}). {_MEND}") from None
    except (OSError, ValueError) as error:
        raise TenorError(f"{path} is cut off or damaged ({first_line(error)}). {_MEND}") from None
    weights = folder / manifest.weights.file
    if not weights.is_file():
        raise TenorError(f"{weights} is missing. {_MEND}")
    if (size := weights.stat().st_size) != manifest.weights.size:
        raise TenorError(f"{weights} is cut off or damaged: {size:,} bytes, not {manifest.weights.size:,}. {_MEND}")
    return manifest


def verified_weights(folder: Path, manifest: Manifest) -> Path:
    path = folder / manifest.weights.file
    if _sha256(path) != manifest.weights.sha256:
        raise TenorError(f"{path} is damaged: its checksum is not the one in {MANIFEST}. {_MEND}")
    return path


def check_target(folder: Path) -> None:
    check_folder_target(folder, "control", replaceable=_is_control(folder))


def write_control(folder: Path, description: Description, write_weights: Callable[[Path], None]) -> None:
    """Write beside `folder`, then rename.

    No portable call swaps two folders. So the weights are named by their checksum and join the old ones, and the one
    rename of the manifest turns the old control into the new. Files that a user keeps in the folder stay.
    """
    check_target(folder)
    folder = folder.resolve()
    with staging_folder(folder) as staged:
        write_weights(unnamed := staged / "weights")
        checksum = _sha256(unnamed)
        weights = unnamed.rename(staged / WEIGHTS_PATTERN.replace("*", checksum[:12]))
        record = WeightsFile(file=weights.name, size=weights.stat().st_size, sha256=checksum)
        fields = {"format_version": FORMAT_VERSION, **description.model_dump(), "weights": record.model_dump()}
        (staged / CARD).write_text(model_card(description), encoding="utf-8")
        (staged / MANIFEST).write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")
        # safetensors writes for its owner alone, whatever the umask.
        weights.chmod((staged / MANIFEST).stat().st_mode)
        for file in staged.iterdir():
            flush_to_disk(file)
        if not folder.exists():
            staged.rename(folder)
            return
        outdated = _weights_in_use(folder)
        for name in (weights.name, MANIFEST, CARD):
            (staged / name).replace(folder / name)
        if outdated not in (None, weights.name):
            (folder / str(outdated)).unlink(missing_ok=True)


def _is_control(folder: Path) -> bool:
    """True of a damaged control too, since training again is the mend for one."""
    manifest = folder / MANIFEST
    return manifest.is_file() and (b'"format_version"' in manifest.read_bytes() or any(folder.glob(WEIGHTS_PATTERN)))


def _weights_in_use(folder: Path) -> str | None:
    try:
        return Manifest.model_validate_json((folder / MANIFEST).read_bytes()).weights.file
    except (OSError, ValidationError):
        return None


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
