"""A C host keeps its programs in a folder."""

import ctypes as ct
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import opkiln
from opkiln.frontend.semantics import check_text
from tests.targets.c.building import compile_c, needs_c, write_host
from tests.targets.c.calling import CError, Host

pytestmark = needs_c
X = np.arange(8, dtype=np.float32)


def built(folder, factor):
    write_host(folder, [check_text(f"op times(x: f32[N]) -> (y: f32[N]) {{ y = {factor} * x }}")])
    return compile_c(folder, Path(__file__).with_name("counting.c"), "host.so", "-shared", "-fPIC")


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return built(tmp_path_factory.mktemp("host"), 2)


def start(library, folder, factor=2):
    """How many programs a new context compiles for one right result."""
    host = Host(library, opkiln.device().queue)
    compiled = ct.c_int.in_dll(host.c, "compiled")
    before = compiled.value
    try:
        host.call("keep_programs", host.context, bytes(folder))
        np.testing.assert_array_equal(host.run("times", x=X), factor * X)
    finally:
        host.close()
    return compiled.value - before


def test_a_second_start_compiles_nothing_and_a_damaged_entry_is_replaced(library, tmp_path):
    folder = tmp_path / "new"
    assert [start(library, folder), start(library, folder)] == [1, 0]
    (entry,) = folder.iterdir()
    good = entry.read_bytes()
    flipped = bytearray(good)
    flipped[len(good) // 2] ^= 1
    for damaged in b"", good[:-1], flipped, struct.pack("=Q", 2**63) + good[8:]:
        entry.write_bytes(damaged)
        assert [start(library, folder), start(library, folder)] == [1, 0]
    assert list(folder.iterdir()) == [entry]


def test_another_spec_or_driver_takes_no_stale_entry(library, tmp_path):
    folder, changed = tmp_path / "programs", built(tmp_path, 3)
    assert start(library, folder) == 1
    (old,) = folder.iterdir()
    assert start(changed, folder, 3) == 1
    (new,) = set(folder.iterdir()) - {old}
    new.write_bytes(old.read_bytes())
    assert start(changed, folder, 3) == 1
    ct.c_char.in_dll(ct.CDLL(str(changed)), "version").value = b"b"
    assert [start(changed, folder, 3), start(library, folder)] == [1, 0]


def test_contexts_that_start_together_leave_one_whole_entry(library, tmp_path):
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(start, [library] * 3, [tmp_path] * 3))
    assert (len(list(tmp_path.iterdir())), start(library, tmp_path)) == (1, 0)


def test_what_cannot_be_a_folder_is_refused(library, tmp_path):
    (tmp_path / "file").touch()
    for name, why in ("file", "Not a directory"), ("no/parent", "No such file"):
        with pytest.raises(CError, match=f"argument . opkiln: cannot keep programs in .*{name}: {why}"):
            start(library, tmp_path / name)
