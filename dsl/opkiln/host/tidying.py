"""Says the same in fewer words, where a call has been validated and so the lengths of its vectors are known."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import groupby
from typing import Any

from opkiln.host import statements as host
from opkiln.host.descriptions import Item, Label, Listing
from opkiln.host.intrinsics import Intrinsic, Window
from opkiln.ir import build
from opkiln.ir.build import ONE, ZERO
from opkiln.ir.expressions import TRUE, Apply, Attribute, Const, Expr, Symbol, Tensor, TypeTest, integer, walk
from opkiln.ir.program import Require
from opkiln.ir.types import INT, STRING, Scalar, variable


def tidier(tensors: Iterable[Tensor]) -> Callable[[Expr], Expr]:
    shapes = {tensor.name: tensor.shape for tensor in tensors if not tensor.optional}

    def twin(vector: Expr) -> Expr | None:
        """A vector of the same length, whose structure shows what that is."""
        match vector:
            case Attribute(tensor=tensor) | Window(tensor=tensor):
                return shapes.get(tensor)
            case Label(value=inner) | Intrinsic(name="row_major", operands=(inner,)):
                return twin(inner)
            case Intrinsic(name="pack_temps", operands=(sizes, _, _)):
                return build.join(sizes, ZERO)
            case Apply(operation="slice", operands=(Attribute(name="strides") as source, start, stop)) if like := twin(
                source
            ):
                return build.apply("slice", like, start, build.rank(like) if stop is build.rank(source) else stop)
            case Symbol(length=int(length)):
                return build.apply("splat", ZERO, integer(length))
        return vector

    def length(vector: Expr) -> Expr:
        parts = build.items(vector.value if isinstance(vector, Label) else vector)
        return build.rank(build.join(*(twin(part) or part if part.vector else part for part in parts)))

    def rule(node: Expr) -> Expr:
        match node:
            case Apply(operation="element", operands=(vector, position)) if like := twin(vector):
                found = build.apply("element", like, position)
                is_there = not (isinstance(found, Apply) and found.operands == (like, position))
                return Item(node.type, vector, position) if is_there else node
            case Apply(operation="pack" | "concat" | "slice"):
                return build.join(*_with_runs_joined(build.items(node), twin))
            case Apply(operation="mul", operands=(Const(value=-1), other) | (other, Const(value=-1))) if (
                node.type == INT
            ):
                return build.apply("neg", other)
            case Apply(operation="add", operands=(a, Apply(operation="neg", operands=(b,)))) if node.type == INT:
                return build.sub(a, b)
            case Apply(operation="add", operands=(a, b)) if node.type == INT and not node.vector:
                return _plain_sum(node, a, b)
            case Listing(kind="Guards", operands=tests, texts=reasons):
                runs = [list(run) for _, run in groupby(zip(tests, reasons, strict=True), lambda guard: guard[1])]
                tests = tuple(build.all_of(test for test, _ in run) for run in runs)
                return Listing(INT, "Guards", tests, tuple(run[0][1] for run in runs))
            case Intrinsic(name="affine", operands=(base, steps, start)):
                is_origin = set(build.items(start.value if isinstance(start, Label) else start)) <= {ZERO}
                if is_origin and _terms(length(steps)) == _terms(length(start)):
                    return build.join(base, steps)
        return node

    return build.rewriter(rule)


def _plain_sum(node: Expr, a: Expr, b: Expr) -> Expr:
    match a, b:
        case Const(value=int(value)), _ if -(1 << 31) < value < 0:
            return Apply(INT, "sub", (b, integer(-value)))
        case _, Apply(operation="mul", operands=(factor, Apply(operation="neg", operands=(other,)))):
            return build.sub(a, build.mul(factor, other))
        case Apply(operation="select", operands=(test, *ours)), Apply(operation="select", operands=(same, *others)):
            return build.select(test, *map(build.add, ours, others)) if test is same else node
    return node


def is_zero(item: Expr) -> bool:
    """Of a scalar, or of each element of a vector."""
    return item is ZERO or (isinstance(item, Apply) and item.operation == "splat" and item.operands[0] is ZERO)


def without_repeats(planner: Iterable[host.Statement]) -> list[host.Statement]:
    """Each inlined op or `fn` brings its own copy of a size, a check or a loop. Those that are alike become one."""
    symbols: dict[Expr, Expr] = {}
    earlier: dict[Expr, Expr] = {}
    change = build.rewriter(lambda node: _renumbered(node) if node.binds else symbols.get(node, node))
    checked, kept = {TRUE}, list[host.Statement]()
    for statement in planner:
        match statement := host.rewritten(statement, change):
            case host.Assign(symbol=symbol, value=value) if value in earlier and re.search(r"_\d+$", symbol.name):
                symbols[symbol] = earlier[value]
                continue
            case host.Assign(symbol=symbol, value=value):
                earlier.setdefault(value, symbol)
            case Require(condition=condition) if condition in checked:
                continue
            case Require(condition=condition):
                checked.add(condition)
        kept.append(statement)
    return kept


def _renumbered(loop: Expr) -> Expr:
    """Its variables get serials that depend only on the loops inside it, and that none of those has."""
    inner = sum(len(node.binds) for node in walk(loop))
    for number in range(len(loop.binds)):
        variable: Any = loop.binds[number]
        facts = [getattr(variable, name) for name in type(variable).field_names[:-1]]
        loop = build.substitute(loop, {variable: type(variable)(*facts, number - inner)})
    return loop


def _stretch(item: Expr) -> tuple[Expr, Expr, Expr] | None:
    """The vector that an item is part of, with its start and stop there. Only lowering cuts strides and windows."""
    match item:
        case Item(source=source, position=position):
            return source, position, build.add(position, ONE)
        case Apply(operation="slice", operands=(Attribute(name="strides") | Window() as source, start, stop)):
            return source, start, stop
    return None


def _terms(total: Expr) -> Counter[Expr]:
    """The same for two sums of lengths, whatever their order."""
    if isinstance(total, Const) and int(total.value) >= 0:
        return +Counter[Expr]({ONE: int(total.value)})
    is_sum = isinstance(total, Apply) and total.operation == "add"
    return sum(map(_terms, total.children), Counter()) if is_sum else Counter([total])


def _with_runs_joined(items: tuple[Expr, ...], twin: Callable[[Expr], Expr | None]) -> list[Expr]:
    """Neighbouring parts of a vector are one slice of it, or all of it."""
    runs: list[tuple[list[Expr], tuple[Expr, Expr, Expr] | None]] = []
    for item in items:
        new, last = _stretch(item), runs[-1][1] if runs else None
        if new and last and new[0] is last[0] and _terms(last[2]) == _terms(new[1]):
            runs[-1] = [*runs[-1][0], item], (*last[:2], new[2])
        else:
            runs.append(([item], new))
    found: list[Expr] = []
    for parts, stretch in runs:
        if stretch is None or (len(parts) == 1 and not parts[0].vector) or not (like := twin(stretch[0])):
            found += parts
            continue
        source, start, stop = stretch
        if _terms(stop) == _terms(build.rank(like)):
            stop = build.rank(source)
        is_whole = start is ZERO and stop is build.rank(source)
        found.append(source if is_whole else Apply(source.type, "slice", (source, start, stop), True))
    return found


def operands_of(operation: str, node: Expr) -> list[Expr]:
    """The parts of a chain of `and`s or of `or`s."""
    if isinstance(node, Apply) and node.operation == operation and not node.vector:
        return [part for operand in node.operands for part in operands_of(operation, operand)]
    return [node]


def choice_of(test: Expr) -> Expr | None:
    """What a test compares with a literal string, if it does."""
    match test:
        case Apply(operation="eq", operands=(subject, Const())) if subject.type == STRING:
            return subject
    return None


def _with_types_joined(cases: list[list[Expr]]) -> list[list[Expr]]:
    """Cases that differ only in what they ask of one type variable are one, and those that others imply go."""
    tests = [node for case in cases for node in walk(*case) if isinstance(node, TypeTest)]
    if not (first := next((each.subject.variables[0] for each in tests if each.subject.variables), None)):
        return cases
    allowed: dict[tuple[Expr, ...], set[Scalar]] = {}
    for case in cases:
        scalars, rest = set(first.domain), []
        for test in case:
            inner = test.operands[0] if isinstance(test, Apply) and test.operation == "not" else test
            if isinstance(inner, TypeTest) and inner.subject.variables == (first,):
                scalars = {n for n in scalars if (inner.subject.at({first.name: n}) in inner.among) == (inner is test)}
            else:
                rest.append(test)
        allowed.setdefault(tuple(rest), set()).update(scalars)
    needed = {
        rest: scalars
        for rest, scalars in allowed.items()
        if not any(set(other) < set(rest) and scalars <= more for other, more in allowed.items())
    }
    return [[build.type_test(variable(first), scalars), *rest] for rest, scalars in needed.items()]


def factored(condition: Expr) -> Expr:
    """A condition that lists its cases, without what a case's choice implies, and with what all share said once."""
    cases = []
    for case in operands_of("or", condition):
        tests = operands_of("and", case)
        chosen = {choice_of(test): test for test in tests if choice_of(test)}
        denied = {test: build.apply("not", test) for test in tests}
        implied = {test for test, other in denied.items() if chosen.get(choice_of(other), other) is not other}
        cases.append([test for test in tests if test not in implied])
    cases = _with_types_joined(cases)
    shared = [test for test in cases[0] if all(test in case for case in cases)]
    rest = dict.fromkeys(build.all_of(test for test in case if test not in shared) for case in cases)
    return build.all_of([*shared, build.any_of(rest)])
