"""Finding a method by name. A control's folder names a method, never a module."""

from importlib.metadata import EntryPoint, entry_points
from typing import Any

from tenor.control.method import Method
from tenor.runtime.errors import unknown

_GROUP = "tenor.methods"
_BUILT_IN = {
    "chrt": "tenor.methods.chrt:Chrt",
    "linear": "tenor.methods.chrt.linear:Linear",
    "layers": "tenor.methods.layers:Layers",
    "grace": "tenor.methods.grace:Grace",
    "dexperts": "tenor.methods.baselines.dexperts:DExperts",
    "gedi": "tenor.methods.baselines.gedi:GeDi",
    "fudge": "tenor.methods.baselines.fudge:Fudge",
    "pplm": "tenor.methods.baselines.pplm:Pplm",
    "dapt": "tenor.methods.baselines.dapt:Dapt",
    "control-code": "tenor.methods.baselines.control_code:ControlCode",
    "nlc": "tenor.methods.baselines.nlc:Nlc",
    "attribute-alignment": "tenor.methods.baselines.attribute_alignment:AttributeAlignment",
}


def _registered() -> dict[str, EntryPoint]:
    points = {name: EntryPoint(name, target, _GROUP) for name, target in _BUILT_IN.items()}
    for point in entry_points(group=_GROUP):
        points.setdefault(point.name, point)
    return points


def method_names() -> list[str]:
    return list(_registered())


def is_built_in(name: str) -> bool:
    return name in _BUILT_IN


def find_method(name: str) -> Method[Any]:
    points = _registered()
    if name not in points:
        raise unknown("method", name, points)
    return points[name].load()()
