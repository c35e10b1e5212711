from types import SimpleNamespace

import pytest

from opkiln import ops


def test_it_shows_the_plan(command):
    outcome = command("explain", "softmax", "softmax", "x=f32[64,1000,32]", "axis=1")
    assert outcome.status == 0
    assert "output y: f32[64,1000,32]\nworkspace: 0 bytes" in outcome.out
    (launch,) = ops.softmax.plan(SimpleNamespace(shape=(64, 1000, 32), dtype="f32"), axis=1).kernels
    assert f"kernel {launch.name}\n   schedule: column" in outcome.out
    assert f"{launch.groups} work-groups of {launch.group_size}" in outcome.out
    assert " ".join(launch.options) in outcome.out
    assert launch.passed_over
    assert all(f"not {kernel}: {reason}" in outcome.out for kernel, reason in launch.passed_over)


def test_a_shape_needs_no_memory(command):
    assert "f32[1000000,1000000]" in command("explain", "softmax", "softmax", "x=f32[1000000,1000000]").out


def test_each_form_can_be_seen_on_any_device(command):
    cpu, gpu = (command("explain", "softmax", "softmax", "x=f32[512,512]", "--form", form) for form in ("cpu", "gpu"))
    assert cpu.status == gpu.status == 0
    assert cpu.out != gpu.out


def test_a_quantized_output_shows_its_scale(command):
    assert "y: qu8[4,8], scale 0.00390625, zero point 0" in command("explain", "softmax", "softmax", "x=qu8[4,8]").out


def test_a_refused_call_is_status_1(command):
    outcome = command("explain", "softmax", "softmax", "x=f32[4]", "axis=3")
    assert outcome.status == 1
    assert "axis" in outcome.err


def test_it_counts_bytes_and_operations(command):
    product = command("explain", "contraction", "matmul", "a=f32[64,100]", "b=f32[100,32]").out
    assert (
        f"work: {4 * 100 * 96:,} bytes read, {4 * 64 * 32:,} written, about {2 * 64 * 32 * 100:,} operations" in product
    )
    scan = command("explain", "reduction", "cumsum", "x=f16[300,1000]").out
    assert "work: 600,000 bytes read, 600,000 written, about 300,000 operations" in scan
    assert "quadratic" not in product + scan


@pytest.mark.parametrize(
    ("value", "is_quadratic"),
    [
        ("sum(x[k] * (n - k) for k in 0..n + 1)", True),
        ("sum(x[k] * f32(ids[k] == n) for k in N)", True),
        ("count(x[k] < x[n] for k in N if k != 3)", True),
        ("fold(acc * x[k] + 1 for k in n..N with acc = 1.0)", True),
        ("sum(x[k] for k in N if k >= n)", False),
        ("sum(x[k] for k in N if ids[k] == n)", False),
        ("count(x[k] < x[n] for k in N)", False),
        ("sum(x[k] for k in max(n - 9, 0)..n)", False),
        ("x[n] / sum(x[k] for k in N)", False),
    ],
)
def test_it_names_the_line_of_a_quadratic_loop(command, tmp_path, value, is_quadratic):
    (tmp_path / "mine.op").write_text(
        f"op f(x: f32[N], ids: i32[N]) -> (y: f32[N]) {{\n    for n in N {{\n        y[n] = {value}\n    }}\n}}\n"
    )
    out = command("explain", "mine.op", "f", "x=f32[5000]", "ids=i32[5000]").out
    sentence = "quadratic: mine.op:3: the loop over k takes up to 5,000 terms for each of the 5,000 values of n"
    assert (sentence in out, "quadratic" in out) == (is_quadratic, is_quadratic)


def test_it_names_the_line_of_a_general_kernel_and_says_why_a_temp_stays(command, tmp_path):
    (tmp_path / "mine.op").write_text("""op f(x: f32[N], lengths: i32[N]) -> (y: f32[N]) {
        temp t: f32[N]
        for n in N { t[n] = sum(x[k] ?? 0 for k in lengths[n]) }
        for n in N { y[n] = t[n] - (t[n - 1] ?? 0) }
    }""")
    out = command("explain", "mine.op", "f", "x=f32[5000]", "lengths=i32[5000]").out
    assert "general: mine.op:3: f_1_general takes one element at a time" in out
    assert "at least" in out
    assert "in memory: t: " in out
