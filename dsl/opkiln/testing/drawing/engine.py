"""The two things that a check asks of Hypothesis: to draw a case, and to shrink one that fails.

Now and then Hypothesis draws a constant from the source of some module that the process has imported, but no integer
below 100. Every draw here is such an integer, so that a seed gives the same cases in any process.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from random import Random
from typing import Any, TypeVar

from hypothesis import HealthCheck, Phase, Verbosity, assume, configuration, given, seed, settings
from hypothesis import strategies as st

from opkiln_runtime.system import storage

Made = TypeVar("Made")

_BASE = 100
# Hypothesis gives up on an example of some thousand draws, so past this many it only seeds the rest.
_MOST_CHOICES = 600
# Threads would share a seed, and the folder.
_ONE_RUN = threading.RLock()
# No profile of the user's may change a check.
_FIXED = settings(
    backend="hypothesis",
    database=None,
    deadline=None,
    derandomize=False,
    print_blob=False,
    report_multiple_bugs=False,
    suppress_health_check=list(HealthCheck),
    verbosity=Verbosity.quiet,
)


class _Digits(Random):
    """Makes each choice from one draw of Hypothesis, and a wide one from several."""

    def __init__(self, source: Random) -> None:
        self._source, self._choices = source, 0

    def _randbelow(self, count: int) -> int:
        self._choices += 1
        if self._choices == _MOST_CHOICES:
            self._source = Random(self._randbelow(1 << 32))
        if count <= _BASE:
            return self._source.randrange(count)
        number, span = 0, 1
        while span < 8 * count:
            number, span = number * _BASE + self._source.randrange(_BASE), span * _BASE
        return number % count

    def random(self) -> float:
        return self._randbelow(1000) / 1000


# Both tests are made once, here: that is slow, and Hypothesis refuses it inside a test of the user's.
@settings(_FIXED, max_examples=1, phases=[Phase.generate])
@given(st.booleans(), st.randoms(use_true_random=False))
def _draw(receive: Callable[[Random], None], is_fresh: bool, source: Random) -> None:
    # A run starts with the simplest example, which is the same for every seed.
    assume(is_fresh)
    receive(_Digits(source))


def drawn(make: Callable[[Random], Made], name: str) -> Made:
    """What `make` makes of choices that Hypothesis draws, with this `name` as its seed.

    It is one example of a run of its own. A build gets about as many cases as there are classes of sizes, so the
    caller gives each class its turn, and learns from each case which calls the build takes.
    """
    made, errors = list[Made](), list[Exception]()

    def receive(rng: Random) -> None:
        try:
            made.append(make(rng))
        except Exception as error:  # Hypothesis would try it again, and call it flaky.
            errors.append(error)

    with _no_litter():
        seed(name)(_draw)(receive)
    if errors:
        raise errors[0]
    return made[-1]


class _StillFailsError(Exception):
    pass


@seed(0)
@settings(_FIXED, max_examples=100, phases=[Phase.generate, Phase.shrink])
@given(st.data())
def _shrink(lasts: tuple[int, ...], fails: Callable[[tuple[int, ...]], bool], data: st.DataObject) -> None:
    # Hypothesis soon draws the known failure, and then shrinks it by first setting `is_known` to False.
    is_known = data.draw(st.booleans())
    if fails(data.draw(st.tuples(*(st.integers(last * is_known, last) for last in lasts)))):
        raise _StillFailsError


def simplest(options: Sequence[Sequence[Any]], fails: Callable[[list[Any]], bool]) -> list[Any] | None:
    """One of each list of options, the earliest with which Hypothesis finds that it still `fails`.

    The last ones are known to fail. None if no others do.
    """
    lasts = tuple(len(each) - 1 for each in options)
    failing = [lasts]

    def picked(places: tuple[int, ...]) -> list[Any]:
        return [each[place] for each, place in zip(options, places, strict=True)]

    # A race may not fail twice.
    @cache
    def verdict(places: tuple[int, ...]) -> bool:
        return places == lasts or fails(picked(places))

    def noting(places: tuple[int, ...]) -> bool:
        failing.extend([places] * verdict(places))
        return verdict(places)

    if any(lasts):
        with _no_litter(), contextlib.suppress(_StillFailsError):
            _shrink(lasts, noting)
    return None if failing[-1] == lasts else picked(failing[-1])


@contextlib.contextmanager
def _no_litter() -> Iterator[None]:
    """Hypothesis keeps notes on the modules that it has read, and would put them in the current folder."""
    with _ONE_RUN:
        home = configuration.storage_directory(intent_to_write=False).path
        configuration.set_hypothesis_home_dir(storage.folder() / "hypothesis")
        try:
            yield
        finally:
            configuration.set_hypothesis_home_dir(home)
