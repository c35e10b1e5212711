"""Puts a generated package on disk without harming anything else in its folder.

A ledger in the folder lists the files that were written, and only those are ever replaced or removed.
"""

import json
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePath

from opkiln_runtime import Error
from opkiln_runtime.abi import FORMAT

LEDGER = "written.json"
_LEDGER_FORMAT = 1
_MANIFEST = "manifest.json"


class FolderError(Error):
    """A package cannot be written to this folder."""


@dataclass(frozen=True)
class Changes:
    """What it takes to bring a folder up to date. Names are relative to it."""

    folder: Path
    writes: Mapping[str, bytes]
    removals: tuple[str, ...]
    # Files that would have to be replaced, but that the ledger does not list.
    conflicts: tuple[str, ...]
    # The ledger while the changes are under way: it lists the old files and the new.
    interim_ledger: bytes

    def __bool__(self) -> bool:
        return bool(self.writes or self.removals)


def compare(folder: Path, files: Mapping[str, str]) -> Changes:
    """Works out how `folder` differs from a package of these files, and changes nothing."""
    if folder.exists() and not folder.is_dir():
        raise FolderError(f"{folder} is a file, not a folder")
    _refuse_newer(folder / _MANIFEST, FORMAT)
    _refuse_newer(folder / LEDGER, _LEDGER_FORMAT)
    listed = _read_ledger(folder)
    ours = {name for name in listed if _is_plain_file(folder, name)}
    contents = {name: text.encode() for name, text in files.items()}
    writes = {name: data for name, data in contents.items() if not _holds(folder / name, data)}
    # Someone else's file that happens to be right (their own spec, say) stays theirs.
    written = (ours & contents.keys()) | writes.keys()
    conflicts = sorted(name for name in writes if name not in ours and _is_taken(folder, name))
    if not _holds(folder / LEDGER, _ledger(written)):
        writes[LEDGER] = _ledger(written)
    removals = sorted(ours - contents.keys())
    return Changes(folder, writes, tuple(removals), tuple(conflicts), _ledger(ours | written))


def apply(changes: Changes) -> None:
    """Makes all of the changes or, if any fails, none. No reader ever sees a half-written file."""
    folder = changes.folder
    if changes.conflicts:
        names = ", ".join(changes.conflicts)
        raise FolderError(
            f"{folder} holds files that opkiln did not write and would have to replace: {names}; "
            "move them, or choose another folder"
        )
    if not changes:
        return
    # In this order, even a process that is killed leaves no file of ours off the ledger.
    steps: list[tuple[str, bytes | None]] = [(name, data) for name, data in changes.writes.items() if name != LEDGER]
    steps += [(name, None) for name in changes.removals]
    if LEDGER in changes.writes:
        steps = [(LEDGER, changes.interim_ledger), *steps, (LEDGER, changes.writes[LEDGER])]
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".opkiln-", dir=folder) as staging:
        _commit([(folder / name, data) for name, data in steps], Path(staging))
    for name in changes.removals:
        _remove_empty_parents(folder, name)


def _commit(steps: list[tuple[Path, bytes | None]], staging: Path) -> None:
    """Gives each path its data, or removes it if that is None."""
    # A full disk shows here, before anything has changed; after that there are only renames.
    for number, (path, data) in enumerate(steps):
        if data is not None:
            (staging / f"{number}.new").write_bytes(data)
        if path.exists():
            shutil.copy2(path, staging / f"{number}.old")
    begun = 0
    try:
        for number, (path, data) in enumerate(steps):
            begun = number + 1
            if data is None:
                path.unlink()
            else:
                path.parent.mkdir(parents=True, exist_ok=True)
                (staging / f"{number}.new").replace(path)
    except BaseException:
        for number, (path, _) in reversed(list(enumerate(steps[:begun]))):
            if (backup := staging / f"{number}.old").exists():
                backup.replace(path)
            else:
                path.unlink(missing_ok=True)
        raise


def _remove_empty_parents(folder: Path, name: str) -> None:
    for parent in PurePath(name).parents[:-1]:
        if (folder / parent).is_dir() and not any((folder / parent).iterdir()):
            (folder / parent).rmdir()


def _holds(path: Path, data: bytes) -> bool:
    # Git may have checked the file out with Windows line ends.
    return path.is_file() and path.read_bytes().replace(b"\r\n", b"\n") == data.replace(b"\r\n", b"\n")


def _is_plain_file(folder: Path, name: str) -> bool:
    """Whether this is a file inside the folder, reached through no link and no `..`."""
    path = folder.resolve() / name
    return path.is_file() and path.resolve() == path and path.is_relative_to(folder.resolve())


def _is_taken(folder: Path, name: str) -> bool:
    """Whether something is at this name, or a file or link is where one of its folders belongs."""
    path = folder / name
    parents = [folder / parent for parent in PurePath(name).parents[:-1]]
    return path.exists() or path.is_symlink() or any(parent.is_symlink() or parent.is_file() for parent in parents)


def _ledger(names: set[str]) -> bytes:
    return (json.dumps({"format": _LEDGER_FORMAT, "written by opkiln gen": sorted(names)}, indent=2) + "\n").encode()


def _read_ledger(folder: Path) -> list[str]:
    path = folder / LEDGER
    if not path.exists():
        return []
    match _read_json(path):
        case {"written by opkiln gen": list(names)} if all(isinstance(name, str) for name in names):
            return names
    raise FolderError(
        f"{path} is damaged, or opkiln did not write it; restore it, remove the generated files, "
        "or choose another folder"
    )


def _refuse_newer(path: Path, known: int) -> None:
    match _read_json(path):
        case {"format": int(found)} if found > known:
            raise FolderError(f"{path} has format {found}, but this opkiln knows format {known}; upgrade opkiln")


def _read_json(path: Path) -> object:
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None
