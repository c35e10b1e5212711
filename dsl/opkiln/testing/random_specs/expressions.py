"""Random well-typed expressions over the tensors and loop indices of a random op."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from random import Random

from opkiln.testing.random_specs.text import Text, optional

# Names that mean something in C, OpenCL, Python, the runtime or generated code, but nothing in a spec.
_ODD_NAMES = (
    "kernel local global half float4 uint this static switch restrict dot length select barrier get_global_id NULL "
    "M_PI VEC INDEX DENSE lambda class def None self len tuple out window device dtype workspace call geometry status "
    "token value item lane row total acc g i_ _x x_0 y_stride"
)

_TEMPLATES = {
    "float": (
        "({f} + {f})", "({f} - {f})", "({f} * {f})", "({f} * {f} + {f})", "({f} / (1 + abs({f})))", "(-{f})",
        "max({f}, {f})", "min({f}, 0.5)", "clamp({f}, -1, 2)", "abs({f})", "tanh({f})", "exp(-abs({f}))", "erf({f})",
        "sqrt(abs({f}))", "log1p(abs({f}))", "({f} ** 2)", "floor({f})", "sign({f})", "({f} if {t} else {f})",
        "f32({i} % 7)", "({f} * ({i} % 3))", "f32({f})",
    ),
    "integer": (
        "({i} + {i})", "({i} - {i})", "({i} * {i})", "({i} // {i})", "({i} % {i})", "({i} // 3)", "({i} % 5)",
        "max({i}, {i})", "abs({i})", "({i} & {i})", "({i} ^ {i})", "(~{i})", "({i} >> 2)", "({i} << ({i} % 40))",
        "({i} if {t} else {i})", "i32({f})", "i8({i})", "i32(u8({i}))", "i64({i})", "i32(u32({i}) // 7)",
        "saturate(i32({i}) + i32({i}), i16)",
    ),
    "truth": (
        "({f} < {f})", "({f} >= 0)", "({i} <= {i})", "({i} % 2 == 0)", "({i} != {i})", "isnan({f})", "(not {t})",
        "({t} and {t})", "({t} or {t})",
    ),
}  # fmt: skip
_KINDS = {"f": "float", "i": "integer", "t": "truth"}
_REDUCTIONS = {
    "float": ("sum", "sum", "sum", "mean", "max", "min"),
    "integer": ("sum", "prod", "max", "min", "count", "argmax", "argmin"),
    "truth": ("any", "all"),
}
_FORMS = (
    "axis",
    "axis",
    "axis",
    "axes",
    "window",
    "window",
    "scan",
    "scan",
    "range",
    "fold",
    "scatter",
    "scatter",
    "rank",
)
_SCANS = (
    "0..{n} + 1", "{n}", "{n}..{N}", "{N} if {k} <= {n}", "{N} if {k} > {n}", "{N} if {k} >= {n} - 2",
    "0..{n} + 1 by 2", "{n}..{N} by 3", "{N} - 1..{n} - 1 by -1",
)  # fmt: skip
_KEYS = ("$", "i64($) % {N}", "i32($) % 7 - 1")
_ORDERS = (
    "{p} < {q} or {p} == {q} and {k} < {n}",
    "{p} > {q}",
    "{p} > {q} or isnan({p}) and not isnan({q}) or {k} < {n} and ({p} == {q} or isnan({p}) and isnan({q}))",
    "{p} < {q} or isnan({p}) and not isnan({q}) or {k} < {n} and ({p} == {q} or isnan({p}) and isnan({q}))",
)
TYPES = {"float": ("T", "T", "T", "f32", "f16"), "integer": ("I", "I", "i32", "u8", "i64"), "truth": ("bool",)}


@dataclass(frozen=True)
class Variable:
    """A tensor or a `let`. A group among the `axes` is spelled with its star."""

    name: str
    kind: str
    axes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Place:
    """What an expression can name: the latest index along each axis, `let`s, and indices of short windows."""

    indices: dict[str, str]
    lets: tuple[Variable, ...] = ()
    taps: tuple[str, ...] = ()
    # How many more reductions may nest here, which keeps the work of a call small.
    loops: int = 2


@dataclass
class Writer:
    """Writes the expressions of one op, and declares parameters as they come to need them."""

    rng: Random
    axes: tuple[str, ...] = ()
    tensors: list[Variable] = field(default_factory=list)
    parameters: list[Text] = field(default_factory=list)
    # Whether no more parameters may be declared.
    closed: bool = False
    _taken: set[str] = field(default_factory=set)

    def name(self, plain: str) -> str:
        name = self.rng.choice(_ODD_NAMES.split()) if self.rng.random() < 0.15 else plain
        while name in self._taken or name in ("i16", "i32", "i64"):
            name = f"{plain}{self.rng.randrange(2 + len(self._taken))}"
        self._taken.add(name)
        return name

    def index(self, axis: str) -> str:
        return "*" * axis.startswith("*") + self.name("i")

    def _parameter(self, plain: str, declaration: str) -> str:
        name = self.name(plain)
        self.parameters.append(optional(f", {declaration.replace('?name', name)}"))
        return name

    def expression(self, kind: str, place: Place, depth: int) -> Text:
        if depth <= 0:
            return self._leaf(kind, place)
        chance = self.rng.random()
        if chance < 0.35 and place.loops:
            return self._reduction(kind, place, depth)
        template = self.rng.choice(_TEMPLATES[kind])
        first, *holes = template.split("{")
        parts = tuple(self.expression(_KINDS[hole[0]], place, depth - self.rng.choice((1, 1, 2))) for hole in holes)
        return Text(first + "".join("$" + hole[2:] for hole in holes), parts, kind)

    def _reduction(self, kind: str, place: Place, depth: int) -> Text:
        rng, plain = self.rng, [axis for axis in self.axes if not axis.startswith("*")]
        form, name = rng.choice(_FORMS), rng.choice(_REDUCTIONS[kind])
        # The axes whose index here a loop can be bounded by, scattered to or ranked at.
        outer = [axis for axis in plain if axis in place.indices]
        if form == "rank" and outer and kind != "truth":
            return self._ranked(kind, place, rng.choice(outer))
        folds = form == "fold" or (form in ("scan", "scatter") and rng.random() < 0.2)
        single = form in ("scan", "range") or folds or name.startswith("arg")
        inner = replace(place, indices=dict(place.indices), loops=place.loops - 1 if form == "window" else 0)
        loops, tests = [], list[Text]()
        if form == "window":
            for _ in range(1 if single else rng.choice((1, 2))):
                extent = rng.choice(("2", "3", "-1..2", "0..5 by 2", "?"))
                if extent == "?":
                    extent = "4" if self.closed else self._parameter("width", "const ?name: int in 1..4")
                inner = replace(inner, taps=(*inner.taps, self.name("u")))
                loops.append(f"{inner.taps[-1]} in {extent}")
        else:
            choices = outer if form == "scan" and outer else plain if single else list(self.axes)
            count = 1 if single else 2 if form == "axes" else rng.choice((1, 2)) if form == "scatter" else 1
            for axis in rng.sample(choices, min(len(choices), count)):
                extent, inner.indices[axis] = axis.lstrip("*"), self.index(axis)
                if form == "scan" and axis in place.indices:
                    spelled = rng.choice(_SCANS).format(k=inner.indices[axis], n=place.indices[axis], N=axis)
                    extent, _, test = spelled.partition(" if ")
                    tests += [Text(test)] * bool(test)
                elif form == "range":
                    extent = rng.choice((f"1..{axis}", f"0..{axis} by 2", f"{axis} // 2"))
                loops.append(f"{inner.indices[axis]} in {extent}")
        if form == "scatter" and outer:
            target = rng.choice(outer)
            own = {axis: index for axis, index in inner.indices.items() if index != place.indices[target]}
            key = self._read("integer", Place(own))
            tests.append(Text(f"{rng.choice(_KEYS).format(N=target)} == {place.indices[target]}", (key,)))
        if rng.random() < 0.25:
            tests.insert(rng.randint(0, len(tests)), self.expression("truth", inner, 0))
        condition = Text(" and ".join("$" * len(tests)), tuple(tests))
        filter_ = optional(" if $", condition) if tests else Text("")

        if folds and kind != "truth":
            state = self.name("state")
            step = f"{state} * 0.5 + f32($)" if kind == "float" else f"{state} * 3 + i32($)"
            start = "f32(0)" if kind == "float" else "i32(1)"
            term = self.expression(kind, inner, depth - 2)
            return Text(f"fold({step} for {loops[0]}$ with {state} = {start})", (term, filter_), kind)
        term_kind = "truth" if name == "count" else "float" if name.startswith("arg") else kind
        term = self.expression(term_kind, inner, depth - rng.choice((1, 2)))
        if name == "sum" and rng.random() < 0.4:
            term = Text("$ * $", (self._leaf(kind, inner), self._leaf(kind, inner)), kind)
        if name == "sum" and tests and rng.random() < 0.3:
            term, filter_ = Text("($ if $ else 0)", (term, condition), kind), Text("")
        return Text(f"{name}($ for {', '.join(loops)}$)", (term, filter_), kind)

    def _ranked(self, kind: str, place: Place, axis: str) -> Text:
        """The rank of an element along an axis, or the element that has a rank."""
        rng, element, other = self.rng, self.index(axis), self.index(axis)
        tensors = [each for each in self.tensors if axis in each.axes and set(each.axes) <= set(place.indices)]
        tensor = rng.choice([each for each in tensors if each.kind != "truth"] or [None])
        if tensor is None:
            return self._leaf(kind, place)

        def read(index: str) -> str:
            return f"{tensor.name}[{', '.join(index if each == axis else place.indices[each] for each in tensor.axes)}]"

        searches = rng.random() < 0.6
        own = element if searches else place.indices[axis]
        test = rng.choice(_ORDERS).format(p=read(other), q=read(own), k=other, n=own)
        rank = f"count({test} for {other} in {axis})"
        if not searches:
            return Text(rank if kind == "integer" else f"f32({rank})", kind=kind)
        term = self._leaf(kind, replace(place, indices=place.indices | {axis: element}))
        return Text(f"sum($ for {element} in {axis} if {rank} == {place.indices[axis]})", (term,), kind)

    def _leaf(self, kind: str, place: Place) -> Text:
        rng, chance = self.rng, self.rng.random()
        lets = [let.name for let in place.lets if let.kind == kind]
        indices = [index for index in place.indices.values() if not index.startswith("*")] + list(place.taps)
        if lets and chance < 0.4:
            return Text(rng.choice(lets), kind=kind)
        if chance > 0.9 and not self.closed:
            declaration = {"float": "f32 in -2.0..2.0", "integer": "int in -3..4", "truth": "bool"}[kind]
            name = self._parameter("p", f"?name: {declaration}")
            return Text(f"i32({name})" if kind == "integer" else name, kind=kind)
        if kind == "truth" and indices and chance < 0.6:
            tests = ("{} % 3 != 1", "{} <= {}", "{} == {}", "{} > 0")
            return Text(f"({rng.choice(tests).format(rng.choice(indices), rng.choice(indices))})", kind=kind)
        if kind == "truth" and chance < 0.8:
            return Text("($ > 0)", (self._leaf(rng.choice(("float", "integer")), place),), kind)
        if kind == "integer" and indices and chance > 0.75:
            return Text(f"i32({rng.choice(indices)})", kind=kind)
        return self._read(kind, place)

    def _read(self, kind: str, place: Place) -> Text:
        rng = self.rng
        fallback = rng.choice({"float": ("0", "1.5"), "integer": ("0", "7"), "truth": ("true", "false")}[kind])
        tensors = [tensor for tensor in self.tensors if tensor.kind == kind]
        fitting = [tensor for tensor in tensors if set(tensor.axes) <= set(place.indices)]
        if not self.closed and rng.random() < (0.2 if fitting else 0.8):
            axes = tuple(rng.sample(list(place.indices), rng.randint(min(1, len(place.indices)), len(place.indices))))
            may_be_absent = rng.random() < 0.15
            declaration = f"?name: {rng.choice(TYPES[kind])}[{', '.join(axes)}]{'?' * may_be_absent}"
            tensor = Variable(self._parameter("w", declaration), kind, axes)
            if may_be_absent:
                return Text(
                    f"({tensor.name}[{', '.join(map(place.indices.__getitem__, axes))}] ?? {fallback})", (), kind
                )
            self.tensors.append(tensor)
        elif tensors:
            # The latest tensors are the likeliest, so that stages feed each other.
            tensor = rng.choice((fitting or tensors)[-rng.choice((1, 2, 9)) :])
        else:
            return Text({"float": "f32(2)", "integer": "i32(2)", "truth": "true"}[kind], kind=kind)
        subscripts = [self._subscript(axis, place) for axis in tensor.axes]
        read = f"{tensor.name}[{', '.join('$' * len(subscripts))}]"
        inside = all(inside for _, inside in subscripts)
        return Text(read if inside else f"({read} ?? {fallback})", tuple(text for text, _ in subscripts), kind)

    def _subscript(self, axis: str, place: Place) -> tuple[Text, bool]:
        """A position along an axis, and whether it is meant to be inside."""
        rng, index = self.rng, place.indices.get(axis)
        if axis.startswith("*"):
            return Text(index or f"*({axis[1:]} * 0)"), index is not None
        if index is None:
            return Text(rng.choice(("0", "1", f"{axis} - 1"))), False
        if place.taps and rng.random() < 0.7:
            return Text(f"{index}{rng.choice(('', '', ' * 2'))} {rng.choice('+-')} {rng.choice(place.taps)}"), False
        if rng.random() < 0.8:
            return Text(index), True
        choices: list[Callable[[], tuple[Text, bool]]] = [
            lambda: (Text(f"{axis} - 1 - {index}"), True),
            lambda: (Text(f"{index} // 2"), True),
            lambda: (Text(f"({index} + 1) % {axis}"), True),
            lambda: (Text(f"clamp({index} - 2, 0, {axis} - 1)"), True),
            lambda: (Text(f"{index} {rng.choice('+-')} {rng.choice((1, 2))}"), False),
            lambda: (Text(f"i64($) % {axis}", (self._leaf("integer", place),)), True),
            lambda: (Text("i64($) % 11 - 2", (self._leaf("integer", place),)), False),
        ]
        return rng.choice(choices)()
