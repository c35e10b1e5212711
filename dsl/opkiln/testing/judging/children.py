"""Judges implementations in a child process, so that a crash or a hang is a finding."""

from __future__ import annotations

import pkgutil
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opkiln.testing.judging.trials import Judge, Report, Trial, Unfinished
from opkiln.testing.running.findings import Tally
from opkiln.testing.running.workers import DEFAULT_PATIENCE, Lost, Patience, Pool, Send
from opkiln_runtime import Error

DEFAULT_TIMEOUT = 120


@dataclass(frozen=True, eq=False)
class Hearing:
    """A trial of the callable that `against` names as `module:function`. A call may take `timeout` seconds."""

    trial: Trial
    against: str
    where: str | None = None
    timeout: float = DEFAULT_TIMEOUT

    def __call__(self, send: Send) -> None:
        def witness(call: Unfinished | None) -> None:
            send(Patience(self.timeout if call else DEFAULT_PATIENCE))
            if call:
                send(call)

        function, where = _named(self.against), _named(self.where) if self.where else None
        try:
            send(Judge(self.trial, function, where, witness).run())
        except (ImportError, TypeError, ValueError) as error:
            raise Error(str(error)) from error


def _named(name: str) -> Callable[..., Any]:
    """A module in the current folder is found, as by `python -m`."""
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    try:
        found: Callable[..., Any] = pkgutil.resolve_name(name)
    except Exception as error:  # Importing runs the user's code.
        raise Error(f"{name} cannot be loaded: {type(error).__name__}: {error}") from error
    if not callable(found):
        raise Error(f"{name} is a {type(found).__name__}, which cannot be called; name one as module:function")
    return found


def hear(hearings: Iterable[Hearing]) -> Iterator[tuple[Hearing, Report]]:
    """One after another, since each may need all of the memory. They share a process for as long as it lives."""
    latest: dict[Hearing, Unfinished] = {}
    for hearing, message in Pool[Hearing](1).run(hearings):
        if isinstance(message, Unfinished):
            latest = {hearing: message}
        elif isinstance(message, Lost):
            yield hearing, _lost(message, latest.get(hearing))
        elif isinstance(message, Report):
            yield hearing, message


def _lost(lost: Lost, call: Unfinished | None) -> Report:
    if call is None:
        return Report(Tally(failures=[f"the implementation: {lost.reason}, before the first call"]))
    text = f"the implementation {'hangs' if lost.hung else 'crashes'}: {lost.reason}{call.describe()}"
    return Report(Tally(cases=call.cases + (not call.earlier), failures=[call.earlier or text]))
