"""Finds a call for each kernel. One plan tries all of an op's kernels, so they share the search."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice, product
from random import Random

from opkiln.ir.types import Scalar
from opkiln.testing.coverage.streams import SEARCH_SIZES, candidates
from opkiln.testing.drawing import pools
from opkiln.testing.drawing.cases import Case
from opkiln.testing.drawing.solving import Limits
from opkiln.testing.drawing.statics import Coverage, valid_statics
from opkiln.testing.drawing.subject import Kernel
from opkiln.testing.drawing.unknowns import Statics
from opkiln.testing.running.harness import Harness
from opkiln_runtime.abi import Launch
from opkiln_runtime.errors import UnsupportedError
from opkiln_runtime.steering import Steering, steer

# The search for a stage ends once it has spent this much since it last found a kernel. A launch costs 1.
_PATIENCE, _COST_OF_A_CALL = 1500, 4
_ARRANGEMENTS = 2
_SIZES = (*SEARCH_SIZES, "longest", "least")
_STYLES = ("plain", "reversed", "turned", "reversed", "crossed", "reversed")
# Each turn of a sequential loop is planned by itself, and few kernels need many.
FEW_TURNS = 3


@dataclass(frozen=True, eq=False)
class Sighting:
    statics: Statics
    case: Case
    gpu: bool


class Search:
    """Searches only as far as it is asked to. `forms` says for each form whether it is the GPU's."""

    def __init__(
        self,
        harness: Harness,
        where: str | None,
        forms: Sequence[bool],
        rng: Random,
        limits: Limits,
        among: Collection[Scalar],
    ) -> None:
        self._harness, self._where, self._forms, self._limits, self._among = harness, where, forms, limits, among
        self._coverage = Coverage(rng)
        self._turns = zip(cycle(_SIZES), cycle(_STYLES), cycle((FEW_TURNS,) * 4 + (limits.turns,)))
        self._stages = {kernel.name: kernel.stage for kernel in harness.subject.kernels}
        # A call that has launched each kernel, and the calls that have not, by the planner's reason.
        self.seen: dict[str, Sighting] = {}
        self._missed: dict[str, dict[str, list[Sighting]]] = {}
        self._in_vain = Counter[object]()
        # Why the device first refused a valid call, and the first one on which the planner raised an error.
        self.refusal: str | None = None
        self.unplannable: tuple[Steering, Sighting] | None = None

    def sighting(self, kernel: Kernel) -> Sighting | None:
        while kernel.name not in self.seen and self._in_vain[kernel.stage] < _PATIENCE:
            self._look(kernel)
        return self.seen.get(kernel.name)

    def _look(self, kernel: Kernel) -> None:
        """Tries a new call, or one like a call that missed. Each reason for a miss is as likely as another."""
        rng, (size, style, turns) = self._coverage.rng, next(self._turns)
        if kernel.name in self._missed and pools.happens(rng, 60):
            near = rng.choice(rng.choice(list(self._missed[kernel.name].values())))
            statics, like = near.statics, near.case
        elif partial := valid_statics(self._harness.subject, self._coverage, self._among, self._limits, {}):
            statics, like = partial.statics, None
            self._coverage.note(statics)
        else:
            self._in_vain[kernel.stage] = _PATIENCE
            return
        found = candidates(self._harness, statics, rng, replace(self._limits, turns=turns), size, style, like, {})
        launches = tuple[Launch, ...]()
        for (_, case), gpu in product(islice(found, _ARRANGEMENTS), self._forms):
            launches = self._plan(Sighting(statics, case, gpu))
        for stage in {kernel.stage, *(self._stages[launch.name] for launch in launches)}:
            self._in_vain[stage] += _COST_OF_A_CALL + len(launches)

    def _plan(self, sighting: Sighting) -> tuple[Launch, ...]:
        """Asks for all the kernels that have not been seen, again and again while that shows any."""
        steering = Steering(sighting.gpu, frozenset(self._stages.keys() - self.seen.keys()))
        try:
            launches = (
                Harness(self._harness.subject, steer(self._harness.op, steering), self._where)
                .plan(sighting.case)
                .kernels
            )
        except UnsupportedError as error:
            self.refusal = self.refusal or str(error)
            return ()
        except Exception:  # Any error in planning a valid call is a finding.
            self.unplannable = self.unplannable or (steering, sighting)
            return ()
        if new := [launch.name for launch in launches if launch.name not in self.seen]:
            for name in new:
                self.seen[name], self._in_vain[self._stages[name]] = sighting, 0
            return self._plan(sighting)
        for name, reason in dict.fromkeys(pair for launch in launches for pair in launch.passed_over):
            self._missed.setdefault(name, {}).setdefault(reason, []).append(sighting)
        return launches
