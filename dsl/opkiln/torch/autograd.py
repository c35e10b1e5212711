"""What a wrapped op keeps of a call, and its backward pass from `opkiln.grad`."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Sequence
from typing import Any, Protocol

import torch

from opkiln.diagnostics import SpecError
from opkiln_runtime import Op

_lock = threading.RLock()


class Wrapped(Protocol):
    op: Op
    autograd: Autograd

    def __call__(self, *values: Any) -> Any: ...

    def derived(self, op: Op, suffix: str, saves: bool) -> Wrapped: ...


class Autograd:
    """If `own` is an op that saves results, `plain` is the one that does not."""

    def __init__(self, own: Wrapped, plain: Wrapped | None) -> None:
        self._own, self._plain = own, plain
        self._names = [each.name for each in own.op.definition.parameters]
        self._visible = len((plain or own).op.definition.outputs)
        self._backwards: dict[tuple[int, ...], Wrapped] = {}

    def saving(self) -> Wrapped:
        from opkiln.differentiating import saving  # Only training needs the compiler.

        own = self._own
        try:
            op = saving(own.op)
        except SpecError:  # The op's forward pass is still of use, and `backward()` raises this.
            return own
        return own if op is own.op else own.derived(op, "saving", saves=True)

    def gradient(self, wrt: tuple[int, ...]) -> Wrapped:
        from opkiln.differentiating import grad

        own = self._own
        with _lock:
            if wrt not in self._backwards:
                op = grad(own.op, wrt=tuple(self._names[position] for position in wrt))
                self._backwards[wrt] = own.derived(op, f"grad_{'_'.join(map(str, wrt))}", saves=False)
            return self._backwards[wrt]

    def save(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        inputs = inputs[: len(self._names)]
        tensors = [value if isinstance(value, torch.Tensor) else None for value in inputs]
        outputs = output if isinstance(output, tuple) else (output,)
        results = outputs[self._visible :]
        ctx.save_for_backward(*tensors, *results)
        ctx.mark_non_differentiable(*results)
        # torch would fill a gradient with zeros for each saved result too.
        ctx.set_materialize_grads(False)
        ctx.floats = [
            (position, each.shape, each.dtype, each.device)
            for position, each in enumerate(outputs[: self._visible])
            if each.is_floating_point()
        ]
        ctx.settings = [None if isinstance(value, torch.Tensor) else value for value in inputs]
        ctx.wrt = tuple(position for position, each in enumerate(tensors) if each is not None and each.requires_grad)
        if torch.compiler.is_compiling():
            # A graph from torch's cache on disk calls the backward op by name, so that must exist by then.
            with contextlib.suppress(SpecError):
                self.gradient(ctx.wrt)

    def backward(self, ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        kept = ctx.saved_tensors
        inputs = [each if tensor is None else tensor for tensor, each in zip(kept, ctx.settings, strict=False)]
        seeds = [
            torch.zeros(shape, dtype=dtype, device=device) if grads[position] is None else grads[position]
            for position, shape, dtype, device in ctx.floats
        ]
        # A gradient that is to be differentiated must reach the saved results' inputs too, so it computes them again.
        if self._plain and torch.is_grad_enabled():
            made = self._plain.autograd.gradient(ctx.wrt)(*inputs, *seeds)
        else:
            made = self.gradient(ctx.wrt)(*inputs, *seeds, *kept[len(inputs) :])
        found = dict(zip(ctx.wrt, made if len(ctx.wrt) > 1 else [made], strict=True))
        return tuple(found.get(position) for position in range(len(ctx.needs_input_grad)))


class Tracked(torch.autograd.Function):  # type: ignore[misc]
    """An eager call that needs a gradient, without torch's dispatcher.

    It takes the op's values, and then its `Autograd` and a function that makes the call.
    """

    @staticmethod
    def forward(ctx: Any, *values: Any) -> Any:
        ctx.autograd, run = values[-2:]
        made = run()
        ctx.autograd.save(ctx, values, made)
        return made

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        return ctx.autograd.backward(ctx, *grads)
