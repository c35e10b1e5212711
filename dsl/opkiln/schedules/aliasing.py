"""What an op may do to the tensors that it is given."""

from __future__ import annotations

from opkiln.ir.build import apply
from opkiln.ir.conditions import conjuncts
from opkiln.ir.expressions import Apply, Checked, Fold, Load, Reduce, walk
from opkiln.ir.program import Block, Op, Store, blocks


def in_place_inputs(op: Op) -> tuple[str, ...]:
    """The inputs that the one output may overwrite: each element is only read to compute that same element."""
    match op.body:
        case (Block(stores=(store,)),) if not op.inout:
            nodes = list(walk(store.value))
        case _:
            return ()
    if any(isinstance(node, Reduce | Fold) for node in nodes):
        return ()

    def is_own(load: Load) -> bool:
        aligned = isinstance(load.subscript, Apply) and load.subscript.operation == "align"
        return load.subscript is store.subscript or (
            aligned and load.subscript.children == (store.subscript, load.tensor.shape)
        )

    loads = [node for node in nodes if isinstance(node, Load)]
    names = dict.fromkeys(load.tensor.name for load in loads)
    return tuple(name for name in names if all(is_own(load) for load in loads if load.tensor.name == name))


def faults_spoil(op: Op) -> bool:
    """Whether a failed check may leave a wrong value in an `inout` tensor. One that only keeps a store out does not."""
    copies = {
        node.tensor: store
        for block in blocks(op.body)
        for store in block.stores
        if store.indirect and isinstance(node := store.value, Load) and node.tensor.role == "temp"
    }

    def only_skips(store: Store) -> bool:
        final = copies.get(store.tensor, store)
        skips = final.indirect and final.tensor.role == "inout"
        inside = set(conjuncts(apply("inside", final.subscript, final.tensor.shape))) if skips else set()
        checks = (node for node in walk(store.subscript, store.value) if isinstance(node, Checked))
        return all(set(conjuncts(check.condition)) <= inside for check in checks)

    return bool(op.inout) and not all(only_skips(store) for block in blocks(op.body) for store in block.stores)
