"""Files in the user's cache folder. A missing, damaged or read-only cache costs time and nothing else."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

_HEADER = b"opkiln cache 1\n"


def folder() -> Path:
    if chosen := os.environ.get("OPKILN_CACHE_DIR"):
        return Path(chosen)
    return user_cache() / "opkiln"


def user_cache() -> Path:
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    except RuntimeError:
        # A user without a home, as in some containers, gets no cache: nothing can be made under a device.
        return Path(os.devnull)


def can_write(folder: Path) -> bool:
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.access(path, os.F_OK))
    return nearest.is_dir() and os.access(nearest, os.W_OK)


def digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:32]


def replace(path: Path, content: bytes) -> None:
    """Writes a file so that readers see all of it or none."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, suffix=".part")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
        Path(temporary).replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            Path(temporary).unlink()
        raise


def _seal(name: str, content: bytes) -> bytes:
    # The name is sealed in too, so an entry that was moved over another is not taken for it.
    return _HEADER + hashlib.sha256(name.encode() + content).digest()


def store(name: str, content: bytes) -> None:
    with contextlib.suppress(OSError):
        replace(folder() / name, _seal(name, content) + content)


def load(name: str) -> bytes | None:
    """What `store` stored, if it is whole. Drivers crash on damaged binaries, so they never get one."""
    try:
        data = (folder() / name).read_bytes()
    except OSError:
        return None
    start = len(_HEADER) + hashlib.sha256().digest_size
    return data[start:] if data[:start] == _seal(name, data[start:]) else None
