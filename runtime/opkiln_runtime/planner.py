"""One op's way from a bound call to a routine, with what it has worked out before."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence

from opkiln_runtime import planning, tuning
from opkiln_runtime.abi import Definition, Launch, Layout
from opkiln_runtime.backend import GroupTooLargeError, Traits
from opkiln_runtime.binding import Bound
from opkiln_runtime.bounded import Bounded
from opkiln_runtime.devices import Device
from opkiln_runtime.errors import DeviceError
from opkiln_runtime.planning import Planned
from opkiln_runtime.routine import Built, Routine
from opkiln_runtime.steering import Steering
from opkiln_runtime.windows import Box

CACHED_CALLS = 256


class Planner:
    def __init__(self, definition: Definition, files: Callable[[str], str], steering: Steering | None) -> None:
        self.definition, self.files = definition, files
        self.steering = steering or Steering()
        self._tuned = steering is None
        self._texts: dict[str, str] = {}
        self._sources: dict[str, str] = {}
        # By device, where its driver allows one of this op's kernels less than the device's own limit.
        self._group_limits: dict[str, int] = {}
        self._outputs: Bounded[str, Mapping[str, Layout]] = Bounded(CACHED_CALLS)
        self._routines: Bounded[tuple[object, ...], Routine] = Bounded(CACHED_CALLS)

    def forget(self) -> None:
        self._routines.clear()

    def wants_gpu_forms(self, traits: Traits) -> bool:
        return traits.target.gpu if self.steering.gpu is None else self.steering.gpu

    def kernel_text(self, traits: Traits) -> str:
        if traits.suffix not in self._texts:
            try:
                self._texts[traits.suffix] = self.files(self.definition.module + traits.suffix)
            except FileNotFoundError as error:
                target, language = json.loads(self.files("manifest.json")).get("target"), traits.target.language
                cause = f"its package is incomplete ({error})" if target == language else f"it is for {target}"
                remedy = f"run `opkiln gen --target {language}`"
                raise DeviceError(f"{self.definition.name}: cannot run on {traits.name}: {cause}; {remedy}") from None
        return self._texts[traits.suffix]

    def _source(self, traits: Traits) -> str:
        if traits.suffix not in self._sources:
            text, edit = self.kernel_text(traits), self.steering.edit
            self._sources[traits.suffix] = self.files("prelude" + traits.suffix) + "\n" + (edit(text) if edit else text)
        return self._sources[traits.suffix]

    def outputs(self, bound: Bound) -> Mapping[str, Layout]:
        """Validates a call."""
        key = planning.signature(bound)
        return self._outputs.get(key) or self._outputs.remember(key, planning.infer(self.definition, bound))

    def launches(self, device: Device, bound: Bound, window: Box | None) -> Planned:
        traits, name = device._traits, self.definition.name
        tensors = [*bound.arguments.values(), *self.outputs(bound).values()]
        used = {*bound.types.values(), *(each.dtype for each in tensors if isinstance(each, Layout))}
        if missing := sorted(used & traits.missing_types):
            raise DeviceError(f"{name}: {traits.name} does not support {' or '.join(missing)}")
        limit = self._group_limits.get(traits.fingerprint, traits.target.largest_group)
        target = traits.target._replace(gpu=self.wants_gpu_forms(traits), largest_group=limit)
        knobs = self.steering.knobs
        if self._tuned:
            knobs = tuning.knobs(traits, name, self.kernel_text(traits), tuning.case(bound.types, tensors))
        return planning.plan_launches(self.definition, bound, window, target, self.steering.kernels, knobs)

    def routine(self, device: Device, bound: Bound, window: Box | None, given: Sequence[str]) -> Routine:
        key = device._number, planning.signature(bound), window, *given
        return self._routines.get(key) or self._routines.remember(key, self._build(device, bound, window, given))

    def _build(self, device: Device, bound: Bound, window: Box | None, given: Sequence[str]) -> Routine:
        tried = device._traits.target.largest_group + 1
        while True:
            planned = self.launches(device, bound, window)
            try:
                built = [self._build_one(device, launch) for launch in planned.launches]
            except GroupTooLargeError as error:
                if error.limit >= tried:
                    raise DeviceError(f"{self.definition.name}: {error}") from None
                tried = self._group_limits[device._traits.fingerprint] = error.limit
            else:
                return Routine(device, built, planned.workspace_bytes, given, self.outputs(bound))

    def _build_one(self, device: Device, launch: Launch) -> Built:
        messages = tuple(f"{self.definition.name}: {message}" for message in launch.faults)
        token = device._faults.token(messages) if messages else 0
        return Built(launch, device._backend.build(self._source(device._traits), launch, token))
