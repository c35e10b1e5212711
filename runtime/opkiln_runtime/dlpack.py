"""DLPack: its kinds of memory, and the export of an array."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

HOST, PINNED_HOST, OPENCL = 1, 3, 4

_BFLOAT = 4
_POINTER = ctypes.sizeof(ctypes.c_void_p)
# In a tensor, the type's code follows the data, the device and the rank. By the capsule's name, what precedes that.
_CODE_OFFSET = _POINTER + 12
_HEADERS = {b"dltensor": 0, b"dltensor_versioned": 16 + 2 * _POINTER}

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_address_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def capsule(array: np.ndarray[Any, Any], **options: Any) -> Any:
    """As `array.__dlpack__`, which refuses bf16. That goes as u16, and is then given its own code."""
    if array.dtype.name != "bfloat16":
        return array.__dlpack__(**options)
    made = array.view(np.uint16).__dlpack__(**options)
    name = _name_of(made)
    ctypes.c_uint8.from_address(_address_of(made, name) + _HEADERS[name] + _CODE_OFFSET).value = _BFLOAT
    return made
