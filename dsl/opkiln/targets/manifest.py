"""Prints a package's manifest in lines that fit the screen. A long text is a list of pieces, which join to give it."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from typing import Any

from opkiln.targets.brackets import cut, wrap_json
from opkiln_runtime.abi import FORMAT

_LONGEST_TEXT = 112
# Below this depth, as that of an op's kernels and options, each item has lines of its own.
_SPREAD_DEPTH = 4


def manifest(target: str, ops: Mapping[str, Mapping[str, Any]]) -> str:
    """Many kernels have the same guard. It stands once in `guards`, under a key that they have in its place."""
    guards: dict[str, str] = {}

    def keyed(kernel: Mapping[str, Any]) -> Mapping[str, Any]:
        if not kernel["guard"].startswith("unless"):
            return kernel
        key = f"{zlib.crc32(kernel['guard'].encode()):08x}"
        guards[key] = kernel["guard"]
        return {**kernel, "guard": key}

    described = {name: {**op, "kernels": list(map(keyed, op["kernels"]))} for name, op in ops.items()}
    return wrap_json(_text({"format": FORMAT, "target": target, "ops": described, "guards": guards}, 0)) + "\n"


def _text(value: object, depth: int) -> str:
    if isinstance(value, dict):
        items, brackets = [f"{json.dumps(key)}: {_text(item, depth + 1)}" for key, item in value.items()], "{}"
    elif isinstance(value, list | tuple):
        items, brackets = [_text(item, depth + 1) for item in value], "[]"
    elif len(plain := json.dumps(value)) > _LONGEST_TEXT:
        items, brackets = [f'"{piece}"' for piece in cut(plain[1:-1], _LONGEST_TEXT)], "[]"
    else:
        return plain
    if depth >= _SPREAD_DEPTH or not items:
        return f"{brackets[0]}{', '.join(items)}{brackets[1]}"
    inside = ",\n".join("  " * (depth + 1) + item for item in items)
    return f"{brackets[0]}\n{inside}\n{'  ' * depth}{brackets[1]}"
