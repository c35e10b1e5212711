"""What a driver says of itself."""

from __future__ import annotations

import ctypes
import os
from dataclasses import dataclass
from typing import Any

from opkiln_runtime.abi import Target
from opkiln_runtime.backends.interface import Traits
from opkiln_runtime.system import storage

_SOFTWARE = ("llvmpipe", "softpipe", "swiftshader")
# llvmpipe guards against endless loops: once a work-item has run this many rounds, each loop ends without a word.
_LLVMPIPE_ROUNDS = 65535
# GL does not say how many a GPU has. This is about right for a phone's.
_GPU_UNITS = 8
# Shaders count bytes in an `int`.
_MOST_BYTES = (1 << 31) - 4


@dataclass(frozen=True)
class Limits:
    traits: Traits
    groups_per_dispatch: int
    storage_blocks: int


def query(gl: Any) -> Limits:
    def number(name: int) -> int:
        value = ctypes.c_int64()
        gl.glGetInteger64v(name, ctypes.byref(value))
        return value.value

    def along_x(name: int) -> int:
        value = ctypes.c_int32()
        gl.glGetIntegeri_v(name, 0, ctypes.byref(value))
        return value.value

    vendor, renderer, version = (
        gl.glGetString(each).decode() for each in (gl.GL_VENDOR, gl.GL_RENDERER, gl.GL_VERSION)
    )
    in_software = any(word in renderer.lower() for word in _SOFTWARE)
    items = min(number(gl.GL_MAX_COMPUTE_WORK_GROUP_INVOCATIONS), along_x(gl.GL_MAX_COMPUTE_WORK_GROUP_SIZE))
    shared_bytes = number(gl.GL_MAX_COMPUTE_SHARED_MEMORY_SIZE)
    target = Target(
        gpu=True,
        compute_units=os.cpu_count() or 1 if in_software else _GPU_UNITS,
        # A team's scratch has 8 bytes for each work-item.
        largest_group=min(items, shared_bytes // 8),
        local_bytes=shared_bytes,
        lanes=1,
        language="gles",
        loop_rounds=_LLVMPIPE_ROUNDS if "llvmpipe" in renderer else 0,
    )
    traits = Traits(
        name=f"{renderer}, {version}",
        kind="cpu" if in_software else "gpu",
        fingerprint=storage.digest("gles", vendor, renderer, version),
        target=target,
        suffix=".glsl",
        largest_allocation=min(number(gl.GL_MAX_SHADER_STORAGE_BLOCK_SIZE), _MOST_BYTES) // 4 * 4,
        # GL does not say this either, but most of its devices share the host's memory.
        memory_bytes=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        missing_types=frozenset({"f64"}),
    )
    blocks = min(number(gl.GL_MAX_COMPUTE_SHADER_STORAGE_BLOCKS), number(gl.GL_MAX_SHADER_STORAGE_BUFFER_BINDINGS))
    return Limits(traits, along_x(gl.GL_MAX_COMPUTE_WORK_GROUP_COUNT), blocks)
