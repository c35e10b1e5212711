import numpy as np
import pytest

from opkiln.ir.expressions import Checked, Load
from tests.frontend.semantics.specs import f32, nodes, op_of, result


def reading(expression):
    return f"op f(x: f32[N]) -> (y: f32[N]) {{\n for n in N {{ y[n] = {expression} }}\n}}"


@pytest.mark.parametrize("position", ["n", "N - 1 - n", "n // 2", "min(n + 1, N - 1)", "max(n - 1, 0)"])
def test_a_read_that_cannot_leave_is_proved(position):
    op = op_of(reading(f"x[{position}]"))
    assert [load.proved for load in nodes(op, Load)] == [True]
    assert not nodes(op, Checked)


@pytest.mark.parametrize("position", ["n + 1", "n - 1", "N - n", "2 * n", "min(n + 1, N)", "n % -2", "abs(n - 5)"])
def test_any_other_read_is_checked(position):
    with pytest.raises(IndexError, match=r"^spec\.op:2: x\[.*\] is outside x"):
        result(reading(f"x[{position}]"), x=f32([1, 2, 3]))


def test_an_enclosing_condition_spares_the_check_but_proves_nothing_of_the_load():
    op = op_of(reading("x[n - 1] if n > 0 else 0"))
    assert not nodes(op, Checked)
    assert [load.proved for load in nodes(op, Load)] == [False]


def test_fallbacks_chain():
    assert result(reading("x[n + 2] ?? x[n - 2] ?? -1"), x=f32([1, 2, 3])) == [3, -1, 1]


@pytest.mark.parametrize("value", [2**32, 2**63, 2**64 - 1])
def test_a_huge_subscript_stays_out_of_range(value):
    text = "op f(x: f32[N], ids: u64[M]) -> (y: f32[M]) { for m in M { y[m] = x[ids[m]] ?? -1 } }"
    assert result(text, x=f32([5, 6]), ids=np.array([value, 1], np.uint64)) == [-1, 6]


@pytest.mark.parametrize(
    "body",
    [
        "y = x * (gain ?? 1)",
        "for n in N { y[n] = x[n] * (gain[n] ?? 1) }",
        "for n in N { y[n] = x[n] if not present(gain) else x[n] * gain[n] }",
        "if present(gain) { y = x * gain } else { y = x }",
    ],
)
def test_optional_tensors(body):
    text = f"op f(gain: f32[N]?, x: f32[N]) -> (y: f32[N]) {{ {body} }}"
    assert result(text, gain=None, x=f32([1, 2])) == [1, 2]
    assert result(text, gain=f32([3, 4]), x=f32([1, 2])) == [3, 8]


def test_a_require_on_data_raises_when_the_op_runs():
    text = """op f(x: f32[N]) -> (y: f32[N]) {
        for n in N {
            require x[n] >= 0, "x must not be negative"
            y[n] = sqrt(x[n])
        }
    }"""
    assert result(text, x=f32([4])) == [2]
    with pytest.raises(IndexError, match=r"spec\.op:3: x must not be negative"):
        result(text, x=f32([-4]))


@pytest.mark.parametrize(("test", "proved"), [("wide", True), ("not wide", False)])
def test_an_if_settles_a_size_that_has_the_same_condition(test, proved):
    op = op_of(f"""op f(x: f32[N], wide: bool, other: int in 0..) -> (y: f32[M]) {{
        dim M = N if wide else other
        if {test} {{ for m in M {{ y[m] = x[m] }} }} else {{ y = 0 }}
    }}""")
    assert [load.proved for load in nodes(op, Load)] == [proved]
