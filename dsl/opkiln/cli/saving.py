"""Replaces one of the user's files."""

import contextlib
import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Writes beside the file and renames, so that a full disk or Ctrl-C leaves it as it was. Its permissions stay."""
    if path.exists() and not path.is_file():
        # A rename would replace a device or a pipe, such as /dev/null.
        with path.open("wb") as file:
            yield file
        return
    path = path.resolve()
    # The rename would succeed on a read-only file.
    if path.exists() and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    with tempfile.TemporaryDirectory(prefix=".opkiln-", dir=path.parent) as staging:
        draft = Path(staging) / path.name
        with draft.open("wb") as file:
            yield file
        if path.exists():
            # Anyone may keep a group of theirs, and only root another's ownership. Windows has neither.
            for owner in ((-1, path.stat().st_gid), (path.stat().st_uid, -1)) if hasattr(os, "chown") else ():
                with contextlib.suppress(OSError):
                    os.chown(draft, *owner)
            shutil.copymode(path, draft)
        draft.replace(path)
