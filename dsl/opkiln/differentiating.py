"""Gives the gradient of an op that is already compiled, and the op that saves results for it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import lru_cache

from opkiln.frontend.semantics import check_sources
from opkiln.ir.program import Module, TensorParameter
from opkiln.reference.hook import checked_spec
from opkiln.targets.package import generate
from opkiln_runtime import ArgumentError, Op
from opkiln_runtime.package import from_files

# The gradient's name must still be one that a spec can hold.
_LONGEST_STEM = 80


def grad(op: Op, wrt: str | Iterable[str] | None = None) -> Op:
    """The op that takes `op`'s arguments and `grad_<output>` for each float output, and gives `grad_<input>`.

    It gives one for each float tensor input, or for those that `wrt` names, in that order. Raises `SpecError` if the
    spec has no derivative.
    """
    if not isinstance(op, Op):
        raise ArgumentError(f"grad needs an op, not {type(op).__name__}")
    names = None if wrt is None else (wrt,) if isinstance(wrt, str) else tuple(wrt)
    return _gradient(op.files, op.definition.spec, op.definition.name, names)


def saving(op: Op) -> Op:
    """`op` with further outputs, which `grad` of the result takes last and does not compute again.

    It is `op` itself if nothing is worth saving. Raises `SpecError` if the op has no gradient.
    """
    if not isinstance(op, Op):
        raise ArgumentError(f"saving needs an op, not {type(op).__name__}")
    return _saving(op.files, op.definition.spec, op.definition.name, len(op.definition.outputs)) or op


@lru_cache(maxsize=256)
def _saving(files: Callable[[str], str], spec: str, name: str, outputs: int) -> Op | None:
    module = _derived(checked_spec(files, spec), f"{name[:_LONGEST_STEM]}_saving", f"saving({name})")
    return _compiled(module) if len(module.ops[0].outputs) > outputs else None


@lru_cache(maxsize=256)
def _gradient(files: Callable[[str], str], spec: str, name: str, wrt: tuple[str, ...] | None) -> Op:
    module = checked_spec(files, spec)
    forward = next(each for each in module.ops if each.name == name)
    floats = [
        each.name for each in forward.parameters if isinstance(each, TensorParameter) and each.tensor.type.ever("float")
    ]
    if wrt is not None and not (wrt and all(each in floats for each in wrt) and len(set(wrt)) == len(wrt)):
        choices = ", ".join(floats) or "it has none"
        raise ArgumentError(f"grad: wrt is {wrt}, but must name float tensor inputs of {name}, each once: {choices}")
    listed = f", wrt = ({', '.join(wrt)},)" if wrt else ""
    return _compiled(_derived(module, f"{name[:_LONGEST_STEM]}_backward", f"grad({name}{listed})"))


def _derived(module: Module, name: str, value: str) -> Module:
    """Its sources hold the spec with one more line, from which checks and other targets derive the op again."""
    spec, sources = module.name, dict(module.sources)
    while re.search(rf"\b(?:op|fn|type)\s+{name}\b", sources[spec]):
        name += "_"
    sources[spec] += f"\n\nop {name} = {value}\n"
    module = check_sources(spec, sources)
    return replace(module, ops=tuple(each for each in module.ops if each.name == name))


def _compiled(module: Module) -> Op:
    found: Op = getattr(from_files(generate([module])), module.ops[0].name)
    return found
