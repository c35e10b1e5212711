"""Puts a generated package on disk without harming anything else in its folder.

A ledger in the folder lists the files that were written, with their digests. Only those are ever replaced or
removed, and only if nobody has edited them.
"""

import contextlib
import json
import shutil
import tempfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePath

from opkiln.targets.wrapping import wrap_python
from opkiln_runtime import Error
from opkiln_runtime.abi import FORMAT
from opkiln_runtime.package import digest

LEDGER = "written.json"
_LEDGER_FORMAT = 2
_MANIFEST = "manifest.json"
# Of a digest: enough to tell an edit.
_DIGITS = 16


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
    # Files that would be replaced or removed: those that were edited, and those of which the ledger has no digest.
    edited: tuple[str, ...]
    unproven: tuple[str, ...]
    # The ledger while the changes are under way: it lists the old files and the new.
    interim_ledger: bytes

    def __bool__(self) -> bool:
        return bool(self.writes or self.removals)


def compare(folder: Path, files: Mapping[str, str], sources: Collection[Path] = ()) -> Changes:
    """Works out how `folder` differs from a package of these files, and changes nothing.

    `sources` are the user's, even if they were generated once. Their paths are resolved.
    """
    if folder.exists() and not folder.is_dir():
        raise FolderError(f"{folder} is a file, not a folder")
    _refuse_newer(folder / _MANIFEST, FORMAT)
    _refuse_newer(folder / LEDGER, _LEDGER_FORMAT)
    listed = _read_ledger(folder)
    ours = {name for name in listed if _is_plain_file(folder, name) and folder.resolve() / name not in sources}
    contents = {name: text.encode() for name, text in files.items()}
    writes = {name: data for name, data in contents.items() if not _holds(folder / name, data)}
    # Someone else's file that happens to be right (their own spec, say) stays theirs.
    written = (ours & contents.keys()) | writes.keys()
    conflicts = sorted(name for name in writes if name not in ours and _is_taken(folder, name))
    removals = sorted(ours - contents.keys())
    lost = {name: digest((folder / name).read_bytes()) for name in sorted(ours & {*writes, *removals})}
    edited = [name for name, found in lost.items() if listed[name] and not found.startswith(tuple(listed[name]))]
    unproven = [name for name in lost if not listed[name]]
    final = {name: [digest(contents[name])] for name in written}
    interim = final | {name: [found, *final.get(name, ())] for name, found in lost.items()}
    if not _holds(folder / LEDGER, _ledger(final)):
        writes[LEDGER] = _ledger(final)
    return Changes(folder, writes, tuple(removals), tuple(conflicts), tuple(edited), tuple(unproven), _ledger(interim))


def apply(changes: Changes) -> Path | None:
    """Makes all of the changes or, if any fails, none. No reader ever sees a half-written file.

    Gives the folder in which it kept the unproven files, if there were any.
    """
    folder = changes.folder
    if changes.conflicts:
        names = ", ".join(changes.conflicts)
        raise FolderError(
            f"{folder} holds files that opkiln did not write and would have to replace: {names}; "
            "move them, or choose another folder"
        )
    if changes.edited:
        raise FolderError(
            f"{folder} holds files that were edited after opkiln wrote them: {', '.join(changes.edited)}; "
            "move the changes into the specs or templates, then delete these files and run this again"
        )
    if not changes:
        return None
    # In this order, even a process that is killed leaves no file of ours off the ledger.
    steps: list[tuple[str, bytes | None]] = [(name, data) for name, data in changes.writes.items() if name != LEDGER]
    steps += [(name, None) for name in changes.removals]
    if LEDGER in changes.writes:
        steps = [(LEDGER, changes.interim_ledger), *steps, (LEDGER, changes.writes[LEDGER])]
    folder.mkdir(parents=True, exist_ok=True)
    kept = _keep(folder, changes.unproven) if changes.unproven else None
    _forget_bytecode(folder, [name for name, _ in steps])
    with tempfile.TemporaryDirectory(prefix=".opkiln-", dir=folder) as staging:
        _commit([(folder / name, data) for name, data in steps], Path(staging))
    for name in changes.removals:
        _remove_empty_parents(folder, name)
    return kept


def _keep(folder: Path, names: Collection[str]) -> Path:
    """Copies files to a new folder, which git ignores."""
    kept = Path(tempfile.mkdtemp(prefix=".replaced-", dir=folder))
    (kept / ".gitignore").write_text("*\n")
    for name in names:
        (kept / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(folder / name, kept / name)
    return kept


def _forget_bytecode(folder: Path, names: Collection[str]) -> None:
    """Python would take it for that of a new module of the same size, written in the same second."""
    for cached in folder.glob("__pycache__/*.pyc"):
        if f"{cached.name.partition('.')[0]}.py" in names:
            with contextlib.suppress(OSError):
                cached.unlink()


def _commit(steps: list[tuple[Path, bytes | None]], staging: Path) -> None:
    """Gives each path its data, or removes it if that is None."""
    # A full disk shows here, before anything has changed; after that there are only renames.
    for number, (path, data) in enumerate(steps):
        if data is not None:
            (staging / f"{number}.new").write_bytes(data)
        if path.exists():
            shutil.copy2(path, staging / f"{number}.old")
            if data is not None:
                shutil.copymode(path, staging / f"{number}.new")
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
    return path.is_file() and digest(path.read_bytes()) == digest(data)


def _is_plain_file(folder: Path, name: str) -> bool:
    """Whether this is a file inside the folder, reached through no link and no `..`."""
    path = folder.resolve() / name
    return path.is_file() and path.resolve() == path and path.is_relative_to(folder.resolve())


def _is_taken(folder: Path, name: str) -> bool:
    """Whether something is at this name, or a file or link is where one of its folders belongs."""
    path = folder / name
    parents = [folder / parent for parent in PurePath(name).parents[:-1]]
    return path.exists() or path.is_symlink() or any(parent.is_symlink() or parent.is_file() for parent in parents)


def _ledger(files: Mapping[str, list[str]]) -> bytes:
    digests = {name: " ".join(each[:_DIGITS] for each in files[name]) for name in sorted(files)}
    content = {"format": _LEDGER_FORMAT, "written by opkiln gen": digests}
    return (wrap_python(json.dumps(content, indent=2)) + "\n").encode()


def _read_ledger(folder: Path) -> dict[str, list[str]]:
    """The digests that each listed file may have: two if a write was killed, and none if the ledger holds none."""
    path = folder / LEDGER
    if not path.exists():
        return {}
    match _read_json(path):
        case {"written by opkiln gen": dict(files)}:
            return {name: str(each).split() for name, each in files.items()}
        # Format 1.
        case {"written by opkiln gen": list(names), **rest} if all(isinstance(name, str) for name in names):
            if isinstance(digests := rest.get("sha256", {}), dict):
                return {name: str(digests.get(name, "")).split() for name in names}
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
