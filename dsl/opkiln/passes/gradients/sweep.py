"""Runs an op's statements backwards, and adds up the gradient of each tensor."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from opkiln.ir.build import ONE, add, all_of, any_of, apply, convert, items, join, select, sub, widen
from opkiln.ir.expressions import FALSE, TRUE, Attribute, Expr, Load, Symbol, Tensor
from opkiln.ir.program import Block, Repeat, Statement, Store, blocks
from opkiln.ir.types import INT
from opkiln.passes.analysis.access import loaded, stored
from opkiln.passes.analysis.conditions import both, exclusive, implies, impossible, negate
from opkiln.passes.analysis.cost import contractions, is_heavy, reductions
from opkiln.passes.editing import replacing, rewrite, unproved, zero
from opkiln.passes.gradients.adjoints import Adjoints
from opkiln.passes.gradients.bands import banded
from opkiln.passes.gradients.binding import with_own_indices, with_shared_indices
from opkiln.passes.gradients.boxes import Box, Boxes, indices_over
from opkiln.passes.gradients.facts import Facts
from opkiln.passes.gradients.flows import Flow, gradient_type, is_zero, merged
from opkiln.passes.gradients.gathers import Gather, cases
from opkiln.passes.gradients.regions import Region
from opkiln.passes.gradients.tapes import Loops, overwriting, taped
from opkiln.passes.gradients.tidying import tidied


class Sweep:
    """`forward` recomputes the op, and `backward` follows it. `seeds` has the given gradient of each output.

    `saved` has, for a tensor that a region stores, the inputs that hold the region's sums.
    """

    def __init__(
        self,
        body: tuple[Statement, ...],
        active: set[Tensor],
        seeds: Mapping[Tensor, Tensor],
        saved: Mapping[Tensor, Mapping[str, Tensor]],
        facts: Facts,
    ) -> None:
        self._facts, self._active, self._saved = facts, active, saved
        self._overwriting = overwriting(body, facts)
        self._gradients: dict[Tensor, Tensor] = {}
        # The host condition under which a tensor's gradient is in its temp. Elsewhere it is 0.
        self._held: dict[Tensor, Expr] = {}
        # The tensors whose gradient may be 0 because a branch was not taken.
        self._masked: set[Tensor] = set()
        self._in_band = False
        self.backward: list[Statement] = []
        changing = {store.tensor for store in self._overwriting}.union(*map(loaded, body))
        for output, seed in seeds.items():
            if output in changing and output in active:
                self.backward.append(self._filled(output, seed, TRUE))
            else:
                self._gradients[output] = seed
            self._held[output] = TRUE
        self.forward = self._reverse(body, ())

    def result(self, tensor: Tensor, output: Tensor) -> None:
        """Stores an input's gradient in an output."""
        self._hold(tensor, TRUE)
        indices = indices_over(items(tensor.shape))
        value = convert(self._read(tensor, join(*indices)), output.type)
        self.backward.append(Block(indices, (Store(output, join(*indices), value),)))

    def _gradient(self, tensor: Tensor) -> Tensor:
        if tensor not in self._gradients:
            self._gradients[tensor] = self._facts.temps.new(
                f"{tensor.name}_gradient", gradient_type(tensor.type), tensor.shape
            )
        return self._gradients[tensor]

    def _read(self, tensor: Tensor, subscript: Expr) -> Expr:
        gradient = self._gradient(tensor)
        return widen(Load(gradient.type, gradient, subscript, True))

    def _filled(self, tensor: Tensor, source: Tensor | None, when: Expr) -> Block:
        """The block that sets a gradient to a copy of `source`, or to zeros."""
        indices = indices_over(items(tensor.shape))
        value = widen(Load(source.type, source, join(*indices), True)) if source else zero(gradient_type(tensor.type))
        return Block(indices, (Store(self._gradient(tensor), join(*indices), value),), when)

    def _hold(self, tensor: Tensor, when: Expr) -> None:
        """Makes sure that a gradient is in its temp."""
        held = self._held.get(tensor, FALSE)
        if not implies(when, held):
            self.backward.append(self._filled(tensor, None, both(when, negate(held))))
            self._held[tensor] = _either(held, when)

    def _reverse(self, body: Sequence[Statement], loops: Loops) -> list[Statement]:
        """Adds the statements' backward sweep, and gives them with the stores that it needs of them."""
        forward: list[Statement] = []
        for statement in reversed(body):
            if isinstance(statement, Repeat):
                forward.append(self._reverse_loop(statement, loops))
                continue
            tapes = [
                taped(statement, each, loops, self._facts) for each in statement.stores if each in self._overwriting
            ]
            forward.append(replace(statement, stores=(*self._recalled(statement).stores, *(save for save, _ in tapes))))
            # An indirect store's position may come from what the others have replaced.
            for indirect in (False, True):
                restores = tuple(restore for _, restore in tapes if restore.indirect == indirect)
                self.backward += [replace(statement, stores=restores)] if restores else []
            is_plain = not tapes and not loaded(statement) & stored(statement)
            if is_plain and (statement := self._reverse_region(statement)).when is FALSE:
                continue
            if is_plain and (bands := self._banded(statement)):
                self._reverse_bands(*bands, loops)
            else:
                self._reverse_block(statement)
        return forward[::-1]

    def _saved_for(self, block: Block) -> Mapping[str, Tensor]:
        return self._saved.get(block.stores[0].tensor, {})

    def _recalled(self, block: Block) -> Block:
        """The block with reads in place of its saved sums."""
        if not ((saved := self._saved_for(block)) and (region := Region.of(block, self._facts, set()))):
            return block
        return rewrite(region.block, replacing(region.reading(saved)), block.indices)

    def _reverse_region(self, block: Block) -> Block:
        """Gives the block, for the calls in which its gradient is still to be taken."""
        stores = self._wanted(block)
        region = (
            None if self._in_band or not stores else Region.of(replace(block, stores=stores), self._facts, self._active)
        )
        derived = region and region.gradient([self._seed(block, store) for store in stores], self._saved_for(block))
        if not derived:
            return block
        self.backward += map(with_own_indices, derived.blocks)
        for operand, gradient in derived.operands:
            (temp,) = stored(operand)
            self._active.add(temp)
            self._gradients[temp], self._held[temp] = gradient, operand.when
            self._masked.add(temp)
            self._reverse_block(operand)
        self._reverse_block(derived.epilogue)
        rest = both(block.when, negate(derived.epilogue.when))
        return replace(block, when=FALSE if impossible(rest) else rest)

    def _wanted(self, block: Block) -> tuple[Store, ...]:
        stores = [each for each in block.stores if each.tensor in self._active]
        return tuple(each for each in stores if not exclusive(self._held.get(each.tensor, FALSE), block.when))

    def _banded(self, block: Block) -> tuple[Repeat, Expr] | None:
        if self._in_band or not stored(block) & self._active:
            return None
        return banded(block, self._facts)

    def _reverse_bands(self, loop: Repeat, fact: Expr, loops: Loops) -> None:
        outside, self._in_band = self._facts.prover, True
        self._facts.prover = outside.assuming([fact])
        self._reverse_loop(loop, loops)
        self._facts.prover, self._in_band = outside, False

    def _reverse_loop(self, loop: Repeat, loops: Loops) -> Repeat:
        used = [
            each for each in sorted(loaded(loop) | stored(loop), key=lambda each: each.name) if each in self._active
        ]
        carried = [
            each for each in used if self._held.get(each, FALSE) is not FALSE or not self._is_scratch(each, loop)
        ]
        self._masked.update(stored(loop) & loaded(loop) & set(carried))
        for tensor in carried:
            self._hold(tensor, TRUE)
        outside, self.backward = self.backward, []
        forward = self._reverse(loop.body, (*loops, loop))
        for tensor in carried:
            self._hold(tensor, TRUE)
        self._held.update({tensor: FALSE for tensor in used if tensor not in carried})
        turn = Symbol(INT, self._facts.temps.new(f"{loop.counter.name}_back", INT, ONE).name)
        body = _counted(self.backward, {loop.counter: sub(sub(loop.count, ONE), turn)})
        self.backward = [*outside, Repeat(turn, loop.count, body)]
        return replace(loop, body=tuple(forward))

    def _is_scratch(self, tensor: Tensor, loop: Repeat) -> bool:
        """Whether each turn stores all of a tensor before it reads any of it."""
        first, *others = [each for each in loop.body if tensor in loaded(each) | stored(each)]
        if not isinstance(first, Block) or tensor in loaded(first) or self._facts.varies(first.when):
            return False
        users = [block for block in blocks(tuple(others)) if tensor in loaded(block)]
        whole = any(store.tensor is tensor and self._facts.shapes.whole(first, store) for store in first.stores)
        return whole and all(implies(user.when, first.when) for user in users)

    def _reverse_block(self, original: Block) -> None:
        stores = self._wanted(original)
        if not stores:
            return
        block = with_shared_indices(replace(original, stores=stores))
        flows = [self._seed(block, store) for store in stores]
        for store in stores:
            if store in self._overwriting:
                self._clear(block, store)
        adjoints = Adjoints(block, self._facts, self._active)
        boxes = Boxes(self._facts)
        totals: dict[Box, list[Flow]] = {}
        seeds = [(store.value, flow) for store, flow in zip(block.stores, flows, strict=True)]
        for load, whole in adjoints.reaching_loads(seeds):
            for subscript, flow in cases(load.subscript, whole):
                box = boxes.around(load.tensor, subscript)
                gather = Gather(flow, subscript, box.position, box.sizes, self._facts)
                if not gather.regular and flow.scope - subscript.free:
                    flow = adjoints.summed_to(replace(load, subscript=subscript), flow)
                    gather = Gather(flow, subscript, box.position, box.sizes, self._facts)
                if not (total := gather.total()).dead:
                    totals.setdefault(box, []).append(total)
        outside, self.backward = self.backward, []
        for box, parts in totals.items():
            self._add(box, parts, block.when)
        temps = tidied(adjoints.statistics.blocks(), adjoints.blocks, blocks(tuple(self.backward)), self._facts)
        self.backward = [*outside, *map(with_own_indices, temps)]

    def _seed(self, block: Block, store: Store) -> Flow:
        """The gradient of the elements that a store writes."""
        self._hold(store.tensor, block.when)
        value = self._read(store.tensor, store.subscript)
        if store.indirect:
            inside = apply("inside", store.subscript, store.tensor.shape)
            value = select(inside, unproved(value), zero(value.type))
        if store in self._overwriting:
            temp, kept = self._facts.temp_for(f"{store.tensor.name}_seed", block.indices, value)
            self.backward.append(self._facts.filling(block.indices, {temp: value}, block.when))
            value = kept
        return Flow(value, frozenset(block.indices), (), is_zero(value) if store.tensor in self._masked else FALSE)

    def _clear(self, block: Block, store: Store) -> None:
        """The values that a store replaces have no part in what follows it."""
        tensor = store.tensor
        if self._facts.shapes.whole(block, store) and not self._facts.varies(block.when):
            held = both(self._held[tensor], negate(block.when))
            self._held[tensor] = FALSE if impossible(held) else held
        else:
            cleared = replace(store, tensor=self._gradient(tensor), value=zero(gradient_type(tensor.type)))
            self.backward.append(replace(block, stores=(cleared,)))
        self._masked.add(tensor)

    def _add(self, box: Box, flows: list[Flow], when: Expr) -> None:
        """A matrix product, or the sum for an optional input, is added by a block that runs only if it is needed."""
        tensor, subscript = box.tensor, join(*box.position)
        products = [flow for flow in flows if contractions(flow.value)]
        rest = [flow for flow in flows if flow not in products]
        for flow in [*products, *([merged(rest)] if rest else [])]:
            is_long = any(map(is_heavy, reductions(flow.value)))
            tests = [
                test for test in flow.tests if test.on_host and (flow in products or (is_long and _is_presence(test)))
            ]
            runs = both(when, all_of((box.when, *tests)))
            flow = replace(flow, tests=tuple(test for test in flow.tests if test not in tests))
            if flow.tests or tests or flow.idle is not FALSE or runs is not TRUE:
                self._masked.add(tensor)
            held, value = self._held.get(tensor, FALSE), flow.settled
            if box.is_whole and exclusive(held, runs) and not self._facts.varies(runs):
                self._held[tensor] = _either(held, runs)
            else:
                self._hold(tensor, TRUE if self._facts.varies(runs) else runs)
                value = add(self._read(tensor, subscript), value)
            self.backward.append(Block(box.indices, (Store(self._gradient(tensor), subscript, value),), runs))


def _is_presence(test: Expr) -> bool:
    return isinstance(test, Attribute) and test.name == "present"


def _either(a: Expr, b: Expr) -> Expr:
    return TRUE if implies(TRUE, either := any_of((a, b))) else either


def _counted(body: Sequence[Statement], values: dict[Expr, Expr]) -> tuple[Statement, ...]:
    """The statements with other values for the counters of the loops around them."""
    change = replacing(values)
    return tuple(
        Repeat(each.counter, change(each.count), _counted(each.body, values))
        if isinstance(each, Repeat)
        else replace(rewrite(each, change), when=change(each.when))
        for each in body
    )
