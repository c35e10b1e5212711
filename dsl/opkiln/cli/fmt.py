"""`opkiln fmt`: formats specs in place."""

import argparse
import difflib
import sys
from pathlib import Path

from opkiln.cli.failures import CommandError, UsageError, describe
from opkiln.cli.saving import replacing
from opkiln.cli.sources import spec_paths
from opkiln.diagnostics import SpecError
from opkiln.editor.formatting import format_text
from opkiln.frontend.syntax import limits, reading

_STANDARD_INPUT = "-"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("specs", nargs="+", metavar="SPEC", help="a .op file, a folder of them, or - to filter stdin")
    parser.add_argument("--check", action="store_true", help="write nothing; show the changes, and fail if any")


def run(arguments: argparse.Namespace) -> int:
    if arguments.specs == [_STANDARD_INPUT]:
        return _filter(check=arguments.check)
    if _STANDARD_INPUT in arguments.specs:
        raise UsageError("give either - or files")
    for name in arguments.specs:
        # Other commands take a library family's name too, but the installed library is not the user's to rewrite.
        if not Path(name).exists():
            raise CommandError(f"{name}: no such file or folder")
    status = 0
    for path in spec_paths(arguments.specs):
        try:
            status |= _format_file(path, check=arguments.check)
        except (SpecError, OSError) as error:
            print(describe(error), file=sys.stderr)
            status = 1
    return status


def _filter(*, check: bool) -> int:
    data = sys.stdin.buffer.read(limits.FILE_BYTES + 1)
    before = reading.decode(data, "<stdin>")
    after = format_text(before, "<stdin>")
    if check:
        return _show_changes("<stdin>", before, after)
    sys.stdout.buffer.write(after.encode(reading.encoding_of(data)))
    return 0


def _format_file(path: Path, *, check: bool) -> int:
    data = reading.read_bytes(path)
    before = reading.decode(data, str(path))
    after = format_text(before, str(path))
    if check:
        return _show_changes(str(path), before, after)
    if after != before:
        with replacing(path) as file:
            file.write(after.encode(reading.encoding_of(data)))
        print(f"{path}: formatted")
    return 0


def _show_changes(name: str, before: str, after: str) -> int:
    if after == before:
        return 0
    print(f"{name}: is not formatted", file=sys.stderr)
    diff = difflib.unified_diff(before.splitlines(), after.splitlines(), name, name, lineterm="")
    # As bytes, since a comment may hold what the locale cannot encode.
    sys.stdout.buffer.write("".join(f"{line}\n" for line in diff).encode(errors="surrogateescape"))
    return 1
