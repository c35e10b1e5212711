"""Custom ops, with shapes from the plan, and backward passes from `opkiln.grad`."""

from __future__ import annotations

import ctypes
import itertools
import keyword
import re
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from torch.autograd.forward_ad import unpack_dual
from torch.library import CustomOpDef

from opkiln.torch.autograd import Autograd, Tracked
from opkiln.torch.repeats import PLAIN, Key, Repeat, is_watched, keyed
from opkiln_runtime import ArgumentError, Op, Tensor
from opkiln_runtime.abi import Layout, Parameter
from opkiln_runtime.calls import binding, planning, results
from opkiln_runtime.calls.planner import CACHED_CALLS
from opkiln_runtime.dtypes import CODES, ITEM_BYTES, describe, numpy_dtype, type_name
from opkiln_runtime.system import storage
from opkiln_runtime.system.bounded import Bounded

if TYPE_CHECKING:
    from opkiln.torch.cuda import Gpu

_DTYPES: dict[str, torch.dtype] = {
    name: getattr(torch, numpy_dtype(name).name) for name in ITEM_BYTES if name not in CODES
}
_BFLOAT16 = numpy_dtype("bf16")
_SCHEMA_TYPES = {
    "tensor": "Tensor",
    "int": "SymInt",
    "ints": "SymInt[]",
    "bool": "bool",
    "scalar": "Scalar",
    "choice": "str",
}
# Tells the keys of calls that come from the dispatcher, with all their values in order.
_DISPATCHED = object()
_CPU = torch.device("cpu")
_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)

_names: set[str] = set()
_lock = threading.RLock()


def wrap(op: Op) -> TorchOp:
    """The op on CPU or CUDA tensors: differentiable, and fit for `torch.compile`. The same op gives the same result."""
    if not isinstance(op, Op):
        raise ArgumentError(f"wrap: takes an op, such as opkiln.ops.softmax, not {describe(op)}")
    _register(id(op))
    wrapped: TorchOp = op._in_torch  # type: ignore[attr-defined]
    return wrapped


# `torch.compile` runs this and does not trace it. It would then miss a new key in a dict, but finds a new attribute.
# Torch 2.11 passes on only plain values, so the op comes as its address. The caller keeps it alive.
@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _register(address: int) -> None:
    op: Op = ctypes.cast(address, ctypes.py_object).value
    if hasattr(op, "_in_torch"):
        return
    # torch's caches on disk know an op by its name alone. The module's text names the digests of its specs.
    digest = storage.digest(op.files(f"{op.definition.module}.py"), op.files(f"specs/{op.definition.spec}.op"))
    name = f"{re.sub('[^0-9A-Za-z_]', '_', op.definition.name)}_{digest[:10]}"
    with _lock:
        if not hasattr(op, "_in_torch"):
            op._in_torch = TorchOp(op, name)  # type: ignore[attr-defined]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _prepare_training(address: int) -> None:
    wrapped: TorchOp = ctypes.cast(address, ctypes.py_object).value
    if hasattr(wrapped, "_in_training"):
        return
    with _lock:
        if not hasattr(wrapped, "_in_training"):
            wrapped._in_training = cast("TorchOp", wrapped.autograd.saving())


def _is_tracked(values: Sequence[Any]) -> bool:
    """Whether a backward pass may follow. A graph that leaves the process holds only the op that its user wraps."""
    if not torch.is_grad_enabled() or torch.compiler.is_exporting() or torch.jit.is_tracing():
        return False
    return any(isinstance(each, torch.Tensor) and each.requires_grad for each in values)


def _array(tensor: torch.Tensor) -> Any:
    return (
        tensor.view(torch.int16).numpy().view(_BFLOAT16) if tensor.dtype == torch.bfloat16 else tensor.detach().numpy()
    )


