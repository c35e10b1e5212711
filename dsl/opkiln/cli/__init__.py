"""The `opkiln` command.

Each command is the module of its name, with `configure(parser)`, which declares its arguments, and
`run(arguments)`, which gives the exit status. Only the chosen command is imported. A command
reports a fault by raising an `opkiln.Error`, and wrong usage by raising a `UsageError`.
"""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from opkiln.cli.failures import UsageError, describe

COMMANDS = {
    "gen": "write a package of kernels and wrappers from specs",
    "check": "test ops against their specs",
    "run": "run an op on literals and .npy files",
    "explain": "show how a call would run, and why",
    "bench": "time an op, or tune it",
    "devices": "list the devices, and whether each works",
    "fmt": "format specs",
    "lsp": "serve editors over the Language Server Protocol",
}

_FAULT = 1
_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command. The status is 0 if all is well, 1 if the spec, data or check is at fault, 2 for wrong usage."""
    try:
        status = _dispatch(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
    except SystemExit as stop:
        return int(stop.code or 0)
    except KeyboardInterrupt:
        print("opkiln: interrupted", file=sys.stderr)
        return _INTERRUPTED
    except BrokenPipeError:
        # The reader has gone (`| head`), and Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _FAULT
    except Exception as error:
        if os.environ.get("OPKILN_TRACEBACK"):
            raise
        print(describe(error), file=sys.stderr)
        return _FAULT
    return status


def _dispatch(words: list[str]) -> int:
    name = _overview().parse_args(words[:1]).command
    command = import_module(f"{__name__}.{name}")
    parser = argparse.ArgumentParser(prog=f"opkiln {name}", description=f"{COMMANDS[name].capitalize()}.")
    command.configure(parser)
    try:
        return int(command.run(parser.parse_intermixed_args(words[1:])))
    except UsageError as error:
        parser.error(str(error))


def _overview() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="opkiln", description="Kernels, wrappers and tests from operator specs.")
    parser.add_argument("--version", action=_PrintVersion, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser


class _PrintVersion(argparse.Action):
    """Looks the version up only when asked, since that reads every installed package's name."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"opkiln {version('opkiln')}")
        parser.exit()
