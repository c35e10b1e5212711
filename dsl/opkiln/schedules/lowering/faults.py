"""Turns checked reads into a value: the number of the read that fails, or 0.

Loads outside a tensor are harmless anyway. With the failure kept apart like this, every expression may
be evaluated early, on spare lanes or in an untaken branch, and still only needed reads raise.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import reduce
from itertools import islice

from opkiln.ir import build
from opkiln.ir.build import ONE, ZERO
from opkiln.ir.expressions import TRUE, Apply, Checked, Comprehension, Const, Expr, Fold, Index, Reduce, integer, walk
from opkiln.ir.types import I32
from opkiln.schedules.lowering.affine import Linear
from opkiln.schedules.lowering.nodes import Watch
from opkiln.schedules.lowering.static import conjuncts, is_index

NO_FAULT: Expr = Const(I32, 0)
# So many faults are searched for repeats. More would take quadratic time.
_FEW = 32


class Faults:
    def __init__(self, *roots: Expr) -> None:
        self.messages: list[str] = []
        # The conditions that enclosing ones do not imply.
        self.unproved: list[Expr] = []
        self._tests: dict[Expr, frozenset[Expr]] = {}
        for node in walk(*roots):
            own = conjuncts(node.condition) if isinstance(node, Checked) else []
            self._tests[node] = frozenset(own).union(*(self._tests[child] for child in node.children))
        self._done: dict[tuple[Expr, frozenset[Expr]], Expr] = {}
        self._loops: set[Expr] = set()
        self.fault = _worst(self._of(root, frozenset()) for root in roots)

    def _of(self, node: Expr, known: frozenset[Expr]) -> Expr:
        """The fault of a node, where the conditions in `known` hold."""
        if not self._tests[node] or isinstance(node, Index):
            return NO_FAULT
        key = node, known & self._tests[node]
        if key not in self._done:
            self._done[key] = self._derive(*key)
        return self._done[key]

    def _derive(self, node: Expr, known: frozenset[Expr]) -> Expr:
        match node:
            case Checked(condition=condition, value=value, message=message):
                open_tests = [test for test in conjuncts(condition) if test not in known]
                if not open_tests:
                    return self._of(value, known)
                self.unproved += open_tests
                if message not in self.messages:
                    self.messages.append(message)
                failed = Const(I32, self.messages.index(message) + 1)
                own = _either(build.all_of(open_tests), self._of(value, known), failed)
                return _worst([self._of(condition, known), own])
            case Apply(operation="select", operands=(condition, a, b)) if not condition.vector:
                return self._branch(condition, a, b, known)
            case Apply(operation="and", operands=(a, b), is_vector=False):
                return self._branch(a, b, None, known)
            case Apply(operation="or", operands=(a, b), is_vector=False):
                return self._branch(a, None, b, known)
            case Reduce(indices=indices, term=term, condition=condition):
                return self._loop(indices, self._branch(condition, term, None, known), known)
            case Comprehension(index=index, element=element):
                return self._loop((index,), self._of(element, known), known)
            case Fold(index=index, states=states):
                watched = _worst(self._of(each.step, known) for each in states)
                if watched is not NO_FAULT:
                    watched = Watch(I32, index, states, watched)
                return _worst(
                    [self._of(index.extent, known), *(self._of(each.start, known) for each in states), watched]
                )
        return _worst(self._of(child, known) for child in node.children)

    def _branch(self, condition: Expr, a: Expr | None, b: Expr | None, known: frozenset[Expr]) -> Expr:
        taken = self._of(a, known | set(conjuncts(condition))) if a else NO_FAULT
        untaken = self._of(b, known) if b else NO_FAULT
        return _worst([self._of(condition, known), _either(condition, taken, untaken)])

    def _loop(self, indices: tuple[Index, ...], fault: Expr, known: frozenset[Expr]) -> Expr:
        for index in reversed(indices):
            if fault is not NO_FAULT:
                fault = self._over(index, fault)
            fault = _worst([self._of(index.extent, known), fault])
        return fault

    def _over(self, index: Index, fault: Expr) -> Expr:
        """The worst fault in a loop. A planner must not go through a tensor's length to find it."""
        loop = Reduce(I32, "max", (index,), fault, TRUE)
        if self._tries_the_ends(loop) and not index.vector and _shows_at_the_ends(fault, index):
            ends = (build.substitute(fault, {index: end}) for end in (ZERO, build.sub(index.extent, ONE)))
            return _either(build.apply("lt", ZERO, index.extent), _worst(ends), NO_FAULT)
        self._loops.add(loop)
        return build.apply("max", loop, NO_FAULT)

    def _tries_the_ends(self, loop: Expr) -> bool:
        return loop.on_host

    def around_loops(self) -> set[Expr]:
        """The parts of `fault` that hold a loop, and so are for the kernel even if the host could work them out."""
        found = set(self._loops)
        for node in walk(self.fault):
            if not found.isdisjoint(node.children):
                found.add(node)
        return found


def _shows_at_the_ends(fault: Expr, index: Index) -> bool:
    """Whether the values of `index` that have no fault lie in one piece."""
    if index not in fault.free:
        return True
    match fault:
        case Apply(operation="max", operands=operands):
            return all(_shows_at_the_ends(each, index) for each in operands)
        case Apply(operation="select", operands=(condition, a, b)) if index not in condition.free:
            return _shows_at_the_ends(a, index) and _shows_at_the_ends(b, index)
        case Apply(operation="select", operands=(condition, a, Const() as b)) if b is not NO_FAULT:
            return all(_is_a_bound(test, index) for test in conjuncts(condition)) and _shows_at_the_ends(a, index)
    return False


def _is_a_bound(test: Expr, index: Index) -> bool:
    if not (isinstance(test, Apply) and test.operation in ("lt", "le") and is_index(test.operands[0])):
        return index not in test.free
    margin = Linear(()).add(test.operands[1]).add(test.operands[0], integer(-1))
    return all(term is index or index not in term.free for term in margin.terms)


def _either(condition: Expr, a: Expr, b: Expr) -> Expr:
    return a if a is b else build.select(condition, a, b)


def _worst(faults: Iterable[Expr]) -> Expr:
    possible = [fault for fault in dict.fromkeys(faults) if fault is not NO_FAULT]
    terms = list(islice((term for fault in possible for term in _terms(fault)), _FEW + 1))
    if len(possible) > 1 and len(terms) <= _FEW:
        shorter = dict.fromkeys(_beyond(term, set(terms) - {term}) for term in terms)
        possible = [term for term in shorter if term is not NO_FAULT]
    return reduce(lambda a, b: build.apply("max", a, b), possible) if possible else NO_FAULT


def _terms(fault: Expr) -> Iterator[Expr]:
    """The faults of which it is the worst."""
    waiting = [fault]
    while waiting:
        each = waiting.pop()
        if isinstance(each, Apply) and each.operation == "max" and NO_FAULT not in each.operands:
            waiting += reversed(each.operands)
        else:
            yield each


def _beyond(fault: Expr, counted: set[Expr], depth: int = 3) -> Expr:
    """A choice between faults, without those of their terms that count anyway."""
    if not (depth and isinstance(fault, Apply) and fault.operation == "select"):
        return fault
    sides = list(fault.operands[1:])
    for number, side in enumerate(sides):
        terms = list(islice(_terms(side), _FEW + 1))
        left = [_beyond(term, counted, depth - 1) for term in terms if term not in counted]
        if len(terms) <= _FEW and left != terms:
            sides[number] = _worst(left)
    return _either(fault.operands[0], *sides)
