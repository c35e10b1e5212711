"""Which kernel a call gets. Planning builds nothing, so these use real sizes."""

import pytest

import opkiln
from opkiln import ops
from opkiln.testing.drawing.subject import kernels_of
from opkiln_runtime.abi import Layout
from opkiln_runtime.steering import Steering, steer

user = opkiln.load("examples/user.op")
either_form = pytest.mark.parametrize("gpu", [False, True], ids=["cpu", "gpu"])


def dense(*shape, dtype="f32"):
    strides, inner = [], 1
    for size in reversed(shape):
        strides.insert(0, inner)
        inner *= size
    return Layout(dtype, shape, tuple(strides))


def planned(op, gpu, *arguments, **named):
    return steer(op, Steering(gpu=gpu)).plan(*arguments, **named)


def schedules(plan):
    return [kernel.schedule for kernel in plan.kernels]


POOL = {"kernel": (3, 3), "stride": (2, 2), "pad": (1, 1, 1, 1)}
CALLS = {
    "add": (ops.add, [dense(512, 512), dense(512, 512)], {}, ["map"]),
    "bias": (ops.add, [dense(512, 512), dense(512)], {}, ["map"]),
    "fortran": (ops.copy, [Layout("f32", (512, 256), (1, 512))], {}, ["transpose"]),
    "permute": (ops.permute, [dense(8, 64, 56, 56)], {"order": (0, 2, 3, 1)}, ["transpose"]),
    "heads": (ops.permute, [dense(8, 128, 12, 64)], {"order": (0, 2, 1, 3)}, ["map"]),
    "pad": (ops.pad, [dense(8, 56, 56)], {"before": (0, 1, 1), "after": (0, 1, 1)}, ["map"]),
    "reshape": (ops.reshape, [dense(8, 64, 56)], {"shape": (8, -1)}, ["map"]),
    "rows": (ops.softmax, [dense(512, 1000)], {}, ["row"]),
    "columns": (ops.softmax, [dense(12, 21, 4096)], {"axis": 1}, ["column"]),
    "one long row": (ops.softmax, [dense(1 << 24)], {}, {"cpu": ["split"] * 3, "gpu": ["split"] * 2}),
    "one long search": (ops.argmax, [dense(1 << 24)], {}, ["split"] * 2),
    "planes": (ops.max_pool2d, [dense(8, 64, 112, 112)], POOL, ["stencil"]),
    "pixels": (ops.max_pool2d, [dense(8, 112, 112, 64)], {**POOL, "layout": "NHWC"}, ["stencil"]),
}


@either_form
@pytest.mark.parametrize("name", CALLS)
def test_usual_calls_get_their_schedule(name, gpu):
    op, tensors, named, expected = CALLS[name]
    plan = planned(op, gpu, *tensors, **named)
    assert schedules(plan) == (expected["gpu" if gpu else "cpu"] if isinstance(expected, dict) else expected)
    assert all("-DINDEX=32" in kernel.options and not kernel.may_fault for kernel in plan.kernels)


def options(plan):
    return dict(option[2:].split("=") for option in plan.kernels[-1].options)


def quantized(*shape):
    return dense(*shape, dtype="qu8")._replace(scale=0.1, zero_point=3)


@either_form
def test_only_a_costly_function_of_many_bytes_is_looked_up(gpu):
    scale = {"out_scale": 0.01, "out_zero_point": 128}
    assert schedules(planned(ops.tanh, gpu, quantized(512, 512), **scale)) == ["lookup"]
    assert schedules(planned(ops.tanh, gpu, quantized(8, 8), **scale)) == ["map"]
    assert schedules(planned(ops.tanh, gpu, dense(512, 512, dtype="f16"))) == ["map"]
    assert schedules(planned(ops.relu, gpu, quantized(512, 512), **scale)) == ["map"]


def test_a_gpu_treats_short_and_unaligned_rows_apart():
    assert schedules(planned(ops.softmax, True, dense(4096, 7))) == ["short_rows"]
    aligned, ragged = (options(planned(ops.softmax, True, dense(512, n, dtype="f16"))) for n in (20000, 20001))
    assert (aligned["VEC"], aligned["STEP"], aligned["RAGGED"]) == ("8", "1", "0")
    assert (ragged["VEC"], ragged["STEP"], ragged["RAGGED"]) == ("8", "1", "1")


@either_form
def test_a_pass_that_the_type_does_not_need_is_not_launched(gpu):
    assert schedules(planned(ops.log_softmax, gpu, dense(1 << 24))) == ["split"] * 3
    assert schedules(planned(ops.reduce_max, gpu, dense(1 << 24))) == ["split"] * 2


def test_a_cpus_lanes_share_a_channels_factor_where_they_can():
    statistics = {"mean": dense(64), "var": dense(64)}
    planes, pixels = (planned(ops.batch_norm, False, dense(8, 64, 64, 64), **statistics, axis=axis) for axis in (1, 3))
    assert ["masked" in plan.kernels[0].name for plan in (planes, pixels)] == [False, True]


