"""A GPU's primary context, which torch and CUDA's other libraries use too, and the kernels that are loaded into it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver

from opkiln_runtime.abi import Launch
from opkiln_runtime.backends.cuda import ptx
from opkiln_runtime.backends.interface import OutOfMemoryError
from opkiln_runtime.backends.opencl.backend import open_device
from opkiln_runtime.errors import DeviceError

_CAPABILITY = (
    driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
    driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
)
_LONGEST_NAME = 256


def failure(function: str, status: Any) -> DeviceError:
    error = OutOfMemoryError if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY else DeviceError
    return error(f"{function} failed: {status.name}")


def checked(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls the driver. Its functions give a status, and then their result if they have one."""
    status, *results = function(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise failure(function.__name__, status)
    return results[0] if results else None


def describe(number: int) -> tuple[str, int]:
    """A GPU's name, and its compute capability as 90 for 9.0."""
    try:
        checked(driver.cuInit, 0)
    except RuntimeError as error:
        raise DeviceError(f"CUDA's driver could not be used: {error}") from None
    if number >= (count := checked(driver.cuDeviceGetCount)):
        raise DeviceError(f"there is no cuda:{number}: CUDA's driver lists {count} GPUs")
    device = checked(driver.cuDeviceGet, number)
    major, minor = (checked(driver.cuDeviceGetAttribute, each, device) for each in _CAPABILITY)
    return checked(driver.cuDeviceGetName, _LONGEST_NAME, device).partition(b"\0")[
        0
    ].decode().strip(), 10 * major + minor


class Context:
    """`listed` is the OpenCL device of a GPU of the same model. It only compiles."""

    def __init__(self, number: int, listed: Any) -> None:
        self.number = number
        self._compiler = open_device(listed)
        self.traits = self._compiler.traits
        self.handle = checked(driver.cuDevicePrimaryCtxRetain, checked(driver.cuDeviceGet, number))
        # No module is ever unloaded, since a user's graph may launch its kernel.
        self._functions: dict[tuple[str, tuple[str, ...]], Any] = {}
        self._loading = threading.Lock()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """In this context, whichever GPU the thread works with otherwise."""
        checked(driver.cuCtxPushCurrent, self.handle)
        try:
            return checked(function, *arguments)
        finally:
            driver.cuCtxPopCurrent()

    def function(self, source: str, launch: Launch) -> Any:
        key = source, launch.options
        with self._loading:
            if key not in self._functions:
                module = ptx.for_cuda(self._compiler.programs.binary(source, launch.name, launch.options), launch.name)
                loaded = self.call(driver.cuModuleLoadData, module.text)
                self._functions[key] = self.call(driver.cuModuleGetFunction, loaded, module.entry.encode())
            return self._functions[key]
