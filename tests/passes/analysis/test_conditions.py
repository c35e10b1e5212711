from opkiln.ir.build import ZERO, all_of, any_of, apply
from opkiln.ir.expressions import TRUE, Const, Symbol, string
from opkiln.ir.types import F32, INT, STRING
from opkiln.passes.analysis.conditions import exclusive, implies, negate

MODE, N, SCALE = Symbol(STRING, "mode"), Symbol(INT, "N"), Symbol(F32, "scale")
EDGE, WRAP = (apply("eq", MODE, string(name)) for name in ("edge", "wrap"))
SOME = apply("lt", ZERO, N)


def test_exclusive():
    assert exclusive(EDGE, WRAP, all_of((negate(EDGE), apply("ne", MODE, string("wrap")))))
    assert exclusive(SOME, apply("le", N, ZERO))
    assert not exclusive(EDGE, SOME)
    assert not exclusive(negate(EDGE), negate(WRAP))


def test_implies():
    assert implies(all_of((EDGE, SOME)), negate(WRAP))
    assert not implies(any_of((EDGE, SOME)), SOME)


def test_nan_is_neither_below_nor_above():
    one = Const(F32, 1.0)
    assert not implies(TRUE, any_of((apply("lt", SCALE, one), apply("le", one, SCALE))))
