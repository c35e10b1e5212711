"""Reads an op's arguments from `name=value` words."""

import argparse
import ast
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opkiln.cli.failures import CommandError, UsageError
from opkiln.cli.sources import SPECS_HELP
from opkiln.ir.types import BY_NAME
from opkiln_runtime import Op
from opkiln_runtime.calls import binding
from opkiln_runtime.dtypes import numpy_dtype
from opkiln_runtime.host import HostTensor
from opkiln_runtime.memory import coercion

_SHAPED = re.compile(r"(\w+)\[([^\[\]]*)\]")
_TYPED = re.compile(r"(\w+)\((.*)\)", re.DOTALL)
_WORDS = {"true": True, "false": False, "inf": math.inf, "nan": math.nan}


@dataclass(frozen=True)
class Described:
    """A tensor on the command line. It has no `array` if only its type and shape were given."""

    type: str
    shape: tuple[int, ...]
    array: NDArray[Any] | None = None
    given_scale: float = 1.0
    zero_point: int = 0

    @property
    def dtype(self) -> np.dtype[Any]:
        return numpy_dtype(self.type)

    @property
    def scale(self) -> float | None:
        return self.given_scale if BY_NAME[self.type].kind == "quantized" else None

    def holding(self, array: NDArray[Any]) -> HostTensor:
        return HostTensor(array, self.type, self.given_scale, self.zero_point)


def add_call(parser: argparse.ArgumentParser, tensor_help: str) -> None:
    """Declares SPEC, OP and the op's arguments."""
    parser.add_argument("spec", metavar="SPEC", help=SPECS_HELP)
    parser.add_argument("op", metavar="OP", help="the op's name")
    parser.add_argument(
        "values",
        nargs="*",
        default=[],
        metavar="NAME=VALUE",
        help=f"an argument: {tensor_help}. NAME.scale= and NAME.zero_point= make a tensor quantized",
    )
    parser.add_argument("--device", help="cpu, gpu, or a part of a device's name (default: the best)")


def split(words: Sequence[str]) -> dict[str, str]:
    """Each name's text. This needs no op, so wrong usage is found before any compiling."""
    texts: dict[str, str] = {}
    for word in words:
        name, equals, text = word.partition("=")
        if not (name and equals and text):
            raise UsageError(f"{word!r} is not NAME=VALUE")
        if name in texts:
            raise UsageError(f"{name} is given twice")
        texts[name] = text
    return texts


def read(op: Op, texts: dict[str, str]) -> dict[str, Any]:
    """The op's keyword arguments, with a `Described` for each tensor. The op itself judges names and values."""
    kinds = {parameter.name: parameter.kind for parameter in op.definition.parameters}
    values: dict[str, Any] = {}
    for name, text in texts.items():
        if kinds.get(name) == "tensor":
            values[name] = _tensor(name, text)
        elif kinds.get(name, "choice") != "choice" or name in ("out_scale", "out_zero_point"):
            values[name] = _literal(name, text)
        elif name not in kinds and name in ("out", "workspace", "window", "device"):
            raise UsageError(f"{name}= cannot be given on the command line")
        elif "." not in name:
            values[name] = text.strip("\"'")
    for name, text in texts.items():
        if "." in name:
            owner, _, field = name.partition(".")
            values[owner] = _quantized(name, values.get(owner), field, _literal(name, text))
    lists = [name for name, value in values.items() if kinds.get(name) == "tensor" and isinstance(value, list)]
    if lists:
        layouts = binding.bind(op.definition, (), values, data=False).arguments
        for name in lists:
            values[name] = _of_array(name, coercion.literal_tensor(values[name], layouts[name].dtype).array)
    return values


def spelling(tensor: Any) -> str:
    """A tensor's type and shape, as the command line writes them."""
    text = f"{tensor.type}[{','.join(map(str, tensor.shape))}]"
    return f"{text}, scale {tensor.scale:g}, zero point {tensor.zero_point}" if tensor.type.startswith("q") else text


