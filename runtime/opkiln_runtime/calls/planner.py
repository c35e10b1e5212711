"""One op's way from a bound call to a routine, with what it has worked out before."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from opkiln_runtime import package
from opkiln_runtime.abi import Definition, Launch, Layout
from opkiln_runtime.backends.interface import GroupTooLargeError, Traits
from opkiln_runtime.calls import planning, translation, tuning
from opkiln_runtime.calls.binding import Bound
from opkiln_runtime.calls.planning import Planned
from opkiln_runtime.calls.routine import Built, Routine
from opkiln_runtime.calls.windows import Box
from opkiln_runtime.choosing import discovery
from opkiln_runtime.errors import DeviceError, UnsupportedError
from opkiln_runtime.memory.devices import Device
from opkiln_runtime.steering import Steering
from opkiln_runtime.system.bounded import Bounded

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

    def default_device(self) -> Device:
        return discovery.default_for(translation.language_of(self.files))

    def wants_gpu_forms(self, traits: Traits) -> bool:
        forced = self.steering.gpu if traits.target.language == "opencl" else None
        return traits.target.gpu if forced is None else forced

    def _generated_for(self, traits: Traits) -> tuple[Definition, Callable[[str], str]]:
        """The op's planner and files in a device's language."""
        name, own, language = self.definition.name, translation.language_of(self.files), traits.target.language
        if own == language:
            return self.definition, self.files
        if op := translation.translated(self.files, self.definition.spec, name, language):
            return op.definition, op.files
        raise DeviceError(
            f"{name}: cannot run on {traits.name}: it is for {own}; run `opkiln gen --target {language}`, "
            "or install opkiln, which has the compiler"
        )

    def kernel_text(self, traits: Traits) -> str:
        if traits.suffix not in self._texts:
            definition, files = self._generated_for(traits)
            try:
                text = files(definition.module + traits.suffix)
                self._texts[traits.suffix] = package.INCLUDE.sub(lambda line: files(line[1]), text)
            except FileNotFoundError as error:
                raise DeviceError(
                    f"{definition.name}: cannot run on {traits.name}: its package is incomplete ({error}); "
                    f"run `opkiln gen --target {traits.target.language}`"
                ) from None
        return self._texts[traits.suffix]

    def _source(self, traits: Traits) -> str:
        if traits.suffix not in self._sources:
            text, edit = self.kernel_text(traits), self.steering.edit
            _, files = self._generated_for(traits)
            self._sources[traits.suffix] = files("prelude" + traits.suffix) + "\n" + (edit(text) if edit else text)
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
            raise UnsupportedError(f"{name}: {traits.name} does not support {' or '.join(missing)}")
        limit = self._group_limits.get(traits.fingerprint, traits.target.largest_group)
        target = traits.target._replace(gpu=self.wants_gpu_forms(traits), largest_group=limit)
        knobs = self.steering.knobs
        if self._tuned:
            knobs = tuning.knobs(traits, name, self.kernel_text(traits), tuning.case(bound.types, tensors))
        definition, _ = self._generated_for(traits)
        try:
            planned = planning.plan_launches(definition, bound, window, target, self.steering.kernels, knobs)
            if self.steering.options:
                applied = (
                    each._replace(launches=tuple(map(self.steering.applied, each.launches)))
                    for each in planned.stretches
                )
                planned = planned._replace(stretches=tuple(applied))
            for launch in (launch for each in planned.stretches for launch in each.launches):
                device._backend.vet(launch)
        except UnsupportedError as error:
            raise UnsupportedError(f"{name}: {traits.name} cannot serve this call: {error}") from None
        return planned

    def routine(self, device: Device, bound: Bound, window: Box | None, given: Sequence[str]) -> Routine:
        key = device._number, planning.signature(bound), window, *given
        return self._routines.get(key) or self._routines.remember(key, self._build(device, bound, window, given))

    def _build(self, device: Device, bound: Bound, window: Box | None, given: Sequence[str]) -> Routine:
        tried = device._traits.target.largest_group + 1
        while True:
            planned = self.launches(device, bound, window)
            try:
                built = [
                    (each, [self._build_one(device, launch) for launch in each.launches]) for each in planned.stretches
                ]
            except GroupTooLargeError as error:
                if error.limit >= tried:
                    raise DeviceError(f"{self.definition.name}: {error}") from None
                tried = self._group_limits[device._traits.fingerprint] = error.limit
            else:
                outputs, size = self.outputs(bound), planned.workspace_bytes
                return Routine(device, built, size, given, bound.arguments, outputs, window, self.definition)

    def _build_one(self, device: Device, launch: Launch) -> Built:
        messages = tuple(f"{self.definition.name}: {message}" for message in launch.faults)
        token = device._faults.token(messages) if messages else 0
        source = self._source(device._traits)
        return Built(launch, device._backend.build(source, launch, token), source, token)
