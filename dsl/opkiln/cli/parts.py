"""Compiles many specs for `opkiln gen`: side by side, and only those that have changed since the last time."""

import functools
import gc
import hashlib
import json
import multiprocessing
import os
import sys
import threading
from concurrent.futures import ProcessPoolExecutor
from importlib import metadata, resources
from pathlib import Path

from opkiln.cli.sources import check_all
from opkiln.diagnostics import SpecError
from opkiln.frontend.semantics import check_text
from opkiln.frontend.semantics.imports import possible_sources
from opkiln.targets.files import Piece
from opkiln.targets.package import Generator, Part
from opkiln_runtime.system import forking, storage

# A worker may take a second to start, in which one could compile this much.
_BYTES_WORTH_SHARING = 16_000
# The compiler makes millions of objects and few cycles, so Python's default wastes an eighth of its time.
_OBJECTS_BETWEEN_COLLECTIONS = 1_000_000


def parts_of(generator: Generator, paths: list[Path]) -> list[Part]:
    if generator.hosts or generator.templates:
        # These need this process's objects, or its tracebacks.
        return [generator.part(module) for module in check_all(paths)]
    compiler = _compiler_as_loaded()
    keys = {path: _key(compiler, path) for path in paths}
    parts = {path: part for path in paths if (part := _stored(generator, path, keys[path]))}
    made = _compiled(generator, [path for path in paths if path not in parts])
    # What was edited in the meantime is not what its key stands for.
    if made and _compiler() == compiler:
        for path, part in made.items():
            if _key(compiler, path) == keys[path]:
                storage.store(
                    _entry(generator, path),
                    json.dumps([keys[path], part.spec, part.files, part.ops, sorted(part.pieces)]).encode(),
                )
    parts |= made
    return [parts[path] for path in paths]


def _compiled(generator: Generator, paths: list[Path]) -> dict[Path, Part]:
    sizes = {path: path.stat().st_size for path in paths}
    cores = min(os.cpu_count() or 1, len(paths))
    if cores < 2 or sum(sizes.values()) < _BYTES_WORTH_SHARING:
        return dict(zip(paths, map(generator.part, check_all(paths)), strict=True))
    # A copy of this process has its imports and tables already, but would have no other thread, such as a driver's.
    forks = sys.platform == "linux" and threading.active_count() == 1 and not forking.driver_started
    if forks:
        generator.part(check_text("op same(x: f32[N]) -> (y: f32[N]) { y = x }"))
    context = multiprocessing.get_context("fork" if forks else "spawn")
    with ProcessPoolExecutor(cores, context, _collect_seldom) as pool:
        jobs = {path: pool.submit(_part, generator, path) for path in sorted(paths, key=lambda path: -sizes[path])}
    errors = [error for path in paths if isinstance(error := jobs[path].exception(), SpecError)]
    if errors:
        raise SpecError([each for error in errors for each in error.diagnostics])
    return {path: jobs[path].result() for path in paths}


def _collect_seldom() -> None:
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)


def _part(generator: Generator, path: Path) -> Part:
    return generator.part(*check_all([path]))


def _entry(generator: Generator, path: Path) -> str:
    """Each spec has one entry for each kind of package, so the cache does not grow with its edits."""
    return f"specs/{storage.digest(generator.target, *generator.types, *generator.forms, ascii(path.absolute()))}"


def _stored(generator: Generator, path: Path, key: str) -> Part | None:
    match json.loads(storage.load(_entry(generator, path)) or "null"):
        case [found, spec, files, ops, pieces] if found == key:
            return Part(spec, files, ops, {Piece(tuple(rank), *rest) for rank, *rest in pieces}, [])
    return None


def _key(compiler: str, path: Path) -> str:
    return storage.digest(compiler, ascii(sorted(possible_sources(path).items())))


def _compiler() -> str:
    """Stands for all else that decides what a spec compiles to. A version number would miss a checkout's edits."""
    found = hashlib.sha256(repr([sys.version, *map(metadata.version, ("jinja2", "lark", "numpy"))]).encode())
    for package, pattern in (
        ("opkiln", "*.py"),
        ("opkiln", "*.lark"),
        ("opkiln.templates", "*.j2"),
        ("opkiln_runtime", "*.py"),
    ):
        for file in sorted(Path(str(resources.files(package))).rglob(pattern)):
            found.update(os.fsencode(file) + b"\0" + file.read_bytes() if file.is_file() else b"")
    return found.hexdigest()


_compiler_as_loaded = functools.cache(_compiler)
