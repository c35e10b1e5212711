"""Plain source is built with bare pyopencl, run as its last comment says, and held to the spec's bounds."""

import re

import ml_dtypes
import numpy as np
import pyopencl as cl
import pytest

import opkiln
from opkiln import ops, reference
from opkiln.reference.hook import checked_spec
from opkiln.source import source_of
from opkiln_runtime.calls import binding
from opkiln_runtime.steering import Steering, steer

RNG = np.random.default_rng(0)
NUMBERS = {"i32": np.int32, "i64": np.int64, "f32": np.float32}


def normal(*shape, dtype=np.float32):
    return RNG.standard_normal(shape).astype(dtype)


def whole(*shape, most, dtype=np.int32):
    return RNG.integers(0, most, shape).astype(dtype)


CALLS = {
    "map": (ops.add, (normal(5, 67), normal(67)), {"activation": "gelu"}),
    "map of halves": (ops.mul, (normal(1000, dtype=np.float16), normal(1000, dtype=np.float16)), {}),
    "saturating map": (ops.sub, (whole(77, most=255, dtype=np.uint8),) * 2, {"overflow": "saturate"}),
    "cast": (ops.cast, (normal(99, dtype=np.float64) * 300,), {"dtype": "bf16"}),
    "row": (ops.softmax, (normal(9, 1000),), {}),
    "long row": (ops.layer_norm, (normal(5, 20_001),), {}),
    "short rows": (ops.softmax, (normal(300, 7),), {}),
    "column": (ops.log_softmax, (normal(3, 50, 36),), {"axis": 1}),
    "split": (ops.argmax, (normal(1, 70_000),), {"axis": 1}),
    "stencil": (ops.max_pool2d, (normal(2, 3, 9, 21),), {"kernel": 3, "stride": 2, "pad": 1}),
    "transpose": (ops.permute, (whole(70, 45, most=999, dtype=np.int16), (1, 0)), {}),
    "contraction": (ops.conv2d, (normal(1, 5, 9, 9), normal(14, 5, 3, 3)), {"pad": 1}),
    "checked read": (ops.gather, (normal(11, 6), whole(8, most=11)), {"axis": 0}),
    "repeat": (ops.fft, (normal(3, 64, 2),), {}),
    "two ways": (opkiln.grad(ops.rms_norm), (normal(130, 200), normal(200)), {"grad_y": normal(130, 200)}),
}


def planned(op, form, args, kwargs):
    op = steer(op, Steering(gpu=form == "gpu"))
    plan = op.plan(*args, **kwargs)
    return plan, source_of(op, plan)


def launched(plain, plan, tensors, names):
    """The outputs and the status word. Of opkiln, this uses only the choice of a device."""
    context = cl.Context([opkiln.device().queue.device])
    queue, program = cl.CommandQueue(context), cl._cl._Program(context, plain.source)
    program._build(options=b"-cl-std=CL1.2 -w", devices=context.devices)
    arrays = {
        name: np.zeros(each.shape, ml_dtypes.bfloat16 if each.type == "bf16" else each.dtype)
        for name, each in zip(names, plan.outputs, strict=True)
    }
    arrays |= {"$status": np.zeros(1, np.uint32)}
    given = {**tensors, **arrays, "$workspace": np.zeros(plan.workspace_bytes + 1, np.uint8)}
    buffers = {
        name: cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=each.view(np.uint8))
        for name, each in given.items()
    }
    for run in plain.runs:
        kernel = cl.Kernel(program, run.kernel)
        for number, each in enumerate(run.arguments):
            kernel.set_arg(number, buffers[each] if isinstance(each, str) else NUMBERS[each[0]](each[1]))
        cl.enqueue_nd_range_kernel(queue, kernel, (run.groups * run.group_size,), (run.group_size,))
    for name, array in arrays.items():
        cl.enqueue_copy(queue, array.view(np.uint8), buffers[name])
    return arrays


@pytest.mark.parametrize("form", ["cpu", "gpu"])
@pytest.mark.parametrize("name", CALLS)
def test_it_builds_by_itself_and_meets_its_spec(name, form):
    op, args, kwargs = CALLS[name]
    plan, plain = planned(op, form, args, kwargs)
    assert not re.search(r"^\s*#\s*(if|define|include)", plain.source, re.MULTILINE)
    assert max(map(len, plain.source.splitlines())) <= 140

    definition = op.definition
    bound = binding.bind(definition, args, kwargs)
    results = launched(plain, plan, {name: each.array for name, each in bound.tensors.items()}, definition.outputs)
    checked = next(each for each in checked_spec(op.files, definition.spec).ops if each.name == definition.name)
    expected = reference.evaluate(checked, bound.types, {**bound.arguments, **bound.tensors})
    assert {name: output.compare(results[name]) for name, output in expected.outputs.items()} == dict.fromkeys(
        definition.outputs
    )
    assert results["$status"] == 0


def test_a_failed_read_sets_the_status_word():
    table, ids = normal(11, 6), np.array([3, 11], np.int32)
    plan, plain = planned(ops.gather, "gpu", (table, ids), {"axis": 0})
    names = [each.name for each in ops.gather.definition.parameters[:2]]
    assert (
        launched(plain, plan, dict(zip(names, (table, ids), strict=True)), ops.gather.definition.outputs)["$status"]
        == 1
    )
    assert "It sets a status of 0 to 1 for" in plain.source


def shaped(*shape):
    return np.broadcast_to(np.float32(0), shape).copy()


@pytest.mark.parametrize("form", ["cpu", "gpu"])
@pytest.mark.parametrize("shape", [(64, 1000), (1000, 4096), (333, 4097), (16, 30_000), (5000, 10), (7, 33)])
def test_a_map_and_a_row_softmax_fit_80_lines(form, shape):
    x = shaped(*shape)
    for op, args in ((ops.softmax, (x,)), (ops.add, (x, x)), (ops.add, (x, x[0])), (ops.gelu, (x,))):
        plan, plain = planned(op, form, args, {})
        assert len(plan.kernels) == 1
        assert plain.source.count("\n") <= 80, plain.source


def test_it_has_the_names_of_the_spec():
    source = planned(ops.softmax, "gpu", (shaped(64, 1000),), {})[1].source
    assert {"x", "y", "N", "n", "beta", "top", "total"} <= set(re.findall(r"\w+", re.sub("//.*", "", source)))


def test_a_long_repeat_is_one_kernel_with_parameters():
    mine = opkiln.compile("""
        op smooth(x: f32[L, C]) -> (y: f32[L, C]) {
            repeat t in L { for c in C { y[t, c] = 0.5 * (y[t - 1, c] ?? 0) + x[t, c] } }
        }""")
    x = normal(40, 9)
    plan, plain = planned(mine.smooth, "cpu", (x,), {})
    assert plain.source.count("__kernel") <= 2
    np.testing.assert_allclose(launched(plain, plan, {"x": x}, ["y"])["y"], mine.smooth.reference(x), atol=1e-5)


def test_a_call_with_no_work_has_no_source():
    assert planned(ops.softmax, "gpu", (shaped(0, 4),), {})[1].source == ""
