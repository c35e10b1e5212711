"""The plain source of an op's builds, with or without a fault. Unlike a call's, it reads its geometry as it runs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, partial

from opkiln.schedules.kernels import build_kernels
from opkiln.targets.opencl.builds import facts_of
from opkiln.targets.opencl.folded import Definitions, FoldedPrinter
from opkiln.targets.opencl.primitives import Primitives
from opkiln.targets.opencl.spelling import Spelled
from opkiln.targets.package import Generator
from opkiln.targets.text import environment
from opkiln.testing.drawing.subject import subject_of
from opkiln.testing.mutation import primitives
from opkiln.testing.mutation.mutants import Mutant, Switches
from opkiln.testing.mutation.sites import Sites
from opkiln.testing.running.harness import Build
from opkiln.tile import build
from opkiln.tile.folding import fold
from opkiln.tile.geometry import SLOT_BYTES, Leaf, unpacked
from opkiln.tile.library import Library
from opkiln.tile.nodes import Expr, Function, Let, Record, TileType, Variable
from opkiln.tile.types import Value, substituted
from opkiln_runtime import Device, DeviceError, Op
from opkiln_runtime.abi import Launch
from opkiln_runtime.calls.planner import Planner
from opkiln_runtime.calls.routine import Built
from opkiln_runtime.steering import Steering, steer

# A package's faster ways, but for those that only some compilers take.
_FIXED = {"TUNED": 1, "PTX": 0, "MMA": 0, "WGMMA": 0, "SUB_GROUPS": 0, "SHADER": 0}
GEOMETRY = "packed_geometry"
_OPENING = f"""\
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
#if GEOMETRY_IN_BUFFER
#define Geometry __global const struct Geometry
#define {GEOMETRY} (*{GEOMETRY})
#else
#define Geometry const struct Geometry
#endif
#ifdef cl_intel_vec_len_hint
#define ONE_AT_A_TIME __attribute__((intel_vec_len_hint(1)))
#else
#define ONE_AT_A_TIME
#endif
#define CAT_(a, b) a##b
#define CAT(a, b) CAT_(a, b)
#define TUNED 1"""


@dataclass(frozen=True)
class Source:
    text: str
    # The mutants that lie in code which folding went through. Some lie in values that it then dropped.
    mutants: frozenset[Mutant]


class Sources:
    def __init__(self, op: Op) -> None:
        self._op, self._templates = op, environment(None)
        self._scheduled = Generator().scheduled(subject_of(op).checked)
        self._sites = Sites(op.definition.name, _library())
        stages = build_kernels(self._scheduled.stages, _library())
        self._kernels = {each.entry.name: (each, self._sites.kernel(each)) for stage in stages for each in stage}
        self.of = lru_cache(maxsize=512)(self._source)

    def op(self, steering: Steering, mutant: Mutant | None) -> Op:
        """The op, with these sources in place of its package's."""
        op = steer(self._op, steering)
        op._planner = _Planner(op, steering, lambda own: self.of(own, mutant).text)
        return op

    def _source(self, own: Build, mutant: Mutant | None) -> Source:
        """Raises `DeviceError` if the mutant leaves no well-formed kernel."""
        name, switches = own[0], Switches(mutant)
        original, kernel = self._kernels[name if name in self._kernels else name.rpartition("_")[0]]
        facts = facts_of(self._scheduled, original, own[1], _FIXED)
        options, types, opening = facts.options, facts.types, list[Let]()
        members, declarations = dict[str, TileType](), list[str]()
        packed = Variable(GEOMETRY, Record("Geometry", members))

        def read(leaf: Leaf) -> Expr:
            type_, member = Value(substituted(leaf.type.scalar, types)), f"at_{leaf.offset}"
            aligned = f" __attribute__((aligned({SLOT_BYTES})))" * (leaf.offset % SLOT_BYTES == 0)
            members[member] = type_
            declarations.append(f"{Spelled(type_.scalar.table[0], False, 1)} {member}{aligned};")
            opening.append(Let(Variable(leaf.name, type_, named=True), build.member(packed, member)))
            return opening[-1].variable

        geometry, _ = unpacked(kernel.geometry, options["INDEX"] // 8, read)
        rest = [Variable(each.name, build.resolved(each.type, types, "one")) for each in kernel.entry.parameters[1:]]
        facts = replace(facts, options=_Options(options, self._sites.mutants, switches))
        try:
            body = fold(kernel, _library().shared, facts, [geometry, *rest], tuple(opening))
        except (build.TileError, IndexError) as error:
            if mutant is None:
                raise
            raise DeviceError(f"could not build {name}: {error}") from None
        definitions = Definitions(self._templates)
        definitions.primitives = _PRIMITIVES
        printer = _Printer(definitions, options, partial(primitives.planted, switches=switches))
        printer.kernel(Function(name, "part", (packed, *rest), None, body), options["GROUP"])
        constants = next(iter(_PRIMITIVES.values())).instance("constants").text
        text = "\n".join([f"struct Geometry {{ {' '.join(declarations)} }};", _OPENING, constants, *definitions.texts])
        # The prelude gives the reason for this hint.
        return Source(
            text.replace("__kernel ", "__kernel " + "ONE_AT_A_TIME " * options["GPU"]), frozenset(switches.met)
        )


sources_of = lru_cache(maxsize=32)(Sources)
# Spelling a primitive takes longer than folding a kernel, so all sources share the work.
_PRIMITIVES: dict[tuple[int, str], Primitives] = {}


@lru_cache(maxsize=1)
def _library() -> Library:
    return Library(environment(None), _FIXED, to_fold=True)


@dataclass(frozen=True)
class _Options(Mapping[str, int]):
    """A build's options, and one for each mutant."""

    own: Mapping[str, int]
    mutants: Mapping[str, Mutant]
    switches: Switches

    def __getitem__(self, name: str) -> int:
        return self.switches.is_on(self.mutants[name]) if name in self.mutants else self.own[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.own)

    def __len__(self) -> int:
        return len(self.own)


class _Printer(FoldedPrinter):
    def __init__(self, definitions: Definitions, options: Mapping[str, int], edit: Callable[[str], str]) -> None:
        super().__init__(definitions, options)
        self._edit = edit

    def _answered(self, text: str) -> str:
        return self._edit(super()._answered(text))


class _Planner(Planner):
    def __init__(self, op: Op, steering: Steering, source: Callable[[Build], str]) -> None:
        super().__init__(op.definition, op.files, steering)
        self._source_of = source

    def _build_one(self, device: Device, launch: Launch) -> Built:
        self._sources[device._traits.suffix] = self._source_of((launch.name, launch.options))
        return super()._build_one(device, launch._replace(options=()))
