"""Runs the ops that opkiln generates: devices, tensors, plans, windows, workspaces and the program cache."""

from opkiln_runtime.calls.op import Op, RunOptions
from opkiln_runtime.calls.plan import Plan
from opkiln_runtime.choosing.discovery import device
from opkiln_runtime.errors import ArgumentError, DeviceError, Error
from opkiln_runtime.memory.devices import Device, Tensor, Workspace
from opkiln_runtime.memory.recording import Recording

__all__ = [
    "ArgumentError",
    "Device",
    "DeviceError",
    "Error",
    "Op",
    "Plan",
    "Recording",
    "RunOptions",
    "Tensor",
    "Workspace",
    "device",
]
