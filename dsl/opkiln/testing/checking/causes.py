"""Says whether the spec, opkiln or the driver is the likely cause of a failure, by running it on a second driver."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from opkiln.testing.checking import repro
from opkiln.testing.checking.repro import Origin
from opkiln.testing.drawing.cases import Case
from opkiln.testing.drawing.subject import subject_of
from opkiln.testing.running import oclgrind
from opkiln.testing.running.findings import Finding, Tally
from opkiln.testing.running.harness import Harness
from opkiln.testing.running.workers import Lost, Send
from opkiln_runtime import Device, DeviceError, Op
from opkiln_runtime.backends.opencl import drivers
from opkiln_runtime.steering import Steering, steer


@dataclass(frozen=True)
class Asking:
    """Sent before the call goes to the second driver, so that it is known if the process dies."""

    driver: str


@dataclass(frozen=True, eq=False)
class Failure:
    """A call that failed. As a task, it sends a `Tally` with its report. It runs nothing on the device that failed."""

    op: Op
    origin: Origin
    where: str | None
    steering: Steering
    case: Case
    finding: Finding
    # What the report starts with.
    place: str = ""

    def __call__(self, send: Send) -> None:
        send(self.tally(self._evident() or self._from_second_driver(send)))

    def tally(self, cause: str = "") -> Tally:
        text = repro.report(subject_of(self.op), self.origin, self.steering, self.case, self.finding, cause)
        return Tally(failures=[self.place + text])

    def lost(self, asking: Asking | None, lost: Lost) -> Tally:
        """The report, if this task's own process died or hung. A simulator may just be slow."""
        if asking is None or (lost.hung and asking.driver == "Oclgrind"):
            return self.tally(self._unconfirmed())
        return self.tally(_fails_too(asking.driver, lost.reason))

    def _evident(self) -> str | None:
        if self.finding.kind == "law":
            return "the spec, since the kernel's values are those that its body gives, and they break its law"
        if self.finding.kind == "inference" or (self.finding.kind == "error" and not self.finding.kernels):
            return "opkiln, since the fault lies in its planning, before any kernel runs"
        if self.finding.kind == "oclgrind":
            return "opkiln, since no kernel that it writes may do this, whatever the spec"
        return None

    def _from_second_driver(self, send: Send) -> str:
        subject = subject_of(self.op)
        own = Harness(subject, steer(self.op, self.steering), self.where)
        if own.device._traits.target.language != "opencl":
            return self._unconfirmed()
        same_form = replace(self.steering, gpu=own.op._planner.wants_gpu_forms(own.device._traits))
        kernels = [launch.name for launch in own.plan(self.case).kernels]
        for where in _others(own.device):
            try:
                other = Harness(subject, steer(self.op, same_form), where, confirms=False)
            except DeviceError:
                continue
            case = replace(self.case, arrangement=replace(self.case.arrangement, guard=other.guard))
            # A CPU form would exhaust a GPU.
            fits = (same_form.gpu or other.device.kind != "gpu") and other.supports(case)
            if not fits or [launch.name for launch in other.plan(case).kernels] != kernels:
                continue
            if (driver := _driver(other.device)) == _driver(own.device):
                continue
            send(Asking(driver))
            if not (finding := other.run(case).finding):
                return f"the driver ({_driver(own.device)}), since the same kernel passes this call on {driver}"
            # Oclgrind sees races that are none where a CPU form's output lies in its input.
            if other.may_share or not case.arrangement.shared or "race" not in finding.text:
                return _fails_too(driver, " ".join(finding.text.splitlines()[:2]))
        return self._unconfirmed()

    def _unconfirmed(self) -> str:
        # Kernels mask their reads and writes, whatever the spec, while a driver has passed a test of its values.
        guess = "the driver" if self.finding.kind == "crash" else "opkiln"
        return f"{guess}, but no second driver could run this call to confirm it (Oclgrind or PoCL may)"


def _fails_too(driver: str, how: str) -> str:
    return f"opkiln, since the same kernel fails on {driver} too: {how}"


def _others(own: Device) -> Iterator[str]:
    """A name for each of the other drivers. Oclgrind is the slowest, and has faults of its own."""
    names = [each.platform.name for each in sorted(drivers.installed(), key=drivers.standing)]
    for name in dict.fromkeys([*(name for name in names if name.lower() != oclgrind.NAME), oclgrind.NAME]):
        if name.lower() not in _driver(own).lower():
            yield name


def _driver(opened: Device) -> str:
    return "CUDA" if opened.queue is None else str(opened.queue.device.platform.name)
