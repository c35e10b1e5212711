"""Stores to `inout` tensors, and to positions that come from data, in each form and in the reference."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opkiln
from tests.schedules import everywhere

specs = opkiln.load(Path(__file__).with_name("updates.op"))


run = everywhere.run


def drawn(*shape, dtype="f4"):
    return np.random.default_rng(shape).integers(1, 9, shape).astype(dtype)


def i32(*values):
    return np.array(values, np.int32)


@pytest.mark.parametrize(("dtype", "width"), [("f4", 64), ("f2", 19), ("u1", 3)])
def test_only_the_stored_elements_change(run, dtype, width):
    cache, key, at = drawn(3, 5, width, dtype=dtype), drawn(3, width, dtype=dtype) + 10, i32(4, 0, 2)
    expected = cache.copy()
    expected[range(3), at] = key
    assert run(specs.append, cache, key, at) is None
    assert_array_equal(cache, expected)


def test_an_element_that_is_kept_keeps_its_bits(run):
    cache = np.full((1, 2, 4), 0x7FA00001, np.uint32)
    run(specs.append, cache.view(np.float32), np.zeros((1, 4), np.float32), i32(1))
    assert cache.tolist() == [[[0x7FA00001] * 4, [0] * 4]]


@pytest.mark.parametrize("outside", [-1, 5, 2**31 - 1])
def test_a_position_out_of_range_raises_and_writes_nothing_outside(run, outside):
    around = np.zeros((4, 7, 64), np.float32)
    with pytest.raises(IndexError, match=r"updates.op:4: cache\[b, at\[b\], d\] is outside cache"):
        run(specs.append, around[1:3, 1:6], drawn(2, 64), i32(outside, outside))
    assert not around.any()


def test_a_run_of_rows(run):
    cache, keys = drawn(2, 9, 32), drawn(2, 3, 32) + 10
    expected = cache.copy()
    expected[0, 6:9], expected[1, 1:4] = keys
    run(specs.append_run, cache, keys, i32(6, 1))
    assert_array_equal(cache, expected)


def test_a_run_along_the_lanes_stops_at_the_end_of_its_row(run):
    line, samples = drawn(2, 50), drawn(2, 37) + 10
    expected = line.copy()
    expected[0, 13:], expected[1, 2:39] = samples
    run(specs.write_run, line, samples, np.array([13, 2]))
    assert_array_equal(line, expected)
    around = np.zeros((3, 50), np.float32)
    with pytest.raises(IndexError):
        run(specs.write_run, around[1:2], samples[:1], np.array([20]))
    assert not around[::2].any()


def test_a_ring(run):
    ring, samples = drawn(2, 40), drawn(2, 37) + 10
    expected = ring.copy()
    expected[[[0], [1]], (np.arange(37) + np.array([[75], [-3]])) % 40] = samples
    run(specs.append_samples, ring, samples, i32(75, -3))
    assert_array_equal(ring, expected)
    with pytest.raises(IndexError, match="overflows"):
        run(specs.append_samples, ring, samples, i32(0, 2**31 - 2))


def test_a_store_under_an_if_is_not_checked_where_it_is_not_made(run):
    history, length = np.zeros((3, 4), np.int32), i32(1, 4, 3)
    run(specs.log, history, length, i32(7, 8, 9), np.array([True, False, True]))
    assert history.tolist() == [[0, 7, 0, 0], [0, 0, 0, 0], [0, 0, 0, 9]]
    assert length.tolist() == [2, 4, 4]


def test_a_position_from_a_reduction(run):
    counts, scores = np.ones((2, 40), np.int32), np.eye(40, dtype=np.float32)[[33, 2]]
    assert run(specs.tally, counts, scores).tolist() == [33, 2]
    assert_array_equal(counts, 1 + scores)


def test_a_product_goes_to_a_position_from_data(run):
    cache, x, w = drawn(30, 24), drawn(20, 16), drawn(24, 16)
    expected = cache.copy()
    expected[7:27] = x @ w.T
    run(specs.project, cache, x, w, np.array(7, np.int32))
    assert_array_equal(cache, expected)


def test_a_product_adds_to_a_tensor(run):
    c, a, b = drawn(37, 41), drawn(37, 400), drawn(400, 41)
    expected = c + a @ b
    run(specs.accumulate, c, a, b)
    assert_array_equal(c, expected)


def test_statements_run_in_turn(run):
    weight, velocity, gradient = drawn(3, 37), drawn(3, 37) * 2, drawn(3, 37) + 1
    expected = weight - (velocity / 2 + gradient), velocity / 2 + gradient
    run(specs.momentum, weight, velocity, gradient)
    assert_array_equal((weight, velocity), expected)


def test_a_block_reads_what_its_tensor_held_before(run):
    x, rows, links = np.arange(5000, dtype=np.float32), drawn(3, 70), i32([0, 5, 7], [2, 5, 0])
    expected = rows - rows.max(1, keepdims=True)
    run(specs.reverse, x)
    run(specs.center, rows)
    run(specs.follow, links)
    assert_array_equal(x, np.arange(5000)[::-1])
    assert_array_equal(rows, expected)
    assert links.tolist() == [[8, 5, 7], [2, 5, 1]]


def test_a_repeat_may_come_to_a_position_again(run):
    table, rows, ids = drawn(4, 20), drawn(5, 20), i32(3, 1, 3, 3, 0)
    expected = table.copy()
    np.add.at(expected, ids, rows)
    run(specs.add_rows, table, rows, ids)
    assert_array_equal(table, expected)


def test_an_output_that_is_written_may_be_stored_to_from_data(run):
    assert_array_equal(run(specs.one_hot, i32(4, 0, 4)), np.eye(5)[[4, 0, 4]])
    with pytest.raises(IndexError, match="is outside y"):
        run(specs.one_hot, i32(5))


def test_an_op_calls_one_that_updates(run):
    cache, at, key = drawn(2, 3, 8), i32(2, 0), drawn(2, 8)
    expected = cache.copy()
    expected[[0, 1], at] = 2 * key
    assert_array_equal(run(specs.step, cache, at, key), expected.sum((1, 2)))
    assert_array_equal(cache, expected)
    assert at.tolist() == [3, 1]


@pytest.mark.parametrize(("name", "others"), [("append", [(4, 64)]), ("append_run", [(4, 3, 64)])])
def test_an_update_costs_what_it_stores(name, others):
    def plan(length):
        shapes = [(4, length, 64), *others]
        return getattr(specs, name).plan(*(np.empty(shape, np.float32) for shape in shapes), i32(0, 0, 0, 0))

    (short,), (long,) = plan(8).kernels, plan(8000).kernels
    assert (long.groups, long.group_size, long.schedule) == (short.groups, short.group_size, "map")
    assert plan(8000).workspace_bytes == 0