@either_form
def test_fused_ops_are_one_kernel_with_no_workspace(gpu):
    x, row = dense(4096, 1024), dense(1024)
    for plan in (planned(user.biased_softmax, gpu, x, row), planned(user.add_rms_norm, gpu, x, x, row)):
        assert (schedules(plan), plan.workspace_bytes) == (["row"], 0)


@either_form
def test_large_tensors_keep_their_schedule_in_64_bits(gpu):
    (kernel,) = planned(ops.copy, gpu, dense(3, 1 << 30, dtype="u8")).kernels
    assert kernel.schedule == "map"
    assert "-DINDEX=64" in kernel.options


def test_an_index_that_overflows_on_the_way_takes_64_bits():
    op = opkiln.compile("op f(x: f32[N], m: int) -> (y: f32[N]) { for i in N { y[i] = x[i * m % N] } }").f
    bits = ["-DINDEX=32" in op.plan(dense(1000), m).kernels[0].options for m in (7, 1 << 30)]
    assert bits == [True, False]


def test_a_read_is_checked_only_where_the_plan_cannot_prove_it():
    op = opkiln.compile("op f(x: f32[N], n: int in 0..) -> (y: f32[n]) { for i in n { y[i] = x[2 * i + 1] } }").f
    assert [op.plan(dense(10), n).kernels[0].may_fault for n in (5, 6)] == [False, True]


def test_a_window_that_cuts_the_reduced_axis_says_so():
    (kernel,) = ops.softmax.plan(dense(8, 100), window=(slice(None), slice(3, 9))).kernels
    assert kernel.schedule == "general"
    assert any("window" in reason for _, reason in kernel.passed_over)


def test_new_sizes_need_no_new_build_on_a_cpu():
    sizes = [(3, 100), (77, 1001), (512, 4096)]
    assert len({planned(ops.softmax, False, dense(*size)).kernels[0].options for size in sizes}) == 1
    assert len({planned(ops.add, False, dense(*size), dense(*size)).kernels[0].options for size in sizes}) == 1


def test_nothing_is_launched_for_an_empty_result():
    assert not ops.softmax.plan(dense(4, 0, 3)).kernels


def test_a_window_of_three_axes_is_unrolled_along_two():
    lines = ops.max_pool3d.files("_max_pool3d.cl").splitlines()
    loops = [line.split()[0] for line in lines if "OPT_kernel_" in line and "for (" in line]
    assert set(zip(loops[::3], loops[1::3], loops[2::3], strict=True)) == {("for", "UNROLL_8", "UNROLL_8")}


@pytest.mark.parametrize(
    ("shape", "value", "fast"),
    [
        ("N", "x[0, i]", {"f_map"}),
        ("N", "x[0, i] if i * i % 3 == 0 else 0.0", {"f_map_masked"}),
        ("M, N", "x[0, i]", {"f_map"}),
        ("M, N", "x[j, i]", {"f_map", "f_transpose"}),
        ("M, N", "x[j, i] if i * i % 3 == 0 else 0.0", {"f_map", "f_map_masked", "f_transpose"}),
        ("M, N", "x[j, i] if i * i % 3 == j * j % 3 else 0.0", {"f_map_masked", "f_transpose"}),
    ],
)
def test_a_kernel_is_left_out_if_the_subscripts_rule_it_out(shape, value, fast):
    loops, at = ("i in N", "i") if shape == "N" else ("j in M, i in N", "j, i")
    body = f'require M > 0, "no rows"\n for {loops} {{\n y[{at}] = {value}\n }}'
    op = opkiln.compile(f"op f(x: f32[M, N]) -> (y: f32[{shape}]) {{\n {body}\n}}\n").f
    assert {each.name.removesuffix("_cpu") for each in kernels_of(op) if each.form == "cpu"} == fast


LAYOUTS = opkiln.compile("""
op bag(table: f32[V, D], ids: i64[B, K]) -> (y: f32[B, D]) {
    for b in B, d in D { y[b, d] = sum(table[ids[b, k], d] for k in K) }
}

op moving(x: f32[B, L], length: int in 1..) -> (y: f32[B, L]) {
    for b in B, l in L { y[b, l] = sum(x[b, l - k] ?? 0 for k in length) }
}
""")


@either_form
def test_rows_that_are_looked_up_are_read_along_themselves(gpu):
    ids = dense(4096, 20, dtype="i64")
    assert schedules(planned(LAYOUTS.bag, gpu, dense(5000, 128), ids)) == ["column"]
    assert schedules(planned(LAYOUTS.bag, gpu, dense(5000, 1), ids)) == ["row"]


def test_a_cpu_does_not_read_a_window_backwards():
    assert schedules(planned(LAYOUTS.moving, False, dense(64, 20000), 50)) == ["column"]
