"""One short spec per operator; kernels, validation, launch code and tests derived from it.

Every name here is imported on first use, so that running an op does not load the compiler.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opkiln import ops, testing
    from opkiln.diagnostics import SpecError
    from opkiln.differentiating import grad, saving
    from opkiln.loading import compile, load
    from opkiln_runtime import ArgumentError, Device, DeviceError, Error, Op, Plan, Recording, Tensor, Workspace, device

__all__ = [
    "ArgumentError",
    "Device",
    "DeviceError",
    "Error",
    "Op",
    "Plan",
    "Recording",
    "SpecError",
    "Tensor",
    "Workspace",
    "compile",
    "device",
    "grad",
    "load",
    "ops",
    "saving",
    "testing",
]

_SUBMODULES = ("ops", "testing")
# The other names come from the runtime.
_HOMES = {
    "SpecError": "opkiln.diagnostics",
    "compile": "opkiln.loading",
    "grad": "opkiln.differentiating",
    "load": "opkiln.loading",
    "saving": "opkiln.differentiating",
}

# Hidden from type checkers, which would otherwise accept any name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _SUBMODULES:
            return import_module(f"{__name__}.{name}")
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(_HOMES.get(name, "opkiln_runtime")), name)
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
