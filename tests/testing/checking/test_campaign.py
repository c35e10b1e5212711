"""A check finds each kind of fault in a kernel or a planner, and reports it so that it can be run again."""

import textwrap
from dataclasses import replace

import pytest
from hypothesis import find

import opkiln
from opkiln.ir.types import Scalar
from opkiln.testing import calls, check
from opkiln.testing.checking import campaign
from opkiln.testing.checking.repro import Origin
from opkiln.testing.checking.settings import PROFILES
from opkiln.testing.drawing.solving import SIZES
from tests.testing.spoiled import DOUBLE, SOFTMAX, compiled, doubling_after, edited, impostor

LOOKUP = "op lookup(table: f32[V], ids: i32[N] in 0..V) -> (y: f32[N]) {\n for n in N {\n y[n] = %s\n }\n}\n"


def run(op, **changes):
    settings = replace(PROFILES["quick"], **{"builds": 1, "kernels": ("general",), **changes})
    return campaign.run_here(campaign.Job(op, Origin("faulty"), settings))


def script_of(failure):
    return textwrap.dedent(failure.partition("\n\n")[2])


def assert_reproduces(op, failure):
    with pytest.raises(AssertionError):
        exec(script_of(failure), {"faulty": op})


def test_a_softmax_that_is_off_by_one_part_in_ten_thousand_is_caught():
    op = impostor(SOFTMAX, SOFTMAX.replace("/ total", "/ total * 1.0001"))
    (failure,) = run(op, types=(Scalar.F32,)).failures
    assert failure.startswith("kernel softmax_general: y[0] is 1.0001")
    assert "expected 1.0 (between " in failure
    assert len(script_of(failure).splitlines()) < 10
    assert_reproduces(op, failure)


def test_an_f16_sum_that_accumulates_in_f16_is_caught():
    spec = "op total(x: f16[R, N]) -> (y: f16[R]) {\n for r in R {\n y[r] = %s\n }\n}\n"
    op = impostor(spec % "sum(x[r, k] for k in N)", spec % "fold(f32(f16(s + x[r, k])) for k in N with s = 0.0)")
    (failure,) = run(op).failures
    assert_reproduces(op, failure)


def test_a_fault_in_one_rare_value_shrinks_to_that_value():
    op = impostor(DOUBLE, DOUBLE.replace("x * 2", "x * 2 if x != -inf else 0.0"))
    (failure,) = run(op).failures
    assert "is 0.0, expected -inf" in failure
    assert "-np.inf], np.float32)" in failure or "(-np.inf, np.float32)" in failure or "-np.inf]]" in failure


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("data.y[affine_at(&g->y_at, p) + 1] = 1;", "which is outside the"),
        ("((__global float *)data.x)[affine_at(&g->x_at, p) - 1] = 1;", "the memory of the input x was written"),
    ],
)
def test_a_stray_write_is_caught(statement, message):
    op = doubling_after(statement)
    (failure,) = run(op).failures
    assert message in failure
    assert_reproduces(op, failure)


def test_an_element_that_is_never_written_is_caught():
    op = edited(
        DOUBLE, {"frames/general_lanes_returns.cl": ("output[affine_at(", "if (p.at[0] != 32) output[affine_at(")}
    )
    (failure,) = run(op).failures
    assert "expected 0.0 (exactly)" in failure
    assert_reproduces(op, failure)


def test_a_missing_index_error_is_caught():
    op = impostor(LOOKUP % "table[ids[n]]", LOOKUP % "table[ids[n]] ?? 0")
    assert "no IndexError was raised" in run(op, examples=80).failures[0]


def test_a_missing_or_a_needless_refusal_is_caught():
    spec = "op first(x: f32[N], n: int in 0..) -> (y: f32[N]) {\n y = x\n}\n"
    lax = spec.replace(" in 0..", "")
    assert run(impostor(spec, lax)).failures[0].startswith("an invalid call was not refused")
    assert any("raised ArgumentError" in failure for failure in run(impostor(lax, spec)).failures)


def test_false_examples_and_laws_fail():
    def failures(line):
        return run(compiled(DOUBLE.replace("\n}", f"\n    {line}\n}}"))).failures

    assert "has y[1] = 5.0, but the spec gives 4.0" in failures("example (x = [1.0, 2.0]) -> (y = [2.0, 5.0])")[0]
    assert "but the call succeeds" in failures('example (x = [1.0]) fails "x"')[0]
    assert 'the law "grows" does not hold' in failures('law "grows": y == abs(y)')[0]
    assert failures('law "halves back": y / 2 ~= x') == []


