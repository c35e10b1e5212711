"""Contractions with several sums and with packed weights, in shaders."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opkiln
from tests.schedules.test_contraction import whole
from tests.schedules.test_contraction_terms import SPECS, codes, unpacked
from tests.targets.gles.bounds import schedules

pytestmark = pytest.mark.sweep


def compiled(name):
    return getattr(opkiln.compile(re.search(rf"(?ms)^op {name}\b.*?^}}\n", SPECS)[0]), name)


def test_two_sums_share_an_operand(gles):
    op, x, w = compiled("gated"), whole(20, 203), whole(2, 70, 203)
    assert schedules(op, gles, x, w) == {"contraction"}
    assert_array_equal(op(x, w, device=gles), x @ w[0].T * np.maximum(x @ w[1].T, 1))


def test_packed_weights_are_read_in_digits(gles):
    op, x, w, scale = compiled("nibbles"), whole(13, 224), codes(20, 112), whole(20, 7, dtype=np.float16)
    assert schedules(op, gles, x, w, scale) == {"contraction"}
    assert_array_equal(op(x, w, scale, device=gles), x @ unpacked(w, scale, 32).T)
