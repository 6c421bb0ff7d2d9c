"""PEFT adapters made on demand, from model names such as MODEL@pirate=0.8,child. No name is ever taken as a path."""

import threading
from functools import cache, cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

from tenor.chat.arguments import TemplateArguments
from tenor.control.binding import steer_from_names, template_arguments
from tenor.control.control import load
from tenor.control.naming import api_model_name, shortest_name, strengths_in_name
from tenor.control.record import ControlRecord
from tenor.control.steer import Steer
from tenor.control.storage import MANIFEST
from tenor.control.strength_limit import check_strength
from tenor.exporting.peft_adapter import ADAPTER_CONFIG, check_for_vllm, save_adapter
from tenor.exporting.stored_weights import stored_weights
from tenor.exporting.weights import check_method, mixed_lora
from tenor.models.fingerprint import check_checkpoint
from tenor.models.loading import from_pretrained
from tenor.runtime.atomic_files import replacing_folder, user_path
from tenor.runtime.errors import TenorError, warn

_MAX_NAME_LENGTH = 4096


class AdapterStore:
    """It keeps an adapter for each label at strength 1, and for at most `max_adapters` other names.

    None is ever deleted while the process lives. vLLM remembers each name's folder for good, and reads it again
    whenever the adapter has left its cache. A folder that was gone by then would stop the engine.
    """

    def __init__(
        self, controls_folder: Path, max_adapters: int, max_strength: float, revision: str | None = None
    ) -> None:
        """`revision` is the one at which the engine loaded its model."""
        self._max_strength, self._revision = max_strength, revision
        self._controls, self._max_adapters = _load_controls(user_path(controls_folder)), max_adapters
        self._labels = {shortest_name(self._controls, each, label) for each in self._controls for label in each.labels}
        self._folders: dict[str, Path] = {}
        self._counted = 0
        self._lock = threading.Lock()

    def adapter_for(self, base_model: str, name: str) -> Path | None:
        """The folder of the adapter that `name` asks for, or None if it does not name a steer of this model."""
        if (typed := self._steer_in(name, base_model)) is None:
            return None
        with self._lock:
            if name not in self._folders:
                self._folders[name] = self._new_adapter(base_model, typed)
            return self._folders[name]

    def template_arguments(self, name: str, given: TemplateArguments) -> dict[str, Any]:
        """`given`, over those that the steer in `name` was trained with."""
        # Only a resolver is told what vLLM calls its model, so whatever is before the @ stands in for that.
        if (typed := self._steer_in(name, name.partition("@")[0])) is None:
            return dict(given)
        return template_arguments(steer_from_names(self._controls, strengths_in_name(self._controls, typed)), given)

    def _steer_in(self, name: str, base_model: str) -> str | None:
        """What follows the @, if what is before it names the model."""
        models = filter(None, (base_model, *(control.metadata.base_model.name for control in self._controls)))
        prefixes = [f"{spelling}@" for model in models for spelling in (model, api_model_name(model))]
        prefix = max(filter(name.startswith, prefixes), key=len, default=None)
        return name.removeprefix(prefix) if prefix and len(name) <= _MAX_NAME_LENGTH else None

    def _new_adapter(self, base_model: str, typed: str) -> Path:
        steer = steer_from_names(self._controls, strengths_in_name(self._controls, typed))
        check_strength(steer, self._max_strength, "TENOR_MAX_STRENGTH")
        is_counted = typed not in self._labels
        if is_counted and self._counted >= self._max_adapters:
            raise TenorError(
                f"{self._max_adapters} names are in use already. Use one of those, or raise TENOR_MAX_ADAPTERS and "
                "start vLLM again."
            )
        config, weights = _config_of(base_model, self._revision), stored_weights(base_model, self._revision)
        for control, _ in steer.terms:
            check_checkpoint(control.metadata.base_model, config, weights)
        if not (lora := mixed_lora(steer)):
            # At strength 0 there must still be an adapter, so it is one that adds nothing.
            any_steer = Steer({(self._controls[0], self._controls[0].labels[0]): 1})
            lora = {name: (down, 0 * up) for name, (down, up) in mixed_lora(any_steer).items()}
        check_for_vllm(lora, config)
        folder = Path(self._scratch.name, str(len(self._folders) + 1))
        with replacing_folder(folder, "adapter", ADAPTER_CONFIG) as staged:
            save_adapter(lora, base_model, staged, in_multimodal=config.get_text_config() is not config)
        self._counted += is_counted
        return folder

    @cached_property
    def _scratch(self) -> TemporaryDirectory[str]:
        return TemporaryDirectory(prefix="tenor-adapters-")


@cache
def _config_of(base_model: str, revision: str | None) -> PreTrainedConfig:
    return from_pretrained(AutoConfig, "model", base_model, revision=revision)


def _load_controls(folder: Path) -> list[ControlRecord]:
    """The folder itself if it is a control, or else the controls directly in it."""
    manifests = [*folder.glob(MANIFEST)] or sorted(folder.glob(f"[!.]*/{MANIFEST}"))
    controls = []
    for control in (load(manifest.parent).record for manifest in manifests):
        try:
            check_method(control, "peft")
            controls.append(control)
        except TenorError as error:
            warn(f"Left out of vLLM: {error}")
    if not controls:
        raise TenorError(f"TENOR_CONTROLS names {folder}, which has no control of the method layers in it.")
    return controls
