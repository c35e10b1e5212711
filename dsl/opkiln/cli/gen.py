"""`opkiln gen`: writes a package of kernels and wrappers."""

import argparse
import sys
import traceback
from importlib import resources
from pathlib import Path
from time import sleep
from typing import NoReturn

from opkiln import writing
from opkiln.cli.failures import CommandError, UsageError, describe
from opkiln.cli.parts import parts_of
from opkiln.cli.sources import SPECS_HELP, own_specs, spec_paths
from opkiln.frontend.syntax.reading import specs_in
from opkiln.ir.types import BY_NAME
from opkiln.targets.package import Generator
from opkiln_runtime import Error

_POLL_SECONDS = 0.2


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("specs", nargs="+", metavar="SPEC", help=SPECS_HELP)
    parser.add_argument("-o", "--output", required=True, type=Path, metavar="DIR", help="the package's folder")
    parser.add_argument("--target", choices=("opencl", "gles"), default="opencl", help="the kernels' language")
    parser.add_argument(
        "--host", choices=("python", "c"), action="append", default=[], help="also write launch code in this language"
    )
    parser.add_argument(
        "--type", choices=BY_NAME, action="append", default=[], metavar="TYPE", help="hold only this type; repeatable"
    )
    parser.add_argument(
        "--form", choices=("cpu", "gpu"), action="append", default=[], help="hold only the kernels for such a device"
    )
    parser.add_argument("--templates", type=Path, metavar="DIR", help="templates that override the built-in ones")
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if DIR is out of date")
    parser.add_argument("--watch", action="store_true", help="write again whenever a spec or template is saved")


def run(arguments: argparse.Namespace) -> int:
    if arguments.check and arguments.watch:
        raise UsageError("--check and --watch do not go together")
    if arguments.templates:
        _require_overrides(arguments.templates)
    if arguments.check:
        return _report_drift(_changes(arguments))
    if arguments.watch:
        _watch(arguments)
    _write(arguments)
    return 0


def _require_overrides(folder: Path) -> None:
    """A misplaced template, or one for another release, would otherwise be ignored in silence."""
    if not folder.is_dir():
        raise CommandError(f"{folder}: no such folder of templates")
    built_in = Path(str(resources.files("opkiln.templates")))
    names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    if not (overrides := [name for name in names if (built_in / name).is_file()]):
        raise CommandError(f"{folder}: no file has the relative path of a built-in template; those are in {built_in}")
    texts = [(folder / name).read_text(errors="replace") for name in names if name.endswith(".j2")]
    for name in names:
        if name.endswith(".j2") and name not in overrides and not any(Path(name).name in text for text in texts):
            raise CommandError(f"{folder / name}: replaces no built-in template, and none includes it; see {built_in}")


def _place_in(templates: Path, error: Exception) -> str | None:
    """The line of the user's templates that an error arose in. Jinja puts such lines in the traceback."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if Path(frame.filename).absolute().is_relative_to(templates.absolute()) and not frame.filename.endswith(".py"):
            return f"{frame.filename}:{frame.lineno}"
    return None


def _changes(arguments: argparse.Namespace) -> writing.Changes:
    hosts, types, forms = (
        tuple(sorted(each)) for each in ({*arguments.host} - {"python"}, {*arguments.type}, {*arguments.form})
    )
    generator = Generator(arguments.target, hosts, arguments.templates, types, forms)
    paths = spec_paths(arguments.specs)
    try:
        parts = parts_of(generator, paths)
        files = generator.assemble(parts)
    except Exception as error:
        if arguments.templates and (place := _place_in(arguments.templates, error)):
            raise CommandError(f"{place}: {error}") from error
        raise
    if not any(part.ops for part in parts):
        raise CommandError(f"there is no op in {', '.join(arguments.specs)}, so there is nothing to generate")
    # A spec may import any of its neighbours.
    folders = {folder for path in paths for folder in (path.parent.resolve(), path.resolve().parent)}
    if (arguments.output / "specs").resolve() in folders:
        files = {"_" * name.startswith("specs/") + name: text for name, text in files.items()}
    sources = {path for folder in folders for path in own_specs(folder)}
    return writing.compare(arguments.output, files, sources)


def _write(arguments: argparse.Namespace) -> None:
    changes = _changes(arguments)
    if kept := writing.apply(changes):
        print(
            f"{changes.folder}: {writing.LEDGER} could not tell whether files were edited; the old ones are in {kept}"
        )
    summary = f"{len(changes.writes)} written, {len(changes.removals)} removed" if changes else "up to date"
    print(f"{changes.folder}: {summary}", flush=True)


def _report_drift(changes: writing.Changes) -> int:
    if not changes:
        print(f"{changes.folder}: up to date")
        return 0
    for name in changes.writes:
        path = changes.folder / name
        state = "was edited" if name in changes.edited else "differs" if path.exists() else "is missing"
        print(f"{path}: {state}", file=sys.stderr)
    for name in changes.removals:
        print(f"{changes.folder / name}: is no longer generated", file=sys.stderr)
    raise CommandError(f"{changes.folder} is out of date; run the same command without --check")


def _watch(arguments: argparse.Namespace) -> NoReturn:
    # A folder stays watched while it is empty, as it is for a moment when an editor saves by renaming.
    folders = {path.parent for path in spec_paths(arguments.specs)}
    print("watching; Ctrl-C stops", flush=True)
    seen = None
    while True:
        if (state := _snapshot(folders, arguments.templates)) != seen:
            seen = state
            try:
                _write(arguments)
            except (Error, OSError) as error:
                print(describe(error), file=sys.stderr, flush=True)
        sleep(_POLL_SECONDS)


def _snapshot(folders: set[Path], templates: Path | None) -> dict[Path, tuple[int, int]]:
    """The time and size of every input. Specs import their neighbours, so those count too."""
    paths = [path for folder in folders for path in specs_in(folder)]
    if templates:
        paths += templates.rglob("*")
    state = {}
    for path in paths:
        try:
            status = path.stat()
        except OSError:
            continue
        state[path] = (status.st_mtime_ns, status.st_size)
    return state
