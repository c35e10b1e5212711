import pytest

from opkiln.ir.program import Repeat
from tests.passes.specs import AS_WRITTEN, Optimized, data


def launches_per_turn(spec):
    (loop,) = (statement for statement in spec.op.body if isinstance(statement, Repeat))
    return len(loop.body)


@pytest.mark.parametrize("turns", [0, 1, 4, 5])
def test_a_state_alternates_between_two_buffers(turns):
    spec = Optimized((AS_WRITTEN / "recurrent.op").read_text())
    assert launches_per_turn(spec) == 1
    spec.agrees(x=data(turns, 2, 3), w=data(4, 3), r=data(4, 4), bias=data(4), h0=data(2, 4))


def test_a_block_after_the_update_sees_the_new_state():
    spec = Optimized("""
        op f(x: f32[N], turns: int in 0..) -> (y: f32[turns, N]) {
            temp h: f32[N]
            h = x
            repeat t in turns {
                if t % 3 == 0 {
                    for n in N { h[n] = h[N - 1 - n] + n }
                } else {
                    for n in N { h[n] = (h[n + 1] ?? 0) * 2 }
                }
                for n in N { y[t, n] = h[n] }
            }
        }""")
    assert launches_per_turn(spec) == 3
    spec.agrees(x=data(4), turns=5)


def test_a_state_that_some_turns_keep_is_copied():
    spec = Optimized("""
        op f(x: f32[N]) -> (y: f32[N]) {
            y = x
            repeat t in 5 {
                if t % 3 == 0 { for n in N { y[n] = y[N - 1 - n] + n } }
            }
        }""")
    assert launches_per_turn(spec) == 2
    spec.agrees(x=data(4))


@pytest.mark.parametrize(("read", "launches"), [("t", 1), ("t // 2", 2)])
def test_reading_another_row_needs_no_copy(read, launches):
    spec = Optimized(f"""
        op f(x: f32[N]) -> (y: f32[6, N]) {{
            y = x
            repeat t in 5 {{
                for n in N {{ y[t + 1, n] = sum(y[{read}, k] for k in N) * x[n] + y[{read}, n] }}
            }}
        }}""")
    assert launches_per_turn(spec) == launches
    spec.agrees(x=data(3))


@pytest.mark.parametrize("row", ["(t + 1) % 2", "1 - t % 2"])
def test_halves_that_alternate_need_no_copy(row):
    spec = Optimized(f"""
        op f(x: f32[N]) -> (y: f32[2, N]) {{
            y = x
            repeat t in 5 {{ for n in N {{ y[{row}, n] = y[t % 2, N - 1 - n] + n }} }}
        }}""")
    assert launches_per_turn(spec) == 1
    spec.agrees(x=data(3))


@pytest.mark.parametrize("turns", [0, 2, 3])
def test_a_temp_that_alternates_is_never_copied(turns):
    spec = Optimized("""
        op f(x: f32[N], turns: int in 0..) -> (y: f32[N]) {
            temp p: f32[N]
            temp q: f32[N]
            p = x
            q = 1
            repeat t in turns {
                for n in N {
                    p[n] = p[N - 1 - n] + q[n]
                    q[n] = q[N - 1 - n] * n
                }
            }
            y = p - q
        }""")
    assert len(spec.blocks) == 3
    spec.agrees(x=data(4), turns=turns)


def test_a_temp_may_alternate_in_two_loops_and_in_an_inner_one():
    spec = Optimized("""
        op f(x: f32[N]) -> (y: f32[N]) {
            temp p: f32[N]
            p = x
            repeat t in 3 { for n in N { p[n] = p[N - 1 - n] + n } }
            repeat t in 2 { repeat u in 3 { for n in N { p[n] = (p[n + 1] ?? 1) * 2 } } }
            repeat t in 1 { for n in N { p[n] = p[N - 1 - n] - n } }
            y = p
        }""")
    spec.agrees(x=data(9))
