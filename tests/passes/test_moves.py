import numpy as np
import pytest

from opkiln.ir.conditions import bare
from opkiln.ir.expressions import Apply, Checked, Convert, Load, Widen
from opkiln.reference import Operand
from tests.passes.specs import AS_WRITTEN, USER, Optimized

CHAIN = """
import movement
op f<T: any>(x: T[M, N], value: T) -> (y: T[N + 3, M]) {
    y = pad(
        permute(pad(x, before = (0, 1), after = (0, 1), value = value), order = (1, 0)),
        before = (1, 0), after = (0, 0), value = value,
    )
}
"""


def is_moved(value):
    match bare(value):
        case Apply(operation="select", operands=(_, a, b)):
            return is_moved(a) and is_moved(b)
        case Checked(value=inner) | Convert(value=Widen(value=inner)):
            return is_moved(inner)
        case other:
            return isinstance(other, Load) or other.on_host


@pytest.mark.parametrize(
    ("text", "name"),
    [((AS_WRITTEN / "movement.op").read_text(), "pad"), (USER.read_text(), "embedding"), (CHAIN, "f")],
    ids=["pad", "embedding", "chain"],
)
def test_narrowing_meets_widening(text, name):
    (block,) = Optimized(text, name).blocks
    assert is_moved(block.stores[0].value)


def test_a_chain_of_moves_keeps_bits_and_codes():
    spec = Optimized(CHAIN)
    signalling = np.array([[0x7C01, 0x8000]], np.uint16).view(np.float16)
    assert spec.agrees({"T": "f16"}, x=signalling, value=1)[0].view(np.uint16)[2:4, 0].tolist() == [0x7C01, 0x8000]
    spec.agrees({"T": "qi8"}, x=Operand(np.array([[-128, 127]], np.int8), 0.1, 3), value=1)
