"""Runs the states of one `fold` in one loop. Until here, each is a node that stands on its own."""

from __future__ import annotations

from collections.abc import Callable

from opkiln.ir import build
from opkiln.ir.expressions import Expr, Fold, State, fold_of, walk


class Final(Expr):
    """The last value of one of a loop's other states."""

    loop: Fold
    number: int


def joining(*roots: Expr) -> Callable[[Expr], Expr]:
    """A function that gives folds with the same index one loop, wherever they agree on the states that they share."""
    loops: dict[tuple[Expr, frozenset[Expr]], list[dict[Expr, State]]] = {}
    joined: dict[Expr, dict[Expr, State]] = {}
    for node in walk(*roots):
        if isinstance(node, Fold) and not node.on_host:
            own = {state.accumulator: state for state in node.states}
            likes = loops.setdefault((node.index, node.free), [])
            inside = (joined[each] for each in walk(*node.children) if each in joined)
            nested = set(map(id, inside))
            fitting = (each for each in likes if all(each.get(key, state) is state for key, state in own.items()))
            states = next((each for each in fitting if id(each) not in nested), None)
            if states is None:
                likes.append(states := {})
            states.update(own.items())
            joined[node] = states
    done: dict[Expr, Expr] = {}

    def visit(node: Expr) -> Expr:
        if node not in done:
            if isinstance(node, Fold) and len(states := joined.get(node, {})) > 1:
                loop, number = fold_of(node.index, list(states.values())), list(states).index(node.accumulator)
                loop = loop.rebuilt(visit)  # type: ignore[assignment]
                done[node] = Final(node.type, loop, number) if number else loop
            else:
                done[node] = build.rebuild(node, visit)
        return done[node]

    return visit if any(len(states) > 1 for states in joined.values()) else lambda node: node