def test_a_spec_that_no_call_satisfies_fails():
    op = compiled('op never(x: f32[N]) -> (y: f32[N]) {\n require N * N == 2, "no"\n y = x\n}\n')
    tally = run(op)
    assert "no valid call was found" in tally.failures[0]
    assert tally.unreached == []


@pytest.mark.parametrize(
    "spec",
    [
        "op big(x: f32[N, 50000]) -> (y: f32[N, 50000]) {\n y = x * 2\n}\n",
        "op big(x: f32[N]) -> (y: f32[N]) {\n y = x * 2\n repeat t in 70 {\n y = y + 1\n }\n}\n",
    ],
    ids=["axis", "repeat"],
)
def test_an_op_whose_calls_are_never_small_is_checked(spec):
    tally = run(compiled(spec), examples=6)
    assert (tally.failures, tally.cases) == ([], 6)
    assert "expected" in run(impostor(spec, spec.replace("* 2", "* 3")), examples=6).failures[0]
    assert find(calls(compiled(spec)), lambda call: call["x"].size > 0)


def test_each_kernel_of_a_large_op_gets_its_cases_unless_their_number_is_given():
    def counts(settings):
        job = campaign.Job(compiled(SOFTMAX), Origin("softmax"), replace(settings, builds=1))
        return [batch.count for batch in campaign.batches(job, job.chooser())]

    assert min(counts(replace(PROFILES["default"], examples=20))) == len(SIZES)
    assert 20 <= sum(counts(PROFILES["default"].counted(20))) < 40


def test_a_kernel_that_no_call_reaches_is_named_with_its_guard():
    tally = run(compiled("op f(x: f32[N, 1]) -> (y: f32[N, 1]) {\n y = x\n}\n"), kernels=("f_transpose_cpu",))
    assert tally.failures == ["no call reaches the kernels that were asked for"]
    assert "f_transpose_cpu, whose guard is: unless its reads and its write are contiguous" in tally.unreached[0]


def test_a_fault_in_the_top_level_of_a_blocked_sum_is_caught_and_can_be_run_again():
    spec = "op total(x: f32[N]) -> (y: f32[]) {\n y = sum(x[k] for k in N)\n}\n"
    op = edited(spec, {"prelude.cl": ("ADD(t, levels[2], levels[1])", "levels[2]")})
    (failure,) = run(op, kernels=("total_row_cpu",), builds=4, examples=80).failures
    assert "options={" in failure
    assert_reproduces(op, failure)


@pytest.mark.parametrize(
    "edit", [(" + p.at[7] * affine->step[7]", ""), ("tiles[6]", "tiles[7]")], ids=["last ignored", "two confused"]
)
def test_fast_kernels_get_calls_whose_eight_axes_differ_and_cannot_merge(edit):
    op = edited(DOUBLE, {"prelude.cl": edit})
    settings = replace(PROFILES["quick"], kernels=("double_map_cpu",), builds=4, examples=80)
    # In a child, since such a kernel may write anywhere.
    *_, last = campaign.run_in_children([campaign.Job(op, Origin("faulty"), settings)], 1, quiet=True)
    assert last.tally.failures[0].startswith("kernel double_map_cpu")


def test_bounds_that_mean_nothing_fail_the_check():
    op = compiled("op noise(x: f32[N] in 1.0..2.0) -> (y: f32[N]) {\n y = sin(exp(x) * 1e9)\n}\n")
    assert "cases are inconclusive" in run(op).failures[0]


def test_while_many_cases_are_inconclusive_values_are_tame():
    job = campaign.Job(compiled(DOUBLE), Origin("op"), replace(PROFILES["quick"], builds=1, kernels=("general",)))
    batch = next(campaign.batches(job, job.chooser()))

    def wild(inconclusive):
        """Which of the cases hold a large value or NaN, if the first few are inconclusive."""
        stream, found = batch.stream(batch.harness()), []
        for number, case in enumerate(stream.cases(51)):
            found.append(not (abs(case.data["x"]) <= 500).all())
            if number < inconclusive:
                stream.avoid(case)
        return found

    assert any(wild(0)[1:24])
    tamed = wild(8)
    assert not any(tamed[1:24]) and any(tamed[24:])


def test_a_recurrence_whose_bounds_grow_gets_short_sequences():
    op = compiled("""
        op chaos(x: f32[L, N] in 0.1..0.9) -> (h: f32[N]) {
            h = 0.3
            repeat t in L {
                for n in N {
                    h[n] = sin(h[n] * 40 + x[t, n])
                }
            }
        }
    """)
    tally = run(op, examples=60)
    assert tally.failures == []
    assert "short ones are used" in tally.notes[0]