def _tensor(name: str, text: str) -> Any:
    if text.lower().endswith(".npy"):
        return _of_array(name, _load(Path(text)))
    if shaped := _SHAPED.fullmatch(text):
        sizes = [size.strip() for size in shaped[2].split(",")] if shaped[2].strip() else []
        if not all(size.isdecimal() for size in sizes):
            raise UsageError(f"{name}={text}: a shape is whole numbers, as in f32[8,128]")
        return Described(_type(name, shaped[1]), tuple(map(int, sizes)))
    if typed := _TYPED.fullmatch(text):
        return _of_lists(name, _literal(name, typed[2]), _type(name, typed[1]))
    value = _literal(name, text)
    if isinstance(value, list):
        _kinds(name, value)
    # Bare numbers and lists get their types from the call, as they do in Python.
    return value


def _type(name: str, type_name: str) -> str:
    if type_name not in BY_NAME:
        raise UsageError(f"{name}: {type_name} is no type; there are: {', '.join(BY_NAME)}")
    return type_name


def _load(path: Path) -> NDArray[Any]:
    with path.open("rb") as file:
        try:
            return np.lib.format.read_array(file, allow_pickle=False)
        except (ValueError, EOFError) as error:
            raise CommandError(f"{path}: not a .npy file of numbers: {error}") from None


def _of_array(name: str, array: NDArray[Any]) -> Described:
    for type_name, scalar in BY_NAME.items():
        if scalar.kind != "quantized" and numpy_dtype(type_name) == array.dtype.newbyteorder("="):
            return Described(type_name, array.shape, array.astype(numpy_dtype(type_name), copy=False))
    raise CommandError(f"{name} holds {array.dtype}, which no tensor can")


def _kinds(name: str, lists: object) -> set[type]:
    kinds: set[type] = {type(number) for number in np.array(lists, dtype=object).flat}
    if not kinds <= {bool, int, float}:
        raise UsageError(f"{name}: a tensor's lists hold numbers, and are equally long at each depth")
    return kinds


def _of_lists(name: str, lists: object, type_name: str) -> Described:
    if float in _kinds(name, lists) and BY_NAME[type_name].kind != "float":
        raise CommandError(f"{name}: {type_name} holds whole numbers only")
    try:
        with np.errstate(over="ignore"):
            array = np.array(lists, dtype=numpy_dtype(type_name))
    except OverflowError as error:
        raise CommandError(f"{name}: a value does not fit {type_name}: {error}") from None
    return Described(type_name, array.shape, array)


def _quantized(name: str, tensor: object, field: str, value: Any) -> Described:
    if isinstance(tensor, list) and field in ("scale", "zero_point"):
        raise CommandError(f"{name}: quantized codes need their type, as in u8([1,2])")
    if not isinstance(tensor, Described) or field not in ("scale", "zero_point"):
        raise UsageError(f"{name}: only a tensor's .scale and .zero_point can be given, with the tensor itself")
    type_name = "q" + tensor.type.removeprefix("q")
    if type_name not in BY_NAME:
        raise CommandError(f"{name}: quantized codes are u8, i8 or i16, not {tensor.type}")
    if field == "scale":
        return replace(tensor, type=type_name, given_scale=value)
    return replace(tensor, type=type_name, zero_point=value)


def _literal(name: str, text: str) -> Any:
    try:
        return _evaluate(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise UsageError(
            f"{name}={text}: expected a number, true, false, a list, or for a tensor a .npy file"
        ) from None


def _evaluate(node: ast.expr) -> Any:
    match node:
        case ast.Constant(value=bool() | int() | float() as number):
            return number
        case ast.Name(id=word) if word in _WORDS:
            return _WORDS[word]
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_evaluate(operand)
        case ast.UnaryOp(op=ast.UAdd(), operand=operand):
            return +_evaluate(operand)
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [_evaluate(item) for item in items]
    raise ValueError("not a literal")
