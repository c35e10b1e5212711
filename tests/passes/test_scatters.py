import numpy as np
import pytest

import opkiln
from opkiln.ir.expressions import Reduce
from tests.passes.specs import Optimized

SEARCHES = {
    "last": "max(k for k in K if keys[r, k] == j)",
    "first": "min(k for k in K if j == keys[r, k])",
    "filtered": "max(k for k in K if k % 2 == 0 and keys[r, k] == j and j != 3 and keys[r, k] != 1)",
    "values": "max(i32(keys[r, k]) * k - 9 for k in K if keys[r, k] == j)",
    "two indices": "max(u * K + k for u in R, k in K if keys[u, k] == j)",
    "two keys": "max(k for k in K if keys[0, k] == r and keys[1, k] == j)",
    "ordinal": "max(k for k in K if keys[0, k] == r * size + j)",
}


def spec_of(search):
    return f"""
        op f(keys: i64[R, K], size: int in 0..) -> (y: i64[R, size]) {{
            require R >= 2, "too few rows"
            for r in R, j in size {{ y[r, j] = {search} }}
        }}"""


@pytest.mark.parametrize("search", SEARCHES.values(), ids=SEARCHES)
def test_a_search_becomes_a_fill_and_a_scatter(search):
    spec = Optimized(spec_of(search))
    assert [[store.scatter for store in block.stores] for block in spec.blocks] == [[False], [True], [False]]
    assert not spec.nodes(Reduce)


@pytest.mark.parametrize("name", ["first", "filtered", "two keys", "ordinal"])
def test_kernels_find_what_the_search_finds(name):
    op = opkiln.compile(spec_of(SEARCHES[name])).f
    keys = np.random.default_rng(3).integers(-2, 9, (3, 11))
    keys[0, 10] = 2**32 + 1
    assert np.array_equal(op(keys, size=7), op.reference(keys, size=7))


@pytest.mark.parametrize(
    "search",
    [
        "max(k for k in K if keys[r, k] == j and k > j)",
        "max(k + j for k in K if keys[r, k] == j)",
        "max(k for k in K if keys[r, k] == 2 * j)",
        "sum(k for k in K if keys[r, k] == j)",
    ],
)
def test_other_searches_are_left_alone(search):
    assert len(Optimized(spec_of(search)).blocks) == 1
