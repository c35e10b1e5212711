"""Searches the knobs that a manifest lists for one call's kernels, one knob at a time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from opkiln import timing
from opkiln.calling import ReadyCall, options
from opkiln.reference import Evaluation
from opkiln.targets.manifest import read
from opkiln_runtime import Device, Error, Op, Tensor
from opkiln_runtime.calls.op import for_device
from opkiln_runtime.steering import Steering, steer

# Values by (kernel, knob).
Knobs = dict[tuple[str, str], int]

# These record what the planner has proved about one call, so they cannot be carried over to others.
_PROOFS = ("INDEX", "RANK", "RAGGED", "STEP")
# A smaller gain than this, or than the spread, may be noise.
_LEAST_GAIN = 0.03


class WrongResultError(Error):
    """A kernel's result is outside its spec's bounds."""


@dataclass
class Search:
    op: Op
    device: Device
    tensors: Mapping[str, Tensor]
    others: Mapping[str, Any]
    expected: Evaluation
    say: Callable[[str], None]

    def run(self) -> Knobs:
        """The settings that beat the planner's own. Raises `WrongResultError` if even those give a wrong result."""
        best: Knobs = {}
        leader = self._checked(best)
        for knob, choices in self._knobs(leader).items():
            calls: dict[int | None, ReadyCall] = {None: leader}
            for value in choices:
                candidate = {**best, knob: value}
                if self._is_new(candidate, list(calls.values())):
                    try:
                        calls[value] = self._checked(candidate)
                    except Error as error:
                        self.say(f"{spelling(candidate)}: rejected: {error}")
            if len(calls) > 1 and (winner := self._race(knob, calls)) is not None:
                best[knob], leader = winner, calls[winner]
        return best

    def _knobs(self, call: ReadyCall) -> dict[tuple[str, str], list[int]]:
        launched = {launch.name for launch in call.plan.kernels}
        manifest = for_device(self.op, self.device).files("manifest.json")
        kernels = read(manifest)["ops"][self.op.definition.name]["kernels"]
        return {
            (kernel["name"], name): choices
            for kernel in kernels
            if kernel["name"] in launched
            for name, choices in kernel["knobs"].items()
            if name not in _PROOFS
        }

    def _is_new(self, knobs: Knobs, calls: list[ReadyCall]) -> bool:
        """Whether these settings keep the same kernels, and launch them in a way that no call does yet."""
        op = steer(self.op, Steering(knobs=knobs))
        launches = op.plan(**self.tensors, **self.others, **options(op, device=self.device)).kernels
        same_kernels = [launch.name for launch in launches] == [launch.name for launch in calls[0].plan.kernels]
        return same_kernels and all(launches != call.plan.kernels for call in calls)

    def _checked(self, knobs: Knobs) -> ReadyCall:
        call = ReadyCall(steer(self.op, Steering(knobs=knobs)), self.device, self.tensors, self.others)
        call.run()
        for output, expected in zip(call.outputs, self.expected.outputs.values(), strict=True):
            if mismatch := expected.compare(output.numpy()):
                raise WrongResultError(f"{self.op.definition.name}: {mismatch}")
        return call

    def _race(self, knob: tuple[str, str], calls: Mapping[int | None, ReadyCall]) -> int | None:
        """The value that clearly beats the leader, whose key is None, if any does."""
        times = timing.interleave({key: timing.device_stopwatch(self.device, call.run) for key, call in calls.items()})
        for value, time in times.items():
            self.say(f"{'.'.join(knob)}{' as planned' if value is None else f'={value}'}: {time}")
        fastest = min(times, key=lambda value: times[value].median)
        margin = max(_LEAST_GAIN, times[fastest].spread / 2, times[None].spread / 2)
        return fastest if times[fastest].median * (1 + margin) < times[None].median else None


def spelling(knobs: Knobs) -> str:
    return ", ".join(f"{kernel}.{name}={value}" for (kernel, name), value in knobs.items()) or "the planner's settings"
