"""The built-ins that work on a value's bits: `bitcast`, `popcount`, and random numbers."""

from __future__ import annotations

from functools import reduce

from opkiln.frontend.semantics import declarations, operands
from opkiln.frontend.semantics.context import Context
from opkiln.frontend.semantics.mistakes import Code, Mistake
from opkiln.frontend.semantics.promotion import adapt, expect, firm, fits, is_integer, is_number
from opkiln.frontend.semantics.signature import Argument
from opkiln.frontend.semantics.values import Loose
from opkiln.ir import build
from opkiln.ir.build import apply, convert
from opkiln.ir.conditions import bare
from opkiln.ir.expressions import Checked, Const, Expr, Index, Named, Returned, Widen
from opkiln.ir.types import BY_NAME, F32, I32, INT, Scalar, Type, derive, fixed

U32, U64 = fixed(Scalar.U32), fixed(Scalar.U64)

# Philox4x32-10, from Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3" (2011).
_ROUNDS = 10
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
# With a half added, an f32 holds so many bits exactly.
_UNIFORM_BITS = 23


def _unsigned(scalar: Scalar) -> Scalar:
    return BY_NAME[f"u{max(scalar.bits, 8)}"]


def _as_large_float(scalar: Scalar) -> Scalar:
    return Scalar.F64 if scalar.bits == 64 else Scalar.F32


def bitcast(cx: Context, value: Argument, type_: Argument) -> Expr:
    with operands.at(type_.span):
        to = declarations.stored(declarations.as_type(cx, type_.value))
        if found := cx.offender(is_number, to):
            raise Mistake(Code.OPERAND, f"bitcast gives an integer or a float, but this is {found[0][0]}{found[1]}")
    number = operands.scalar(cx, value.value, value.span)
    with operands.at(value.span):
        source = _stored(cx, number.at(derive(_as_large_float, to)) if isinstance(number, Loose) else number, to)
        expect(cx, source, is_number, "bitcast needs an integer or a float", "a quantized read has code(...)")
        if found := cx.offender(_as_large, source.type, to):
            (own, other), when = found
            hint = f"cast it first to a type of {other.bits} bits: only a read or a cast keeps a narrow type"
            raise Mistake(Code.OPERAND, f"this is {own}{when}, but {other} has {other.bits} bits", hint)
    if source.type.ever("float") and to.ever("float"):
        source = _reinterpreted(source, derive(_unsigned, to))
    return build.widen(_reinterpreted(source, to))


def _as_large(a: Scalar, b: Scalar) -> bool:
    return a.bits == b.bits


def _reinterpreted(value: Expr, to: Type) -> Expr:
    return value if value.type == to else apply("bitcast", value, type_=to)


def _stored(cx: Context, value: Expr, to: Type) -> Expr:
    """A value in the type that it was read or cast from. An `int` has the size that is wanted."""
    match bare(value):
        case Checked(condition=condition, value=inner, message=message):
            stored = _stored(cx, inner, to)
            return Checked(stored.type, condition, stored, message)
        case Widen(value=stored):
            return stored
        case Const(value=int(whole), type=own) if own.always("integer"):
            if not all(fits(whole, _unsigned(each)) or fits(whole, BY_NAME[f"i{each.bits}"]) for each in to.scalars):
                raise Mistake(Code.LITERAL, f"{whole} has more bits than {to}")
            return convert(value, derive(_unsigned, to))
        case parameter if parameter in cx.limits and not cx.limits[parameter].ever("quantized"):
            return convert(value, cx.limits[parameter])
    return convert(value, derive(_unsigned, to)) if value.type == INT else value


def _integer(cx: Context, argument: Argument, what: str) -> Expr:
    value = operands.scalar(cx, argument.value, argument.span)
    with operands.at(argument.span):
        expect(cx, value, is_integer, f"{what} must be an integer")
    return firm(value)


def _unsigned_word(scalar: Scalar) -> Scalar:
    return Scalar.U64 if scalar.bits == 64 else Scalar.U32


def popcount(cx: Context, argument: Argument) -> Expr:
    value = _integer(cx, argument, "popcount's operand")
    return convert(apply("popcount", adapt(value, derive(_unsigned_word, value.type))), I32)


def philox(cx: Context, seed: Argument, position: Argument, stream: Argument | None = None) -> tuple[Expr, ...]:
    return _block(*_inputs(cx, seed, position, stream))


def random(cx: Context, seed: Argument, position: Argument, stream: Argument | None = None) -> Expr:
    inputs = _inputs(cx, seed, position, stream)
    steps = convert(convert(apply("shr", _block(*inputs)[0], Const(U32, 32 - _UNIFORM_BITS)), I32), F32)
    value = apply("mul", apply("add", steps, Const(F32, 0.5)), Const(F32, 2.0**-_UNIFORM_BITS))
    given = {each: name for each, name in zip(inputs, ("seed", "position", "stream"), strict=True) if each.children}
    return Returned(F32, "random", value, tuple(given.values()), tuple(given))


def _inputs(cx: Context, seed: Argument, position: Argument, stream: Argument | None) -> tuple[Expr, Expr, Expr]:
    if isinstance(position.value, tuple) or (isinstance(position.value, Expr) and position.value.vector):
        indices = operands.vector(cx, position.value, position.span)
        if build.extents(indices) is None:
            hint = "number the positions yourself, as ravel(position, S) does"
            raise Mistake(Code.WRONG_KIND, "only loop indices that start at 0 make a position", hint, position.span)
        position = Argument(reduce(_counted, build.items(indices), build.ZERO), position.span)
    number = build.ZERO if stream is None else _integer(cx, stream, "a stream")
    key, ordinal = _integer(cx, seed, "a seed"), _integer(cx, position, "a position")
    return adapt(key, U64), adapt(ordinal, U64), adapt(number, U64)


def _counted(before: Expr, index: Expr) -> Expr:
    assert isinstance(index, Index)
    own = apply("ravel", index, index.extent) if index.vector else index
    return build.add(build.mul(before, apply("size", build.join(index.extent))), own)


def _halves(value: Expr) -> tuple[Expr, Expr]:
    """The low and the high word."""
    if isinstance(value, Const):
        return Const(U32, int(value.value) % (1 << 32)), Const(U32, int(value.value) >> 32)
    return convert(value, U32), convert(apply("shr", value, Const(U64, 32)), U32)


def _block(seed: Expr, position: Expr, stream: Expr) -> tuple[Expr, ...]:
    words, key = (*_halves(position), *_halves(stream)), _halves(seed)
    for turn in range(_ROUNDS):
        keys = [
            apply("add", each, Const(U32, turn * step % (1 << 32))) for each, step in zip(key, _KEY_STEPS, strict=True)
        ]
        (low_0, high_0), (low_1, high_1) = (
            _halves(Named(U64, "product", apply("mul", convert(word, U64), Const(U64, multiplier))))
            for word, multiplier in zip(words[::2], _MULTIPLIERS, strict=True)
        )
        first = apply("bit_xor", high_1, apply("bit_xor", words[1], keys[0] if turn else key[0]))
        third = apply("bit_xor", high_0, apply("bit_xor", words[3], keys[1] if turn else key[1]))
        words = first, low_1, third, low_0
    return words