class TorchOp(CustomOpDef):  # type: ignore[misc]
    """A `torch.library` custom op. It takes the op's parameters, and then `dtype`."""

    # What a call runs if a backward pass may follow: this op, or one that also saves results.
    _in_training: TorchOp

    def __init__(self, op: Op, name: str, plain: TorchOp | None = None) -> None:
        definition, outputs = op.definition, op.definition.outputs
        self.op = op
        self.__name__ = definition.name
        self._parameters = tuple(definition.parameters)
        self._inout = tuple(definition.inout)
        spelled = {meaning: word for word, meaning in binding.spellings(definition).items()}
        self._keywords = (*(spelled[each.name] for each in self._parameters), spelled["$dtype"])
        self._names = (*(each.name for each in self._parameters), "$dtype")
        self._repeats: Bounded[Key, Repeat | None] = Bounded(CACHED_CALLS)
        self._outputs = type(results.pack(outputs, outputs)) if len(outputs) > 1 else None
        self._count = len(outputs)
        with _lock:
            self._stem = next(each for n in itertools.count() if (each := f"{name}_{n}" if n else name) not in _names)
            _names.add(self._stem)
        self.autograd = Autograd(self, plain)
        super().__init__("opkiln", self._stem, self._schema_text(), self._run)
        self.register_kernel(None, self._run)
        self.register_fake(self._infer)
        if not self._inout:
            self.register_autograd(self.autograd.backward, setup_context=self.autograd.save)

    def derived(self, op: Op, suffix: str, saves: bool) -> TorchOp:
        """This op's gradient, or the op that `saves` results for that."""
        made = TorchOp(op, f"{self._stem}_{suffix}", self if saves else None)
        made._in_training = made
        return made

    def _schema_text(self) -> str:
        parts = [f"ScalarType? {self._keywords[-1]}=None"]
        trailing = True
        for position, each in reversed(list(enumerate(self._parameters))):
            trailing = trailing and not each.required
            kind = f"Tensor(a{position}!)" if each.name in self._inout else _SCHEMA_TYPES[each.kind]
            word = self._keywords[position]
            word = word if word.isascii() and not keyword.iskeyword(word) else f"argument_{position}"
            parts.append(f"{kind}{'' if each.required else '?'} {word}{'=None' if trailing else ''}")
        count = self._count
        return (
            f"({', '.join(reversed(parts))}) -> {'Tensor' if count == 1 else '(' + ', '.join(['Tensor'] * count) + ')'}"
        )

    # `torch.compile` traces this method and those that it calls, so they keep to plain Python.
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        is_direct = not (torch.compiler.is_compiling() or self._inout or is_watched())
        if is_direct and (call := keyed((*args, *kwargs.values()) if kwargs else args, torch.is_grad_enabled())):
            key = (call[0], *kwargs)
            if not (repeat := self._repeats.get(key)):
                values = self._values(args, kwargs)
                repeat = self._repeat(key, [*self._keywords[: len(args)], *kwargs], values, len(call[1]))
                if not repeat:
                    return self._packed(self._run_in_full(values))
            made = repeat(call[1])
            return made[0] if self._outputs is None else self._outputs(*made)
        values = self._values(args, kwargs)
        if not _is_tracked(values):
            return self._packed(self._opoverload(*values))
        _prepare_training(id(self))
        own = self._in_training
        if is_direct and (call := keyed(values, tracks=False)):
            made = Tracked.apply(*values, own.autograd, partial(own._run_keyed, values, call))
        else:
            made = own._opoverload(*values)
        if own._count > self._count:
            made = made[: self._count] if self._outputs else made[0]
        return self._packed(made)

    def _packed(self, result: Any) -> Any:
        return result if self._outputs is None else self._outputs(*result)

    def _values(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        """A value for each of the custom op's parameters."""
        name, keywords = self.__name__, self._keywords
        if len(args) > len(self._parameters):
            raise ArgumentError(f"{name}: takes at most {len(self._parameters)} positional arguments")
        for word in kwargs:
            if word not in keywords:
                raise ArgumentError(f"{name}: has no parameter {word!r} inside torch; it takes {', '.join(keywords)}")
            if keywords.index(word) < len(args):
                raise ArgumentError(f"{name}: {word} is given twice")
        given = [*args, *[kwargs.get(word) for word in keywords[len(args) :]]]
        values = list(given)
        for position, parameter in enumerate(self._parameters):
            value = given[position]
            if value is None:
                if parameter.required:
                    raise ArgumentError(f"{name}: {parameter.name} is missing from {self.op.definition.signature}")
            elif parameter.kind == "ints" and isinstance(value, (int, torch.SymInt)):
                values[position] = [value] * (parameter.length or 1)
            elif parameter.kind == "tensor" and not isinstance(value, torch.Tensor):
                values[position] = self._literal(parameter, value, given)
            elif parameter.kind == "tensor" and unpack_dual(value).tangent is not None:
                # torch would take the tangent to be zero.
                raise ArgumentError(f"{name}: {parameter.name} has a tangent, but gradients are only in reverse mode")
        if isinstance(values[-1], str) and values[-1] in _DTYPES:
            values[-1] = _DTYPES[values[-1]]
        if self._inout and torch.is_grad_enabled():
            for word, value in zip(keywords, values, strict=True):
                if isinstance(value, torch.Tensor) and value.requires_grad:
                    raise ArgumentError(
                        f"{name}: {word} requires grad, but an op that updates a tensor in place has no gradient: "
                        "call it under torch.no_grad()"
                    )
        return values

    def _literal(self, parameter: Parameter, value: Any, given: Sequence[Any]) -> torch.Tensor:
        """A number, in the type of the tensors beside it."""
        about = f"{self.__name__}: {parameter.name}"
        if not isinstance(value, (int, float)) or parameter.name in self._inout:
            raise ArgumentError(f"{about} must be a torch tensor, not a {type(value).__name__}")
        dtype = _DTYPES.get(parameter.type or "")
        for other, tensor in zip(self._parameters, given, strict=False):
            if other.type == parameter.type and isinstance(tensor, torch.Tensor):
                dtype = tensor.dtype
        if dtype is not None and not dtype.is_floating_point:
            low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
            if isinstance(value, float) or not low <= value <= high:
                raise ArgumentError(f"{about} is {value}, which {dtype} cannot hold")
        places = [each.device for each in given if isinstance(each, torch.Tensor)]
        return torch.full((), value, dtype=dtype, device=places[0] if places else "cpu")

    def _run(self, *values: Any) -> Any:
        return self._run_keyed(values, None if self._inout else keyed(values, tracks=False))

    def _run_keyed(self, values: Sequence[Any], call: tuple[Key, list[int]] | None) -> Any:
        if call:
            key = call[0], _DISPATCHED
            if repeat := self._repeats.get(key) or self._repeat(key, self._keywords, values, len(call[1])):
                made = repeat(call[1])
                return made[0] if self._outputs is None else tuple(made)
        return self._run_in_full(values)

    def _repeat(self, key: Key, words: Sequence[str], values: Sequence[Any], tensors: int) -> Repeat | None:
        """For the calls that give so many tensors, with the values for these `words` in this order."""
        place = self._place(values)
        if place.type != "cuda" or key in self._repeats or sum(type(each) in PLAIN for each in values) != tensors:
            return None
        from opkiln.torch import cuda  # It needs NVIDIA's bindings.

        named = dict(zip(self._keywords, zip(self._names, values, strict=False), strict=False))
        given = dict(named[word] for word in words if word in named and named[word][1] is not None)
        return self._repeats.remember(key, cuda.gpu(place).repeat(self.op, given, _DTYPES))

    def _run_in_full(self, values: Sequence[Any]) -> Any:
        place = self._place(values)
        if place.type == "cuda":
            from opkiln.torch import cuda  # It needs NVIDIA's bindings.

            return self._run_on(cuda.gpu(place), values)
        return self._call(self._tensor, [_array(each) if isinstance(each, torch.Tensor) else each for each in values])

    def _run_on(self, gpu: Gpu, values: Sequence[Any]) -> Any:
        def result(made: Tensor) -> torch.Tensor:
            if made.type in CODES:
                raise self._quantized()
            return gpu.result(made, _DTYPES[made.type])

        return self._call(result, gpu.viewed(values))

    def _call(self, result: Callable[[Any], torch.Tensor], arguments: list[Any]) -> Any:
        dtype = arguments.pop() if len(arguments) == len(self._keywords) else None
        options = {} if dtype is None else {self._keywords[-1]: type_name(dtype)}
        made = self.op(*arguments, **options)
        return tuple(map(result, made)) if self._outputs else None if made is None else result(made)

    def _place(self, values: Sequence[Any]) -> torch.device:
        """The device of a call's tensors. A meta tensor stands for one on any."""
        first, place = "", _CPU
        for word, tensor in zip(self._keywords, values, strict=False):
            if not isinstance(tensor, torch.Tensor):
                continue
            if tensor.layout != torch.strided:
                raise ArgumentError(f"{self.__name__}: {word} has the layout {tensor.layout}: pass its .to_dense()")
            if not (tensor.is_cpu or tensor.is_cuda or tensor.is_meta):
                only = "inside torch opkiln takes only CPU and CUDA tensors"
                raise ArgumentError(f"{self.__name__}: {word} is on {tensor.device}, but {only}: pass its .cpu()")
            if not first or tensor.is_meta:
                first, place = word, tensor.device
            elif tensor.device != place and place.type != "meta":
                both = f"{first} and {word} must be on one device, but are on {place} and {tensor.device}"
                raise ArgumentError(f"{self.__name__}: {both}")
        return place

    def _tensor(self, array: np.ndarray[Any, Any]) -> torch.Tensor:
        if type(array) is not np.ndarray:
            raise self._quantized()
        if not array.size:
            return torch.empty(array.shape, dtype=_DTYPES[type_name(array.dtype)], device="cpu")
        if array.dtype == _BFLOAT16:
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)

    def _quantized(self) -> ArgumentError:
        return ArgumentError(f"{self.__name__}: its result is quantized, and a torch tensor carries no scale")

    def _infer(self, *values: Any) -> Any:
        """The outputs without their elements. Sizes may be symbols, on which the planner's tests become guards."""
        device = self._place(values)
        given: dict[str, Any] = {}
        symbolic: dict[str, Any] = {}
        for name, value in zip(self._names, values, strict=False):
            if isinstance(value, torch.Tensor):
                # Binding looks only at its type and rank.
                given[name] = Layout(type_name(value.dtype), (1,) * value.ndim, (0,) * value.ndim)
                symbolic[name] = given[name]._replace(shape=tuple(value.shape))
            elif isinstance(value, list | tuple):
                given[name], symbolic[name] = [0] * len(value), tuple(value)
            elif isinstance(value, _SYMBOLS):
                given[name], symbolic[name] = (1, 1.0, True)[_SYMBOLS.index(type(value))], value
            elif value is not None:
                given[name] = value
        bound = binding.bind_matched(self.op.definition, given, data=False)
        outputs = planning.shapes(self.op.definition, bound._replace(arguments={**bound.arguments, **symbolic}))
        if any(dtype in CODES for dtype, _ in outputs):
            raise self._quantized()
        made = tuple(torch.empty(shape, dtype=_DTYPES[dtype], device=device) for dtype, shape in outputs)
        return made if self._outputs else made[0] if made else None

    def __repr__(self) -> str:
        return f"<torch.ops.opkiln.{self._stem}: {self.op!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return wrap, (self.op,)

    def __deepcopy__(self, memo: object) -> TorchOp:
        return self
