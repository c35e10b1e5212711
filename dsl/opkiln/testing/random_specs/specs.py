"""Random well-typed specs: operators that nobody wrote, on which every schedule must agree with the reference."""

from __future__ import annotations

from dataclasses import replace
from random import Random

from opkiln.testing.random_specs.expressions import TYPES, Place, Variable, Writer
from opkiln.testing.random_specs.text import Text, joined, optional

_FLOATS = ("f32 | f16", "f32 | bf16", "f32 | f64", "f32 | qu8", "f16 | qi8", "f64 | qi16")
_INTEGERS = ("i32 | u8", "i8 | i64", "i16 | u16")


def random_spec(seed: int) -> Text:
    """A spec whose last op is the one to check. `str` gives its text, which depends on the seed alone."""
    rng = Random(seed)
    spec = _PartialSpec(rng, "random", f"T: {rng.choice(_FLOATS)}", rng.choice(_INTEGERS))
    stages = rng.choice((1, 1, 2, 2, 3))
    for stage in range(stages):
        spec.add_stage(is_output=stage == stages - 1 or rng.random() < 0.25)
    return spec.text()


class _PartialSpec:
    """An op under construction. Its first input has all the axes, so that it fixes every dimension."""

    def __init__(self, rng: Random, name: str, floats: str, integers: str, like: tuple[str, ...] = ()) -> None:
        self.rng, self.name, self.floats, self.integers = rng, name, floats, integers
        self.writer = Writer(rng, closed=bool(like))
        axes = [self.writer.name(plain) for plain in "MNK"[: len(like) or rng.choice((1, 2, 2, 2, 3, 3))]]
        if like:
            axes = ["*" * theirs.startswith("*") + own for own, theirs in zip(axes, like, strict=True)]
        elif len(axes) > 1 and rng.random() < 0.3:
            place = rng.choice((0, 0, -1))
            axes[place] = "*" + axes[place]
        self.writer.axes = tuple(axes)
        self.source = Variable(self.writer.name("x"), "float", self.writer.axes)
        self.writer.tensors.append(self.source)
        # The tensors of type T that have the first input's shape.
        self.alike = [self.source.name]
        self.callees: list[Text] = []
        self.outputs: list[Text] = []
        self.statements: list[Text] = []

    def add_stage(self, is_output: bool, like_source: bool = False) -> None:
        """Adds a tensor, and the statements that fill it."""
        rng, writer = self.rng, self.writer
        form = rng.choice(("block",) * 6 + ("call", "call", "whole", "repeat"))
        kind, axes, element = "float", writer.axes, "T"
        if form in ("block", "repeat") and not like_source:
            kind = rng.choice(("float",) * 5 + ("integer", "integer", "truth"))
            element = rng.choice(TYPES[kind])
            if rng.random() < 0.4:
                axes = tuple(axis for axis in axes if rng.random() < 0.6)
            if rng.random() < 0.25:
                axes = tuple(rng.sample(axes, len(axes)))
        target = Variable(writer.name("y" if is_output else "t"), kind, axes)
        declaration = f"{target.name}: {element}[{', '.join(axes)}]"
        if is_output:
            self.outputs.append(optional(declaration + ", "))
        statements = [] if is_output else [Text(f"    temp {declaration}\n")]
        if form == "call" and not writer.closed:
            statements.append(Text(f"    {target.name} = $\n", (self._call(),)))
        elif form in ("call", "whole"):
            a, b = rng.choice(self.alike), self.alike[-1]
            statements.append(Text(f"    {target.name} = {rng.choice((f'{a} + {b}', f'max({a}, 0) * {b}', b))}\n"))
        else:
            statements.append(self._block(target, "    "))
        writer.tensors.append(target)
        if form == "repeat":
            counter = writer.name("pass_")
            again = self._block(target, "        ", Variable(f"i32({counter})", "integer"))
            statements.append(optional(f"    repeat {counter} in {rng.choice((1, 2, 3))} {{\n$    }}\n", again))
        if (element, axes) == ("T", writer.axes):
            self.alike.append(target.name)
        stage = joined(statements)
        self.statements.append(optional("$", stage))

    def _call(self) -> Text:
        """One or two new ops in a row, each of which keeps the type and shape of its input."""
        call = Text(self.alike[-1], kind="tensor")
        for _ in range(self.rng.choice((1, 2))):
            callee = _PartialSpec(self.rng, f"inner{len(self.callees)}", self.floats, self.integers, self.writer.axes)
            callee.add_stage(is_output=True, like_source=True)
            self.callees.append(optional("$\n", callee.text()))
            call = Text(f"{callee.name}($)", (call,), "tensor")
        return call

    def _block(self, target: Variable, indent: str, *lets: Variable) -> Text:
        rng, writer = self.rng, self.writer
        place = Place({axis: writer.index(axis) for axis in target.axes}, lets)
        inner = indent + "    " * bool(target.axes)
        lines = []
        for _ in range(rng.choice((0, 0, 1, 2)) if target.axes else 0):
            kind = rng.choice((target.kind, "float"))
            # A `let` over fewer indices is computed less often, which is what row schedules look for.
            fewer = {axis: index for axis, index in place.indices.items() if rng.random() < 0.7}
            value = writer.expression(kind, replace(place, indices=fewer), rng.choice((1, 2)))
            place = replace(place, lets=(*place.lets, Variable(writer.name("v"), kind)))
            lines.append(optional(f"{inner}let {place.lets[-1].name} = $\n", value))
        value = writer.expression(target.kind, place, rng.choice((0, 1, 2, 2, 3)))
        subscript = ", ".join(place.indices.values())
        lines.append(Text(f"{inner}{target.name}[{subscript}] = $\n", (value,)))
        if not target.axes:
            return Text(f"{indent}{target.name} = $\n", (value,))
        loops = ", ".join(f"{index} in {axis.lstrip('*')}" for axis, index in place.indices.items())
        return Text(f"{indent}for {loops} {{\n${indent}}}\n", (joined(lines),))

    def text(self) -> Text:
        parameters, outputs, body = map(joined, (self.writer.parameters, self.outputs, self.statements))
        integers = optional(f", I: {self.integers}" if ": I[" in f"{parameters}{outputs}{body}" else "")
        source = f"{self.source.name}: T[{', '.join(self.source.axes)}]"
        return Text(
            f"$op {self.name}<{self.floats}$>({source}$) -> ($) {{\n$}}\n",
            (joined(self.callees), integers, parameters, outputs, body),
        )
