"""Oclgrind: a simulated device that logs reads and writes out of range, data races and divergent barriers."""

from __future__ import annotations

import os
import tempfile
from functools import cache
from pathlib import Path
from typing import TextIO

from opkiln_runtime import device

NAME = "oclgrind"
_EXCERPT = 4000


class Log:
    def __init__(self, file: TextIO) -> None:
        self._file = file

    def take(self) -> str:
        """The first report since the last call, if there is any."""
        text = self._file.read(_EXCERPT)
        self._file.seek(0, os.SEEK_END)
        lines = [line.strip() for line in text.strip().split("\n\t\n\n")[0].splitlines()]
        return "\n".join(line for line in lines[:14] if line and "!dbg" not in line)


@cache
def start() -> Log:
    """Oclgrind reads its settings as its context is made, so this needs a process that has not used it yet."""
    handle, path = tempfile.mkstemp(prefix="opkiln-oclgrind-")
    os.environ.update(OCLGRIND_LOG=path, OCLGRIND_DATA_RACES="1", OCLGRIND_MAX_ERRORS=str(2**31 - 1))
    try:
        device(NAME)
        return Log(os.fdopen(handle, errors="replace"))
    finally:
        Path(path).unlink()
