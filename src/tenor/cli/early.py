"""What can be checked of a command's flags before torch is imported, which takes seconds."""

import logging
import os
import warnings
from collections.abc import Callable, Sequence

from tenor.control.manifest import NamedControl
from tenor.control.naming import find_label, split_strength
from tenor.control.storage import control_name, locate, read_manifest
from tenor.data.examples import read_corpus
from tenor.data.sources import is_named_like_data
from tenor.models.names import check_dtype, check_quantization, check_source
from tenor.runtime.atomic_files import user_path
from tenor.runtime.errors import TenorError, listed
from tenor.runtime.hub import is_hub_id

_SMALL_BYTES = 4 << 20


def check_files(
    read: Callable[..., object], names: str | list[str] | None, *arguments: object, **keywords: object
) -> None:
    """Find a fault in small files. The command reads them again, and reports on them then."""
    if names and all(map(_is_small_or_missing, [names] if isinstance(names, str) else names)):
        logging.disable(logging.INFO)
        try:
            with warnings.catch_warnings(action="ignore"):
                read(names, *arguments, **keywords)
        finally:
            logging.disable(logging.NOTSET)


def check_corpus(names: list[str] | None, text_column: str | None, encoding: str | None) -> None:
    check_files(lambda _: list(read_corpus(names, text_column, encoding, or_usual=True)), names)


def _is_small_or_missing(name: str) -> bool:
    """Not a folder, a dataset on the Hub, or a pipe, which can be read only once."""
    if not os.path.exists(path := user_path(name)):  # noqa: PTH110 (Path.exists raises on a name that is too long)
        return is_named_like_data(path)
    return path.is_file() and path.stat().st_size <= _SMALL_BYTES


def check_model_flags(model: str | None, dtype: str, quantize: str | None = None) -> None:
    if model:
        check_source(model, "model")
    check_dtype(dtype)
    if quantize is not None:
        check_quantization(quantize)


def check_control_flags(sources: Sequence[str] | None, model: str | None) -> list[NamedControl] | None:
    """The controls' names and labels, or None if one of them has to be downloaded first."""
    local = [source for source in sources or [] if user_path(source).exists() or not is_hub_id(source)]
    controls = [NamedControl(control_name(source, folder := locate(source)), read_manifest(folder)) for source in local]
    if len(local) < len(sources or []):
        return None
    base_name(controls, model)
    return controls


def check_steer_flags(
    sources: Sequence[str] | None, toward: Sequence[str] | None, away_from: Sequence[str] | None, model: str | None
) -> None:
    if not sources:
        find_aims([], toward, away_from)
    if controls := check_control_flags(sources, model):
        check_all_aimed(controls, find_aims(controls, toward, away_from))


def find_aims(
    controls: Sequence[NamedControl], toward: Sequence[str] | None, away_from: Sequence[str] | None
) -> list[tuple[int, str, float]]:
    """For each --toward and --away-from, the control's place, the label and the signed strength."""
    if (toward or away_from) and not controls:
        raise TenorError("--toward and --away-from need a control. Name one with --control DIR.")
    aims = []
    for sign, typed in [*((1, typed) for typed in toward or []), *((-1, typed) for typed in away_from or [])]:
        name, strength = split_strength(controls, typed)
        aims.append((*find_label(controls, name), sign * strength))
    return aims


def check_all_aimed(controls: Sequence[NamedControl], aims: Sequence[tuple[int, str, float]]) -> None:
    """Every control must be pointed somewhere, or it would do nothing in silence."""
    for index, control in enumerate(controls):
        if all(aimed != index for aimed, _, _ in aims):
            raise TenorError(
                f"Say where {control.name} should steer, with --toward or --away-from one of: "
                f"{listed(control.metadata.offered_labels)}."
            )


def base_name(controls: Sequence[NamedControl], model: str | None) -> str:
    name = model or next(filter(None, (control.metadata.base_model.name for control in controls)), None)
    if name is None:
        raise TenorError(
            "The control does not name its model. Name it with --model."
            if controls
            else "Name a control with --control DIR, or a base model with --model."
        )
    return name
