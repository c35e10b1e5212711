"""The verifier, on faulty kernels and on all of the library's."""

import pytest

from opkiln import ops
from opkiln.reference.hook import checked_spec
from opkiln.schedules.kernels import build_kernels
from opkiln.targets.package import Generator
from opkiln.targets.text import environment
from opkiln.tile import build, nodes
from opkiln.tile.build import TileError
from opkiln.tile.folding import Facts, fold
from opkiln.tile.geometry import unpacked
from opkiln.tile.library import Library
from opkiln.tile.nodes import Array
from opkiln.tile.reading import Module
from opkiln.tile.types import I32, Buffer
from opkiln.tile.verifier import verify

LIBRARY = Library(environment(None), {}, to_fold=True)


def verified(lines):
    function = Module("mine", "def f(n: i32):\n    " + "\n    ".join(lines), LIBRARY.shared, {}, True).function("f")
    verify("f", function.body, function.parameters)


@pytest.mark.parametrize(
    "lines",
    [
        ["if item_number() < n:", "    barrier()"],
        ["own = item_number() // 2", "for k in range(own):", "    barrier()"],
        ["count = 0", "if item_number() == 0:", "    count = n", "while count > 0:", "    barrier()", "    count -= 1"],
        ["late = 0", "for k in range(n):", "    if late > 0:", "        barrier()", "    late = item_number()"],
    ],
)
def test_a_barrier_must_stand_in_uniform_flow(lines):
    with pytest.raises(TileError, match="kernel f .* a barrier stands where only some"):
        verified(lines)


def test_a_whole_group_may_branch_around_a_barrier():
    verified(["own = item_number()", "if group_number() < n:", "    for k in range(n):", "        barrier()"])


def test_local_memory_must_fit():
    tile = nodes.Variable("tile", Array(I32, build.integer(1025), "local"))
    with pytest.raises(TileError, match="4,100 bytes of local memory, and the device has 4,096"):
        verify("f", (nodes.Let(tile),), (), local_limit=4096)


def test_types_and_scopes_are_checked():
    n = nodes.Variable("n", I32)
    with pytest.raises(TileError, match="n needs i32, not truth"):
        verify("f", (nodes.Let(n, build.TRUE),), ())
    with pytest.raises(TileError, match="n is used where it is not defined"):
        verify("f", (nodes.If(build.TRUE, (nodes.Let(n, build.integer(1)),)), nodes.Assign(n, n)), ())


@pytest.mark.parametrize("name", ["layer_norm", "argmax", "matmul", "gather", "tanh", "avg_pool2d"])
def test_each_schedule_s_gpu_form_is_sound_for_any_knobs(name):
    op = getattr(ops, name)
    (checked,) = (each for each in checked_spec(op.files, op.definition.spec).ops if each.name == name)
    kernels = [each for stage in build_kernels(Generator().scheduled(checked).stages, LIBRARY) for each in stage]
    assert len(kernels) > 2
    for kernel in kernels:
        given = [each for each in kernel.entry.parameters[1:] if not isinstance(each.type, Buffer)]

        def word(leaf, given=given):
            given.append(nodes.Variable(leaf.name, leaf.type))
            return given[-1]

        arguments = [unpacked(kernel.geometry, 4, word)[0], *kernel.entry.parameters[1:]]
        facts = Facts({"GPU": 1, "TUNED": 1, "SHADER": 0, "ACROSS": 0, **kernel.fixed}, ())
        verify(kernel.entry.name, fold(kernel, LIBRARY.shared, facts, arguments), given)
