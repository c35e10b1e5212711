"""What a stage of a planned call costs, and which of its loops are quadratic, for `opkiln explain`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

from opkiln.ir.build import ONE, ZERO, apply, rewriter, sub, substitute, trip_count
from opkiln.ir.collectives import Sorted
from opkiln.ir.expressions import Apply, Expr, Fold, Index, Load, Rare, Reduce, Tensor, integer, walk
from opkiln.ir.operations import ELEMENTWISE
from opkiln.ir.program import Block, Op, Repeat, Statement, blocks
from opkiln.ir.types import INT, TRUTH
from opkiln.passes.analysis.access import counters, loaded, roots, stored
from opkiln.passes.analysis.cost import is_heavy, is_static, loop_indices, reductions
from opkiln.passes.analysis.filters import inside, unfiltered
from opkiln.passes.analysis.prefixes import as_scan
from opkiln.passes.editing import rewrite
from opkiln.reference.host import Host
from opkiln.schedules.stage import Stage

# A range that grows with an index is a window, unless it reaches this share of that index's own.
_QUADRATIC_SHARE = 4


@dataclass
class Cost:
    """Each element counts once, however often it is read. Loops whose length comes from data count one turn."""

    bytes_read: int = 0
    bytes_written: int = 0
    operations: int = 0
    depends_on_data: bool = False


class Costs:
    """For the whole of a call's outputs, and the first turn of any `repeat`."""

    def __init__(self, op: Op, types: Mapping[str, str], arguments: Mapping[str, object]) -> None:
        self._op, self._host = op, Host(op, types, arguments)
        self._host.define_on_demand(name for name, value in arguments.items() if value is None)
        self._host.values |= {getattr(counter, "name", ""): 0 for counter in counters(op.body)}

    def of(self, stage: Stage) -> Cost:
        recurrence = getattr(stage, "recurrence", None)
        statements, on_chip = (recurrence.steps, recurrence.state) if recurrence else ((stage.block,), ())
        cost, read, written = Cost(), dict[Tensor, int](), dict[Tensor, int]()
        for block, turns in self._turns(statements):
            scan = as_scan(block)
            # A scan takes each term once.
            walked = {index for loop in scan.prefixes for index in loop_indices(loop)} if scan else set()
            for node in walk(*roots(block)):
                times = turns * math.prod(self._trips(each, cost) for each in node.free - walked)
                if isinstance(node, Load):
                    read[node.tensor] = read.get(node.tensor, 0) + times
                cost.operations += self._operations(node, times, walked, cost)
            for store in block.stores:
                written[store.tensor] = written.get(store.tensor, 0) + turns * self._size(*block.indices)
        cost.bytes_read, cost.bytes_written = (
            sum(self._bytes(tensor, count) for tensor, count in each.items() if tensor not in on_chip)
            for each in (read, written)
        )
        return cost

    def _turns(self, statements: tuple[Statement, ...], turns: int = 1) -> Iterator[tuple[Block, int]]:
        for each in statements:
            if isinstance(each, Repeat):
                yield from self._turns(each.body, turns * max(self._host.value(each.count), 0))
            else:
                yield self._as_taken(each), turns

    def _as_taken(self, block: Block) -> Block:
        """Without the sides of its choices that this call never takes, or only rarely."""

        def taken(node: Expr) -> Expr:
            match node:
                case Apply(operation="select", operands=(test, a, b)) if not node.on_host:
                    if any(isinstance(each, Rare) for each in walk(test)):
                        return b
                    # Only the planner knows some things, such as an output's scale.
                    with suppress(LookupError):
                        return node if not test.on_host else a if self._host.value(test) else b
            return node

        return rewrite(block, rewriter(taken))

    def _operations(self, node: Expr, times: int, walked: set[Index], cost: Cost) -> int:
        """Arithmetic and comparisons on data. That on subscripts is left out."""
        match node:
            case Apply(operation=operation) if operation in ELEMENTWISE and node.loads:
                return times * (node.operands[0].type not in (INT, TRUTH))
            case Reduce() if not node.on_host:
                return times * math.prod(self._trips(each, cost) for each in node.indices if each not in walked)
            case Sorted(index=index, rank=Index() as rank):
                return times // max(self._size(rank), 1) * self._size(index) * self._size(rank).bit_length()
        return 0

    def _size(self, *indices: Index) -> int:
        return math.prod(max(self._host.value(trip_count(n)), 0) for n in indices)

    def _trips(self, variable: Expr, cost: Cost) -> int:
        """The mean length of a loop."""
        if not isinstance(variable, Index):
            return 1
        if variable.extent.loads:
            cost.depends_on_data = True
            return 1
        lengths = self._lengths(variable)
        return -(-sum(lengths) // len(lengths))

    def _lengths(self, index: Index) -> list[int]:
        """A loop's, where the indices that it depends on are at their start, in their middle and at their end."""
        if index.extent.on_host:
            return [self._size(index)]
        lengths = []
        for halves in range(3):
            extent = index.extent
            while outer := [each for each in extent.free if isinstance(each, Index)]:
                extent = substitute(extent, {each: _part(each, halves) for each in outer})
            lengths.append(max(self._host.value(extent), 0) if extent.on_host else 1)
        return lengths

    def _bytes(self, tensor: Tensor, count: int) -> int:
        if tensor.optional and self._host.tensors.get(tensor.name) is None:
            return 0
        # The planner picks the type of some sums, which have 64 bits at most.
        is_known = all(each.name in self._host.types for each in tensor.type.variables)
        bits = tensor.type.at(self._host.types).bits if is_known else 64
        return min(count, max(self._host.value(apply("size", tensor.shape)), 0)) * max(bits // 8, 1)

    def quadratic(self, stage: Stage) -> Iterator[str]:
        """A sentence for each loop that goes over the same data again for every value of an index."""
        recurrence = getattr(stage, "recurrence", None)
        for block, _ in self._turns(recurrence.steps if recurrence else (stage.block,)):
            if stage.region or as_scan(block):
                continue
            for loop in filter(is_heavy, reductions(*roots(block))):
                assert isinstance(loop, Reduce | Fold)
                own = loop_indices(loop)
                if any(index.extent.loads for index in own):
                    continue
                outer = sorted((each for each in loop.free if isinstance(each, Index)), key=lambda each: each.serial)
                if again := next((each for each in outer if self._repeats(loop, each)), None):
                    terms = math.prod(max(self._lengths(index)) for index in own)
                    yield (
                        f"{self.place(block, *own)}the loop over {', '.join(index.name for index in own)} takes up to "
                        f"{terms:,} terms for each of the {max(self._lengths(again)):,} values of {again.name}"
                    )

    def _repeats(self, loop: Reduce | Fold, outer: Index) -> bool:
        own = set(loop_indices(loop))
        if is_static(outer.extent) or outer.extent.loads:
            return False
        if growing := [index for index in own if outer in index.free]:
            return _QUADRATIC_SHARE * max(self._lengths(growing[0])) >= max(self._lengths(outer)) > 1
        reads = [node for node in walk(*inside(loop)) if isinstance(node, Load)]
        if not any(outer in read.free for read in reads):
            return True
        # Or its filter compares each element with every other.
        tests = [node for node in walk(*unfiltered(loop)[1]) if isinstance(node, Load)]
        others = {read.tensor for read in tests if read.free & own and outer not in read.free}
        return any(read.tensor in others and outer in read.free and not read.free & own for read in tests)

    def place(self, block: Block, *indices: Index) -> str:
        """`file.op:LINE: ` for one of these loops, or else for the block, or for the first that reads its result."""
        places, waiting = self._op.places, [block]
        found = [places[index.serial] for index in indices if index.serial in places]
        later = blocks(self._op.body)
        while waiting and not found:
            first = waiting.pop(0)
            keys: list[int | str] = [index.serial for index in first.indices]
            keys += [store.tensor.name for store in first.stores]
            found = [places[key] for key in keys if key in places]
            waiting += [each for each in later if loaded(each) & stored(first)]
            later = [each for each in later if each not in waiting]
        return f"{found[0]}: " if found else ""


def _part(index: Index, halves: int) -> Expr:
    """Its value at so many halves of its range."""
    if index.vector:
        return apply("splat", ZERO, apply("rank", index))
    return apply("floordiv", apply("mul", sub(index.extent, ONE), integer(halves)), integer(2))
