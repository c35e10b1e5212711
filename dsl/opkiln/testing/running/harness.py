"""Runs cases on a device and judges what comes out."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from opkiln import reference
from opkiln.ir.expressions import Attribute, Convert, Load, Widen, walk
from opkiln.ir.program import Law, blocks
from opkiln.reference.precision import Precision, for_launches
from opkiln.testing.drawing import cases
from opkiln.testing.drawing.arrangement import GUARD
from opkiln.testing.drawing.cases import Case
from opkiln.testing.drawing.memory import Memory
from opkiln.testing.drawing.subject import Subject
from opkiln.testing.drawing.values import Array
from opkiln.testing.running import oclgrind
from opkiln.testing.running.cancelling import only_cancels
from opkiln.testing.running.findings import Finding, Outcome, is_inconclusive
from opkiln_runtime import Device, DeviceError, Op, Plan, Tensor, device
from opkiln_runtime.abi import WORKSPACE, Launch, Layout
from opkiln_runtime.dtypes import CODES
from opkiln_runtime.errors import UnsupportedError

# A kernel's name with its build options.
Build = tuple[str, tuple[str, ...]]


def builds_of(launches: tuple[Launch, ...]) -> frozenset[Build]:
    return frozenset((launch.name, launch.options) for launch in launches)


class Harness:
    """One op, steered or mutated, on the device of a given name.

    Unless it `confirms`, a wrong result on Oclgrind is not held against a CPU driver's.
    """

    def __init__(self, subject: Subject, op: Op, where: str | None, *, confirms: bool = True) -> None:
        self.subject, self.op, self._confirms = subject, op, confirms
        self._log = oclgrind.start() if where == oclgrind.NAME else None
        self.device = device(where)
        # Oclgrind sees where a buffer ends, and a guard would hide a read past the tensor from it.
        self.guard = 0 if self._log else GUARD
        # A CPU form reads, and drops, lanes that lie between an input's elements. If an output is there too,
        # Oclgrind calls that a race.
        self.may_share = not self._log or op._planner.wants_gpu_forms(self.device._traits)
        self.precision = reference.BY_LANGUAGE[self.device._traits.target.language]
        self.lacking = self.device._traits.missing_types

    def supports(self, case: Case) -> bool:
        try:
            _ = self.plan(case).kernels
        except Exception as error:  # Running the case reports any other error.
            return not isinstance(error, UnsupportedError)
        return True

    def plan(self, case: Case) -> Plan:
        """Allocates nothing and builds nothing."""
        layouts = {name: place.layout for name, place in Memory(case).places.items()}
        return self.op.plan(**self._keywords(case, layouts, device=self.device))

    def run(self, case: Case, *, laws: bool = False, evaluation: reference.Evaluation | None = None) -> Outcome:
        evaluation = evaluation or cases.evaluate(self.subject, case, self.precision)
        kernels: tuple[str, ...] = ()
        try:
            plan = self.plan(case)
            kernels = tuple(dict.fromkeys(launch.name for launch in plan.kernels))
            if (precision := for_launches(self.precision, plan.kernels)) is not self.precision:
                evaluation = cases.evaluate(self.subject, case, precision)
            outcome = self._run(case, plan, evaluation, precision if laws else None)
        except Exception as error:  # On a valid call, any error is a finding.
            outcome = Outcome(Finding("error", f"a valid call raised {type(error).__name__}: {error}"))
        finding = outcome.finding and replace(outcome.finding, kernels=kernels)
        return replace(outcome, finding=finding, kernels=kernels)

    def _keywords(self, case: Case, tensors: Mapping[str, Any], **options: Any) -> dict[str, Any]:
        inputs, out = {name: tensors[name] for name in case.inputs}, tuple(tensors[name] for name in case.outputs)
        return case.keywords(self.subject, inputs, out=out or None, window=case.window, **options)

    def _run(self, case: Case, plan: Plan, evaluation: reference.Evaluation, laws: Precision | None) -> Outcome:
        """`laws` is the precision to judge those by, if they are to be."""
        if finding := self._inference(case):
            return Outcome(finding)
        memory = Memory(case)
        before = memory.initial()
        before[WORKSPACE] = np.full(plan.workspace_bytes + case.arrangement.guard, case.arrangement.poison, np.uint8)
        buffers = {name: self.device.tensor(flat) for name, flat in before.items()}
        tensors = {name: _view(self.device, buffers[at.buffer], at.layout) for name, at in memory.places.items()}
        workspace = self.device.workspace(buffers[WORKSPACE][: plan.workspace_bytes]) if plan.workspace_bytes else None

        raised = None
        try:
            self.op(**self._keywords(case, tensors, workspace=workspace))
            self.device.wait()
        except IndexError as error:
            raised = str(error)
        if self._log and (report := self._log.take()):
            return Outcome(Finding("oclgrind", f"Oclgrind reports:\n{report}"))

        after = {name: tensor._read() for name, tensor in buffers.items()}
        before[WORKSPACE][: plan.workspace_bytes] = after[WORKSPACE][: plan.workspace_bytes]
        for name in before:
            if (position := memory.stray(name, before[name], after[name])) is not None:
                return Outcome(_stray(case, name, position))
        if raised is not None or evaluation.faults:
            outcome = _checked_reads(case, evaluation, raised) or self._judge(case, memory, after, evaluation, None)
        else:
            outcome = self._judge(case, memory, after, evaluation, laws)
        in_doubt = self._log and self._confirms and outcome.finding
        return self._second_opinion(case, evaluation, laws is not None) if in_doubt else outcome

    def _second_opinion(self, case: Case, evaluation: reference.Evaluation, laws: bool) -> Outcome:
        """Oclgrind gets some vector comparisons wrong, so a wrong result counts only if a CPU driver gives one too."""
        try:
            other = Harness(self.subject, self.op, "cpu")
        except DeviceError:
            return Outcome()
        guarded = replace(case, arrangement=replace(case.arrangement, guard=other.guard))
        return other.run(guarded, laws=laws, evaluation=evaluation) if other.supports(guarded) else Outcome()

    def _inference(self, case: Case) -> Finding | None:
        """A run is given its outputs, so this is where the planner's own shapes, types and scales are seen."""
        planned = self.op.plan(**case.keywords(self.subject, case.inputs)).outputs
        for (name, expected), found in zip(case.outputs.items(), planned, strict=True):
            quantization = (expected.scale, expected.zero_point) if expected.dtype in CODES else (None, None)
            if (found.type, found.shape, found.scale, found.zero_point) != (*expected[:2], *quantization):
                wanted = f"{expected.dtype}{list(expected.shape)} with scale and zero point {quantization}"
                return Finding("inference", f"the plan makes {name} {found!r}, but the spec makes it {wanted}")
        return None

    def _judge(
        self,
        case: Case,
        memory: Memory,
        after: Mapping[str, Array],
        evaluation: reference.Evaluation,
        laws: Precision | None,
    ) -> Outcome:
        results = {name: memory.places[name].within(after[memory.places[name].buffer]) for name in case.written}
        results = {name: np.array(view, order="C") for name, view in results.items()}
        return judge(self.subject, case, results, evaluation, laws)


