import numpy as np
import pytest

from tests.passes.specs import Optimized, data


@pytest.mark.parametrize(("length", "blocks"), [(256, 2), (9, 1)])
def test_only_a_long_loop_of_a_literal_length_leaves_a_block_that_repeats_it(length, blocks):
    spec = Optimized(f"""
        op f(x: i32[M, N], table: i32[M, {length}]) -> (y: i32[M, N]) {{
            for m in M, n in N {{ y[m, n] = x[m, n] - min(table[m, k] for k in {length} if table[m, k] > 0) }}
        }}""")
    assert len(spec.blocks) == blocks
    spec.agrees(x=data(3, 5, dtype=np.int32), table=data(3, length, dtype=np.int32))
