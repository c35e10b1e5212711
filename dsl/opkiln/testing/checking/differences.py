"""Holds a gradient to finite differences of the forward op's reference, in `f64`.

A gradient's own reference comes from the same derivation as its kernels, and would share that derivation's faults.
"""

from __future__ import annotations

from collections.abc import Mapping
from random import Random
from typing import Any

import numpy as np

from opkiln import reference
from opkiln.ir.program import Op
from opkiln.ir.types import BY_NAME, Scalar
from opkiln.passes.gradients.origins import Gradient, Origin
from opkiln.passes.narrowing import in_doubles
from opkiln.reference.formats import decode
from opkiln.testing.drawing import solving, strategies
from opkiln.testing.drawing.cases import Case
from opkiln.testing.drawing.fitting import fitted
from opkiln.testing.drawing.subject import Subject
from opkiln.testing.running.findings import Tally

_LIMITS = solving.Limits(work=3000, turns=4)
# The steps of two differences, relative to each element. A kink between their ends shows as a disagreement.
_STEPS = (2.0**-14, 2.0**-19)
# A verdict needs the slope to within this share of the size of its terms.
_SHARPNESS = 1e-3
# Data moves by this share of itself first, which takes it off the ties that drawn values are full of.
_JITTER = 2.0**-6


def check_differences(subject: Subject, calls: int, seed: int, most: solving.Limits) -> Tally:
    """Tries about so many calls, which are small unless the op has none that is. An op that is no gradient passes."""
    checked = subject.checked
    if not isinstance(checked, Gradient) or checked.origin is None:
        return Tally()
    judge, rng, held = Differences(checked, checked.origin), Random(f"{seed} {subject.name}"), 0
    try:
        statics = strategies.host_statics(subject, None, calls, seed, limits := fitted(subject, _LIMITS), {})
    except ValueError:
        statics = strategies.host_statics(subject, None, calls, seed, limits := most, {})
    for number in range(calls):
        kind = ("ordinary", "faint", "positive")[number % 3]
        case = strategies.host_case(subject, statics[number % len(statics)], rng, limits, "small", kind, "plain")
        if case is None:
            continue
        generator = np.random.default_rng(rng.randrange(1 << 32))
        arguments = in_general_position(case, generator)
        for name, verdict in judge.verdicts(case.types, arguments, generator).items():
            if isinstance(verdict, str):
                call = ", ".join(f"{key}={_shown(value)}" for key, value in arguments.items())
                return Tally(failures=[f"{checked.origin.results[name]} {verdict}, in {subject.name}({call})"])
            held += verdict
    if not held:
        return Tally(unreached=["no call had finite differences that were smooth enough to hold the gradient to"])
    return Tally(notes=[f"{held} slopes agree with finite differences of {checked.origin.forward.name}"])


def in_general_position(case: Case, generator: np.random.Generator) -> dict[str, Any]:
    arguments = case.arguments
    for name, layout in case.inputs.items():
        if (scalar := BY_NAME[layout.dtype]).kind == "float":
            values = decode(case.data[name], scalar)
            scale = np.where(values == 0, 1, values)
            arguments[name] = np.asarray(values + scale * generator.uniform(0, _JITTER, values.shape))
    return arguments


def _shown(value: Any) -> str:
    array = getattr(value, "array", value)
    return (
        np.array2string(array, separator=", ", precision=17, threshold=64) if hasattr(array, "shape") else repr(value)
    )


class Differences:
    def __init__(self, backward: Op, origin: Origin) -> None:
        self._forward, self._backward, self._origin = in_doubles(origin.forward), in_doubles(backward), origin
        self._saving = origin.saving and in_doubles(origin.saving)

    def verdicts(
        self, types: Mapping[str, Scalar], arguments: Mapping[str, Any], generator: np.random.Generator
    ) -> dict[str, bool | str]:
        """For each input, in a random direction: the fault, or whether there was a slope to agree with."""
        added = {each.name for each in self._backward.parameters[len(self._forward.parameters) :]}
        own = {name: value for name, value in arguments.items() if name not in added}
        centre = reference.evaluate(self._forward, types, own)
        starts = reference.evaluate(self._forward, types, own, precision=None).outputs
        # A result that is not finite has no slope, and may spoil the gradients of what it is made from.
        finite = {output: np.isfinite(starts[output].array) for output in self._origin.seeds}
        seeds = {output: np.where(finite[output], arguments[name], 0) for output, name in self._origin.seeds.items()}
        given = {name: seeds[output] for output, name in self._origin.seeds.items()}
        if self._saving:
            saved = reference.evaluate(self._saving, types, own, precision=None).outputs
            given |= {name: each.array for name, each in saved.items() if name in added}
        gradients = reference.evaluate(self._backward, types, own | given)
        is_tame = all(each.all() for each in finite.values())
        verdicts: dict[str, bool | str] = {}
        with np.errstate(all="ignore"):
            noise = sum(np.sum(np.abs(seed) * _width(centre.outputs[name])) for name, seed in seeds.items())
            for name, result in self._origin.results.items():
                if name not in own or centre.faults:
                    continue
                if not (is_tame or np.isfinite(gradients.outputs[result].array).all()):
                    verdicts[name] = False
                    continue
                direction = generator.standard_normal(own[name].shape) * np.abs(own[name])

                def slope(step: float) -> float:
                    moved = {**own, name: np.asarray(own[name] + step * direction)}  # noqa: B023
                    ends = reference.evaluate(self._forward, types, moved, precision=None).outputs
                    rises = (_rise(starts[each].array, ends[each].array) * seeds[each] for each in seeds)
                    return float(sum(map(np.sum, rises)) / step)

                verdicts[name] = _verdict(gradients.outputs[result], direction, slope, float(noise))
        return verdicts


def _verdict(gradient: reference.Output, direction: Any, slope: Any, noise: float) -> bool | str:
    """Each side's slope must be the same at both steps, but for the curvature, which shrinks with the step."""
    (far_up, far_down), (up, down) = ((slope(step), slope(-step)) for step in _STEPS)
    found, rounding = (up + down) / 2, 2 * noise / _STEPS[-1]
    doubt = abs(up - down) + abs(found - (far_up + far_down) / 2) + 4 * rounding
    terms = gradient.array * direction
    if not np.isfinite(doubt):
        return False
    if not np.isfinite(terms).all():
        return bool(doubt <= _SHARPNESS * abs(found)) and "is not finite where the op has a finite slope"
    doubt += np.sum(_width(gradient) * np.abs(direction))
    derived, size = float(np.sum(terms)), max(float(np.sum(np.abs(terms))), abs(found))
    if not doubt <= _SHARPNESS * size:
        return bool(size == up == down == 0)
    is_right = abs(derived - found) <= 2 * doubt + 1e-9 * size
    return bool(is_right) or f"gives a slope of {derived:.9g} where finite differences give {found:.9g}"


def _width(output: reference.Output) -> Any:
    return _rise(output.low, output.high)


def _rise(before: Any, after: Any) -> Any:
    """An infinity that stays, as a masked score does, has not moved."""
    return np.where(before == after, 0, after - before)
