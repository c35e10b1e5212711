"""Finds OpenCL drivers, also those that are installed but that the loader was never told of."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import itertools
import os
import re
import shutil
import site
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pyopencl as cl

from opkiln_runtime.system import forking, storage

_NVIDIA = "libnvidia-opencl.so.1"
_NVIDIA_SIGNS = ("/dev/nvidiactl", "/proc/driver/nvidia", "/usr/lib/wsl/lib/libcuda.so.1")
_OCLGRIND = (
    "/usr/lib/oclgrind/liboclgrind-rt-icd.so",
    "/usr/lib64/liboclgrind-rt-icd.so",
    "/usr/local/lib/liboclgrind-rt-icd.so",
)
# Where the README's command puts PoCL.
_POCL_PREFIX = "~/.local/opt/pocl"

_scratch: list[Path] = []


def _libraries_in(folder: Path) -> list[str]:
    """What a folder's .icd files name."""
    libraries = []
    for path in sorted(folder.glob("*.icd")):
        with contextlib.suppress(OSError, UnicodeError):
            libraries.append(path.read_text().strip())
    return libraries


def libraries() -> list[str] | None:
    """The registered drivers and then the unregistered ones; None if the loader needs no help."""
    vendors = os.environ.get("OCL_ICD_VENDORS") or os.environ.get("OPENCL_VENDOR_PATH")
    if vendors and not Path(vendors).is_dir():
        return None  # The user has named a single driver.
    registered = _libraries_in(Path(vendors or "/etc/OpenCL/vendors"))

    # Intel's wheel registers itself under a path that does not exist.
    found = [str(Path(prefix, "lib/libintelocl.so")) for prefix in (sys.prefix, site.getuserbase())]
    for prefix in sys.prefix, os.path.expanduser(_POCL_PREFIX):  # noqa: PTH111 (pathlib's raises if there is no home)
        found += _libraries_in(Path(prefix, "etc/OpenCL/vendors"))
    found = [library for library in found if os.access(library, os.R_OK)]
    if any(map(os.path.exists, _NVIDIA_SIGNS)) and not any("nvidia" in library for library in registered):
        found.append(_NVIDIA)
    extra = [library for library in dict.fromkeys(found) if library not in registered]
    return registered + extra if extra else None


@contextlib.contextmanager
def _environment(settings: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def _scratch_folder() -> Path:
    _scratch.append(Path(tempfile.mkdtemp(prefix="opkiln-")))
    return _scratch[-1]


# Registered on import, and so run after the backends' last work with the driver.
@atexit.register
def _remove_scratch() -> None:
    for folder in () if forking.stranded else _scratch:
        shutil.rmtree(folder, ignore_errors=True)


def _settings() -> dict[str, str]:
    settings = {}
    if names := libraries():
        folder = _scratch_folder()
        for number, library in enumerate(names):
            (folder / f"{number:02}.icd").write_text(library + "\n")
        settings["OCL_ICD_VENDORS"] = str(folder)
    # PoCL builds in its cache folder, and offers no device if it cannot write there.
    if not storage.can_write(Path(os.environ.get("POCL_CACHE_DIR") or storage.user_cache() / "pocl" / "kcache")):
        settings["POCL_CACHE_DIR"] = str(_scratch_folder())
    return settings


@functools.cache
def installed() -> tuple[Any, ...]:
    """Every `pyopencl.Device` that a driver lists, whether or not it works."""
    forking.starting_driver()
    # pyopencl opens a cache of its own for its first kernel object, and raises if it cannot.
    if not storage.can_write(storage.user_cache() / "pytools"):
        cl._PYOPENCL_NO_CACHE = True
    devices: list[Any] = []
    # The loader and the drivers read these once, at the first query.
    with _environment(_settings()), contextlib.suppress(cl.Error):
        for platform in cl.get_platforms():
            with contextlib.suppress(cl.Error):
                devices += platform.get_devices()
    return tuple(devices)


@functools.cache
def oclgrind() -> tuple[Any, ...]:
    """Oclgrind's device, if it is installed.

    It is slow to load, so that waits until someone asks. The loader takes no new driver by then, but it
    passes on calls for any driver's objects.
    """
    # Any call to the loader settles its list of drivers, so the unregistered ones must be on it first.
    installed()
    for path in filter(os.path.exists, _OCLGRIND):
        with contextlib.suppress(OSError):
            # Mesa's GL driver makes its LLVM global, and a driver with another LLVM crashes if it binds to that one.
            find = ctypes.CDLL(path, getattr(os, "RTLD_DEEPBIND", 0)).clGetExtensionFunctionAddress
            find.restype = ctypes.c_void_p
            signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_uint, ctypes.c_void_p, ctypes.c_void_p)
            platform = ctypes.c_void_p()
            signature(find(b"clIcdGetPlatformIDsKHR"))(1, ctypes.byref(platform), None)
            if platform.value:
                return tuple(cl.Platform.from_int_ptr(platform.value).get_devices())
    return ()


def kind(device: Any) -> str:
    if "oclgrind" in device.name.lower():
        return "simulator"
    if device.type & cl.device_type.GPU:
        return "gpu"
    return "cpu" if device.type & cl.device_type.CPU else "accelerator"


def compute_capability(device: Any) -> int:
    """That of an NVIDIA device, as 90 for 9.0; or 0."""
    if "cl_nv_device_attribute_query" not in device.extensions:
        return 0
    return int(10 * device.compute_capability_major_nv + device.compute_capability_minor_nv)


def is_pocl(device: Any) -> bool:
    return bool(device.platform.name == "Portable Computing Language")


def standing(device: Any) -> int:
    """Orders the drivers of like devices, lowest first. The loader's own order is that of a folder's entries."""
    if kind(device) == "cpu" and device.platform.name.startswith("Intel"):
        return 0
    # PoCL 3 miscompiles some kernels that no short probe is sure to hold, and the first that is tested since is 7.
    return 2 if re.search(r"\bPoCL [0-6]\.", device.platform.version) else 1


@functools.cache
def _processor() -> str:
    """A CPU driver may give two processors one name, yet compile for each one's own instructions."""
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        wanted = ("cpu family", "model", "flags", "Features", "CPU part")
        return "".join(line for line in itertools.takewhile(str.strip, lines) if line.startswith(wanted))
    return ""


def fingerprint(device: Any) -> str:
    parts = device.platform.name, device.platform.version, device.name, device.version, device.driver_version
    return storage.digest(*parts, _processor() if kind(device) == "cpu" else "")
