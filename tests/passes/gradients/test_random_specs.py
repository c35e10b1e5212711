"""Gradients of operators that nobody wrote, against torch's autograd of the spec run one element at a time."""

import itertools
import operator
from dataclasses import replace
from functools import reduce
from random import Random

import numpy as np
import pytest
import torch

import opkiln
from opkiln.ir.expressions import Apply, Checked, Convert, Fold, Load, Named, Reduce, Widen
from opkiln.ir.program import Block
from opkiln.passes.narrowing import in_doubles
from opkiln.reference.host import Host
from opkiln.reference.precision import Rules
from opkiln.reference.scopes import Scope
from opkiln.reference.statements import Machine
from opkiln.reference.values import index, point
from opkiln.testing.checking import campaign, differences, repro
from opkiln.testing.checking.settings import PROFILES
from opkiln.testing.drawing import solving, strategies
from opkiln.testing.drawing.fitting import fitted
from opkiln.testing.drawing.subject import subject_of
from opkiln.testing.random_specs.specs import random_spec
from tests.passes.gradients.deriving import run

FUNCTIONS = {"max": torch.maximum, "min": torch.minimum, "mod": torch.remainder}
REDUCTIONS = {"sum": torch.sum, "prod": torch.prod, "max": torch.amax, "min": torch.amin}


class Traced:
    """Floats go through torch. All else comes from the reference, which runs each block after this has."""

    def __init__(self, op, types, arguments):
        self.host = Host(op, types, arguments)
        self.host.start()
        self.machine, self.elements = Machine(self.host, arguments, Rules(None)), {}

    def known(self, node, scope):
        found = self.machine.evaluator.value(node, scope)
        return tuple(each.nominal.item() for each in found) if node.vector else found.nominal.item()

    def points(self, indices, scope):
        if not indices:
            yield scope
            return
        first, extent = indices[0], self.known(indices[0].extent, scope)
        for at in itertools.product(*map(range, extent)) if first.vector else range(extent):
            place = tuple(map(index, at)) if first.vector else index(at)
            yield from self.points(indices[1:], Scope(scope, {first: place}))

    def run(self, body):
        for statement in body:
            if not isinstance(statement, Block):
                for turn in range(self.host.value(statement.count)):
                    self.host.assign(statement.counter, turn)
                    self.run(statement.body)
            elif self.host.value(statement.when):
                self.reduced = {}
                self.elements |= {
                    (store.tensor.name, self.known(store.subscript, scope)): self.value(store.value, scope, {})
                    for scope in self.points(statement.indices, Scope())
                    for store in statement.stores
                }
                self.machine.run([statement])

    def value(self, node, scope, states):
        """Nested reductions are computed once for each value of the indices that they use."""
        if not isinstance(node, Reduce) or states:
            return self.computed(node, scope, states)
        key = node, frozenset((each, self.known(each, scope)) for each in node.free)
        if key not in self.reduced:
            self.reduced[key] = self.computed(node, scope, states)
        return self.reduced[key]

    def computed(self, node, scope, states):
        match node if node.type.at(self.host.types).kind == "float" else None:
            case Load(tensor=tensor) if (key := (tensor.name, self.known(node.subscript, scope))) in self.elements:
                return self.elements[key]
            case Named(value=inner) | Checked(value=inner) | Widen(value=inner) | Convert(value=inner):
                if inner.type.at(self.host.types).kind == "float":
                    return self.value(inner, scope, states)
            case Apply(operation="select", operands=(test, a, b)):
                return self.value(a if self.known(test, scope) else b, scope, states)
            case Apply(operation=name, operands=operands):
                return FUNCTIONS.get(name, getattr(torch, name))(
                    *(self.value(each, scope, states) for each in operands)
                )
            case Reduce():
                taken = (each for each in self.points(node.indices, scope) if self.known(node.condition, each))
                if terms := [self.value(node.term, each, states) for each in taken]:
                    return REDUCTIONS[node.kind](torch.stack(terms))
            case Fold():
                own = {each.accumulator: self.value(each.start, scope, states) for each in node.states}
                for turn in self.points([node.index], scope):
                    inner = Scope(turn, {name: point(each.detach().numpy()) for name, each in own.items()})
                    own = {each.accumulator: self.value(each.step, inner, states | own) for each in node.states}
                return own[node.accumulator]
            case _ if node in states:
                return states[node]
        return torch.tensor(float(self.known(node, scope)), dtype=torch.float64)


def autograd(origin, types, arguments):
    own = {name: each for name, each in arguments.items() if name not in origin.seeds.values()}
    traced = Traced(in_doubles(origin.forward), types, own)
    leaves = {name: torch.tensor(own[name], requires_grad=True) for name in origin.results if name in own}
    traced.elements = {(name, at): leaf[at] for name, leaf in leaves.items() for at in np.ndindex(leaf.shape)}
    with np.errstate(all="ignore"):
        traced.run(traced.host.op.body)
    seeds = {output: arguments[name] for output, name in origin.seeds.items()}
    terms = [traced.elements[name, at] * seed[at] for name, seed in seeds.items() for at in np.ndindex(seed.shape)]
    total = reduce(operator.add, terms, sum(leaf.sum() * 0 for leaf in leaves.values()))
    return dict(zip(leaves, torch.autograd.grad(total, list(leaves.values())), strict=True))


def differentiable(seed):
    """The first random spec from a seed on that has a float output, and its gradient."""
    for own in itertools.count(1000 * seed):
        text = str(random_spec(own))
        try:
            return text, opkiln.grad(opkiln.compile(text).random)
        except opkiln.SpecError as error:
            if "none of its outputs holds floats" not in str(error):
                raise
    raise AssertionError


def seeds(quick, sweep, slow):
    marks = [()] * quick + [pytest.mark.sweep] * sweep + [pytest.mark.slow] * slow
    return [pytest.param(seed, marks=mark) for seed, mark in enumerate(marks)]


@pytest.mark.parametrize("seed", seeds(5, 10, 300))
def test_a_gradient_agrees_with_autograd(seed):
    text, backward = differentiable(seed)
    subject, rng, limits = (
        subject_of(backward),
        Random(seed),
        fitted(subject_of(backward), solving.Limits(work=400, turns=4)),
    )
    for statics in strategies.host_statics(subject, None, 3, seed, limits, {}):
        case = strategies.host_case(subject, statics, rng, limits, "small", "ordinary", "plain")
        arguments = differences.in_general_position(case, np.random.default_rng(seed))
        ours = run(subject.checked, case.types, **arguments)
        for name, theirs in autograd(subject.checked.origin, case.types, arguments).items():
            # At the root of a 0 that `abs` or a branch gave, torch has NaN.
            wanted, found = theirs.numpy(), ours[subject.checked.origin.results[name]]
            finite = np.isfinite(wanted)
            np.testing.assert_allclose(found[finite], wanted[finite], 1e-7, 1e-9, err_msg=f"{text}\n{name}")


@pytest.mark.parametrize("seed", seeds(1, 3, 100))
def test_its_kernels_agree_with_its_reference(seed):
    text, backward = differentiable(seed)
    settings = replace(PROFILES["quick"], builds=2, examples=8, work=3000, seed=seed)
    failures = campaign.run_here(campaign.Job(backward, repro.origin_of(backward, None), settings)).failures
    # Nobody gave these specs ranges that keep their error bounds narrow.
    assert not [each for each in failures if "cases are inconclusive" not in each], text
