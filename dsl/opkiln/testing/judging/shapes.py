"""The calls that `shapes=` asks for. They may be as large as memory, so windows of their outputs are judged."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from opkiln import reference
from opkiln.ir.expressions import Expr, Tensor
from opkiln.ir.types import BY_NAME, Scalar
from opkiln.reference.windows import Sampler, TooCostlyError, Window
from opkiln.testing.drawing import cases, values
from opkiln.testing.drawing.arrangement import POISONS, Arrangement
from opkiln.testing.drawing.cases import Case
from opkiln.testing.drawing.subject import Subject
from opkiln.testing.judging import calls
from opkiln.testing.judging.calls import Call, Expected, Natives
from opkiln.testing.judging.libraries import Library, Native
from opkiln.testing.running.findings import Finding
from opkiln_runtime import ArgumentError, layouts
from opkiln_runtime.dtypes import CODES, ITEM_BYTES

# A shape for each tensor, and a value for other parameters.
Shapes = Mapping[str, Any]

# An input repeats this many values. It is a prime, so an offset that wraps at a power of two finds other values.
PERIOD = 1_048_573
# The reference's work, in elements and terms: for a window that must be judged, and for all others of one `Shapes`.
_NEEDED_WORK, _SPARE_WORK = 1 << 25, 1 << 24
_LARGEST_WINDOW, _MOST_SUSPECTS = 1 << 18, 32
# A `Shapes` gets the first three kinds of values, and more of them while they come to so many elements.
_KINDS = ("ordinary", "sparse", "offset", "spike", "wide", "negative", "masked", "special", "ties", "extreme")
_ELEMENTS = 1 << 25
# The side of a tile is one of these, and a grid may end at the last.
_TILES = (4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 65536)
# Where a count of elements no longer fits a float, an int or an unsigned int. Bytes stop fitting the last two too.
_LIMITS = (1 << 24, 1 << 31, 1 << 32)
_QUANTIZED_SCALE = 1 / 16
_SPARSE_TERMS = 16


def outlines(
    subject: Subject, shapes: Shapes, choices: Sequence[Mapping[str, Scalar]], fixed: Collection[str]
) -> list[Case]:
    """A case without data for each choice of types that takes these shapes. `fixed` parameters cannot be given."""
    unknowns = subject.unknowns
    if not isinstance(shapes, Mapping):
        raise TypeError(f'shapes= is a list of dicts, such as [{{"x": (4096, 1024)}}], and holds {shapes!r}')
    for name, shape in shapes.items():
        if name not in (*unknowns.tensors, *unknowns.parameters):
            raise ValueError(f"{subject.name} has no parameter {name!r} for shapes= to give")
        if name in fixed or f"{name}.present" in fixed:
            raise ValueError(f"shapes= gives {name}, which the implementation does not take")
        sized = isinstance(shape, Sequence) and all(isinstance(n, int | np.integer) and n >= 0 for n in shape)
        if name in unknowns.tensors and not sized:
            raise ValueError(f"the shape of {name} must be whole numbers, such as (4096, 1024), not {shape!r}")
    found: dict[tuple[str, ...], Case] = {}
    refusals = []
    for types in choices:
        try:
            case = _outline(subject, shapes, types)
            found.setdefault(tuple(each.dtype for each in (*case.inputs.values(), *case.outputs.values())), case)
        except ArgumentError as error:
            refusals.append(error)
    if not found:
        raise ArgumentError(f"{refusals[0]}, in shapes={dict(shapes)}")
    return list(found.values())


def _outline(subject: Subject, shapes: Shapes, types: Mapping[str, Scalar]) -> Case:
    inputs = {}
    for name, each in subject.unknowns.tensors.items():
        if name in shapes:
            type_ = str(each.tensor.type.at(types))
            inputs[name] = layouts.contiguous(
                type_, tuple(map(int, shapes[name])), _QUANTIZED_SCALE ** (type_ in CODES)
            )
    settings = {name: tuple(v) if isinstance(v, list) else v for name, v in shapes.items() if name not in inputs}
    if missing := [each.name for each in subject.op.definition.parameters if each.required and each.name not in shapes]:
        raise ArgumentError(f"{subject.name}: {missing[0]} is missing")
    dtype = cases.dtype_option(subject, types)
    case = Case(types, {}, inputs, {}, settings, {"dtype": dtype} if dtype else {})
    declared = [step for step in subject.unknowns.outputs.values() if step.tensor.type.at(types).kind == "quantized"]
    if not all(_value(subject, case, step.quantization[0]) for step in declared):
        case = replace(case, options={**case.options, "out_scale": 1.0, "out_zero_point": 0})
    # The op refuses what it would refuse in a call, in the same words.
    _ = subject.op.plan(**case.keywords(subject, inputs)).outputs
    return cases.with_outputs(subject, case)


def size_of(case: Case) -> int:
    """The bytes of all its tensors."""
    return sum(math.prod(each.shape) * ITEM_BYTES[each.dtype] for each in {**case.inputs, **case.outputs}.values())


def described(case: Case) -> str:
    tensors = [f"{name}={each.dtype}[{','.join(map(str, each.shape))}]" for name, each in case.inputs.items()]
    return " ".join(tensors + [f"{name}={value}" for name, value in {**case.settings, **case.options}.items()])


def sequence(subject: Subject, outline: Case, precision: reference.Precision, seed: int) -> Iterator[SampledCall]:
    """The calls to make with one outline. The `data` of each is one period of its inputs."""
    elements = max(math.prod(each.shape) for each in (*outline.inputs.values(), *outline.outputs.values()))
    kinds = _KINDS[: max(3, _ELEMENTS // max(elements, 1))]
    for number, kind in enumerate(kinds):
        rng = np.random.default_rng([abs(seed), number])
        data = {name: _period(subject, outline, name, kind, rng) for name in outline.inputs}
        case = replace(outline, data=data, arrangement=Arrangement(poison=POISONS[number % 2]))
        # Ordinary values show a misplaced element best, so they get half of the work.
        spare = _SPARE_WORK // 2 // (len(kinds) - 1 if number else 1)
        yield SampledCall(subject, case, precision, kind, rng, spare)


def _period(subject: Subject, case: Case, name: str, kind: str, rng: np.random.Generator) -> values.Array:
    layout, range_ = case.inputs[name], subject.unknowns.tensors[name].range
    low: Any
    high: Any
    low, high = (None if end is None else _value(subject, case, end) for end in (range_.low, range_.high))
    type_ = BY_NAME[layout.dtype]
    if layout.dtype in CODES:
        low, high = (None if end is None else math.ceil(end / layout.scale) for end in (low, high))
    subscripts = type_.kind == "integer" and name in subject.unknowns.subscripts
    if subscripts:
        axes = [size for other, each in case.inputs.items() if other != name for size in each.shape]
        low, high, kind = low or 0, min(axes, default=1) if high is None else high, "wide"
    shape = layout.shape if math.prod(layout.shape) <= PERIOD else (PERIOD,)
    run = values.draw(rng, type_, shape, "ordinary" if kind == "sparse" else kind, low, high).reshape(-1)
    if kind == "sparse" and (low is None or low <= 0) and (high is None or high > 0):
        # Adding zero is exact, so a long sum of few products has a bound that is as narrow as a short one's.
        longest = max(size for each in case.inputs.values() for size in (1, *each.shape))
        run[rng.random(run.size) > math.sqrt(_SPARSE_TERMS / longest)] = 0
    if subscripts and run.size:
        # The first element is always judged, so the furthest place is always read.
        run[0] = max(low, min(high - 1, type_.limits[1]))
    return run


def _value(subject: Subject, case: Case, expr: Expr) -> Any:
    left_out = dict.fromkeys(each.name for each in subject.checked.parameters)
    return reference.host_value(subject.checked, expr, case.types, left_out | _arguments(case))


def _arguments(case: Case) -> dict[str, Any]:
    shaped = {name: reference.Shaped(each.shape, each.scale, each.zero_point) for name, each in case.inputs.items()}
    return shaped | dict(case.settings)


class SampledCall(Call):
    """A call on contiguous tensors that exist only where the implementation runs."""

    def __init__(
        self,
        subject: Subject,
        case: Case,
        precision: reference.Precision,
        kind: str,
        rng: np.random.Generator,
        spare: int,
    ) -> None:
        super().__init__(subject, case, precision)
        self.kind, self._rng, self._spare = kind, rng, spare
        self._sampler = Sampler(subject.checked, case.types, _arguments(case), case.data, case.quantization, precision)
        self._results = {tensor.name: tensor for tensor in (*subject.checked.outputs, *subject.checked.inout)}

    def stand_ins(self) -> dict[str, values.Array]:
        """Arrays of the inputs' shapes and values, for `where=` to look at. A large one has them in another order."""
        found = {}
        for name, run in self.case.data.items():
            shape = self.case.inputs[name].shape
            steps = (run.itemsize,) * len(shape)
            whole = run.size == math.prod(shape)
            found[name] = (
                run.reshape(shape) if whole else np.ndarray(shape, run.dtype, np.resize(run, sum(shape)), 0, steps)
            )
        return found

    @cached_property
    def expected(self) -> list[Expected]:
        """Raises `IndexError` if a read may be out of range."""
        tensors = [tensor for name, tensor in self._results.items() if 0 not in self._shape(name)]
        return [each for tensor in tensors for each in self._windows(tensor, self._spare // len(tensors))]

    def _shape(self, name: str) -> tuple[int, ...]:
        return self.memory.places[name].layout.shape

    def _needed(self, tensor: Tensor, place: Sequence[Any]) -> Expected:
        window = tuple((int(position),) for position in place)
        self._sampler.budget = _NEEDED_WORK
        try:
            return Expected(window, self._sampler.output(tensor, window))
        except TooCostlyError:
            what = (
                "a `repeat` is evaluated whole, and this one" if self._sampler.whole else f"an element of {tensor.name}"
            )
            raise ValueError(
                f"{self._subject.name}: {described(self.case)} is too large to judge: "
                f"{what} needs more than {_NEEDED_WORK:,} terms, or too large a part of a temp"
            ) from None

    def _windows(self, tensor: Tensor, spare: int) -> Iterator[Expected]:
        shape, item = self._shape(tensor.name), ITEM_BYTES[self.memory.places[tensor.name].layout.dtype]
        size, last = math.prod(shape), tuple(length - 1 for length in shape)
        if size == 1:
            yield self._needed(tensor, last)
            return
        if size <= _LARGEST_WINDOW:
            self._sampler.budget, whole = _NEEDED_WORK if self._sampler.whole else spare, tuple(map(_all, shape))
            with suppress(TooCostlyError):
                yield Expected(whole, self._sampler.output(tensor, whole))
                return
        offsets = sorted({*_LIMITS, *(limit // item for limit in _LIMITS[1:])})
        places: list[Any] = [
            last,
            (0,) * len(shape),
            *(np.unravel_index(offset, shape) for offset in offsets if offset < size),
        ]
        self._sampler.budget = _NEEDED_WORK
        try:
            corners = self._sampler.corners(tensor)
        except TooCostlyError:
            corners = []
        places += [at for at in corners if all(0 <= n < length for n, length in zip(at, shape, strict=True))]
        single = 1
        for place in dict.fromkeys(tuple(map(int, each)) for each in places):
            yield self._needed(tensor, place)
            single = max(single, _NEEDED_WORK - self._sampler.budget)

        edges = tuple(map(_edges, shape))
        wishes = [edges]
        for axis, length in enumerate(shape):
            for line in (
                edges[axis],
                _all(length) if length <= _LARGEST_WINDOW else self._some(length, _LARGEST_WINDOW),
            ):
                wishes.append(tuple(line if other == axis else (end,) for other, end in enumerate(last)))
        wishes += [tuple(self._some(length, 64) for length in shape) for _ in range(2)]
        if self.kind == _KINDS[0]:
            spare = max(spare, min(4 * single * len(wishes), _NEEDED_WORK))
        for number, window in enumerate(wishes):
            self._sampler.budget = share = spare // (len(wishes) - number)
            yield from self._afforded(tensor, window, single)
            spare -= share - self._sampler.budget

    def _afforded(self, tensor: Tensor, window: Window, single: int) -> Iterator[Expected]:
        """The window, or as much of it as the budget pays for if one element costs `single`.

        Elements share work, as those of a softmax's row do, so the whole may cost little more than one.
        """
        sampler, kept = self._sampler, self._sampler.budget // 2
        sampler.budget -= kept
        for size in (_LARGEST_WINDOW, kept // single):
            while math.prod(map(len, window)) > max(size, 1):
                longest = window.index(max(window, key=len))
                fewer = self._rng.choice(window[longest], len(window[longest]) // 2, replace=False)
                window = (*window[:longest], tuple(sorted(fewer.tolist())), *window[longest + 1 :])
            with suppress(TooCostlyError):
                yield Expected(window, sampler.output(tensor, window))
                break
            sampler.budget, kept = sampler.budget + kept, 0
        sampler.budget += kept

    def _some(self, length: int, count: int) -> tuple[int, ...]:
        return tuple(np.unique(self._rng.integers(length, size=count)).tolist())

    def suspects(self, library: Library, results: Natives) -> list[Expected]:
        """An output's first element that still holds poison, and both ends of what has changed in an `inout`."""
        found = []
        for name, result in results.items():
            if 0 in result.shape:
                continue
            flat = library.bits(result).reshape(-1)
            if name in self.case.data:
                run = library.view(self._runs[name], f"i{8 * flat.itemsize}", (self.case.data[name].size,), (1,))
                ends = [self._few(start + _ends(marks)) for start, marks in _marked(library, flat, run)]
                places: Sequence[int | None] = self._few(np.concatenate(ends)).tolist() if ends else []
            else:
                poison = int.from_bytes(bytes([self.poison]) * flat.itemsize, signed=True)
                places = [_first(library, flat, poison, equal=True)]
            shape = self._shape(name)
            found += [self._needed(self._results[name], np.unravel_index(at, shape)) for at in places if at is not None]
        return found

    def _few(self, places: values.Array) -> values.Array:
        return self._rng.permutation(places)[:_MOST_SUSPECTS]

    def _parts(self, name: str, buffer: Native) -> tuple[Native, Native, Native]:
        """The bytes before a tensor, its own, and those after it."""
        layout = self.memory.places[name].layout
        item = ITEM_BYTES[layout.dtype]
        start, stop = layout.offset * item, (layout.offset + math.prod(layout.shape)) * item
        return buffer[:start], buffer[start:stop], buffer[stop:]

    def load(self, library: Library, buffers: Natives) -> None:
        self._runs = {name: library.upload(run) for name, run in self.case.data.items()}
        for name, buffer in buffers.items():
            before, own, after = self._parts(name, buffer)
            before[:] = after[:] = self.poison
            if name not in self._runs:
                own[:] = self.poison
                continue
            run = self._runs[name]
            for start in range(0, len(own), max(len(run), 1)):
                own[start : start + len(run)] = run[: len(own) - start]

    def stray(self, library: Library, buffers: Natives, written: Collection[str]) -> Finding | None:
        for name, buffer in buffers.items():
            before, own, after = self._parts(name, buffer)
            item = ITEM_BYTES[self.memory.places[name].layout.dtype]
            if name not in written and len(own) and (at := _first(library, own, self._runs[name])) is not None:
                return calls.changed_input(name, tuple(map(int, np.unravel_index(at // item, self._shape(name)))))
            for guard, start in ((after, len(own)), (before, -len(before))):
                if (at := _first(library, guard, self.poison)) is not None:
                    return calls.written_beside(name, (start + at) // item, len(own) // item)
        return None


def _all(length: int) -> tuple[int, ...]:
    return tuple(range(length))


def _edges(length: int) -> tuple[int, ...]:
    """The positions on both sides of where the first tile of each size ends, and of where the last begins."""
    marks = {1, length - 1, *_TILES, *((length - 1) // tile * tile for tile in _TILES)}
    return tuple(sorted({at for mark in marks for at in (mark - 1, mark) if 0 <= at < length}))


def _marked(library: Library, flat: Native, run: Any, *, equal: bool = False) -> Iterator[tuple[int, values.Array]]:
    """Where elements differ from a number or from a run that repeats, or else `equal` it: parts, with their starts."""
    step = PERIOD if isinstance(run, int) else len(run)
    for start in range(0, len(flat), step):
        part = flat[start : start + step]
        other = run if isinstance(run, int) else run[: len(part)]
        marks = part == other if equal else part != other
        if marks.any():
            yield start, library.read(marks)


def _first(library: Library, flat: Native, run: Any, *, equal: bool = False) -> int | None:
    return next((start + int(marks.argmax()) for start, marks in _marked(library, flat, run, equal=equal)), None)


def _ends(marks: values.Array) -> values.Array:
    """The first and the last of each stretch of marks."""
    padded = np.pad(marks, 1)
    return np.flatnonzero(marks & ~(padded[:-2] & padded[2:]))
