"""Runs blocks."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from opkiln.ir.expressions import Checked, Expr, Tensor, walk
from opkiln.ir.program import Block, Statement, TensorParameter, blocks
from opkiln.reference.expressions import Evaluator
from opkiln.reference.formats import nearest
from opkiln.reference.hazards import FailedCheck, Hazard
from opkiln.reference.host import Arguments, Host, array_of
from opkiln.reference.memory import Contents
from opkiln.reference.precision import Rules
from opkiln.reference.scopes import Scope
from opkiln.reference.values import Floats, Number, any_of


class Machine:
    """The tensors of one call, as its statements change them."""

    def __init__(self, host: Host, arguments: Arguments, rules: Rules) -> None:
        self.host = host
        self.evaluator = Evaluator(host, rules, self.contents)
        self.hazards: list[Hazard] = []
        self.tensors: dict[Tensor, Contents] = {}
        for parameter in host.op.parameters:
            if isinstance(parameter, TensorParameter):
                argument, scalar = arguments.get(parameter.name), parameter.tensor.type.at(host.types)
                self.tensors[parameter.tensor] = (
                    Contents.zeros((0,), scalar) if argument is None else Contents.of(array_of(argument), scalar, rules)
                )

    def contents(self, tensor: Tensor) -> Contents:
        if tensor not in self.tensors:
            shape = tuple(max(size, 0) for size in self.host.value(tensor.shape))
            self.tensors[tensor] = Contents.zeros(shape, tensor.type.at(self.host.types))
        return self.tensors[tensor]

    def watch_checks(self, body: tuple[Statement, ...], *others: Expr) -> list[FailedCheck]:
        """Follows every checked read in some statements and expressions from now on."""
        roots = [part for block in blocks(body) for store in block.stores for part in (store.subscript, store.value)]
        messages = dict.fromkeys(node.message for node in walk(*roots, *others) if isinstance(node, Checked))
        checks = [FailedCheck(self.evaluator, message) for message in messages]
        self.hazards += checks
        return checks

    def run(self, body: Iterable[Statement]) -> None:
        for statement in body:
            if isinstance(statement, Block):
                if self.host.value(statement.when):
                    self._run_block(statement)
            else:
                for counter in range(self.host.value(statement.count)):
                    self.host.assign(statement.counter, counter)
                    self.run(statement.body)

    def _run_block(self, block: Block) -> None:
        evaluator, scope = self.evaluator, Scope()
        box: tuple[int, ...] = ()
        for loop in block.indices:
            box = (evaluator.length(loop, scope), *box)
            scope = evaluator.entered(loop, scope, 0, box[0])
        if 0 in box:
            return
        # Everything is computed before anything is stored: a block reads what tensors held before it.
        results = [
            (
                store.tensor,
                evaluator.value(store.subscript, scope),
                evaluator.value(store.value, scope),
                [any_of(each.met(store.subscript, scope), each.met(store.value, scope)) for each in self.hazards],
            )
            for store in block.stores
        ]
        for tensor, subscript, value, meetings in results:
            contents = self.contents(tensor)
            contents.write(subscript, self._narrowed(value, tensor), box)
            for hazard, met in zip(self.hazards, meetings, strict=True):
                hazard.note(tensor, contents.shape, subscript, met, box)

    def _narrowed(self, value: Number, tensor: Tensor) -> Number:
        """A value as a tensor holds it. Only a temp's rounding may be skipped."""
        if not isinstance(value, Floats):
            return value
        scalar, rules = tensor.type.at(self.host.types), self.evaluator.rules
        # Rounding would change a NaN's bits.
        nominal = np.where(np.isnan(value.nominal), value.nominal, nearest(value.nominal, scalar))
        if rules.precision is None:
            return value._replace(nominal=nominal, low=nominal, high=nominal)
        if tensor.role == "temp" or rules.ideal:
            return value._replace(nominal=nominal)
        low = nearest(value.low, scalar)
        return value._replace(nominal=nominal, low=low, high=low if value.certain else nearest(value.high, scalar))
