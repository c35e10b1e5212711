"""Runs the node cases of the installed `onnx` package on our operators.

A mapping is a function `(ops, node)` in any module of `mappings/`. It turns attributes into arguments, and may
relabel axes with NumPy's views, but every value comes from `ops`. It raises `Unmapped` where we have no counterpart.
"""

import importlib
import pkgutil
import warnings
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

import opkiln.ops
from tests.ops.drawing import DTYPES

_MAPPINGS = {}


class Unmapped(Exception):
    """Why a case has no counterpart. Cases with the same text share a row of the table."""


@dataclass(frozen=True)
class Node:
    op_type: str
    attributes: dict
    # None stands for an optional input that is left out.
    inputs: tuple
    output_types: tuple

    def get(self, name, default=None):
        return self.attributes.get(name, default)

    def input(self, position, default=None):
        given = self.inputs[position] if position < len(self.inputs) else None
        return default if given is None else given

    def ints(self, position, default=None):
        given = self.input(position)
        return default if given is None else given.tolist()


class References:
    """Stands for `opkiln.ops`, and gives what each spec means without building a kernel."""

    def __getattr__(self, name):
        return getattr(opkiln.ops, name).reference


def maps(*op_types):
    def register(mapping):
        assert not _MAPPINGS.keys() & op_types
        _MAPPINGS.update(dict.fromkeys(op_types, mapping))
        return mapping

    return register


def need(condition, cause):
    if not condition:
        raise Unmapped(cause)


@cache
def mappings():
    for module in pkgutil.iter_modules([str(Path(__file__).parent / "mappings")]):
        importlib.import_module(f"tests.onnx_cases.mappings.{module.name}")
    return dict(sorted(_MAPPINGS.items()))


@cache
def _single_nodes():
    # Some cases overflow on purpose while they work out what to expect.
    with warnings.catch_warnings(action="ignore"):
        return [case for case in collect_testcases(None) if len(case.model.graph.node) == 1]


def cases(op_type):
    return [case for case in _single_nodes() if case.model.graph.node[0].op_type == op_type]


def _array(value):
    need(isinstance(value, np.ndarray | np.generic | onnx.TensorProto), "sequences and optionals")
    array = onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)
    need(array.dtype in DTYPES.values(), "strings, floats of 8 bits or fewer, and integers of 4 or fewer")
    return array


def _attribute(attribute):
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return _array(value)
    if isinstance(value, list):
        return [item.decode() if isinstance(item, bytes) else item for item in value]
    return value.decode() if isinstance(value, bytes) else value


def run(case, ops):
    """Each output that `ops` gives for a case, beside the one that ONNX expects."""
    (proto,) = case.model.graph.node
    pairs = []
    for inputs, outputs in case.data_sets:
        given = dict(zip((each.name for each in case.model.graph.input), map(_array, inputs), strict=True))
        expected = [_array(output) for output in outputs]
        node = Node(
            proto.op_type,
            {attribute.name: _attribute(attribute) for attribute in proto.attribute},
            tuple(given.get(name) for name in proto.input),
            tuple(output.dtype for output in expected),
        )
        actual = mappings()[proto.op_type](ops, node)
        pairs += zip(actual if isinstance(actual, tuple) else (actual,), expected, strict=True)
    return pairs


def cause(case):
    """Why a case does not map, or None if it does."""
    try:
        run(case, References())
    except Unmapped as unmapped:
        return str(unmapped)
    return None
