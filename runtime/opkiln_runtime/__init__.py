"""Runs the ops that opkiln generates: devices, tensors, plans, windows, workspaces and the program cache."""

from opkiln_runtime.devices import Device
from opkiln_runtime.discovery import device
from opkiln_runtime.errors import ArgumentError, DeviceError, Error
from opkiln_runtime.op import Op, RunOptions
from opkiln_runtime.plan import Plan
from opkiln_runtime.tensor import Tensor, Workspace

__all__ = [
    "ArgumentError",
    "Device",
    "DeviceError",
    "Error",
    "Op",
    "Plan",
    "RunOptions",
    "Tensor",
    "Workspace",
    "device",
]
