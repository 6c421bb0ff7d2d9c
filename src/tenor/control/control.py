"""A control: what training produces."""

import os
from dataclasses import replace
from functools import partial
from numbers import Real
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file

from tenor.chat.arguments import check_template_arguments
from tenor.control import storage
from tenor.control.manifest import Metadata
from tenor.control.options import option_name
from tenor.control.record import ControlRecord
from tenor.control.steer import Steer
from tenor.data.labels import normal_label
from tenor.runtime import hub
from tenor.runtime.atomic_files import user_path
from tenor.runtime.errors import TenorError, first_line, listed, unknown
from tenor.runtime.tensor_files import map_tensor_file, write_tensors


class Control:
    """One method, trained for one base model and a set of labels. `tenor.train` and `tenor.load` make these."""

    def __init__(self, record: ControlRecord) -> None:
        # For Tenor's own use, and no part of the supported API.
        self.record = record

    @property
    def method(self) -> str:
        return self.record.metadata.method

    @property
    def labels(self) -> list[str]:
        return self.record.labels

    @property
    def base_model(self) -> str | None:
        """The Hub id or folder of the model that it was trained for, or None if that model had neither."""
        return self.record.metadata.base_model.name

    @property
    def options(self) -> dict[str, Any]:
        return self.record.options.model_dump()

    @property
    def checks(self) -> dict[str, Any]:
        """The result of training's closing check on held-out rows."""
        return self.record.metadata.checks.model_dump()

    @property
    def chat_template_kwargs(self) -> dict[str, Any]:
        """The chat template's arguments in training. Generation uses them too, unless it is given others."""
        return dict(self.record.metadata.chat_template_kwargs)

    def toward(self, label: str | int, strength: float = 1.0) -> Steer:
        """Steer toward a label. Strength 1 is the recommended setting, and 0 is the base model."""
        name = normal_label(label)
        if name not in self.labels:
            raise unknown("label", label, self.labels)
        if not isinstance(strength, Real):
            raise TenorError(f"The strength for {name!r} must be a number, not {strength!r}.")
        return Steer({(self.record, name): float(strength)})

    def away_from(self, label: str | int, strength: float = 1.0) -> Steer:
        """Steer toward the other labels, equally."""
        return -self.toward(label, strength)

    def with_options(self, **options: Any) -> "Control":
        """The same weights under other generation-time settings."""
        changes = {option_name(name): value for name, value in options.items()}
        changed = self.record.method.options.parse(self.options | changes)
        free = self.record.method.options.names(at_generation=True)
        if fixed := [name for name in changes if name not in free]:
            raise TenorError(
                f"Option {fixed[0]} was fixed in training: train again to change it. "
                f"At generation, {self.method} takes {listed(free)}."
            )
        if measured := [name for name in changes if name.endswith("level") and changes[name] == "auto"]:
            raise TenorError(f"{measured[0]}=auto is measured in training. At generation, give a number.")
        metadata = self.record.metadata.model_copy(update={"options": changed.model_dump(), "generation": None})
        return Control(replace(self.record, metadata=metadata))

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write the control to a folder that is new, empty or an earlier control."""
        parts = {name: (part.sha256, partial(write_tensors, part.tensors)) for name, part in self.record.parts.items()}
        write_weights = partial(write_tensors, self.record.weights)
        storage.write_control(user_path(folder), self.record.metadata, write_weights, parts)

    def push_to_hub(self, repo_id: str, *, private: bool | None = True, token: str | None = None) -> str:
        """Upload the control to a private repository on the Hugging Face Hub, and return its address.

        Only `private=False` publishes it, and then without its description and the paths of local folders.
        """
        private = private is not False
        metadata = self.record.metadata if private else self.record.metadata.for_publishing()
        with TemporaryDirectory() as scratch:
            Control(replace(self.record, metadata=metadata)).save_pretrained(folder := Path(scratch) / "control")
            return hub.upload(
                folder, repo_id, private=private, token=token, marker=storage.MANIFEST, outdated=storage.TENSOR_PATTERNS
            )

    def __repr__(self) -> str:
        return f"Control(method={self.method!r}, base_model={self.base_model!r}, labels={self.labels})"


def load(source: str | os.PathLike[str], revision: str | None = None) -> Control:
    """Open a control from its folder, or from its Hub id at a branch, tag or commit."""
    folder = storage.locate(source, revision)
    manifest = storage.read_manifest(folder)
    try:
        check_template_arguments(manifest.chat_template_kwargs, to_store=True)
    except TenorError as error:
        raise TenorError(f"{folder / storage.MANIFEST}, chat_template_kwargs: {error}") from None
    storage.verify(folder, manifest)
    try:
        # Cloned, so that the control does not depend on a file that a later save may delete.
        weights = {name: tensor.clone() for name, tensor in load_file(folder / manifest.weights.file).items()}
        parts = {name: map_tensor_file(folder / record.file, record.sha256) for name, record in manifest.parts.items()}
    except SafetensorError as error:
        raise TenorError(
            f"The weights in {folder} are damaged ({first_line(error)}). {storage.HOW_TO_REPAIR}"
        ) from error
    if broken := [name for name, weight in weights.items() if not weight.isfinite().all()]:
        raise TenorError(
            f"The weights in {folder} are damaged: {broken[0]} holds NaN or infinity. {storage.HOW_TO_REPAIR}"
        )
    name, metadata = storage.control_name(source, folder), Metadata.model_validate(manifest.model_dump())
    return Control(ControlRecord(name, metadata, weights, parts, os.fspath(source)))
