"""The names that docs/stability.md promises. A change here adds one for good, and never takes one away."""

import argparse
from importlib import import_module
from pathlib import Path

import pytest

import opkiln
import opkiln_runtime
from opkiln import ops
from opkiln.cli import COMMANDS

RUNTIME = "ArgumentError Device DeviceError Error Op Plan Recording Tensor Workspace device"
EXPORTS = {
    "opkiln": f"{RUNTIME} SpecError compile grad load ops saving testing",
    "opkiln.testing": "calls check pin",
    "opkiln.torch": "wrap",
    "opkiln_runtime": f"{RUNTIME} RunOptions",
}
MEMBERS = {
    opkiln.Device: "empty kind name queue record tensor wait workspace",
    opkiln.Op: "plan reference",
    opkiln.Plan: "device kernels outputs run window workspace_bytes",
    opkiln.Recording: "kernels run workspace_bytes",
    opkiln.Tensor: "T device dtype nbytes ndim numpy reshape scale shape size strided transpose type zero_point",
    opkiln.Workspace: "device nbytes",
}
FLAGS = {
    "gen": "-o --output --target --host --type --form --templates --check --watch",
    "check": "--op --kernel --type --profile --examples --builds --seed --jobs --device --oclgrind --mutate --sample "
    "--against --tensors --shapes --precision --where --timeout",
    "run": "-o --output --device",
    "explain": "--device --form --source",
    "bench": "--device --tune",
    "devices": "",
    "fmt": "--check",
    "lsp": "--stdio",
}


@pytest.mark.parametrize("module", EXPORTS)
def test_a_module_exports_just_these(module):
    assert sorted(import_module(module).__all__) == sorted(EXPORTS[module].split())


@pytest.mark.parametrize("kind", MEMBERS, ids=lambda kind: kind.__name__)
def test_a_class_has_just_these(kind):
    assert [name for name in dir(kind) if name[0] != "_"] == sorted(MEMBERS[kind].split())


def test_every_op_takes_these_options():
    options = "out workspace window device dtype out_scale out_zero_point"
    assert list(opkiln_runtime.RunOptions.__annotations__) == options.split()


def test_the_commands_have_just_these_flags():
    found = {}
    for name in COMMANDS:
        parser = argparse.ArgumentParser(add_help=False)
        import_module(f"opkiln.cli.{name}").configure(parser)
        found[name] = {flag for action in parser._actions for flag in action.option_strings}
    assert found == {name: set(flags.split()) for name, flags in FLAGS.items()}


def test_the_library_keeps_its_ops_and_their_parameters_in_order():
    def call(op):
        parameters = [each.name + ("" if each.required else f"={each.default}") for each in op.definition.parameters]
        return f"{op.definition.name}({', '.join(parameters)}) -> {', '.join(op.definition.outputs)}"

    promised = Path(__file__).with_name("public_ops.txt").read_text().splitlines()
    assert [call(getattr(ops, name)) for name in sorted(ops.__all__)] == promised
