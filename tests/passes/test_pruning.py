import numpy as np

from opkiln.ir.program import Define
from tests.passes.specs import Optimized, data


def test_an_unread_temp_goes_with_its_dimension():
    spec = Optimized("""
        op f(x: f32[N]) -> (y: f32[N]) {
            dim Twice = 2 * N
            temp t: f32[Twice]
            for n in Twice { t[n] = sum(x[k] * n for k in N) }
            y = x
        }""")
    assert (len(spec.blocks), spec.temps) == (1, [])
    assert "Twice" not in [step.symbol.name for step in spec.op.steps if isinstance(step, Define)]


def test_a_store_that_only_the_next_turn_reads_stays():
    spec = Optimized("""
        op f(x: f32[N]) -> (y: f32[N]) {
            temp t: f32[N]
            t = x
            y = x
            repeat turn in 3 {
                y = y + t
                t = t * 2
            }
        }""")
    assert spec.agrees(x=np.ones(2, np.float32))[0].tolist() == [8, 8]


def test_an_overwritten_read_still_raises():
    spec = Optimized("op f(x: f32[N], ids: i32[N]) -> (y: f32[N]) {\n for n in N { y[n] = x[ids[n]] }\n y = x }")
    assert "outside" in spec.agrees(x=data(2), ids=np.array([0, 2], np.int32))
