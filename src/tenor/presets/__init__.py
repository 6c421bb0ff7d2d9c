"""Ready-made voices. Each is a small TOML file, which a user can copy and change."""

import os
import tomllib
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from tenor.runtime.atomic_files import user_path
from tenor.runtime.errors import TenorError, listed, shortened

Measure = Literal["brief", "easy"]
_FOLDER = Path(__file__).parent
DRAFTS = _FOLDER / "drafts.jsonl"
_MAX_BYTES = 1 << 20


class Preset(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    # What `tenor presets` says of it.
    summary: str = ""
    describe: str
    opposite: str | None = None
    # What `tenor sweep` counts as its gain. By default, the voice.
    measure: Measure | None = None
    # As for `--set`, which overrides them.
    options: dict[str, Any] = {}


def preset_files() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_FOLDER.glob("*.toml"))}


def find_preset(name: str | os.PathLike[str]) -> Path:
    """The file of a built-in preset's name, or the user's own."""
    if not isinstance(name, str | os.PathLike):
        raise TenorError(f"A preset is a name or the path of a .toml file, not {type(name).__name__}.")
    if built_in := preset_files().get(os.fspath(name).strip().lower()):
        return built_in
    if (path := user_path(name)).suffix.lower() == ".toml":
        return path
    raise TenorError(
        f"There is no preset {shortened(os.fspath(name))!r}. Choose from {listed(preset_files())}, or give the path "
        "of your own .toml file."
    )


def rewrites_file(preset: Path) -> Path | None:
    """Only a built-in preset has one. A user's copy is trained from its description, which may have changed."""
    return preset.with_suffix(".jsonl") if preset in preset_files().values() else None


def read_preset(path: Path) -> Preset:
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise TenorError(f"The preset {path} is over the limit of 1 MB.")
        return Preset.model_validate(tomllib.loads(path.read_text("utf-8-sig")))
    except OSError as error:
        raise TenorError(f"Cannot read the preset {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise TenorError(f"The preset {path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise TenorError(f"The preset {path} is not valid TOML: {error}.") from None
    except ValidationError as error:
        fault = error.errors()[0]
        keys = listed(Preset.model_fields)
        raise TenorError(f"In the preset {path}, {fault['loc'][0]}: {fault['msg']}. Its keys are {keys}.") from None
