"""How kernels spell types. The prelude has a tag for each scalar type, and `_v` after a tag is its vector."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from opkiln.ir.types import CLASSES, INT, STORABLE, Scalar, Type, instantiations, variable
from opkiln.kernel.names import spelled

_SIZES = {8: "char", 16: "short", 32: "int", 64: "long"}
# The prelude's tests for several types, widest first. `int` and `i64` have one tag.
KINDS = {
    "IS_FLOAT": CLASSES["float"],
    "IS_INTEGER": (*CLASSES["integer"], Scalar.INT),
    "IS_UNSIGNED": tuple(each for each in CLASSES["integer"] if not each.signed),
    "IS_QUANTIZED": CLASSES["quantized"],
}


def tag(scalar: Scalar) -> str:
    # An `int` that is one only in some instantiations has no proof that it fits 32 bits.
    return {Scalar.BOOL: "b8", Scalar.INT: "i64"}.get(scalar, str(scalar))


@dataclass(frozen=True)
class Row:
    """What the prelude knows of a type."""

    tag: str
    c: str
    kind: str
    bits: int
    wide: str
    number: int
    low: str
    high: str


def rows() -> list[Row]:
    return [_row(scalar, number) for number, scalar in enumerate((*STORABLE, Scalar.TRUTH), start=1)]


def _row(scalar: Scalar, number: int) -> Row:
    if scalar is Scalar.TRUTH:
        return Row("truth", "int", "TRUTH", 32, "truth", number, "0", "1")
    wide = tag(scalar.wide)
    if scalar.kind == "float":
        c = {16: "ushort", 32: "float", 64: "double"}[scalar.bits]
        return Row(
            tag(scalar),
            c,
            "FLOAT" if scalar.bits > 16 else "SHORT_FLOAT",
            scalar.bits,
            wide,
            number,
            "(-INFINITY)",
            "INFINITY",
        )
    c = ("" if scalar.signed else "u") + _SIZES[scalar.bits]
    low, high = (integer_literal(limit, scalar) for limit in scalar.limits)
    return Row(tag(scalar), c, scalar.kind.upper(), scalar.bits, wide, number, low, high)


def integer_literal(value: int, scalar: Scalar) -> str:
    suffix = ("" if scalar.signed or scalar.bits < 32 else "U") + ("L" if scalar.bits == 64 else "")
    if value < 0:
        # The lowest value has no literal: its magnitude does not fit.
        return f"({value + 1}{suffix} - 1)" if value == scalar.limits[0] and scalar.bits >= 32 else f"({value}{suffix})"
    return f"{value}{suffix}"


class TypeNames:
    """Names the types of some kernels, and gathers the definitions of those that depend on build options."""

    _INDEX = "ix"

    def __init__(self) -> None:
        self._names: dict[Type, str] = {}
        self.definitions: list[str] = []

    def __call__(self, type_: Type, varying: bool = False) -> str:
        if type_ == INT:
            name = self._INDEX
        elif not type_.variables:
            name = self._fixed(type_.table[0])
        else:
            name = self._names.get(type_) or self._define(type_)
        return f"{name}_v" if varying else name

    def _define(self, type_: Type) -> str:
        option = f"TYPE_{spelled(type_.variables[0].name)}"
        only = variable(type_.variables[0])
        stem = spelled(type_.variables[0].name).strip("_")
        if type_ in (only, only.wide):
            name = f"{stem}_t" if type_ == only else f"{stem}_wide_t"
            name += "_t" * (name in self._names.values())
            self.definitions.append(f"#define {name} {self._stored(option) if type_ == only else f'WIDE({option})'}")
        else:
            name = f"{stem}_derived{len(self._names)}_t"
            self._define_by_cases(name, type_)
        self.definitions += self._companions(name)
        self._names[type_] = name
        return name

    def _define_by_cases(self, name: str, type_: Type) -> None:
        *tested, otherwise = sorted(type_.scalars, key=type_.table.count)
        for number, result in enumerate(tested):
            condition = " || \\\n    ".join(instantiated(type_, {result}))
            self.definitions += [f"#{'elif' if number else 'if'} {condition}", f"#define {name} {self._fixed(result)}"]
        self.definitions += ["#else", f"#define {name} {self._fixed(otherwise)}", "#endif"]

    def _fixed(self, scalar: Scalar) -> str:
        return "f64_t" if scalar is Scalar.F64 else tag(scalar)

    def _stored(self, option: str) -> str:
        return option

    def _companions(self, name: str) -> list[str]:
        return [f"#define {name}_v LANES({name})"]


def instantiated(type_: Type, among: Collection[Scalar]) -> list[str]:
    """Tests on the build options, of which one holds where the type is among these."""
    *options, last_option = (f"TYPE_{spelled(each.name)}" for each in type_.variables)
    # By all variables but the last: the last one's types.
    groups: dict[tuple[Scalar, ...], list[Scalar]] = {}
    for case in instantiations(type_.variables):
        if type_.at(case) in among:
            *others, last = case.values()
            groups.setdefault(tuple(others), []).append(last)
    tests = [
        [
            *(is_among(option, [each]) for option, each in zip(options, others, strict=True)),
            is_among(last_option, lasts, type_.variables[-1].domain),
        ]
        for others, lasts in groups.items()
    ]
    return [f"({' && '.join(parts)})" if options else parts[0] for parts in tests]


def is_among(name: str, scalars: Collection[Scalar], possible: Collection[Scalar] = ()) -> str:
    """A test on the type of this name. If its `possible` types are given, whole kinds of them are tested at once."""
    tests, left = [], [each for each in Scalar if each in scalars]
    for macro, members in KINDS.items():
        covered = [each for each in members if each in possible]
        if len(covered) > 1 and set(covered) <= set(left):
            tests.append(f"{macro}({name})")
            left = [each for each in left if each not in covered]
    tests += [f"IS({name}, {each})" for each in dict.fromkeys(map(tag, left))]
    return tests[0] if len(tests) == 1 else f"({' || '.join(tests)})"


def kind_tests() -> dict[str, str]:
    """The body of each of the `KINDS`' macros, for a type `t`."""
    return {macro: is_among("t", members) for macro, members in KINDS.items()}
