"""What a package's ops share: only the functions that some kernel calls, for the types that it may have."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from functools import cache
from itertools import groupby

from jinja2 import Environment

from opkiln.ir.types import Scalar, Type, fixed, instantiations
from opkiln.targets.files import Piece
from opkiln.targets.opencl.directives import sharing_directives
from opkiln.targets.opencl.generic import GenericPrinter, moves_bits
from opkiln.targets.opencl.primitives import Instance, Primitives, instance_name, one_liner
from opkiln.targets.opencl.spelling import ALL, Spelled
from opkiln.targets.type_names import TypeNames, kind_tests
from opkiln.targets.wrapping import wrapped
from opkiln.tile import nodes
from opkiln.tile.library import DEFAULTS, Library
from opkiln.tile.nodes import Call, Function, Option, Record
from opkiln.tile.reading import Module
from opkiln.tile.types import GENERIC, Binding, Width, bind, substituted, unsigned

_TITLES = {
    "nest": "Where a work-item is",
    "memory": "Reads and writes",
    "reductions": "Reductions",
    "scans": "Scans",
    "products": "Sums of products",
    "units": "Factors for matrix units",
    "recurrences": "Recurrences",
}
# A driver parses every function, but a macro only where it is used. These have hundreds of instances.
_AS_MACROS = ("widen", "dequantize", "convert", "convert_scaled", "saturate", "saturate_scaled", "code", "from_code")


class Prelude:
    def __init__(
        self, templates: Environment, library: Library, primitives: Primitives, reserved: Collection[str]
    ) -> None:
        self._templates, self._library, self._primitives, self._reserved = templates, library, primitives, reserved
        self._called = cache(self._find_called)
        self._instance = cache(self._find_instance)
        self._copy = cache(self._find_copy)
        self._declarations = cache(self._find_declarations)

    def text(self, pieces: Iterable[Piece], kernels: Iterable[str]) -> str:
        """Only the build options that the `pieces` or the `kernels` name get a default."""
        sections: dict[str, list[str]] = {}
        for (title, _), family in groupby(sorted(pieces), lambda piece: (piece.title, piece.rank[:2])):
            texts = sections.setdefault(title, [])
            texts.append("")
            for needs_f64, own in groupby(family, lambda piece: piece.needs_f64):
                definitions = sharing_directives(piece.text for piece in own)
                texts += ["#ifdef cl_khr_fp64", *definitions, "#endif"] if needs_f64 else definitions
        template = self._templates.get_template("opencl/prelude.cl.j2")
        values = {"types": list(map(Spelled, ALL)), "kinds": kind_tests(), "sections": sections}
        named = set(re.findall(r"\b[A-Z_]+\b", " ".join([template.render(values, options=()), *kernels])))
        options = self._library.modules[0]
        listed = [
            {
                "name": name,
                "comments": getattr(options[name], "comments", ("The package has only this form.",)),
                "default": default,
            }
            for name, default in (DEFAULTS | dict(options.fixed)).items()
            if name in named and name not in ("SHADER", "TUNED", "PTX")
        ]
        return template.render(values, options=listed)

    def needs(self, function: Function, binding: Binding = (), width: Width = "one") -> set[Piece]:
        """What a function's body calls, and all that that does."""
        found: set[Piece] = set()
        calls = {
            (
                node.function,
                tuple(substituted(each, binding) for each in node.types),
                width if node.width == "like" else node.width,
            )
            for node in nodes.expressions(function.body)
            if isinstance(node, Call)
        }
        for callee, types, own in calls:
            if self._owner(callee):
                found |= self._called(callee, types, own)
            else:
                found |= self.needs(callee, binding)
        return found

    def named_in(self, text: str) -> set[Piece]:
        """The declarations that a text uses. It may name a module's constant and call none of its functions."""
        words = set(re.findall(r"\w+", text))
        modules = (module for module in self._library.modules[1:] if words.intersection(module.declared))
        return set[Piece]().union(*map(self._declarations, modules))

    def _owner(self, function: Function) -> Module | None:
        owner = self._library.shared.owner(function.name)
        return owner if owner and owner[function.name] is function else None

    def _printer(self, binding: Binding = ()) -> GenericPrinter:
        return GenericPrinter(self._reserved, TypeNames(), binding)

    def _place(self, function: Function) -> tuple[tuple[int, int], str]:
        if not function.has_body:
            family = self._primitives.family(function.name)
            return (0, family.rank), family.title
        owner = self._owner(function)
        assert owner is not None
        return self._place_in(owner, function.name)

    def _place_in(self, module: Module, name: str) -> tuple[tuple[int, int], str]:
        stem = re.sub(r".*/|\..*", "", module.name)
        return (self._library.modules.index(module), module.names.index(name)), _TITLES[stem]

    def _find_called(self, function: Function, types: tuple[Type, ...], width: Width) -> frozenset[Piece]:
        rank, title = self._place(function)
        found = set(self._declarations(self._owner(function))) if function.has_body else set()
        if function.kind == "macro" or (function.has_body and not function.generic):
            found.add(Piece((*rank, 0), title, self._printer().definition(function)))
            return frozenset(found | self.needs(function, bind(GENERIC, types), width))
        if function.generic:
            found.add(Piece((*rank, 1), title, self._printer().dispatcher(function)))
        for scalars in _combinations(types):
            if moves_bits(function):
                scalars = (unsigned(scalars[0]),)
            if function.has_body:
                found |= self._copy(function, scalars[0])
                continue
            for many in (False, True) if width == "running" else (width == "many",):
                found |= self._instance(
                    self._primitives.instance(function.name, *(Spelled(each, many) for each in scalars))
                )
        return frozenset(found)

    def _find_copy(self, function: Function, scalar: Scalar) -> frozenset[Piece]:
        """A function that only moves bits, for one size of element."""
        (rank, title), binding = self._place(function), bind(GENERIC, (fixed(scalar),))
        comment, _, text = (
            self._printer(binding)
            .definition(function, instance_name(function.name, [Spelled(scalar)]))
            .partition("INLINE" if function.kind != "rare" else "RARE")
        )
        pieces = {Piece((*rank, 2, scalar.bits), title, ("RARE" if function.kind == "rare" else "INLINE") + text)}
        pieces |= {Piece((*rank, 0), title, comment.strip())} if comment else set()
        return frozenset(pieces | self.needs(function, binding))

    def _find_instance(self, instance: Instance) -> frozenset[Piece]:
        family, text = self._primitives.family(instance.family), instance.text
        if instance.family in _AS_MACROS and (brief := one_liner(text)):
            value = re.sub(
                rf"(?<![(,] )(?<!\()\b({'|'.join(brief[0])})\b|\b({'|'.join(brief[0])})\b(?![,)])", r"(\g<0>)", brief[1]
            )
            text = f"#define {instance.name}({', '.join(brief[0])}) ({value})"
        needs_f64 = any(each.scalar is Scalar.F64 for each in instance.types)
        order = (needs_f64, *(each.many for each in instance.types), *(each.number for each in instance.types))
        found = {Piece((0, family.rank, 2, *order), family.title, wrapped(text.split("\n")), needs_f64)}
        if family.comment:
            found.add(Piece((0, family.rank, 0), family.title, family.comment))
        return frozenset(found.union(*map(self._instance, instance.uses)))

    def _find_declarations(self, module: Module) -> frozenset[Piece]:
        """The records and constants of a module and of those before it."""
        found: set[Piece] = set()
        for name in module.declared if module.outer else ():
            rank, title = self._place_in(module, name)
            found.add(Piece(rank, title, declaration(self._printer(), module[name])))
        return frozenset(found | (self._declarations(module.outer) if module.outer else frozenset()))


def declaration(printer: GenericPrinter, definition: object) -> str:
    if isinstance(definition, Record):
        return printer.record(definition)
    assert isinstance(definition, Option)
    return printer.constant(definition)


@cache
def _combinations(types: tuple[Type, ...]) -> frozenset[tuple[Scalar, ...]]:
    """The types that these can have together. On a device without f64, dead code has f32 in its place."""
    variables = tuple({each for type_ in types for each in type_.variables})
    found = {tuple(type_.at(case) for type_ in types) for case in instantiations(variables)}
    return frozenset(found | {tuple(Scalar.F32 if each is Scalar.F64 else each for each in own) for own in found})
