"""Fusion of a block into those that read its temps, where that repeats no real work."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

from opkiln.ir.build import ONE, apply, items, join, substitute
from opkiln.ir.conditions import bare
from opkiln.ir.expressions import TRUE, Apply, Convert, Expr, Index, Load, Tensor, walk
from opkiln.ir.polynomials import collected
from opkiln.ir.program import Block, Op, Repeat, Statement
from opkiln.passes.analysis.access import checks_data, counters, loaded, loads, mentions, roots, stored, writers
from opkiln.passes.analysis.conditions import both, exclusive, implies, needed
from opkiln.passes.analysis.cost import contractions, fits, is_heavy, loop_indices, reductions, work
from opkiln.passes.analysis.one_pass import one_pass
from opkiln.passes.analysis.shapes import Shapes
from opkiln.passes.analysis.sweeps import outermost, sweep_index
from opkiln.passes.editing import Statistic, zero
from opkiln.passes.forwarding import adopt_indices, forward
from opkiln.passes.grouping import well_placed
from opkiln.passes.hazards import hazards

# In additions per element: what a trip through memory is worth, and what may be redone for every term of a window.
_REPEATED_WORK = 32
_REUSED_WORK = 6
# A reader becomes one block for each `when` of a producer with reductions.
_MOST_VARIANTS = 8


def inline_temps(op: Op) -> Op:
    """Chains collapse first, so that each is judged as a whole when it meets a reader that repeats it."""
    for once_only in (True, False):
        op = replace(op, body=_Inliner(op, once_only).inline(op.body))
    return op


def reasons_to_keep(op: Op) -> dict[Tensor, str]:
    """Why each temp of an optimized op is in memory."""
    inliner, found = _Inliner(op, once_only=False), {}
    for temp in (tensor for tensor in writers(op.body) if tensor.role == "temp"):
        try:
            inliner.without(temp, list(op.body), frozenset())
            found[temp] = "a later pass needs it, to keep a read apart from a write or to spare a reduction"
        except _Kept as kept:
            found[temp] = str(kept)
    return found


class _Kept(Exception):
    """Why a temp is not inlined."""


@dataclass(frozen=True)
class _Use:
    """A block that reads the temps, and the producers of which one has run when it does."""

    reader: Block
    cases: tuple[Block, ...]

    @property
    def loads(self) -> list[Load]:
        return [load for load in loads(self.reader) if load.tensor in stored(self.cases[0])]


class _Inliner:
    def __init__(self, op: Op, once_only: bool) -> None:
        self._once_only = once_only
        self._shapes = Shapes(op)
        self._counters = counters(op.body)

    def inline(
        self, statements: tuple[Statement, ...], outside: frozenset[Tensor] = frozenset()
    ) -> tuple[Statement, ...]:
        """`outside` holds the tensors that statements other than these use."""
        body = list(statements)
        temps = [tensor for tensor in writers(statements) if tensor.role == "temp" and tensor not in outside]
        for temp in temps if self._once_only else reversed(temps):
            with suppress(_Kept):
                body = self.without(temp, body, outside)
        for n, statement in enumerate(body):
            if isinstance(statement, Repeat):
                others = (loaded(other) | stored(other) for other in (*body[:n], *body[n + 1 :]))
                body[n] = replace(statement, body=self.inline(statement.body, outside.union(*others)))
        return tuple(body)

    def without(self, temp: Tensor, body: list[Statement], outside: frozenset[Tensor]) -> list[Statement]:
        """`body` with a temp inlined, along with those that the same blocks store."""
        temps = next((stored(statement) for statement in body if temp in stored(statement)), frozenset())
        producers = {n: each for n, each in enumerate(body) if stored(each) & temps}
        if temps & outside or any(isinstance(each, Repeat) for each in producers.values()):
            raise _Kept("a `repeat` stores it")
        if any(isinstance(each, Statistic) for each in temps):
            raise _Kept("a region reads it for every key")
        if not temps or not self._define(list(producers.values()), temps):
            raise _Kept("no one block stores all of it, and nothing else")
        uses = {n: _use(n, body, producers) for n, statement in enumerate(body) if loaded(statement) & temps}
        if not uses:
            raise _Kept("nothing reads it, but computing it may raise")
        fused = self._fused(list(uses.values()))
        replacements = dict(zip(uses, fused, strict=True))
        return [new for n, old in enumerate(body) if n not in producers for new in replacements.get(n, [old])]

    def _define(self, producers: list[Statement], temps: frozenset[Tensor]) -> bool:
        """Whether each producer gives all elements of all the temps, and no two of them run."""
        whens = []
        for block in producers:
            if isinstance(block, Repeat) or stored(block) != temps or len(block.stores) != len(temps):
                return False
            if not all(store.tensor.role == "temp" and self._shapes.whole(block, store) for store in block.stores):
                return False
            whens.append(block.when)
        return exclusive(*whens) and not any(mentions(when, self._counters) for when in whens)

    def _fused(self, uses: list[_Use]) -> list[list[Block]]:
        cases = list(dict.fromkeys(case for use in uses for case in use.cases))
        if not all(self._keeps_checks(case, uses) for case in cases):
            raise _Kept("a read in it is checked, and no reader needs every element")
        if any(reductions(*roots(case)) for case in cases):
            variants = [[_Use(_under(use.reader, case, use), (case,)) for case in use.cases] for use in uses]
            flat = [variant for each in variants for variant in each]
            if len(flat) > _MOST_VARIANTS or not exclusive(*(variant.reader.when for variant in flat)):
                raise _Kept("it takes a reduction, and several blocks read it")
        elif self._worth_repeating(uses, max(work(*roots(case)) for case in cases)):
            variants = [[use] for use in uses]
        else:
            raise _Kept("its elements are read too often to compute them each time")
        return [
            [self._forwarded(variant, _beside(use, uses)) for variant in each]
            for use, each in zip(uses, variants, strict=True)
        ]

    def _forwarded(self, use: _Use, others: list[Block]) -> Block:
        producer = use.cases[0]
        use = replace(use, reader=adopt_indices(producer, use.reader, self._shapes))
        reduces = bool(reductions(*roots(producer)))
        if reduces and not self._needed_once(use):
            raise _Kept("it takes a reduction, which its reader would repeat or run within a loop")
        fused = forward(use.cases, use.reader, self._shapes, others)
        if not fits(*roots(fused)):
            raise _Kept("its reader would grow too large")
        if len(hazards(fused)) > len(hazards(use.reader)):
            raise _Kept("its reader writes over what it is computed from")
        if reduces and not (_schedulable(fused, use) or self._stays_a_region(fused, use)):
            raise _Kept("no schedule runs its reduction as well within its reader")
        return fused

    def _stays_a_region(self, fused: Block, use: _Use) -> bool:
        """Whether the reader is a map of a region's results, which that can compute as it writes them."""
        is_map = len(fused.indices) == len(use.cases[0].indices) and not reductions(*roots(use.reader))
        return bool(is_map and one_pass(use.cases[0], self._shapes) and one_pass(fused, self._shapes))

    def _needed_once(self, use: _Use) -> bool:
        """Whether the reader needs each of the producer's reductions once, for some of its own parallel indices."""
        (producer,), sweep = use.cases, sweep_index(use.cases[0])
        own = items(producer.stores[0].subscript)
        if len({store.subscript for store in producer.stores}) > 1 or not all(load.proved for load in use.loads):
            return False
        rows = set()
        for load in use.loads:
            parts = self._shapes.divide(load.subscript, own)
            if parts is None:
                return False
            rows.add(join(*(part for part, index in zip(parts, own, strict=True) if index is not sweep)))
        indices = [bare(item) for row in rows for item in items(row) if not item.on_host]
        if len(rows) > 1 or len(set(indices)) < len(indices) or not set(indices) <= set(use.reader.indices):
            return False
        if sweep is None or not any(sweep in store.value.free for store in producer.stores):
            return True
        # What is left of a sweep, once its rows' statistics are known, is a map.
        statistics = {node: zero(node.type) for node in outermost(producer)}
        rest = [substitute(store.value, statistics) for store in producer.stores]
        return self._worth_repeating([use], work(*rest), loops=bool(reductions(*rest)))

    def _worth_repeating(self, uses: list[_Use], cost: int, loops: bool = False) -> bool:
        """Whether a map costs less to compute at every load than to store."""
        counts = [len({load.subscript for load in use.loads}) for use in uses]
        times = max(counts) if exclusive(*(use.reader.when for use in uses[: _MOST_VARIANTS + 1])) else sum(counts)
        reusing = [use for use in uses if any(_reused(load, use.reader) for load in use.loads)]
        if self._once_only or loops:
            return times == 1 and not reusing
        for use in reusing:
            operands = set(walk(*contractions(*roots(use.reader))))
            if cost > _REUSED_WORK or (operands & set(use.loads) and any(len(loads(case)) > 1 for case in use.cases)):
                return False
        return cost * (times - 1) <= _REPEATED_WORK

    def _keeps_checks(self, case: Block, uses: list[_Use]) -> bool:
        """Bad data must still raise, so some reader must need every element whose check looks at data."""
        return all(
            any(
                implies(case.when, use.reader.when) and needs_all(use.reader, store.tensor, self._shapes)
                for use in uses
            )
            for store in case.stores
            if checks_data(store.value)
        )


