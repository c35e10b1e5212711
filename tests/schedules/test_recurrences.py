"""A `repeat` in one launch: each spelling is held to the reference, in both forms and with launches for each turn."""

from pathlib import Path

import numpy as np
import pytest

import opkiln
from opkiln_runtime.steering import Steering, steer

specs = opkiln.load(Path(__file__).parent / "specs" / "recurrences.op")
either_form = pytest.mark.parametrize("gpu", [False, True], ids=["cpu", "gpu"])


def numbers(*shape, dtype=np.int32, low=-9):
    return np.random.default_rng([len(shape), *shape]).integers(low, 10, shape).astype(dtype)


def fractions(*shape):
    return np.random.default_rng(shape).random(shape, np.float32)


CALLS = {
    "scan": (fractions(3, 40, 37), fractions(3, 40, 37) - 0.5),
    "backwards": (numbers(19, 70), numbers(19, 70, low=0)),
    "either_way": (numbers(11, 43), -1, True),
    "second_order": (numbers(50, dtype=np.int16),),
    "seeded": (numbers(9, 20), numbers(20)),
    "kept": (numbers(10, 3, 21, dtype=np.int8), numbers(3, 21, dtype=np.int64)),
    "looked_up": (numbers(10, 33), numbers(12, low=0), numbers(12, low=3)),
    "selective": (fractions(2, 9, 19), fractions(2, 9, 19) / 2, -fractions(19, 5), fractions(2, 9, 5)),
    "diffused": (numbers(11, 5, 7, dtype=np.uint8), 5),
    "first_row_apart": (numbers(2, 6, 19), numbers(19, 3)),
    "last_row_apart": (numbers(7, 20),),
    "waves": (numbers(6, 9), 7),
}


def assert_as_reference(op, *arguments):
    found, expected = op(*arguments), op.reference(*arguments)
    for ours, theirs in zip(
        *((each if isinstance(each, tuple) else [each]) for each in (found, expected)), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5)


def schedules(op, *arguments):
    return [each.schedule for each in op.plan(*arguments).kernels]


@either_form
@pytest.mark.parametrize("name", CALLS)
def test_a_loop_is_one_launch_with_no_workspace(name, gpu):
    op = steer(getattr(specs, name), Steering(gpu))
    assert schedules(op, *CALLS[name]) == ["recurrence"]
    assert op.plan(*CALLS[name]).workspace_bytes == 0
    assert_as_reference(op, *CALLS[name])


@pytest.mark.parametrize(("name", "arguments"), [("first_apart", numbers(13, 30)), ("nested", numbers(8, 5))])
def test_an_output_may_be_started_before_the_loop(name, arguments):
    assert schedules(getattr(specs, name), arguments)[1:] == ["recurrence"]
    assert_as_reference(getattr(specs, name), arguments)


@pytest.mark.parametrize("length", [0, 1, 7, 8, 9, 16, 23])
def test_rows_that_run_along_the_turns_go_through_squares(length):
    x = numbers(11, length + 2)[::-1, 1:-1]
    for reverse in (False, True):
        assert_as_reference(specs.either_way, x, -1, reverse)
    assert length < 2 or "-DTILE=1" in specs.either_way.plan(x, -1, True).kernels[0].options


def test_a_loop_without_turns_hands_its_first_state_over():
    start = numbers(20)
    np.testing.assert_array_equal(specs.seeded(numbers(0, 20), start)[1], start)


def test_each_step_reports_its_own_faults():
    table, ids, moves = CALLS["looked_up"]
    with pytest.raises(IndexError, match="ids"):
        specs.looked_up(table, np.where(np.arange(12) == 11, 10, ids).astype(np.int32), moves)
    with pytest.raises(IndexError, match="moves"):
        specs.looked_up(table, ids, np.where(np.arange(12) == 5, -1, moves).astype(np.int32))


def test_a_plan_does_not_grow_with_the_turns():
    def plan(length):
        rows = np.broadcast_to(np.float32(0), (2, length, 64))
        return specs.selective.plan(rows, rows, fractions(64, 16), rows[..., :16])

    short, long = plan(2), plan(200_000)
    assert len(long.kernels) == len(short.kernels) == 1
    assert long.workspace_bytes == 0


def test_a_history_that_must_be_kept_leaves_its_loop_elementwise():
    u, w = numbers(2, 500, 64), numbers(64, 512)
    assert schedules(specs.read_twice, u, w)[0] == "recurrence"
    assert len(schedules(specs.read_twice, u, w)) < 8
    assert_as_reference(specs.read_twice, *CALLS["first_row_apart"])


def test_a_step_under_a_condition_runs_once_in_each_turn():
    """PoCL ran it twice in this build."""
    knobs = {("first_row_apart_repeat_steps_cpu", name): 1 for name in ("TILE", "RAGGED")}
    assert_as_reference(steer(specs.first_row_apart, Steering(False, knobs=knobs)), *CALLS["first_row_apart"])


def test_state_that_does_not_fit_on_chip_takes_a_launch_for_each_turn():
    x = numbers(4, 300, 1 + opkiln.device()._traits.target.local_bytes // 600, dtype=np.uint8)
    assert "recurrence" not in schedules(specs.diffused, x, 2)
    assert_as_reference(specs.diffused, x, 2)


def test_launches_for_each_turn_keep_only_the_latest_state():
    op = steer(specs.selective, Steering(kernels=frozenset()))
    assert op.plan(*CALLS["selective"]).workspace_bytes < 2 * (2 * 19 * 5 * 4)
    assert_as_reference(op, *CALLS["selective"])


@pytest.mark.parametrize("length", [0, 3])
def test_a_block_without_elements_reads_nothing(length):
    assert_as_reference(specs.leading, numbers(5, length), 4)


@either_form
def test_each_turn_rounds_if_the_loop_runs(gpu):
    op, x = steer(specs.counted, Steering(gpu)), np.float32([-1.5454458])
    np.testing.assert_array_equal(op(x, 0, 4), np.cumsum([*x, *[1] * 70], dtype=np.float32)[-1:])
    np.testing.assert_array_equal(op(x, 0, 3), x)


def test_a_loop_that_nothing_reads_still_checks_its_data():
    op = opkiln.compile("""
    op f(x: f32[N], at: i32[N]) -> (y: f32[N]) {
        temp t: f32[N]
        repeat turn in 3 {
            for n in N { t[n] = x[at[n] + turn] }
        }
        y = x
    }""").f
    x = np.arange(4, dtype=np.float32)
    np.testing.assert_array_equal(op(x, np.int32([0, 1, 0, 1])), x)
    with pytest.raises(IndexError):
        op(x, np.int32([0, 2, 0, 1]))
