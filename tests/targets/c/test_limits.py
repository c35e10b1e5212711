"""The C host, on a device that has no more than OpenCL promises."""

import ctypes as ct
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import opkiln
from opkiln.frontend.semantics import check_text
from tests.targets.c.building import compile_c, needs_c, write_host
from tests.targets.c.calling import CError, Host

pytestmark = needs_c
# Each read has an affine of its own in the geometry, which so has over 1,024 bytes.
READS = 30
SPEC = f"""
op many(x: f32[{READS}, N], at: i32[N]) -> (y: f32[N]) {{
    for i in N {{ y[i] = x[0, at[i]] + {" + ".join(f"x[{row}, i]" for row in range(READS))} }}
}}
op third<T: number>(x: T[*S]) -> (y: T[*S]) {{ y = saturate((f64(x) if T is i32 else f32(x)) / 3) }}
"""
X, AT = np.arange(READS * 5, dtype=np.float32).reshape(READS, 5), np.int32([4, 3, 2, 1, 0])


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    package = write_host(folder, [check_text(SPEC)])
    assert len(package.many.plan(X, AT).kernels[0].geometry) > 1024
    library = compile_c(folder, Path(__file__).with_name("small_device.c"), "host.so", "-shared", "-fPIC")

    def open_host(most_argument_bytes=1024, is_embedded=False):
        ct.c_size_t.in_dll(ct.CDLL(library), "most_argument_bytes").value = most_argument_bytes
        ct.c_int.in_dll(ct.CDLL(library), "is_embedded").value = is_embedded
        return closing(Host(library, opkiln.device().queue))

    return open_host


def test_arguments_fit_the_devices_limit(opened):
    with opened() as host:
        for x, at in ((X, AT), (X[:, :3], AT[2:])):
            np.testing.assert_array_equal(host.run("many", x=x, at=at), x[0, at] + x.sum(0))
        with pytest.raises(CError, match=r"index \| many"):
            host.run("many", x=X, at=AT + 1)


def test_too_many_tensors_are_refused_by_name(opened):
    message = r"device \| many: .* the 3 tensors of many_\w+ do not fit in the device's 40 bytes"
    with opened(most_argument_bytes=40) as host, pytest.raises(CError, match=message):
        host.run("many", x=X, at=AT)


def test_only_a_call_that_computes_in_f64_needs_it(opened):
    with opened() as host:
        assert host.run("third", x=np.int16([30, 61])).tolist() == [10, 20]
        with pytest.raises(CError, match=r"device \| third: .* it computes in f64, which the device does not have"):
            host.run("third", x=np.int32([30]))


def test_the_embedded_profile_is_refused_by_name(opened):
    with pytest.raises(CError, match=r"device \| .* has only OpenCL's embedded profile"):
        opened(is_embedded=True)
