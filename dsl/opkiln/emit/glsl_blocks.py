"""GLSL has no pointers: a shader names each buffer as a storage block."""

from __future__ import annotations

from dataclasses import dataclass

from opkiln.kernel.geometry import Geometry


@dataclass(frozen=True)
class StorageBlock:
    name: str
    written: bool
    # Whether only a split kernel has it.
    if_split: bool = False


def block_names(geometry: Geometry) -> dict[str, str]:
    """The block of each buffer. Drivers allow few, so all temps go through the workspace's."""
    return {name: "workspace" if tensor.role == "temp" else name for tensor, name in geometry.buffers.items()}


def storage_blocks(geometry: Geometry, splits: bool, checks_reads: bool) -> list[StorageBlock]:
    """In the order of their bindings."""
    names = block_names(geometry)
    written = {names[geometry.buffers[tensor]] for tensor in geometry.written} | ({"workspace"} if splits else set())
    blocks = [StorageBlock(name, name in written) for name in dict.fromkeys(names.values())]
    if splits and "workspace" not in names.values():
        blocks.append(StorageBlock("workspace", written=True, if_split=True))
    return [*blocks, StorageBlock("status", written=True)] if checks_reads else blocks
