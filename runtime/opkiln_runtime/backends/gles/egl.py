"""Loads PyOpenGL, and makes an OpenGL ES context that needs no display."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import os
from collections.abc import Iterator
from typing import Any

from opkiln_runtime.errors import DeviceError

_ADVICE = (
    "Install PyOpenGL with `pip install PyOpenGL`, and an EGL driver with OpenGL ES 3.1: the GPU maker's, or "
    "Mesa's (on Debian and Ubuntu, the packages libegl1, libegl-mesa0, libgles2 and libgl1-mesa-dri)."
)
_PLATFORM_DEVICE, _PLATFORM_SURFACELESS = 0x313F, 0x31DD
_MOST_DEVICES = 16


def open_context() -> Any:
    """Makes a new context current in the calling thread, and gives the module of GL's functions."""
    egl, gl = _libraries()
    problems = []
    for display in _displays(egl):
        try:
            _make_current(egl, display)
        except Exception as error:  # PyOpenGL's errors have no one base that says "the driver refused".
            problems.append(str(getattr(error, "err", error)))
        else:
            return gl
    causes = "; ".join(dict.fromkeys(problems)) or "EGL lists no display"
    raise DeviceError(f"no OpenGL ES 3.1 context could be made ({causes}). {_ADVICE}")


def _libraries() -> tuple[Any, Any]:
    # PyOpenGL reads this at its first import, and would otherwise look for an X display.
    chosen = "PYOPENGL_PLATFORM" in os.environ
    os.environ.setdefault("PYOPENGL_PLATFORM", "egl")
    try:
        return importlib.import_module("OpenGL.EGL"), importlib.import_module("OpenGL.GLES3")
    except Exception as error:  # A missing system library shows as one of several errors, by PyOpenGL's version.
        raise DeviceError(f"OpenGL ES could not be loaded ({error}). {_ADVICE}") from None
    finally:
        if not chosen:
            del os.environ["PYOPENGL_PLATFORM"]


def _displays(egl: Any) -> Iterator[Any]:
    """Each device that EGL lists, hardware first; then Mesa's platform without surfaces; then the default."""
    pointer, integer = ctypes.c_void_p, ctypes.c_int32
    list_devices = _extension(egl, b"eglQueryDevicesEXT", ctypes.c_uint, integer, pointer, pointer)
    on_platform = _extension(egl, b"eglGetPlatformDisplayEXT", egl.EGLDisplay, ctypes.c_uint, pointer, pointer)
    if on_platform:
        devices, count = (pointer * _MOST_DEVICES)(), integer(0)
        if list_devices:
            list_devices(_MOST_DEVICES, devices, ctypes.byref(count))
        places = [*((_PLATFORM_DEVICE, each) for each in devices[: count.value]), (_PLATFORM_SURFACELESS, None)]
        yield from filter(None, (on_platform(platform, native, None) for platform, native in places))
    # With no driver at all, PyOpenGL raises.
    with contextlib.suppress(egl.EGLError):
        if display := egl.eglGetDisplay(egl.EGL_DEFAULT_DISPLAY):
            yield display


def _extension(egl: Any, name: bytes, result: Any, *arguments: Any) -> Any:
    address = ctypes.cast(egl.eglGetProcAddress(name), ctypes.c_void_p).value
    return ctypes.CFUNCTYPE(result, *arguments)(address) if address else None


def _make_current(egl: Any, display: Any) -> None:
    def attributes(*values: int) -> Any:
        return (egl.EGLint * (len(values) + 1))(*values, egl.EGL_NONE)

    if not egl.eglInitialize(display, None, None) or not egl.eglBindAPI(egl.EGL_OPENGL_ES_API):
        raise DeviceError("EGL did not start")
    config, count = egl.EGLConfig(), egl.EGLint()
    wanted = attributes(egl.EGL_RENDERABLE_TYPE, egl.EGL_OPENGL_ES3_BIT, egl.EGL_SURFACE_TYPE, 0)
    egl.eglChooseConfig(display, wanted, ctypes.pointer(config), 1, ctypes.pointer(count))
    version = attributes(egl.EGL_CONTEXT_MAJOR_VERSION, 3, egl.EGL_CONTEXT_MINOR_VERSION, 1)
    context = egl.eglCreateContext(display, config if count.value else None, egl.EGL_NO_CONTEXT, version)
    if not context or not egl.eglMakeCurrent(display, egl.EGL_NO_SURFACE, egl.EGL_NO_SURFACE, context):
        raise DeviceError("the driver has no OpenGL ES 3.1 without a surface")
