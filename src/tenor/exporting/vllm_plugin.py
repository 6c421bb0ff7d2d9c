"""vLLM's plugin, which serves names such as MODEL@pirate=0.8,child. Only this file imports vLLM.

vLLM calls `register` in each of its processes wherever Tenor is installed, so it does nothing until TENOR_CONTROLS
names a folder.
"""

import asyncio
import os
from logging import getLogger
from pathlib import Path

from tenor.runtime.errors import TenorError, shortened
from tenor.runtime.logging import printable

_DEFAULT_MAX_ADAPTERS = "512"


def register() -> None:
    if not (folder := os.environ.get("TENOR_CONTROLS")):
        return
    if not (most := os.environ.get("TENOR_MAX_ADAPTERS", _DEFAULT_MAX_ADAPTERS)).isdecimal():
        raise TenorError(f"TENOR_MAX_ADAPTERS must be a whole number, not {shortened(most)!r}.")

    from vllm.lora.request import LoRARequest
    from vllm.lora.resolver import LoRAResolver, LoRAResolverRegistry

    from tenor.exporting.adapter_store import AdapterStore

    # Below vLLM's own logger, so that the operator finds these lines among the rest.
    logger, store = getLogger("vllm.tenor"), AdapterStore(Path(folder), int(most))

    class SteerResolver(LoRAResolver):
        async def resolve_lora(self, base_model_name: str, lora_name: str) -> LoRARequest | None:
            try:
                path = await asyncio.to_thread(store.adapter_for, base_model_name, lora_name)
            except TenorError as error:
                logger.warning("Tenor refused the model %r: %s", shortened(lora_name), printable(str(error)))
                return None
            # A folder is named by its number. vLLM may put an id of its own in that one's place.
            return LoRARequest(lora_name=lora_name, lora_int_id=int(path.name), lora_path=str(path)) if path else None

    LoRAResolverRegistry.register_resolver("tenor", SteerResolver())
