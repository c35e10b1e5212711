"""Chooses what a variant pins: a kernel for each stage, and the settings of their knobs that have been used least."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from opkiln.testing.coverage.streams import Variant
from opkiln.testing.drawing import pools
from opkiln.testing.drawing.statics import Coverage
from opkiln.testing.drawing.subject import Kernel, Subject
from opkiln.testing.drawing.unknowns import Statics
from opkiln_runtime.steering import Steering

# Each size of element has reads and writes of its own, so covering those counts as much as this many pairs of knobs.
_SIZE_WEIGHT = 3
# A blocked sum has four levels, and the error bound allows for this many additions on the way up.
_MOST_ADDITIONS = 256
# If a call takes one of these, it stands in for the stages of several blocks.
_STAND_INS = ("recurrence", "two_way")


class Pins:
    """`work` is the most elements in a call, or None where kernels take no build options beyond their knobs."""

    def __init__(self, subject: Subject, coverage: Coverage, work: int | None) -> None:
        self._kernels, self._coverage, self._work = subject.kernels, coverage, work
        self._first_turn = coverage.rng.randrange(12)

    def steering(self, kernel: Kernel, statics: Statics, gpu: bool, percent: int, *, freely: bool) -> Steering:
        """Pins about `percent` of the knobs, since some settings suit no small call, or no call of this type."""
        coverage = self._coverage
        fitting = [each for each in self._kernels if each.form in ("any", "gpu" if gpu else "cpu")]
        names = {kernel.name}
        others = (each for each in fitting if each.stage != kernel.stage and each.schedule not in _STAND_INS)
        for stage in dict.fromkeys(each.stage for each in others):
            names.add(coverage.pick([("kernel", stage)], [each.name for each in fitting if each.stage == stage]))
        knobs = dict[tuple[str, str], int]()
        for each in (each for each in fitting if each.name in names or each.form == "any"):
            settings = dict[str, int]()
            # A knob's first setting is its plainest, which leaves some of the kernel out. It waits its turn.
            fuller = percent > 50 and not coverage.uses[("kernel", each.stage), each.name]
            for knob in coverage.rng.sample(list(each.knobs), len(each.knobs)):
                if pools.happens(coverage.rng, percent):
                    offered = each.knobs[knob][1:] if fuller and len(each.knobs[knob]) > 2 else each.knobs[knob]
                    topics = _topics(each.name, knob, settings, statics, gpu)
                    settings[knob] = coverage.pick(topics, offered, freely=freely)
            knobs |= {(each.name, knob): settings[knob] for knob in each.knobs if knob in settings}
        return Steering(gpu, frozenset(names), knobs, options=self._options(kernel))

    def _options(self, kernel: Kernel) -> dict[str, int]:
        """By turns: room for any number of axes, and levels so short that these calls fill a blocked sum's last."""
        if self._work is None:
            return {}
        turn = self._first_turn + self._kernels.index(kernel) + self._coverage.uses["variant", kernel.name]
        short = [size for size in (2, 4, 8, 16, 32) if 3 * size + self._work // size**3 <= _MOST_ADDITIONS]
        return ({"RANK": 8} if turn % 3 == 0 else {}) | ({"LEVEL_SIZE": short[0]} if short and turn % 4 < 2 else {})

    def grafted(self, base: Steering, own: Steering, kernel: Kernel) -> Steering:
        """`base`, but for a kernel's stage."""
        stage = {each.name for each in self._kernels if each.stage == kernel.stage}
        names = ((base.kernels or frozenset()) - stage) | ((own.kernels or frozenset()) & stage)
        knobs = {key: value for key, value in base.knobs.items() if key[0] not in stage}
        knobs |= {key: value for key, value in own.knobs.items() if key[0] in stage}
        return replace(base, kernels=names, knobs=knobs)

    def need(self, kernel: Kernel | None) -> float:
        """How much a further variant is worth: more if settings are untried, and less for each that there is."""
        knobs = kernel.knobs.items() if kernel else ()
        name, uses = kernel and kernel.name, self._coverage.uses
        untried = sum(min(sum(not uses[(name, knob), each] for each in settings), 2) for knob, settings in knobs)
        return (2 + untried) / (1 + uses["variant", name]) ** 2

    def note(self, variant: Variant) -> None:
        """Counts the settings that its builds really have."""
        uses, names = self._coverage.uses, {name for name, _ in variant.builds}
        uses["variant", variant.kernel] += 1
        uses.update((("kernel", each.stage), each.name) for each in self._kernels if each.name in names)
        for name, options in variant.builds:
            settings = _settings(options)
            for knob, setting in settings.items():
                topics = _topics(name, knob, settings, variant.statics, variant.steering.gpu)
                uses.update((topic, setting) for topic in topics)


def _settings(options: Sequence[str]) -> dict[str, int]:
    pairs = (option.removeprefix("-D").split("=", 1) for option in options)
    return {knob: int(setting) for knob, setting in pairs if setting.isdecimal()}


def overruled(variant: Variant) -> int:
    """A planner takes some pinned knobs as wishes, which it meets only if the call allows."""
    steering = variant.steering
    built = [_settings(options) for name, options in variant.builds if name == variant.kernel]
    pinned = {knob: value for (name, knob), value in steering.knobs.items() if name == variant.kernel}
    pinned |= steering.options
    return min((sum(each.get(knob, value) != value for knob, value in pinned.items()) for each in built), default=0)


def _topics(kernel: str, knob: str, others: Mapping[str, int], statics: Statics, gpu: bool | None) -> list[Hashable]:
    """A knob's settings are spread over a kernel, over its other knobs' settings, and over the sizes of elements."""
    sizes = {each.bits for each in statics.types.values()}
    beside = [(kernel, knob, other) for other in others.items() if other[0] != knob]
    return [(kernel, knob), *beside, *((gpu, bits, knob) for bits in sizes for _ in range(_SIZE_WEIGHT))]
