"""Several GPUs, emulated on the CPU. It shows an operation that mixes devices, and nothing of kernels or memory."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

HOST = torch.device("cpu")
# These accept tensors on different devices, or read no more than a shape from their second one.
_ACROSS_DEVICES = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "expand_as", "view_as", "backward", "split"}


def place_of(tensor):
    """A tensor's pretended device is kept on its storage, so that its views have it too."""
    with torch._C.DisableTorchFunction():
        return tensor.device if tensor.is_meta else getattr(tensor.untyped_storage(), "pretended", HOST)


def _tensors_in(value):
    return [leaf for leaf in tree_leaves(list(value) if isinstance(value, tuple) else value) if torch.is_tensor(leaf)]


def _placed(result, device):
    if device.type == "cuda":
        with torch._C.DisableTorchFunction():
            for tensor in _tensors_in(result):
                tensor.untyped_storage().pretended = device
    return result


def _device(name):
    device = torch.device(f"cuda:{name}" if isinstance(name, int) else name)
    return torch.device("cuda", device.index or 0) if device.type == "cuda" else device


def _move(tensor, *wanted, copy=False, non_blocking=False, memory_format=None, **named):
    device, dtype = place_of(tensor), tensor.dtype
    for each in (*wanted, *named.values()):
        if torch.is_tensor(each):
            device, dtype = place_of(each), each.dtype
        elif isinstance(each, torch.dtype):
            dtype = each
        elif not isinstance(each, bool | None):
            device = _device(each)
    if device.type == "meta":
        return tensor.to(device, dtype)
    return _placed(tensor.to(dtype, copy=copy or device != place_of(tensor)), device)


def _common_device(name, tensors):
    # CUDA lets a single number on the host into any operation, and lets indices be on the host.
    devices = {place_of(each) for each in tensors if each.dim() or place_of(each) != HOST}
    if name in ("__getitem__", "__setitem__"):
        devices = devices - {HOST} | {place_of(tensors[0])}
    if len(devices) > 1:
        raise RuntimeError(f"{name} was given tensors on {sorted(map(str, devices))}")
    return next(iter(devices), HOST)


class _Devices(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name == "__get__":
            return self._attribute(function, args[0])
        if function is torch.device and isinstance(args[0], int):
            return _device(args[0])
        if name in ("to", "type_as"):
            return _move(*args, **kwargs)
        if name == "cpu":
            return _move(args[0], HOST)
        if name == "_parse_to" or name in _ACROSS_DEVICES:
            return function(*args, **kwargs)
        if kwargs.get("device") is not None:
            device = _device(kwargs["device"])
            return _placed(function(*args, **kwargs | {"device": HOST if device.type == "cuda" else device}), device)
        if name == "grad" or name.startswith(("_foreach", "_fused")):
            results = function(*args, **kwargs)
            for result, source in zip(results or (), args[1] if name == "grad" else args[0], strict=False):
                _placed(result, place_of(source))
            return results
        device = _common_device(name, _tensors_in((args, kwargs)))
        if name in ("numpy", "__array__") and device != HOST:
            raise TypeError(f"A tensor on {device} cannot become a NumPy array")
        return _placed(function(*args, **kwargs), device)

    @staticmethod
    def _attribute(getter, tensor):
        name = getattr(getter.__self__, "__name__", "")
        if name == "device":
            return place_of(tensor)
        if name == "is_cpu":
            return place_of(tensor) == HOST
        return _placed(getter(tensor), place_of(tensor)) if name == "grad" else getter(tensor)


@contextmanager
def emulated_gpus():
    stand_ins = {
        "mem_get_info": lambda device=None: (1 << 32, 1 << 32),
        "memory_reserved": lambda device=None: 0,
        "memory_allocated": lambda device=None: 0,
        "is_current_stream_capturing": lambda: False,
    }
    with patch.multiple(torch.cuda, **stand_ins), _Devices():
        yield
