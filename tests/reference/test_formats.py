import ml_dtypes
import numpy as np
import pytest

from opkiln.ir.types import Scalar
from opkiln.reference.formats import as_stored, bits_of, decode, dtype_of, encode, nearest

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
RANDOM_BITS = np.random.default_rng(0).integers(1 << 32, size=100_000, dtype=np.uint32)


@pytest.mark.parametrize("scalar", [Scalar.F16, Scalar.BF16, Scalar.F32])
def test_every_bit_pattern_survives_f64(scalar):
    bits = RANDOM_BITS if scalar is Scalar.F32 else np.arange(1 << 16, dtype=np.uint16)
    stored = bits.view(dtype_of(scalar))
    np.testing.assert_array_equal(decode(stored, scalar), stored.astype(np.float64))
    np.testing.assert_array_equal(bits_of(encode(decode(stored, scalar), scalar)), bits)


def test_bf16_rounds_as_ml_dtypes_does():
    values = np.concatenate([RANDOM_BITS, RANDOM_BITS >> 15 << 15]).view(np.float32)
    expected = values.astype(ml_dtypes.bfloat16).astype(np.float64)
    np.testing.assert_array_equal(nearest(values.astype(np.float64), Scalar.BF16), expected)


def test_other_byte_orders_and_bare_bits_are_read():
    assert as_stored(np.array([1.5], ">f4"), Scalar.F32).tolist() == [1.5]
    assert decode(as_stored(np.array([0x3FC0], np.uint16), Scalar.BF16), Scalar.BF16).tolist() == [1.5]
