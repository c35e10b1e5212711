"""Spells a case's names and values in Python."""

from __future__ import annotations

import keyword
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from opkiln.reference import Mismatch
from opkiln.testing.drawing.cases import Case
from opkiln.testing.drawing.memory import Memory
from opkiln.testing.drawing.values import Array

# The names that reproducers use for themselves.
_TAKEN = (
    "np",
    "opkiln",
    "op",
    "dev",
    "ml_dtypes",
    "torch",
    "scratch",
    "size",
    "saved",
    "values",
    "implementation",
    "print",
)


def call_text(keywords: Mapping[str, Any], positional: tuple[Any, ...] = ()) -> str:
    named = [f"{name}{'_' * keyword.iskeyword(name)}={literal(value)}" for name, value in keywords.items()]
    return ", ".join([*map(literal, positional), *named])


class Code(str):
    def __repr__(self) -> str:
        return str(self)


def variable(name: str) -> str:
    return f"{name}_" if keyword.iskeyword(name) or name in _TAKEN else name


def imports(case: Case, *more: str) -> str:
    needed = any(each.dtype == "bf16" for each in (*case.inputs.values(), *case.outputs.values()))
    return "import " + ", ".join(["numpy as np", *["ml_dtypes"] * needed, *more])


def literal(value: Any) -> str:
    match value:
        case float() if not math.isfinite(value):
            return ("-" if math.copysign(1, value) < 0 else "") + ("np.nan" if math.isnan(value) else "np.inf")
        case list():
            return f"[{', '.join(map(literal, value))}]"
        case (slice(step=None), *_):
            return f"np.s_[{', '.join(f'{part.start}:{part.stop}' for part in value)}]"
        case np.dtype():
            return type_text(value)
    return repr(value)


def type_text(held: np.dtype[Any]) -> str:
    return "ml_dtypes.bfloat16" if held.name == "bfloat16" else f"np.{held.name}"


def numbers(array: Array) -> str:
    """Nested lists, in the fewest digits that give the same values back."""
    if array.dtype.kind in "iub":
        return literal(array.tolist())
    exact = array.astype(np.float32) if array.dtype.kind != "f" else array
    short = [float(str(each)) if each == each else float(each) for each in exact.ravel()]
    return literal(np.array(short).reshape(array.shape).tolist())


def assertion(array: str, mismatch: Mismatch, case: Case) -> str:
    index, layout = ", ".join(map(str, mismatch.index)) or "()", case.written[mismatch.output]
    if mismatch.bits or layout.dtype == "bool":
        wanted = mismatch.bits[0] if mismatch.bits else int(mismatch.expected)
        return f"assert {array}.view(np.uint{8 * Memory.held(layout).itemsize})[{index}] == {wanted:#x}"
    element = f"{array}[{index}].item()"
    if isinstance(mismatch.low, float) and math.isnan(mismatch.low):
        return f"assert np.isnan({element})"
    if mismatch.low == mismatch.high:
        return f"assert {element} == {literal(mismatch.low)}"
    return f"assert {literal(mismatch.low)} <= {element} <= {literal(mismatch.high)}"
