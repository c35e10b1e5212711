"""A fault to plant, and the switches through which a build shows which faults it can hold."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True, order=True)
class Mutant:
    """It is the same in every build, and in every op if its function is `shared`."""

    # The op, frame or template that has the function.
    owner: str
    function: str
    # Tells the places in one function apart.
    place: str
    kind: str
    shared: bool
    # Whether it changes a float or a choice among floats, and so moves no address and no loop's end.
    only_floats: bool = field(default=False, compare=False)


class Switches:
    """All are off but the `planted` one's. Each that is asked about is noted."""

    def __init__(self, planted: Mutant | None) -> None:
        self._planted = planted
        self.met: set[Mutant] = set()

    def is_on(self, mutant: Mutant) -> bool:
        self.met.add(mutant)
        return mutant == self._planted
