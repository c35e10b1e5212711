"""`opkiln check --against`: holds another's kernel to a spec."""

import argparse
import re
from textwrap import indent
from typing import Any

from opkiln.cli import values
from opkiln.cli.failures import UsageError
from opkiln.ir.program import Module
from opkiln.ir.types import BY_NAME
from opkiln.reference.precision import DECLARATIONS
from opkiln.targets.package import generate
from opkiln.testing.checking.settings import Settings
from opkiln.testing.judging import children, libraries
from opkiln.testing.judging.trials import Trial
from opkiln_runtime import Op
from opkiln_runtime.package import from_files

_SHAPE = re.compile(r"\[(\d+(,\d+)*)?\]")
_OWN = ("tensors", "shapes", "precision", "where", "timeout")
_FOR_KERNELS = ("kernel", "builds", "oclgrind", "mutate")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("to judge another's kernel").add_argument
    add("--against", metavar="MODULE:FUNCTION", help="hold this callable to the spec, in place of the op's kernels")
    add("--tensors", choices=libraries.NAMES, help="what it takes (default: numpy); torch's are on --device")
    add("--shapes", action="append", metavar="CALL", help='a call of any size: "x=[4096,1024] axis=0"; may be repeated')
    add("--precision", action="append", choices=DECLARATIONS, help="what it rounds more coarsely; may be repeated")
    add("--where", metavar="MODULE:FUNCTION", help="make only the calls for whose arguments this is true")
    add("--timeout", type=float, metavar="SECONDS", help=f"a longer call hangs (default: {children.DEFAULT_TIMEOUT})")


def validate(arguments: argparse.Namespace) -> None:
    for name in _FOR_KERNELS if arguments.against else _OWN:
        if getattr(arguments, name):
            raise UsageError(f"--{name} {'does not go' if arguments.against else 'goes'} with --against")
    if arguments.examples == 0 and not arguments.shapes:
        raise UsageError("argument --examples: must be a whole number above 0, unless there are --shapes")
    if arguments.timeout is not None and not arguments.timeout > 0:
        raise UsageError("--timeout must be above 0")
    if arguments.against and arguments.device and arguments.tensors != "torch":
        raise UsageError("with --against, --device is where torch's tensors lie, so it needs --tensors torch")


def run(arguments: argparse.Namespace, modules: list[Module], settings: Settings) -> int:
    """Each of `modules` holds one op."""
    names = [module.ops[0].name for module in modules]
    if len(names) > 1:
        raise UsageError(f"--against judges one op: choose it with --op, from {', '.join(names)}")
    op = getattr(from_files(generate(modules)), names[0])
    types = tuple(BY_NAME[name] for name in arguments.type) if arguments.type else None
    shapes = tuple(_shapes(op, text) for text in arguments.shapes or ())
    trial = Trial(op, settings, types, arguments.tensors or "numpy", tuple(arguments.precision or ()), shapes)
    print(f"checking {arguments.against} against {names[0]}, with seed {settings.seed}", flush=True)
    timeout = arguments.timeout or children.DEFAULT_TIMEOUT
    ((_, report),) = children.hear([children.Hearing(trial, arguments.against, arguments.where, timeout)])
    tally = report.tally
    print(
        f"{names[0]}: FAILED ({tally.summary() or '0 cases'})"
        if tally.failures
        else f"{names[0]}: ok ({report.summary()})"
    )
    for text in (*(f"note: {note}" for note in tally.unreached + tally.notes), *tally.failures):
        print(indent(text, "  "))
    return int(bool(tally.failures))


def _shapes(op: Op, text: str) -> dict[str, Any]:
    # A space inside brackets does not end a word.
    texts = values.split(re.sub(r"\s+(?=[^\[(]*[\])])", "", text).split())
    tensors = {each.name for each in op.definition.parameters if each.kind == "tensor"}
    shapes = {}
    for name in tensors.intersection(texts):
        if not _SHAPE.fullmatch(texts[name]):
            raise UsageError(f"--shapes: {name}={texts[name]} is no shape, such as {name}=[8,128]; --type gives types")
        shapes[name] = tuple(map(int, re.findall(r"\d+", texts[name])))
    return shapes | values.read(op, {name: each for name, each in texts.items() if name not in tensors})
