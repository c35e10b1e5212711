"""Huge pages for a CPU device's large buffers, which NumPy asks for too.

A kernel that strides through small pages spends much of its time translating addresses.
"""

from __future__ import annotations

import ctypes
import mmap

from opkiln_runtime.host import Array

_LEAST_BYTES = 4 << 20
_ADVICE: int | None = getattr(mmap, "MADV_HUGEPAGE", None)


def are_worth_asking(size: int) -> bool:
    return _ADVICE is not None and size >= _LEAST_BYTES


def ask_for_huge(memory: Array) -> None:
    """Call this before the bytes are first written. The system is free to refuse."""
    skipped = -memory.ctypes.data % mmap.PAGESIZE
    start, length = ctypes.c_void_p(memory.ctypes.data + skipped), ctypes.c_size_t(memory.nbytes - skipped)
    ctypes.CDLL(None).madvise(start, length, _ADVICE)
