"""Spares the embedded PoCL most of its header of built-in functions.

It reads 14,000 declarations twice for each build, which takes longer than all else that it parses. Given `OPTION` it
skips that header, and the program brings those of the header's own declarations that it is likely to need. A name
comes with all its overloads or with none, so the program either compiles as it would have, or lacks a name.
"""

from __future__ import annotations

import functools
import importlib.util
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

OPTION = "-D_OPENCL_H_"
# What the build log says if a name was left out.
LACKING = "implicit declaration of function"

_EMBEDDED = re.compile(r"PoCL 3\.0\b.*\bRELOC, LLVM 14\.")
_HEADER = ".libs/share/pocl/include/opencl-c.h"
_COMMENT = re.compile(r"/\*[^*]*+(?:\*(?!/)[^*]*+)*+\*/|//[^\n]*")
_PIECE = re.compile(r"(#[^\n\\]*(?:\\\n[^\n\\]*)*)|([^#;\s][^#;]*;)")
_DECLARED = re.compile(r"\b(?!__attribute__)(\w++)\s*\(")
# Macros paste these names together from a stem, a type, a width and suffixes, so a program never spells them.
_PASTED = re.compile(r"(convert_|vloada?(?:_half)?|vstorea?(?:_half)?)[a-z]*(\d*)(_sat)?(_rt[ezpn])?")


class _Piece(NamedTuple):
    """A directive, which has no name, or neighbouring declarations of one name."""

    name: str
    lines: list[str]


def declarations(device: Any, source: str, options: Sequence[str]) -> str | None:
    """What goes before a program that is built with `OPTION`; None if the device has another driver."""
    if not (_EMBEDDED.search(device.platform.version) and _header()):
        return None
    words = {"", *re.findall(r"\w+", source)}
    widths = {"", *(option.partition("=")[2] for option in options)}

    def is_needed(name: str) -> bool:
        if name not in words and (pasted := _PASTED.fullmatch(name)):
            stem, width, *suffixes = pasted.groups("")
            return width in widths and words.issuperset([stem, *suffixes])
        return name in words

    kept = (line for piece in _header() if is_needed(piece.name) for line in piece.lines)
    return "\n".join(["#undef _OPENCL_H_", *kept, "#line 1\n"])


@functools.cache
def _header() -> list[_Piece]:
    wheel = importlib.util.find_spec("pocl_binary_distribution")
    try:
        text = (Path(wheel.origin).parent / _HEADER).read_text("utf-8") if wheel and wheel.origin else ""
    except OSError:
        return []
    pieces: list[_Piece] = []
    for directive, declaration in _PIECE.findall(_COMMENT.sub("", text)):
        name = found[1] if (found := _DECLARED.search(declaration)) else ""
        if not pieces or pieces[-1].name != name:
            pieces.append(_Piece(name, []))
        # The driver has read what the header includes.
        if not directive.startswith("#include"):
            pieces[-1].lines.append(directive or declaration)
    return pieces
