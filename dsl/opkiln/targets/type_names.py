"""How a package's kernels name the types that depend on build options."""

from __future__ import annotations

import re
from collections.abc import Collection

from opkiln.ir.types import CLASSES, Planned, Scalar, Type, TypeVariable, fixed, instantiations, variable
from opkiln.schedules.routines.names import spelled

# The prelude's tests for several types, widest first.
KINDS = {
    "IS_FLOAT": CLASSES["float"],
    "IS_INTEGER": CLASSES["integer"],
    "IS_UNSIGNED": tuple(each for each in CLASSES["integer"] if not each.signed),
    "IS_QUANTIZED": CLASSES["quantized"],
}


def tag(scalar: Scalar) -> str:
    """What a prelude calls a type. A string is one of an enumeration."""
    return {Scalar.BOOL: "b8", Scalar.STRING: "i32"}.get(scalar, str(scalar))


def option_of(each: TypeVariable) -> str:
    return f"TYPE_{spelled(each.name)}"


class TypeNames:
    """Names the types of one file, and gathers their definitions. A name ends in `_t`, and its vector's in `_v`."""

    def __init__(self) -> None:
        self._stems: dict[Type, str] = {}
        # The lines that define types, by the test that a build has their variables.
        self._lines: dict[str, list[str]] = {"": []}
        # Those that are the same in any file: of a variable whose name is one capital.
        self.common: set[str] = set()

    def __call__(self, type_: Type, many: bool = False) -> str:
        if not type_.variables:
            return self.fixed(type_.table[0], many)
        if type_ not in self._stems:
            self._define(type_)
        return self._stems[type_] + ("_v" if many else "_t")

    @property
    def definitions(self) -> list[str]:
        """A build gets only the type variables that its kernel needs."""
        return [line for test, own in self._lines.items() for line in ([test, *own, "#endif"] if test else own)]

    def fixed(self, scalar: Scalar, many: bool) -> str:
        return ("f64_t" if scalar is Scalar.F64 else tag(scalar)) + "_v" * many

    def _own(self, each: TypeVariable, wide: bool) -> str:
        return f"WIDE({option_of(each)})" if wide else option_of(each)

    def _define(self, type_: Type) -> None:
        ways = self._ways(type_)
        stem = ways[0][0]
        if len(ways) > 1:
            kind = next((each for each in ("float", "integer") if type_.always(each)), "mixed")
            # The planner sets a variable only for the width of a sum.
            given = [each for each in type_.variables if not isinstance(each, Planned)]
            kind = kind if len(given) == len(type_.variables) else "sum"
            stem = "_".join([*(spelled(each.name).strip("_") or "T" for each in given), kind])
        is_common = len(ways) == 1 and re.fullmatch("[A-Z]", type_.variables[0].name)
        stem += "_type" * bool(not is_common and re.fullmatch("[A-Z](_wide)?", stem))
        taken = sum(each == stem or each.rpartition("_")[0] == stem for each in self._stems.values())
        self._stems[type_] = stem = f"{stem}_{taken + 1}" if stem in self._stems.values() else stem
        if len(ways) == 1:
            lines = [f"#define {stem}_t {ways[0][1]}", *self._derived(stem)]
            self._lines[""] += lines
            self.common.update(lines if is_common else ())
            return
        lines = self._lines.setdefault(f"#if {' && '.join(f'defined({option_of(v)})' for v in type_.variables)}", [])
        for number, (_, spelling, cases) in enumerate(ways[:-1]):
            test = " || ".join(tests_for(type_.variables, cases))
            lines += [f"#{'elif' if number else 'if'} {test}", f"#define {stem}_t {spelling}"]
        lines += ["#else", f"#define {stem}_t {ways[-1][1]}", "#endif", *self._derived(stem)]

    def _derived(self, stem: str) -> list[str]:
        return [f"#define {stem}_v LANES({stem}_t)"]

    def _ways(self, type_: Type) -> list[tuple[str, str, list[dict[str, Scalar]]]]:
        """A few simpler types that make it up: a word for each, its spelling, and the cases that it covers."""
        simple: dict[Type, tuple[str, str]] = {}
        for each in type_.variables:
            for wide, own in enumerate((variable(each), variable(each).wide)):
                simple.setdefault(
                    own, ((spelled(each.name).strip("_") or "T") + "_wide" * wide, self._own(each, bool(wide)))
                )
        for scalar in type_.scalars:
            simple[fixed(scalar)] = tag(scalar), self.fixed(scalar, False)
        left, ways = list(instantiations(type_.variables)), []
        while left:
            covers = {each: [case for case in left if each.at(case) is type_.at(case)] for each in simple}
            best = max(covers, key=lambda each: len(covers[each]))
            ways.append((*simple[best], covers[best]))
            left = [case for case in left if best.at(case) is not type_.at(case)]
        # The way with the most cases needs no test, so it goes last.
        return ways[::-1]


def tests_for(variables: tuple[TypeVariable, ...], cases: Collection[dict[str, Scalar]]) -> list[str]:
    """Tests on the build options, of which one holds in each of these cases and none in any other."""
    first, *rest = variables
    if not rest:
        return [is_among(option_of(first), [case[first.name] for case in cases], first.domain)]
    # The first variable's types, by what they ask of the others.
    groups: dict[str, list[Scalar]] = {}
    for scalar in first.domain:
        if own := [case for case in cases if case[first.name] is scalar]:
            groups.setdefault(_any_of(tests_for(tuple(rest), own)), []).append(scalar)
    return [f"({is_among(option_of(first), scalars, first.domain)} && {others})" for others, scalars in groups.items()]


def _any_of(tests: list[str]) -> str:
    return tests[0] if len(tests) == 1 else f"({' || '.join(tests)})"


def is_among(name: str, scalars: Collection[Scalar], possible: Collection[Scalar] = ()) -> str:
    """A test on the type of this name. If its `possible` types are given, whole kinds of them are tested at once."""
    tests, left = [], [each for each in Scalar if each in scalars]
    for macro, members in KINDS.items():
        covered = [each for each in members if each in possible]
        if len(covered) > 1 and set(covered) <= set(left):
            tests.append(f"{macro}({name})")
            left = [each for each in left if each not in covered]
    return _any_of([*tests, *(f"IS({name}, {tag(each)})" for each in left)])


def kind_tests() -> dict[str, str]:
    """The body of each of the `KINDS`' macros, for a type `t`."""
    return {macro: is_among("t", members) for macro, members in KINDS.items()}
