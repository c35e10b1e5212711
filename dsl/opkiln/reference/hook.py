"""What `op.reference(...)` calls: the runtime knows no specs, so it asks here."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from opkiln.frontend.semantics import check_sources
from opkiln.ir.program import Module
from opkiln.reference.outputs import evaluate

if TYPE_CHECKING:
    from opkiln_runtime.calls.op import ReferenceCall


class _Specs(Mapping[str, str]):
    """A package's specs by module name. They can be read, but not listed."""

    def __init__(self, files: Callable[[str], str]) -> None:
        self._files = files

    def __getitem__(self, name: str) -> str:
        try:
            return self._files(f"specs/{name}.op")
        except FileNotFoundError:
            raise KeyError(name) from None

    def __iter__(self) -> Iterator[str]:
        return iter(())

    def __len__(self) -> int:
        return 0


@lru_cache(maxsize=64)
def checked_spec(files: Callable[[str], str], spec: str) -> Module:
    """One of a generated package's specs, checked anew."""
    return check_sources(spec, _Specs(files))


def answer(call: ReferenceCall) -> list[Any]:
    """The outputs of a call that the runtime has validated, and then what its `inout` tensors would hold."""
    op = next(op for op in checked_spec(call.files, call.spec).ops if op.name == call.name)
    quantization = {name: (layout.scale, layout.zero_point) for name, layout in call.outputs.items()}
    evaluation = evaluate(op, call.types, call.arguments, quantization, precision=None)
    if evaluation.fault is not None:
        raise IndexError(evaluation.fault)
    return [output.array for output in evaluation.outputs.values()]