def judge(
    subject: Subject,
    case: Case,
    results: Mapping[str, Array],
    evaluation: reference.Evaluation,
    law_precision: Precision | None = None,
) -> Outcome:
    """Holds results against the bounds and, if there is a precision to judge them by, against the laws."""
    for name, output in evaluation.outputs.items():
        if mismatch := output.compare(results[name], case.window):
            return Outcome(Finding("value", str(mismatch), mismatch=mismatch))
    held = []
    # `out_scale=` rounds and clamps a result once more, and a law speaks of the values before that.
    requantized = "out_scale" in case.options and any(each.dtype in CODES for each in case.inputs.values())
    if law_precision is not None:
        call = case.types, case.arguments, case.quantization
        for law in subject.checked.laws:
            whole = None if case.window else results
            try:
                verdict = reference.check_law(
                    subject.checked, law, *call, outputs=whole, precision=law_precision, unrounded=requantized
                )
            except ValueError as error:
                return Outcome(
                    Finding("law", f'{law.where}: the law "{law.name}" makes a call that is refused: {error}')
                )
            if verdict == "fails" and not (requantized and _reads_codes(law, case)):
                return Outcome(Finding("law", f'{law.where}: the law "{law.name}" does not hold'))
            held += [law.name] * (verdict == "holds")
    inconclusive = is_inconclusive(evaluation) and not only_cancels(subject.checked, case, evaluation)
    return Outcome(inconclusive=inconclusive, laws_held=tuple(held))


def _reads_codes(law: Law, case: Case) -> bool:
    """Whether a law speaks of an output's codes, scale or zero point, which `out_scale=` overrules."""
    stored = [store.value for block in blocks(law.body) for store in block.stores]
    nodes = [node for node in walk(law.when, law.claim, *stored) if not isinstance(node, Widen)]
    parts = [child for node in nodes for child in ((node.value,) if isinstance(node, Convert) else node.children)]
    return any(
        (isinstance(part, Load) and part.tensor.name in case.outputs)
        or (isinstance(part, Attribute) and part.tensor in case.outputs and part.name in ("scale", "zero_point"))
        for part in parts
    )


def _view(target: Device, flat: Tensor, layout: Layout) -> Tensor:
    view = flat.strided(layout.shape, layout.strides, layout.offset)
    return target.tensor(view, scale=layout.scale, zero_point=layout.zero_point) if layout.dtype in CODES else view


def _stray(case: Case, buffer: str, position: int) -> Finding:
    if buffer == WORKSPACE:
        text = f"byte {position} was written, which is past the end of the workspace"
    elif buffer in case.written or buffer == case.arrangement.shared:
        box = "the window" if case.window else "the output"
        text = f"element {position} of the memory around {buffer} was written, which is outside {box}"
    else:
        text = f"the memory of the input {buffer} was written, at element {position}"
    return Finding("stray", text, place=(buffer, position))


def _checked_reads(case: Case, evaluation: reference.Evaluation, raised: str | None) -> Outcome | None:
    """The verdict where a read may be out of range, or None if the values can still be judged."""
    if raised is not None:
        return Outcome(None if evaluation.faults else Finding("error", f"every read is in range, yet: {raised}"))
    # The read may be needed only outside the window.
    if evaluation.must_fault and case.window is None:
        return Outcome(Finding("unchecked", f"no IndexError was raised for {evaluation.faults[0]}"))
    return Outcome(inconclusive=True) if evaluation.fault else None
