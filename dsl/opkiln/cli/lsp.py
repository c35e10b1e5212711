"""`opkiln lsp`: the language server, on standard input and output."""

import argparse
from importlib.util import find_spec

from opkiln.cli.failures import CommandError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--stdio", action="store_true", help="the only transport; accepted because editors pass it")


def run(arguments: argparse.Namespace) -> int:
    if find_spec("pygls") is None:
        raise CommandError("the language server needs pygls: install opkiln with its `lsp` extra")
    from opkiln.editor.server import create_server

    create_server().start_io()
    return 0
