"""Keeps a reproducer within a screen. What does not fit goes into files, in a folder with the script."""

from __future__ import annotations

import hashlib
import io
import math
from collections.abc import Sequence

import numpy as np
from hypothesis import configuration

from opkiln.reference.formats import bits_of
from opkiln.testing.checking.literals import numbers, type_text
from opkiln.testing.drawing.values import Array, period
from opkiln_runtime.system import storage

ROWS, WIDTH = 24, 120
_SPELLED_OUT = 24
# Stands for the folder until its name is known. `repr` escapes it in any text of the user's.
_FOLDER = "\0"


def fits(lines: Sequence[str]) -> bool:
    return sum(math.ceil(len(line) / WIDTH) for line in lines) <= ROWS


class Attachments:
    def __init__(self, name: str) -> None:
        self._name = name
        self._arrays: dict[str, Array] = {}
        self._files: dict[str, bytes] = {}

    def assignment(self, target: str, array: Array) -> list[str]:
        """The lines that give a variable these values: spelled out if that is short, and else from the file."""
        short = (lines for lines in _spellings(target, array) if all(len(line) <= WIDTH for line in lines))
        return next(short, None) or [f"{target} = {self.saved(target, array)}"]

    def saved(self, label: str, array: Array) -> str:
        """An expression for an array, which goes into the data file."""
        label = f"{label}_{len(self._arrays)}"
        # NumPy's files know no `bf16`.
        is_foreign = array.dtype.name == "bfloat16"
        self._arrays[label] = bits_of(array) if is_foreign else array
        return f"saved[{label!r}]" + f".view({type_text(array.dtype)})" * is_foreign

    def file(self, name: str, text: str) -> str:
        """An expression for the path of a file with this text."""
        self._files[name] = text.encode()
        return f"{_FOLDER}{name}{_FOLDER}"

    def script(self, lines: Sequence[str]) -> str:
        """The script, whose first line has its imports. If it needs files, this writes them and it."""
        lines, files = list(lines), dict(self._files)
        if self._arrays:
            lines.insert(1, f"saved = np.load({self.file('data.npz', '')})")
            np.savez_compressed(content := io.BytesIO(), allow_pickle=False, **self._arrays)
            files["data.npz"] = content.getvalue()
        text = "\n".join(lines)
        if not files:
            return text
        digest = hashlib.sha256(b"".join([text.encode(), *files.values()])).hexdigest()[:8]
        place = configuration.storage_directory("opkiln", f"{self._name}-{digest}")
        for name in files:
            text = text.replace(f"{_FOLDER}{name}{_FOLDER}", repr(str(place.path / name)))
        try:
            place.create_if_missing()
            for name, each in (files | {"repro.py": f"{text}\n".encode()}).items():
                storage.replace(place.path / name, each)
        except OSError as error:
            return f"# Its files could not be written: {error}\n{text}"
        return f"# Saved as {str(place.path / 'repro.py')!r}, with its files: {', '.join(files)}\n{text}"


def _spellings(target: str, array: Array) -> list[list[str]]:
    """The ways to write an array down that have few numbers."""
    held, flat = type_text(array.dtype), array.ravel()
    if not array.size:
        return [[f"{target} = np.zeros({array.shape}, {held})"]]
    found, counts = np.unique(bits_of(flat), return_counts=True)
    others, ways = np.flatnonzero(bits_of(flat) != found[counts.argmax()]), []
    if array.size <= _SPELLED_OUT:
        ways.append([f"{target} = np.array({numbers(array)}, {held})"])
    if len(others) <= _SPELLED_OUT:
        usual = np.asarray(found[counts.argmax()].reshape(()).view(array.dtype))
        ways.append([f"{target} = np.full({array.shape}, {numbers(usual)}, {held})"])
        ways[-1] += [f"{target}.flat[{others.tolist()}] = {numbers(flat[others])}"] * bool(others.size)
    if (length := period(array)) <= _SPELLED_OUT:
        ways.append([f"{target} = np.resize(np.array({numbers(flat[:length])}, {held}), {array.shape})"])
    return ways
