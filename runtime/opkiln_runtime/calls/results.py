"""What a call returns: its one output, a named tuple of several, or None."""

from __future__ import annotations

import collections
import functools
import keyword
from collections.abc import Sequence
from typing import Any


@functools.cache
def _tuple_type(names: tuple[str, ...]) -> Any:
    fields = [name + "_" if keyword.iskeyword(name) else name for name in names]
    base = collections.namedtuple("Outputs", fields, rename=True)  # type: ignore[misc]
    # Pickle finds classes by name, and this one is in no module.
    return type("Outputs", (base,), {"__slots__": (), "__reduce__": lambda self: (pack, (names, tuple(self)))})


def pack(names: Sequence[str], values: Sequence[Any]) -> Any:
    if not names:
        return None
    return values[0] if len(names) == 1 else _tuple_type(tuple(names))(*values)
