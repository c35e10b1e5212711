"""DLPack: its kinds of memory, and the export of an array."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

HOST, CUDA, PINNED_HOST, OPENCL = 1, 2, 3, 4

_BFLOAT = 4
_POINTER = ctypes.sizeof(ctypes.c_void_p)
# In a tensor, the type's code follows the data, the device and the rank. By the capsule's name, what precedes that.
_CODE_OFFSET = _POINTER + 12
_HEADERS = {b"dltensor": 0, b"dltensor_versioned": 16 + 2 * _POINTER}

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_address_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def capsule(array: np.ndarray[Any, Any], place: tuple[int, int] = (HOST, 0), **options: Any) -> Any:
    """As `array.__dlpack__`, which knows neither bf16 nor any `place` but the host. Those are filled in afterwards."""
    is_bfloat = array.dtype.name == "bfloat16"
    if place[0] != HOST:
        # The elements are ready, so no stream need wait for them.
        options |= {"stream": None, "dl_device": None}
    made = (array.view(np.uint16) if is_bfloat else array).__dlpack__(**options)
    name = _name_of(made)
    tensor = _address_of(made, name) + _HEADERS[name]
    (ctypes.c_int32 * 2).from_address(tensor + _POINTER)[:] = list(place)
    if is_bfloat:
        ctypes.c_uint8.from_address(tensor + _CODE_OFFSET).value = _BFLOAT
    return made
