"""Lets the reference evaluate what the passes make for sorts and scatters, by spelling it out again."""

from dataclasses import replace

from opkiln.ir.build import ONE, all_of, any_of, apply, join, rewriter, select, substitute
from opkiln.ir.collectives import ON_CPU, Accumulation, Addition, Sorted, SortedKey
from opkiln.ir.expressions import FALSE, TRUE, Load, Reduce, new_index, walk
from opkiln.ir.program import Block, Store
from opkiln.ir.types import I32, INT
from opkiln.passes.analysis.access import roots
from opkiln.passes.analysis.cost import reductions
from opkiln.passes.analysis.prefixes import as_scan
from opkiln.passes.editing import each_block, replacing, rewrite
from opkiln.passes.pruning import drop_dead_stores
from opkiln.passes.sorts import as_sort
from tests.passes.specs import Optimized


class Collected(Optimized):
    def __init__(self, text, on_cpu=False):
        super().__init__(text)
        form = {ON_CPU: TRUE if on_cpu else FALSE}
        body = each_block(self.op.body, lambda block: [replace(block, when=substitute(block.when, form))])
        self.op = drop_dead_stores(replace(self.op, body=body))
        self.kinds = [kind for block in self.blocks if (kind := _kind(block))]
        self.op = replace(self.op, body=each_block(self.op.body, _plain))


def _kind(block):
    """What is special about a block. One that loops over a whole axis for each element is `quadratic`."""
    if isinstance(block.stores[0], Addition):
        return "histogram"
    if isinstance(block.stores[0], Accumulation):
        return "tables"
    if block.stores[0].scatter:
        return "scatter"
    if any(isinstance(node, Sorted) for node in walk(*roots(block))):
        assert as_sort(block)
        return "sort"
    if as_scan(block):
        return "scan"
    loops = [loop for loop in reductions(*roots(block)) if isinstance(loop, Reduce) or loop.index.name != "bit"]
    return "quadratic" if any(not each.extent.loads for loop in loops for each in loop.binds[:1]) else None


def _plain(block):
    keys = [node for node in walk(*roots(block)) if isinstance(node, SortedKey)]
    found = {key: substitute(key.element.key, {key.element.index: key.element}) for key in keys}
    block = rewrite(block, replacing(found))
    block = rewrite(block, rewriter(lambda node: _searched(node) if isinstance(node, Sorted) else node))
    return [_gathered(block, store) for store in block.stores] if block.stores[0].scatter else [block]


def _searched(node):
    def larger(p, q):
        return any_of([apply("lt", q, p), all_of([apply("ne", p, p), apply("eq", q, q)])])

    def ahead(p, q):
        return select(node.descending, larger(p, q), larger(q, p))

    own, other = (new_index(name, node.index.extent) for name in ("own", "other"))
    key, rival = (substitute(node.key, {node.index: each}) for each in (own, other))
    before = any_of([ahead(rival, key), all_of([apply("lt", other, own), apply("not", ahead(key, rival))])])
    return Reduce(INT, "sum", (own,), own, apply("eq", Reduce(INT, "sum", (other,), ONE, before), node.rank))


def _gathered(block, store):
    place = new_index("place", store.tensor.shape)
    if isinstance(store, Accumulation):
        found = Reduce(store.value.type, store.kind, block.indices, store.value, apply("same", store.subscript, place))
        return Block((place,), (Store(store.tensor, place, found),), block.when)
    kind, operation = ("sum", "add") if isinstance(store, Addition) else ("max", "max")
    found = Reduce(I32, kind, block.indices, store.value, apply("same", store.subscript, join(place)))
    value = apply(operation, Load(I32, store.tensor, place, True), found)
    return Block((place,), (Store(store.tensor, place, value),), block.when)
