"""The whole library, in the ways in which drivers differ. CI runs `test_a_form` on a second driver too."""

import sys
from dataclasses import replace
from itertools import islice
from random import Random

import pytest

import opkiln
from opkiln import ops
from opkiln.ir.expressions import Const
from opkiln.ir.types import STORABLE, Scalar
from opkiln.testing.checking import repro
from opkiln.testing.drawing import cases, solving
from opkiln.testing.drawing.arrangement import Arrangement, View
from opkiln.testing.drawing.statics import Coverage, valid_statics
from opkiln.testing.running.harness import Harness
from opkiln_runtime.steering import Steering, steer
from tests.targets.opencl.clang import assembled, compile_launch, needs_clang
from tests.testing.library import KERNELS, STAGES, assert_they_run_and_are_right, job_of

pytestmark = pytest.mark.sweep

FORMS = sorted({(each["schedule"], each["form"]) for kernels in KERNELS.values() for each in kernels})
TRANSPOSED = View(depths=(1, 0))
WITH_F64 = "-target", "spir", "-fsyntax-only", "-w"
WITHOUT_F64 = *WITH_F64, "-Xclang", "-cl-ext=-cl_khr_fp64"


def floats_of(name):
    """An op that has neither still runs once."""
    offered = {each for domain in getattr(ops, name).definition.type_variables.values() for each in domain}
    return [each for each in (Scalar.F32, Scalar.F64) if str(each) in offered] or [None]


class Preferring(Coverage):
    def __init__(self, rng, scalar):
        super().__init__(rng)
        self.scalar = scalar

    def pick_type(self, variable, options, *, freely=False):
        return self.scalar if self.scalar in options else self.rng.choice(options)


def usual_call(job, scalar):
    """A call with the op's default options and, if it can have them, two last axes longer than the widest vector."""
    subject, rng = job.subject, Random(job.subject.name)
    defaults = {name: subject.unknowns.defaults.get(name) for name in subject.unknowns.static}
    fixed = {name: default.value for name, default in defaults.items() if isinstance(default, Const)}
    statics = valid_statics(subject, Preferring(rng, scalar), STORABLE, job.limits, fixed).statics
    assert scalar is None or scalar in statics.types.values()
    limits = replace(job.limits, turns=3)
    partials = [solving.construct(subject.unknowns, statics, rng, limits, size) for size in ("tiles", "vectors") * 6]
    calls = [(partial, case) for partial in partials if partial and (case := cases.outline(subject, partial))]

    def breadth(call):
        tensors = [*call[1].inputs.values(), *call[1].outputs.values()]
        return sum(min(size, 17) for each in tensors if all(each.shape) for size in each.shape[-2:])

    return cases.filled(subject, *max(calls, key=breadth), rng, "ordinary")


@pytest.mark.parametrize(("name", "scalar"), [(name, each) for name in KERNELS for each in floats_of(name)], ids=str)
def test_a_default_plan_is_right_contiguous_and_transposed(name, scalar):
    job = job_of(name, device="cpu")
    harness, plain = Harness(job.subject, steer(job.op, Steering()), "cpu"), usual_call(job, scalar)
    for case in plain, plain.arranged(Arrangement(dict.fromkeys(plain.inputs, TRANSPOSED))):
        outcome = harness.run(case)
        assert not outcome.finding, repro.report(job.subject, job.origin, Steering(), case, outcome.finding)
        assert outcome.kernels


def in_three_ops(schedule, form):
    """Or in all that have it. Ops of one stage come first, as they take the fewest builds."""
    offers = [
        (name, found[0])
        for name, kernels in KERNELS.items()
        if (found := [each["name"] for each in kernels if (each["schedule"], each["form"]) == (schedule, form)])
    ]
    Random(schedule + form).shuffle(offers)
    return sorted(offers, key=lambda offer: STAGES[offer[0]])[:3]


@pytest.mark.parametrize(("schedule", "form"), FORMS)
def test_a_form_is_right_in_three_ops(schedule, form):
    for name, kernel in in_three_ops(schedule, form):
        assert_they_run_and_are_right(name, [kernel], examples=16, device="cpu")


@needs_clang
@pytest.mark.parametrize("schedule", [schedule for schedule, form in FORMS if form == "gpu"])
def test_a_gpu_form_compiles_with_its_inline_ptx(schedule):
    for name, kernel in in_three_ops(schedule, "gpu"):
        assert not left_after_compiling(name, [kernel], assembled)


@pytest.mark.parametrize("name", sorted(KERNELS, key=lambda name: -len(KERNELS[name])))
def test_every_kernel_runs_and_is_right(name):
    assert_they_run_and_are_right(name, [each["name"] for each in KERNELS[name]], fewest=7, device="cpu")


def parsed(flags):
    def parse(op, device, launch):
        done = compile_launch(op, device, launch, *flags)
        assert done.returncode == 0, f"{' '.join(launch.options)}\n{done.stderr}"

    return parse


def left_after_compiling(name, wanted, compile_):
    """Finds a call for each of these kernels and compiles its build. Gives those for which there is no call."""
    job, left = job_of(name, kernels=tuple(wanted), device="cpu"), set(wanted)
    # With no limit on builds, the search spends no time on sharing them.
    for variant in islice(job.chooser().variants(job.kernels, sys.maxsize, every_kernel=True), len(wanted)):
        harness = Harness(job.subject, steer(job.op, variant.steering), "cpu")
        for launch in harness.plan(variant.witness).kernels:
            if launch.name in left:
                left.remove(launch.name)
                compile_(job.op, harness.device, launch)
        if not left:
            break
    return sorted(left)


@needs_clang
@pytest.mark.parametrize("name", KERNELS)
def test_every_kernel_has_a_call_and_compiles_without_f64_if_it_can(name, monkeypatch):
    dev = opkiln.device("cpu")
    lacking = replace(dev._traits, missing_types=frozenset({"f64"}))
    with monkeypatch.context() as patch:
        patch.setattr(dev, "_traits", lacking)
        patch.setattr(dev._backend, "traits", lacking)
        left = left_after_compiling(name, [each["name"] for each in KERNELS[name]], parsed(WITHOUT_F64))
    assert len(left) < len(KERNELS[name])
    assert not (left and left_after_compiling(name, left, parsed(WITH_F64)))


@needs_clang
def test_that_compiler_does_lack_f64():
    dev, op = opkiln.device("cpu"), steer(ops.add, Steering(gpu=True))
    (launch,) = op.plan(dev.empty((9,), "f64"), 1.0).kernels
    assert compile_launch(op, dev, launch, *WITHOUT_F64).returncode
    assert not compile_launch(op, dev, launch, *WITH_F64).returncode
