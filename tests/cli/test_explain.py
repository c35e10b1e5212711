from types import SimpleNamespace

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