def needs_all(reader: Block, temp: Tensor, shapes: Shapes) -> bool:
    """Whether a block needs every element of a temp."""

    def covers(node: Expr) -> bool:
        if not isinstance(node, Load) or node.tensor is not temp:
            return False
        match bare(node.subscript):
            case Apply(operation="align", operands=(position, shape)):
                return shapes.same(shape, temp.shape) and all(isinstance(p, Index) for p in items(position))
            case Apply(
                operation="take", operands=(Index(extent=Apply(operation="take", operands=(shape, order))), back)
            ):
                return shapes.same(shape, temp.shape) and shapes.same(back, apply("inverse", order))
        return shapes.spans(node.subscript, temp.shape)

    need = needed(roots(reader), covers, known=lambda _: True)
    return need is TRUE or (need.on_host and implies(reader.when, need))


def _use(place: int, body: list[Statement], producers: dict[int, Statement]) -> _Use:
    """How the statement at `place` reads the temps. Their values must be as computable there."""
    reader = body[place]
    if isinstance(reader, Repeat):
        raise _Kept("a `repeat` reads it")
    cases = {
        n: each for n, each in producers.items() if isinstance(each, Block) and not exclusive(each.when, reader.when)
    }
    if not cases or any(n >= place for n in cases):
        raise _Kept("it is read before it is stored")
    if any(loaded(case) & stored(between) for n, case in cases.items() for between in body[n:place]):
        raise _Kept("what it is computed from changes before it is read")
    return _Use(reader, tuple(cases.values()))


