"""A package's shaders. GLSL has no pointers and no generic functions, so each kernel is folded and printed whole."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from functools import cached_property

from jinja2 import Environment

from opkiln.ir import types as ir
from opkiln.schedules import stage
from opkiln.schedules.kernels import build_kernels
from opkiln.schedules.planner import Scheduled
from opkiln.targets import headings
from opkiln.targets.files import KernelFiles, Piece
from opkiln.targets.gles.lanes import LANES, Splitter
from opkiln.targets.gles.printer import UNROLLED, Printer
from opkiln.targets.gles.types import GlslTypeNames, rows
from opkiln.targets.text import comment, string_name
from opkiln.targets.type_names import kind_tests
from opkiln.targets.wrapping import wrapped
from opkiln.tile import build, nodes
from opkiln.tile.folding import Facts, fold
from opkiln.tile.geometry import Leaf, unpacked
from opkiln.tile.library import DEFAULTS, Library
from opkiln.tile.nodes import Array, Call, Expr, Function, Kernel, Let, Option, TileType, Variable
from opkiln.tile.types import I32, IX, OFFSET, Buffer, Value, bind
from opkiln.tile.verifier import verify
from opkiln_runtime.abi import WORKSPACE

# What holds for every shader.
_FIXED = {
    "GPU": 1,
    "SHADER": 1,
    "INDEX": 32,
    "TUNED": 0,
    "PTX": 0,
    "UNITS": 0,
    "CUT": 0,
    "METHOD": 0,
    "WARP_GROUPS": 0,
    "STREAM": 0,
    "AHEAD": 0,
    "INTERLEAVED": 0,
    "STACKED": 1,
}
_FIXED["LEVEL_SIZE"] = DEFAULTS["LEVEL_SIZE"]
_INDICES = bind((IX, OFFSET), (ir.I32, ir.I32))
_KEYWORDS = """
    asm break case const continue default do double else enum extern float for goto if inline int long return short
    sizeof static struct switch typedef union unsigned void volatile while restrict uniform true false defined main
    active attribute buffer cast centroid class coherent common discard external filter fixed flat highp in inout input
    interface invariant layout lowp mediump namespace noinline noperspective out output packed partition patch precise
    precision public readonly resource row_major sample shared smooth subroutine superp template this using varying
    writeonly hvec2 hvec3 hvec4 fvec2 fvec3 fvec4 length barrier memoryBarrierShared atomicMax atomicCompSwap
    words launch workspace status Words
