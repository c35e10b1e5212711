"""A package that holds only some types or one form."""

import numpy as np
import pytest

import opkiln
from opkiln.frontend.semantics import check_text
from opkiln.targets import manifest
from opkiln.targets.package import Generator
from opkiln_runtime import layouts
from opkiln_runtime.package import from_files
from opkiln_runtime.steering import Steering, steer
from tests.targets.c.building import needs_c
from tests.targets.c.probing import CPU, GPU, Call, Probe, python_answer

SPEC = """
op pick<T: number, I: i32 | i64>(x: T[M, N], at: I[K] in 0..M) -> (y: T[K, N]) {
    for k in K, n in N {
        y[k, n] = x[at[k], n] * 2 if T is quantized else x[at[k], n] + 1
    }
}
op total<T: float, U: number = f64>(x: T[M, N]) -> (y: U[M]) {
    for m in M {
        y[m] = U(sum(x[m, n] for n in N))
    }
}
op flip_bits<T: integer>(x: T[N]) -> (y: T[N]) { y = ~x }
op plain(x: u8[N]) -> (y: u8[N]) { y = x }
"""
X = np.arange(12, dtype=np.float16).reshape(3, 4)


def files_for(**selection):
    generator = Generator(**selection)
    return generator.assemble([generator.part(check_text(SPEC))])


@pytest.fixture(scope="module")
def halves():
    return from_files(files_for(types=("f16",)))


def test_each_variable_keeps_the_chosen_types_its_default_or_else_all(halves):
    assert halves.pick.definition.type_variables == {"T": ("f16",), "I": ("i32", "i64")}
    assert halves.total.definition.type_variables == {"T": ("f16",), "U": ("f16", "f64")}
    np.testing.assert_array_equal(halves.pick(X, np.array([2, 0])), X[[2, 0]] + 1)
    np.testing.assert_array_equal(halves.total(X, dtype="f16"), X.sum(1), strict=True)
    np.testing.assert_array_equal(halves.plain(np.uint8([3])), [3])


def test_an_index_keeps_its_types_when_one_of_them_is_chosen():
    variables = from_files(files_for(types=("i32",))).pick.definition.type_variables
    assert variables == {"T": ("i32",), "I": ("i32", "i64")}


def test_a_quantized_type_alone_keeps_its_scales():
    device, package = opkiln.device(), from_files(files_for(types=("qu8",)))
    x = device.tensor(np.uint8([[10, 11], [12, 13]]), scale=0.5, zero_point=10)
    np.testing.assert_array_equal(package.pick(x, np.array([1])).numpy(), [[14, 16]])


def test_a_type_that_was_left_out_is_refused_with_the_remedy(halves):
    with pytest.raises(opkiln.ArgumentError, match=r"pick: x has type f32, .* generate it with --type f32 too"):
        halves.pick(X.astype(np.float32), np.array([0]))
    for options in ({"dtype": "i8"}, {"out": np.zeros(3, np.int8)}):
        with pytest.raises(opkiln.ArgumentError, match=r"total: y has type i8, .* --type i8"):
            halves.total(X, **options)
    with pytest.raises(opkiln.ArgumentError, match=r"flip_bits: .* --type of i8 or i16"):
        halves.flip_bits(np.int32([1]))
    with pytest.raises(opkiln.ArgumentError, match=r"x must have type f16, not bool$"):
        halves.pick(X > 0, np.array([0]))


@pytest.mark.parametrize(("form", "other"), [("cpu", "gpu"), ("gpu", "cpu")])
def test_one_form_serves_its_devices_and_refuses_the_others(form, other):
    files = files_for(forms=(form,))
    described = manifest.read(files["manifest.json"])["ops"].values()
    assert {kernel["form"] for op in described for kernel in op["kernels"]} == {form, "any"}
    assert f"total_row_{other}" not in files["_total.cl"]
    op = from_files(files).total
    np.testing.assert_array_equal(steer(op, Steering(gpu=form == "gpu"))(X, dtype="f32"), X.sum(1))
    with pytest.raises(opkiln.ArgumentError, match=f"total: the device needs {other} kernels.* --form {other}"):
        steer(op, Steering(gpu=form != "gpu"))(X)


@pytest.mark.parametrize("form", ["cpu", "gpu"])
def test_one_form_has_its_contractions(form):
    text = """op product(a: f32[M, K], b: f32[K, N]) -> (y: f32[M, N]) {
        for m in M, n in N { y[m, n] = sum(a[m, k] * b[k, n] for k in K) }
    }"""
    generator, a = Generator(forms=(form,)), np.arange(64 * 64, dtype=np.float32).reshape(64, 64) % 7
    op = from_files(generator.assemble([generator.part(check_text(text))])).product
    op = steer(op, Steering(form == "gpu", frozenset({f"product_contraction_{form}"})))
    assert [each.name for each in op.plan(a, a).kernels] == [f"product_contraction_{form}"]
    np.testing.assert_array_equal(op(a, a), a @ a)


def test_gles_has_no_cpu_form():
    with pytest.raises(opkiln.Error, match="gles kernels have no cpu form"):
        Generator("gles", forms=("cpu",))


@needs_c
def test_a_c_host_refuses_and_plans_the_same(tmp_path):
    probe = Probe(tmp_path, [check_text(SPEC)], types=("f16",), forms=("gpu",))
    x, wide, y = layouts.contiguous("f16", (3, 4)), layouts.contiguous("f32", (3, 4)), layouts.contiguous("f16", (3,))
    total = probe.package.total
    calls = [Call(total, {"x": x}, target, {"y": y}) for target in (GPU, CPU)]
    calls += [Call(total, {"x": wide}, GPU), Call(total, {"x": x, "$dtype": "i8"}, GPU)]
    calls.append(Call(probe.package.flip_bits, {"x": layouts.contiguous("u8", (3,))}, GPU))
    answers = probe.answers(calls)
    assert answers == list(map(python_answer, calls))
    assert ["generate it with" in each for each in answers] == [False, True, True, True, True]


def test_a_package_holds_only_the_schedules_and_helpers_that_it_calls():
    generator = Generator(hosts=("c",))
    files = generator.assemble([generator.part(check_text("op f(x: f32[N]) -> (y: f32[N]) { y = -x }"))])
    assert "def vectors(" in files["_schedules.py"]
    assert "plan_vectors(" in files["opkiln.c"]
    assert "def contraction(" not in files["_schedules.py"]
    assert not [name for name in ("plan_contraction(", "ok_stack_axes(", "ok_on_floats(") if name in files["opkiln.c"]]
