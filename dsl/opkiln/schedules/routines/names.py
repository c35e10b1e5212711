"""Identifiers for generated code: the spec's own names wherever the language allows them."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from functools import lru_cache

# Spellings that a C-like language keeps for itself, or that a driver may have made a macro: long names in
# capitals, vector types, and whatever starts like an implementation's names or ends like a prelude's.
_SUSPECT = re.compile(
    r"(?![A-Z]{1,2}_(plus|minus|times|over|below|up_to|is|element)(_|$))[A-Z][A-Z0-9]*_\w*"
    r"|[A-Z]{3,}\d*|(_|cl_|gl_|is_|as_|convert_|image\d|vload|vstore|get_|atomic_)\w*|\w*_[vt]?"
    r"|\w*_(q?[iu]|b?f|b)(8|16|32|64)|\w*_truth"
    r"|(u?(char|short|int|long)|half|float|double|bool|quad|[biud]?vec|d?mat)(\d+(x\d+)?)?"
)


@lru_cache(maxsize=4096)
def spelled(name: str) -> str:
    """`name` in ASCII, with no two underscores in a row."""
    plain = "".join(c if c.isascii() and (c.isalnum() or c == "_") else f"u{ord(c):x}" for c in name.strip())
    return re.sub("_{2,}", "_", plain)


class Names:
    """Hands out distinct identifiers."""

    def __init__(self, reserved: Iterable[str]) -> None:
        self._taken = set(reserved)
        self._reserved = frozenset(self._taken)

    def fresh(self, name: str) -> str:
        name = identifier(name, self._reserved)
        unique, number = name, 1
        while unique in self._taken:
            number += 1
            unique = f"{name}{number}" if name[-1].isalpha() and len(name) == 1 else f"{name.rstrip('_')}_{number}"
        return self.claim(unique)

    def claim(self, name: str) -> str:
        self._taken.add(name)
        return name


def identifier(name: str, reserved: Collection[str]) -> str:
    """`name`, or something like it if a language or a prelude may have taken that."""
    name = spelled(name)
    if name in reserved or _SUSPECT.fullmatch(name):
        name = f"my_{name.strip('_')}"
        return name + "0" * bool(_SUSPECT.fullmatch(name))
    return name
