from importlib.resources import files

import pytest

from opkiln.frontend.semantics import check_file
from opkiln.passes import optimize
from tests.passes.specs import assert_guarantees

SPECS = sorted(path for path in files("opkiln.specs").iterdir() if path.name.endswith(".op"))


@pytest.mark.parametrize("path", SPECS, ids=lambda path: path.name)
def test_every_op_meets_the_guarantees(path):
    for op in check_file(path).ops:
        assert_guarantees(optimize(op))
