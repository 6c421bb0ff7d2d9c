"""A control's folder: finding it, reading it whole, and replacing it without a moment in which it is broken."""

import json
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path

from pydantic import ValidationError

from tenor.control.card import control_card
from tenor.control.manifest import FORMAT_VERSION, Manifest, Metadata, StoredFile
from tenor.runtime.atomic_files import check_folder_target, file_sha256, replacing_folder, user_path
from tenor.runtime.errors import TenorError, first_line
from tenor.runtime.hub import download

MANIFEST = "tenor.json"
CARD = "README.md"
WEIGHTS_PATTERN = "weights-*.safetensors"
TENSOR_PATTERNS = [WEIGHTS_PATTERN, "part-*.safetensors"]
_TENSOR_FILE = re.compile(r"(weights|part-[\w-]+)-[0-9a-f]{12}\.safetensors")
HOW_TO_REPAIR = "Copy or download the control again, or train it again."

Write = Callable[[Path], None]


def locate(source: str | os.PathLike[str], revision: str | None = None) -> Path:
    """The local folder of a control that is named by a path or a Hub id."""
    folder = user_path(source)
    if folder.name == MANIFEST and folder.is_file():
        return folder.parent
    if not folder.exists():
        folder = download(str(source), "control", first=MANIFEST, rest=TENSOR_PATTERNS, revision=revision)
    if not (folder / MANIFEST).is_file():
        raise TenorError(f"{source} is not a control: it has no {MANIFEST}. Name a folder that `tenor train` wrote.")
    return folder


def control_name(source: str | os.PathLike[str], folder: Path) -> str:
    """Its folder's own name, or the last part of its Hub id."""
    return folder.resolve().name if user_path(source).exists() else Path(source).name


def read_manifest(folder: Path) -> Manifest:
    """The manifest, once the files that it names are seen to be there at their full size."""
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
        raise TenorError(
            f"{path} is damaged ({'.'.join(map(str, fault['loc']))}: {fault['msg']}). {HOW_TO_REPAIR}"
        ) from None
    except (OSError, ValueError) as error:
        raise TenorError(f"{path} is cut off or damaged ({first_line(error)}). {HOW_TO_REPAIR}") from None
    for record in manifest.files:
        if not (file := folder / record.file).is_file():
            raise TenorError(f"{file} is missing. {HOW_TO_REPAIR}")
        if (size := file.stat().st_size) != record.size:
            raise TenorError(f"{file} is cut off or damaged: {size:,} bytes, not {record.size:,}. {HOW_TO_REPAIR}")
    return manifest


def verify(folder: Path, manifest: Manifest) -> None:
    for record in manifest.files:
        if file_sha256(path := folder / record.file) != record.sha256:
            raise TenorError(f"{path} is damaged: its checksum is not the one in {MANIFEST}. {HOW_TO_REPAIR}")


def check_target(folder: Path) -> None:
    check_folder_target(folder, "control", _is_control)


def write_control(
    folder: Path, metadata: Metadata, write_weights: Write, parts: Mapping[str, tuple[str, Write]]
) -> None:
    """Write beside `folder`, then rename. Each of the `parts` has its checksum, and is kept if it is there already.

    The tensors' files are named by their checksums and join the old ones, so even on a mount point the one rename of
    the manifest turns the old control into the new. Files that a user keeps in the folder stay.
    """
    with replacing_folder(folder, "control", MANIFEST, _is_control) as staged:
        (staged / CARD).write_text(control_card(metadata), encoding="utf-8")
        manifest = Manifest(
            **metadata.model_dump(),
            format_version=FORMAT_VERSION,
            label_order=list(metadata.labels),
            weights=_stage(staged, "weights", write_weights),
            parts={
                name: _already_in(folder, f"part-{name}", checksum) or _stage(staged, f"part-{name}", write)
                for name, (checksum, write) in parts.items()
            },
        )
        fields = {"format_version": FORMAT_VERSION} | manifest.model_dump(exclude_defaults=True)
        (staged / MANIFEST).write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")
    # Found by name, so that those which a killed save left go too. They may hold an earlier corpus.
    for name in {path.name for path in folder.iterdir()} - {record.file for record in manifest.files}:
        if _TENSOR_FILE.fullmatch(name):
            (folder / name).unlink(missing_ok=True)


def _record(path: Path, stem: str, checksum: str) -> StoredFile:
    return StoredFile(file=_file_name(stem, checksum), size=path.stat().st_size, sha256=checksum)


def _file_name(stem: str, checksum: str) -> str:
    return f"{stem}-{checksum[:12]}.safetensors"


def _stage(staged: Path, stem: str, write: Write) -> StoredFile:
    write(path := staged / stem)
    record = _record(path, stem, file_sha256(path))
    path.rename(staged / record.file)
    return record


def _already_in(folder: Path, stem: str, checksum: str) -> StoredFile | None:
    path = folder / _file_name(stem, checksum)
    return _record(path, stem, checksum) if path.is_file() and file_sha256(path) == checksum else None


def _is_control(folder: Path) -> bool:
    """True of a damaged control too, so that training again can replace it."""
    manifest = folder / MANIFEST
    return manifest.is_file() and (b'"format_version"' in manifest.read_bytes() or any(folder.glob(WEIGHTS_PATTERN)))
