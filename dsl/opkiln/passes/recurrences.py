"""Turns the rows that a `repeat` writes, one in each turn, into state: temps that hold only the latest rows.

For `h[t] = a[t] * h[t - 1] + b[t]` the loop then reads no `h`, and its kernel can keep the state on chip. The blocks
that make a row for each turn, or use one, first move into the loop. A temp that nothing reads any more is gone.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

from opkiln.ir.build import ONE, ZERO, add, apply, convert, items, join, rewriter, sub, substitute
from opkiln.ir.conditions import bare
from opkiln.ir.expressions import FALSE, TRUE, Apply, Const, Expr, Load, Tensor, integer, new_index, walk
from opkiln.ir.program import Block, Op, Repeat, Statement, Store, blocks
from opkiln.ir.prover import Prover
from opkiln.ir.types import F32, I32
from opkiln.passes.analysis.access import checks_data, commutes, loaded, loads, mentions, roots, stored, writers
from opkiln.passes.analysis.conditions import both
from opkiln.passes.analysis.cost import fits, is_heavy, reductions
from opkiln.passes.analysis.shapes import Shapes
from opkiln.passes.editing import Temps, each_block, replacing, rewrite, zero
from opkiln.passes.forwarding import forward
from opkiln.passes.ownership import by_axis, has_long_loop, owned_in_one_launch, sizes, ungrouped, uses

# How many turns back a load may reach, and how many choices, such as a direction, a row's number may depend on.
_MOST_LAG = 8
_MOST_CHOICES = 2


def carry_state(op: Op) -> Op:
    for loop in op.body:
        if isinstance(loop, Repeat) and all(isinstance(each, Block) for each in loop.body):
            op = _Loop(op, loop, may_widen=True).run() or _Loop(op, loop, may_widen=False).run() or op
    return op


@dataclass(frozen=True)
class _History:
    """A tensor of which each turn stores another whole `row`, on one axis. Block number `writer` does so."""

    store: Store
    writer: int
    axis: int
    row: Expr


class _Loop:
    def __init__(self, op: Op, loop: Repeat, may_widen: bool) -> None:
        """If it `may_widen`, a work-item may get more of each turn, to be rid of a large temp."""
        self._may_widen, self._promised = may_widen, set[Tensor]()
        self._op, self._loop, self._shapes = op, loop, Shapes(op)
        self._counter, self._varying = loop.counter, frozenset[Expr]({loop.counter})
        place = next((n for n, each in enumerate(op.body) if each is loop), None)
        self._before, self._after = list(op.body[:place]), list(op.body[place:][1:])
        self._body = [ungrouped(block, self._shapes) for block in blocks(loop.body)] if place is not None else []

    def run(self) -> Op | None:
        if self._owned(self._body) is None:
            return None
        start = list(self._body)
        for block in reversed(blocks(tuple(self._before))):
            self._inline(block)
        for block in blocks(tuple(self._after)):
            self._take_in(block)
        temps = Temps(self._op)
        for tensor in self._histories():
            self._carry(self._histories()[tensor], temps)
        loop = replace(self._loop, body=tuple(self._body))
        if self._body == start or self._promised & stored(loop):
            return None
        return replace(self._op, body=(*self._before, loop, *self._after))

    def _owned(self, body: Sequence[Block]) -> int | None:
        owned = owned_in_one_launch(replace(self._loop, body=tuple(body)), self._shapes)
        return None if owned is None else len(owned[0])

    def _is_elementwise(self, body: Sequence[Block]) -> bool:
        owned = self._owned(body)
        return all(len(block.indices) == owned and not has_long_loop(block) for block in body)

    def _inline(self, producer: Block) -> None:
        """Computes a map where the loop reads it, if that needs each element once."""
        temp = producer.stores[0].tensor
        everything = blocks((*self._before, *self._body, *self._after))
        reads = [(block, load) for block in everything for load in loads(block) if load.tensor is temp]
        if producer not in self._before or len(reads) != 1 or reads[0][0] not in self._body:
            return
        (reader, load), place = reads[0], self._before.index(producer)
        is_map = len(producer.stores) == 1 and not reductions(*roots(producer)) and not checks_data(*roots(producer))
        is_whole = temp.role == "temp" and producer.when is TRUE and self._shapes.whole(producer, producer.stores[0])
        changed = frozenset[Tensor]().union(*map(stored, (*self._before[place + 1 :], *self._body)))
        indices = {bare(part) for part in items(load.subscript) if not part.on_host}
        if not (is_map and is_whole and len(writers(tuple(everything))[temp]) == 1) or loaded(producer) & changed:
            return
        if indices == set(reader.indices) and mentions(load.subscript, self._varying):
            fused = forward([producer], reader, self._shapes)
            body = [fused if block is reader else block for block in self._body]
            if fits(*roots(fused)) and self._owned(body) == self._owned(self._body):
                self._body = body
                del self._before[place]

    def _take_in(self, reader: Block) -> None:
        """Moves a later block into the loop, if each of its rows needs only those that one turn has at hand."""
        if reader not in self._after:
            return
        place, written = self._after.index(reader), frozenset[Tensor]().union(*map(stored, self._body))
        used, histories = loaded(reader) & written, self._histories()
        if not used or used - histories.keys() or not commutes(reader, self._after[:place]):
            return
        if stored(reader) & written.union(*map(loaded, (*self._body, reader))):
            return
        block, count = ungrouped(reader, self._shapes), self._loop.count
        ways = [self._counter, sub(sub(count, ONE), self._counter)]
        ways += [histories[each].row for each in used if self._is_among(histories[each].row, ways[:2])]
        long = [node for node in reductions(*roots(block)) if is_heavy(node)]
        # A block with one row more than the loop has turns leaves its first or its last row before the loop.
        cases = [(row, None) for row in ways] + [(add(self._counter, ONE), ZERO), (ways[1], count)]
        for index, (row, apart) in product(block.indices, cases):
            rows = count if apart is None else add(count, ONE)
            if index.vector or any(index not in n.free for n in long) or not self._is_among(index.extent, [rows]):
                continue
            others = [each for each in block.indices if each is not index]
            moved, first = (rewrite(block, replacing({index: each}), others) for each in (row, apart or row))
            lags = [self._lag(histories[load.tensor], load) for load in loads(moved) if load.tensor in used]
            early = [self._lag(histories[n.tensor], n, ZERO) for n in loads(first) if apart and n.tensor in used]
            if None not in lags and all(early) and self._gains(moved, used):
                self._body.append(moved)
                if apart:
                    self._before.append(replace(first, when=both(first.when, apply("lt", ZERO, index.extent))))
                del self._after[place]
                return

    def _gains(self, block: Block, used: Iterable[Tensor]) -> bool:
        """Work-items that take more of the block must be paid for by a temp that is larger than any argument."""
        body = [*self._body, block]
        owned = self._owned(body)
        if owned == self._owned(self._body) == len(block.indices) and not has_long_loop(block):
            return True
        tensors = {tensor for each in body for tensor, _ in uses(each)}
        rank = {tensor: len(sizes(tensor.shape, self._shapes)) for tensor in tensors}
        largest = max((rank[tensor] for tensor in tensors if tensor.role != "temp"), default=0)
        large = {tensor for tensor in used if tensor.role == "temp" and rank[tensor] > largest}
        if not (owned and large and self._may_widen):
            return False
        self._promised |= large
        return True

    def _histories(self) -> dict[Tensor, _History]:
        found = {}
        stores = [(n, store) for n, block in enumerate(self._body) for store in block.stores]
        for n, store in stores:
            parts = by_axis(store.tensor, store.subscript, self._shapes) or []
            moving = [axis for axis, part in enumerate(parts) if mentions(part, self._varying)]
            is_only = sum(other.tensor is store.tensor for _, other in stores) == 1 and self._body[n].when is TRUE
            if not (is_only and len(moving) == 1 and parts[moving[0]].on_host and not parts[moving[0]].vector):
                continue
            history = _History(store, n, moving[0], parts[moving[0]])
            neighbours = [add(history.row, ONE), sub(history.row, ONE)]
            if self._is_among(self._row(history, add(self._counter, ONE)), neighbours) and self._fills(history, store):
                found[store.tensor] = history
        return found

    def _row(self, history: _History, turn: Expr) -> Expr:
        return substitute(history.row, {self._counter: turn})

    def _is_among(self, row: Expr, others: Sequence[Expr]) -> bool:
        """Whether a row's number equals one of some others, however the choices in them fall."""
        rows = list(map(self._shapes.resolve, (row, *others)))
        selects = (node for node in walk(*rows) if isinstance(node, Apply) and node.operation == "select")
        tests = list(dict.fromkeys(node.operands[0] for node in selects))
        if len(tests) > _MOST_CHOICES or any(mentions(test, self._varying) or test.free for test in tests):
            return False
        for case in product((TRUE, FALSE), repeat=len(tests)):
            first, *rest = map(replacing(dict(zip(tests, case, strict=True))), rows)
            if not any(Prover().equal(first, other) for other in rest):
                return False
        return True

    def _split(self, history: _History, subscript: Expr) -> tuple[Expr, Expr] | None:
        """A subscript's row, and its position in that."""
        parts = by_axis(history.store.tensor, subscript, self._shapes)
        return None if parts is None else (parts.pop(history.axis), join(*parts))

    def _row_shape(self, history: _History) -> Expr:
        whole = sizes(history.store.tensor.shape, self._shapes)
        return join(*whole[: history.axis], *whole[history.axis + 1 :])

    def _fills(self, history: _History, store: Store) -> bool:
        split = self._split(history, store.subscript)
        return split is not None and self._shapes.spans(split[1], self._row_shape(history))

    def _lag(self, history: _History, use: Load | Store, turn: Expr | None = None) -> int | None:
        """How many turns before this one, or before `turn`, the row that is used had its turn."""
        split = self._split(history, use.subscript)
        if split is None or not split[0].on_host:
            return None
        rows = (self._row(history, sub(turn or self._counter, integer(lag))) for lag in range(_MOST_LAG + 1))
        return next((lag for lag, row in enumerate(rows) if self._is_among(split[0], [row])), None)

    def _carry(self, history: _History, temps: Temps) -> None:
        """State number 1 is the row that was stored last, number 2 the one before it, and so on."""
        tensor, shape = history.store.tensor, self._row_shape(history)

        def age(load: Load, is_after: bool) -> int:
            lag = self._lag(history, load)
            return 0 if lag is None else lag + is_after

        def reads(statements: Iterable[Statement]) -> list[Load]:
            return [load for block in blocks(tuple(statements)) for load in loads(block) if load.tensor is tensor]

        ages = [{load: age(load, n > history.writer) for load in reads([block])} for n, block in enumerate(self._body)]
        inside = [age for each in ages for age in each.values()]
        late = dict.fromkeys(reads(self._after), 1)
        seeds = {
            store: self._lag(history, store, ZERO) if block in self._before and block.when is TRUE else None
            for block in blocks((*self._before, *self._after))
            for store in block.stores
            if store.tensor is tensor
        }
        early = {load: self._lag(history, load, ZERO) or 0 for load in reads(self._before)}
        is_gone = (
            tensor.role == "temp"
            and all(inside)
            and all(age in seeds.values() for age in early.values())
            and all(self._lag(history, load, self._loop.count) == 1 for load in late)
            and all(lag and (lag == 1 or not late) and self._fills(history, store) for store, lag in seeds.items())
        )
        if not (bool(inside or late) if is_gone else any(inside) and self._is_elementwise(self._body)):
            return
        depth = max([*inside, *late.values(), *(lag or 0 for lag in seeds.values())] if is_gone else inside)
        states = {age: temps.new(f"{tensor.name}_state", tensor.type, shape) for age in range(1, depth + 1)}
        from_state = partial(self._from_state, history, states)
        self._body = [from_state(each, block) for each, block in zip(ages, self._body, strict=True)]
        self._store_state(history, states, is_gone)
        if is_gone:
            self._after = list(each_block(self._after, lambda block: [from_state(late, block)]))
            moved = {store: self._to_state(history, store, states[lag or 0]) for store, lag in seeds.items()}
            self._before = list(each_block(self._before, lambda block: [from_state(early, _with_stores(block, moved))]))
        is_carried = bool(late) or depth > 1 or any(ages[: history.writer + 1])
        unset = [age for age in states if not (is_gone and age in seeds.values())]
        if unset and is_carried:
            self._before.append(self._start(history, {age: states[age] for age in unset}, is_gone))

    def _from_state(self, history: _History, states: dict[int, Tensor], ages: dict[Load, int], block: Block) -> Block:
        def changed(node: Expr) -> Expr:
            if isinstance(node, Load) and ages.get(node) and (split := self._split(history, node.subscript)):
                state = states[ages[node]]
                return Load(node.type, state, split[1], node.proved or self._shapes.spans(split[1], state.shape))
            return node

        return rewrite(block, rewriter(changed)) if loaded(block) & {history.store.tensor} else block

    def _to_state(self, history: _History, store: Store, state: Tensor) -> Store:
        split = self._split(history, store.subscript)
        assert split is not None
        return replace(store, tensor=state, subscript=split[1])

    def _store_state(self, history: _History, states: dict[int, Tensor], is_gone: bool) -> None:
        block = self._body[history.writer]
        store = next(each for each in block.stores if each.tensor is history.store.tensor)
        latest = self._to_state(history, store, states[1])
        older = [
            Store(states[age + 1], latest.subscript, Load(store.tensor.type, states[age], latest.subscript, True))
            for age in range(1, len(states))
        ]
        kept = [each for each in block.stores if not (is_gone and each is store)]
        self._body[history.writer] = replace(block, stores=(*kept, latest, *older))

    def _start(self, history: _History, states: dict[int, Tensor], is_gone: bool) -> Block:
        """The rows before the first turn's. If the tensor has no such row, no result depends on its state."""
        tensor = history.store.tensor
        whole = sizes(tensor.shape, self._shapes)
        names = (
            getattr(bare(part), "name", "p") for part in by_axis(tensor, history.store.subscript, self._shapes) or ()
        )
        indices = [new_index(name, size) for name, size in zip(names, whole, strict=True)]
        del indices[history.axis]
        quantization = (Const(F32, 1.0), Const(I32, 0)) if tensor.type.ever("quantized") else ()
        stores = []
        for age, state in states.items():
            row, value = (
                self._row(history, integer(-age)),
                convert(zero(tensor.type.wide), tensor.type, False, quantization),
            )
            is_outside = Prover().below(row, ZERO) or Prover().at_most(whole[history.axis], row)
            if not (is_gone or is_outside):
                value = Load(tensor.type, tensor, join(*indices[: history.axis], row, *indices[history.axis :]), False)
            stores.append(Store(state, join(*indices), value))
        return Block(tuple(indices), tuple(stores))


def _with_stores(block: Block, stores: dict[Store, Store]) -> Block:
    return replace(block, stores=tuple(stores.get(store, store) for store in block.stores))
