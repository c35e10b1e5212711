"""The tuning file: per device, the knob values that measured best."""

from __future__ import annotations

import functools
import json
import math
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from opkiln_runtime.abi import Layout
from opkiln_runtime.backends.interface import Traits
from opkiln_runtime.errors import Error
from opkiln_runtime.system import storage

FORMAT = 1


def path(traits: Traits) -> Path:
    return storage.folder() / "tuning" / f"{traits.fingerprint}.json"


def case(types: Mapping[str, str], tensors: Iterable[Any]) -> str:
    """The class of calls that share settings: their types, and the largest tensor's size and row length."""
    shapes = [each.shape for each in tensors if isinstance(each, Layout)]
    largest = max(shapes, key=math.prod, default=())
    size, row = (4 ** ((max(count, 1).bit_length() - 1) // 2) for count in (math.prod(largest), *(largest[-1:] or [1])))
    return " ".join([*(f"{variable}={name}" for variable, name in types.items()), f"size~{size}", f"row~{row}"])


def _read(file: Path) -> dict[str, Any]:
    """The file's entries by op. A damaged file has none."""
    try:
        content = json.loads(file.read_bytes())
        if content["format"] <= FORMAT:
            return dict(content["ops"])
    except (OSError, ValueError, LookupError, TypeError):
        return {}
    raise Error(f"{file} has tuning format {content['format']}, but this opkiln knows {FORMAT}: upgrade opkiln")


@functools.lru_cache(maxsize=16)
def _entries(file: Path) -> dict[str, Any]:
    try:
        return _read(file)
    except Error as error:
        warnings.warn(f"{error}. It is ignored.", stacklevel=1)
        return {}


def knobs(traits: Traits, op: str, source: str, call: str) -> dict[tuple[str, str], int]:
    """The saved settings by (kernel, knob). They lapse when the op's kernels change."""
    ops = _entries(path(traits))
    try:
        kernels = ops[_entry_name(op, source)][call] if ops else {}
        return {(kernel, name): int(value) for kernel, values in kernels.items() for name, value in values.items()}
    except (LookupError, TypeError, ValueError, AttributeError):
        return {}


def _entry_name(op: str, source: str) -> str:
    return f"{op} {storage.digest(source)[:12]}"


def save(traits: Traits, op: str, source: str, call: str, winners: Mapping[tuple[str, str], int]) -> Path:
    file = path(traits)
    ops = _read(file)
    kernels: dict[str, dict[str, int]] = {}
    for (kernel, name), value in winners.items():
        kernels.setdefault(kernel, {})[name] = int(value)
    entry = _entry_name(op, source)
    ops[entry] = {**(ops[entry] if isinstance(ops.get(entry), dict) else {}), call: kernels}
    content = {"format": FORMAT, "device": traits.name, "ops": ops}
    try:
        storage.replace(file, json.dumps(content, indent=1, sort_keys=True).encode() + b"\n")
    except OSError as error:
        raise Error(f"the tuning file {file} cannot be written: {error.strerror}") from None
    _entries.cache_clear()
    return file
