"""The whole library, in the ways in which drivers differ. CI runs `test_a_form` on a second driver too."""

from dataclasses import replace
from random import Random

import pytest

import opkiln
from opkiln import ops
from opkiln.ir.expressions import Const
from opkiln.ir.types import STORABLE, Scalar
from opkiln.targets import manifest
from opkiln.testing.checking import campaign, repro
from opkiln.testing.checking.settings import PROFILES
from opkiln.testing.drawing import cases, solving
from opkiln.testing.drawing.arrangement import Arrangement, View
from opkiln.testing.drawing.statics import Coverage, valid_statics
from opkiln.testing.running.harness import Harness
from opkiln_runtime.steering import Steering, steer
from tests.targets.opencl.clang import compile_launch, needs_clang

pytestmark = pytest.mark.sweep

MANIFEST = manifest.read(ops.softmax.files("manifest.json"))["ops"]
FORMS = sorted({(kernel["schedule"], kernel["form"]) for entry in MANIFEST.values() for kernel in entry["kernels"]})
SETTINGS = replace(PROFILES["quick"], device="cpu")
TRANSPOSED = View(depths=(1, 0))
WITHOUT_F64 = "-target", "spir", "-Xclang", "-cl-ext=-cl_khr_fp64", "-fsyntax-only", "-w"


def job_of(name, **changes):
    op = getattr(ops, name)
    return campaign.Job(op, repro.origin_of(op, "cpu"), replace(SETTINGS, **changes))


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


@pytest.mark.parametrize(("name", "scalar"), [(name, each) for name in MANIFEST for each in floats_of(name)], ids=str)
def test_a_default_plan_is_right_contiguous_and_transposed(name, scalar):
    job = job_of(name)
    harness, plain = Harness(job.subject, steer(job.op, Steering()), "cpu"), usual_call(job, scalar)
    for case in plain, plain.arranged(Arrangement(dict.fromkeys(plain.inputs, TRANSPOSED))):
        outcome = harness.run(case)
        assert not outcome.finding, repro.report(job.subject, job.origin, Steering(), case, outcome.finding)
        assert outcome.kernels


@pytest.mark.parametrize(("schedule", "form"), FORMS)
def test_a_form_is_right_in_three_ops(schedule, form):
    """Or in all that have it. Ops of one stage come first, as they take the fewest builds."""
    offers = []
    for name, entry in MANIFEST.items():
        found = [each["name"] for each in entry["kernels"] if (each["schedule"], each["form"]) == (schedule, form)]
        offers += [(len({each["stage"] for each in entry["kernels"]}), name, kernel) for kernel in found[:1]]
    Random(schedule + form).shuffle(offers)
    passed = 0
    for _, name, kernel in sorted(offers, key=lambda offer: offer[0]):
        tally = campaign.run_here(job_of(name, kernels=(kernel,), builds=1, examples=16))
        # A manifest may list a kernel whose guard no call of this op can meet.
        if tally.kernels[kernel] or tally.cases:
            assert not tally.failures, tally.failures[0]
            passed += bool(tally.kernels[kernel])
        if passed == 3:
            break
    assert passed


@needs_clang
@pytest.mark.parametrize("name", MANIFEST)
def test_the_gpu_forms_compile_for_a_device_without_f64(name, monkeypatch):
    dev = opkiln.device("cpu")
    lacking = replace(dev._traits, kind="gpu", missing_types=frozenset({"f64"}))
    monkeypatch.setattr(dev, "_traits", lacking)
    monkeypatch.setattr(dev._backend, "traits", lacking)
    job, compiled = job_of(name), set()
    for variant in job.chooser().variants(job.kernels, 0, every_kernel=True):
        harness = Harness(job.subject, steer(job.op, variant.steering), "cpu")
        for launch in harness.plan(variant.witness).kernels:
            if launch.name not in compiled:
                compiled.add(launch.name)
                done = compile_launch(job.op, dev, launch, *WITHOUT_F64)
                assert done.returncode == 0, f"{' '.join(launch.options)}\n{done.stderr}"
    assert compiled


@needs_clang
def test_that_compiler_does_lack_f64():
    dev, op = opkiln.device("cpu"), steer(ops.add, Steering(gpu=True))
    (launch,) = op.plan(dev.empty((9,), "f64"), 1.0).kernels
    assert compile_launch(op, dev, launch, *WITHOUT_F64).returncode
    assert not compile_launch(op, dev, launch, "-target", "spir", "-fsyntax-only").returncode