def test_a_seed_gives_the_same_report_again():
    op = impostor(SOFTMAX, SOFTMAX.replace("/ total", "/ total * 1.0001"))
    assert run(op, types=(Scalar.F32,), seed=3).failures == run(op, types=(Scalar.F32,), seed=3).failures != []


def test_a_crash_is_reported_with_its_call():
    op = doubling_after("__builtin_trap();")
    settings = replace(PROFILES["quick"], builds=1, kernels=("general",), device="cpu")
    *_, last = campaign.run_in_children([campaign.Job(op, Origin("faulty"), settings)], 1, quiet=True)
    assert "kernel double_general: the process died of SIG" in last.tally.failures[0]
    assert "op(x=x" in last.tally.failures[0]


def test_check_is_a_one_line_test():
    check(compiled(DOUBLE), profile="quick")
    with pytest.raises(AssertionError, match="double: kernel double_"):
        check(impostor(DOUBLE, DOUBLE.replace("x * 2", "x * 3")), profile="quick")
    with pytest.raises(TypeError, match="expected an op"):
        check(opkiln.compile(DOUBLE))


SAME = 'op same(x: qi8[N]) -> (y: qi8[N]) {\n for n in N { %s }\n law "same": %s\n}\n'


def test_a_law_is_held_to_a_result_that_the_call_requantizes():
    tally = run(compiled(SAME % ("y[n] = x[n]", "y == x")), examples=120)
    assert tally.failures == []
    assert tally.laws["same"] > 32
    (failure,) = run(compiled(SAME % ("code(y[n]) = code(x[n])", "y == x"))).failures
    assert 'the law "same" does not hold' in failure and "out_scale=" in failure


@pytest.mark.parametrize("law", ["y.scale == x.scale", "all(code(y[n]) == code(x[n]) for n in N)"])
def test_a_law_of_the_ops_own_quantization_is_excused_where_the_call_replaces_that(law):
    tally = run(compiled(SAME % ("y[n] = x[n]", law)))
    assert tally.failures == [] and tally.laws["same"] > 0


def test_a_kernel_must_be_right_outside_a_tensors_range():
    spec = "op root(x: f32[N] in 0.0..) -> (y: f32[N]) {\n y = sqrt(%s)\n}\n"
    assert "it must be NaN" in run(impostor(spec % "x", spec % "x if not x < 0 else 0.0")).failures[0]


@pytest.mark.parametrize("kind", ["gpu", "cpu"])
def test_a_device_that_runs_gpu_forms_gets_no_cpu_forms(kind, monkeypatch):
    dev = opkiln.device()
    monkeypatch.setattr(opkiln.Device, "kind", kind)
    monkeypatch.setattr(dev, "_traits", replace(dev._traits, target=dev._traits.target._replace(gpu=True)))
    job = campaign.Job(compiled(DOUBLE), Origin("op"), replace(PROFILES["default"], builds=4))
    chooser = job.chooser()
    variants = [batch.variant for batch in campaign.batches(job, chooser) if batch.variant.kernel]
    assert {variant.steering.gpu for variant in variants} == {True}
    assert {variant.kernel for variant in variants} == {each.name for each in job.kernels if each.form != "cpu"}
    assert chooser.unreached == []


def test_a_kernel_that_refuses_most_layouts_still_gets_odd_ones():
    op = compiled(DOUBLE)
    job = campaign.Job(op, Origin("op"), replace(PROFILES["quick"], builds=3, kernels=("double_transpose_cpu",)))
    batch = next(each for each in campaign.batches(job, job.chooser()) if each.variant.steering.knobs)
    harness = batch.harness()
    found = list(batch.stream(harness).cases(40))
    assert all(batch.variant.accepts(harness.plan(case).kernels) for case in found)
    assert sum(any(view.steps or view.gaps for view in case.arrangement.views.values()) for case in found) >= 10


def test_each_interleaving_build_shows_a_fault_in_its_second_tile():
    first_only = "tile_count(axes, 1 << 30 if interleaved else run, tile)"
    op = edited(DOUBLE, {"_schedules.py": ("tile_count(axes, run, tile)", first_only)})
    job = campaign.Job(op, Origin("op"), replace(PROFILES["default"], builds=5, kernels=("double_transpose_cpu",)))
    found = []
    for batch in campaign.batches(job, job.chooser()):
        if batch.variant.steering.knobs.get(("double_transpose_cpu", "INTERLEAVED")) and batch.number < 5:
            harness = batch.harness()
            found.append(any(harness.run(case).finding for case in batch.stream(harness).cases(len(SIZES))))
    assert len(found) >= 2 and all(found)
