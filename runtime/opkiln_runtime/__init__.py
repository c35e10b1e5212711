"""Runs the ops that opkiln generates."""

from opkiln_runtime.errors import ArgumentError, DeviceError, Error

__all__ = ["ArgumentError", "DeviceError", "Error"]
