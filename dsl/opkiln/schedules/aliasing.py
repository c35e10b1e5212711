"""When an output may be one of the inputs."""

from __future__ import annotations

from opkiln.ir.expressions import Apply, Fold, Load, Reduce, walk
from opkiln.ir.program import Block, Op


def in_place_inputs(op: Op) -> tuple[str, ...]:
    """The inputs that the one output may overwrite: each element is only read to compute that same element."""
    match op.body:
        case (Block(stores=(store,)),):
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