def _beside(use: _Use, uses: list[_Use]) -> list[Block]:
    """Another reader that can run in the same call, if there is one."""
    others = (each.reader for each in uses if each is not use and not exclusive(each.reader.when, use.reader.when))
    return list(islice(others, 1))


def _under(reader: Block, case: Block, use: _Use) -> Block:
    return reader if len(use.cases) == 1 else replace(reader, when=both(reader.when, case.when))


def _reused(load: Load, reader: Block) -> bool:
    """Whether one element may be loaded many times: in a window, a broadcast, a gather or an enlargement."""
    loops = [node for node in walk(*roots(reader)) if load.free.intersection(loop_indices(node))]
    around = {index for loop in loops for index in (*loop.free, *loop.binds) if isinstance(index, Index)}
    if (around or set(reader.indices) - {sweep_index(reader)}) - load.free or load.subscript.loads:
        return True
    reduced = load.free - set(reader.indices)
    for item in map(bare, items(load.subscript)):
        if item.free & reduced and len(item.free) > 1:
            return True
        if not item.vector and _enlarges(collected(item)):
            return True
    return False


def _enlarges(term: Expr) -> bool:
    return any(
        isinstance(node, Convert) or (isinstance(node, Apply) and node.operation == "floordiv")
        for node in walk(term)
        if node.free
    )


def _schedulable(fused: Block, use: _Use) -> bool:
    """Whether a producer's reductions run as well in the fused block as they did in their own."""
    if not well_placed(fused):
        return False
    own = contractions(*roots(use.cases[0]))
    if own and any(map(is_heavy, reductions(*roots(use.reader)))):
        return False
    if contractions(*roots(use.reader)) and any(map(is_heavy, reductions(*roots(use.cases[0])))):
        return False
    broadcast = [index for index in fused.indices if index not in use.loads[0].free and index.extent is not ONE]
    # A sweep computes heavy reductions once for each row, but neither windows nor tiles of a contraction.
    return not broadcast or (not own and all(map(is_heavy, reductions(*roots(use.cases[0])))))