"""
_TEXTURES = [
    f"{sign}{kind}{shape}"
    for sign in ("", "i", "u")
    for kind in ("sampler", "image")
    for base in ("1D", "2D", "3D", "Cube", "2DRect", "3DRect", "2DMS", "Buffer", "ExternalOES")
    for shape in (base, f"{base}Array", f"{base}Shadow", f"{base}ArrayShadow")
]


class Packager:
    def __init__(self, templates: Environment, form: str | None = None) -> None:
        self._templates, self._library = templates, Library(templates, _FIXED, to_fold=True)
        called = re.findall(r"(\w+)\(", re.sub(r"//.*", "", self._prelude))
        self.reserved = frozenset({*_KEYWORDS.split(), *_TEXTURES, *called, *(row.name for row in rows())})

    @cached_property
    def _prelude(self) -> str:
        options = self._library.modules[0]
        listed = [
            (name, getattr(options[name], "comments", ()), value)
            for name, value in DEFAULTS.items()
            if name not in _FIXED
        ]
        text = self._templates.get_template("gles/prelude.glsl.j2").render(
            lanes=LANES, unrolled=UNROLLED, types=rows(), kinds=kind_tests(), options=listed
        )
        return wrapped(text.split("\n"))

    def prelude(self, pieces: Iterable[Piece], kernels: Iterable[str]) -> str:
        return self._prelude

    def files(self, scheduled: Scheduled, spec: str) -> KernelFiles:
        names = GlslTypeNames()
        kernels = (each for own in build_kernels(scheduled.stages, self._library) for each in own)
        built = list(zip(kernels, (each for own in scheduled.stages for each in own.kernels), strict=True))
        shaders = [self._shader(kernel, _pinned(planned), names) for kernel, planned in built]
        strings = headings.strings(scheduled, [hook for kernel, _ in built for hook in kernel.hooks.values()])
        constants = [f"const int {string_name(each)} = {number};" for number, each in enumerate(strings)]
        source = self._templates.get_template("gles/op.glsl.j2").render(
            spec=comment(spec),
            heading=headings.heading(scheduled),
            options=headings.option_lines(scheduled),
            definitions=wrapped([*constants, *names.definitions]),
            shaders=shaders,
        )
        return KernelFiles(source, {}, frozenset())

    def _shader(self, kernel: Kernel, pinned: Mapping[str, int], names: GlslTypeNames) -> dict[str, object]:
        opening: list[Let] = []

        def read(leaf: Leaf) -> Expr:
            type_ = build.resolved(leaf.type, _INDICES, "one")
            opening.append(Let(Variable(leaf.name, type_, named=leaf.is_own), _word(leaf.offset // 4, type_)))
            return opening[-1].variable

        geometry, size = unpacked(kernel.geometry, 4, read)
        # Drivers allow few storage blocks, so all temps go through the workspace's.
        blocks: dict[str, Variable] = {}
        arguments: list[Expr] = [geometry]
        for each in kernel.entry.parameters[1:]:
            type_ = build.resolved(each.type, _INDICES, "one")
            if not isinstance(type_, Buffer):
                arguments.append(
                    build.cast(Option(I32, "launch.y"), type_.scalar if isinstance(type_, Value) else ir.I32)
                )
                continue
            name = "workspace" if kernel.tensors.get(each) == WORKSPACE else each.name
            arguments.append(build.view(blocks.setdefault(name, Variable(name, Buffer(I32))), type_.item))
        options = {**pinned, **kernel.fixed, **_FIXED}
        facts = Facts(options, _INDICES, spans={"VEC": (1, LANES), "STEP": (0, 1)}, pointers=False)
        body = fold(kernel, self._library.shared, facts, arguments, tuple(opening))
        verify(kernel.entry.name, body, ())
        main = Function("main", "part", (), None, body, comments=kernel.entry.comments)
        functions = list(map(Splitter().function, [*nodes.callees([main], lambda each: not each.has_body), main]))
        local = [
            each.variable
            for each in body
            if isinstance(each, Let) and isinstance(each.variable.type, Array) and each.variable.type.space == "local"
        ]
        raw = {each: name for name, each in blocks.items()} | {
            each: "scratch_" for each in local if each.name == "scratch"
        }
        printer = Printer(self.reserved, names, raw)
        written = {
            kernel.tensors.get(each)
            for each in kernel.entry.parameters
            if isinstance(each.type, Buffer) and each.type.writable
        }
        read_only = {
            each.name for each, tensor in kernel.tensors.items() if tensor not in written and tensor != WORKSPACE
        }
        return {
            "name": kernel.entry.name,
            "vectors": -(-size // 16),
            "blocks": {name: name in read_only for name in blocks},
            "shared": wrapped(map(printer.shared, local)),
            "functions": [wrapped(printer.function(each)) for each in functions],
        }


def _pinned(kernel: stage.Kernel) -> dict[str, int]:
    """A knob of one value, or a build option that the kernel has no knob for, is known."""
    (own,) = kernel.knobs.values()
    # The length of short rows decides how many values are held.
    unset = ("VEC", "STEP", "ACROSS", "COARSENING", "RAGGED", "TEAM", *["HELD"] * (kernel.schedule != "short_rows"))
    known = {name: DEFAULTS[name] for name in unset if name not in own}
    return known | {name: values[0] for name, values in own.items() if len(values) == 1 and name != "RANK"}


_WORD = Function("word", "primitive", (Variable("number", I32),), I32)
_SLOT = Function("slot", "primitive", (Variable("number", I32),), I32)


def _word(number: int, type_: TileType) -> Expr:
    return Call(type_, _WORD if type_ == I32 else _SLOT, (build.integer(number),))
