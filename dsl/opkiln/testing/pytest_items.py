"""What the pytest plugin collects: a spec, and in it a test for each op."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from opkiln.diagnostics import SpecError
from opkiln.frontend.semantics import check_file
from opkiln.ir.program import Module
from opkiln.targets.package import generate
from opkiln.testing.checking import campaign
from opkiln.testing.checking.repro import Origin, attribute
from opkiln.testing.checking.settings import PROFILES, Settings
from opkiln_runtime import Error, device
from opkiln_runtime.package import from_files


class SpecFile(pytest.File):
    def collect(self) -> Iterator[OpCheck]:
        profile = self.config.getoption("opkiln_profile") or self.config.getini("opkiln_profile")
        if profile not in PROFILES:
            raise self.CollectError(f"the opkiln profile must be one of {', '.join(PROFILES)}, not {profile!r}")
        settings = replace(PROFILES[profile], seed=self.config.getoption("opkiln_seed"))
        try:
            module = check_file(self.path)
        except SpecError as error:
            raise self.CollectError(str(error)) from None
        for op in module.ops:
            yield OpCheck.from_parent(self, name=op.name, module=replace(module, ops=(op,)), settings=settings)


class OpCheck(pytest.Item):
    """Kernels run in a child process, so that a crash or a hang fails this test alone."""

    def __init__(self, *, module: Module, settings: Settings, **keywords: Any) -> None:
        super().__init__(**keywords)
        self._module, self._settings = module, settings

    def runtest(self) -> None:
        try:
            op = getattr(from_files(generate([self._module], target=device()._traits.target.language)), self.name)
            job = campaign.Job(op, Origin(attribute(f"opkiln.load({str(self.path)!r})", self.name)), self._settings)
            *_, last = campaign.run_in_children([job], 1)
        except Error as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
        tally = last.tally
        if tally.failures:
            # Many builds of one kernel often show the same fault, and the shortest report shows it best.
            shortest = min(tally.failures, key=lambda text: (len(text), text))
            more = [f"and {len(tally.failures) - 1} more"] * (len(tally.failures) > 1)
            pytest.fail("\n\n".join([shortest, *more, *tally.notes]), pytrace=False)
        self.user_properties.append(("checked", tally.summary()))
        for note in tally.unreached:
            warnings.warn_explicit(f"{self.name}: {note}", UserWarning, str(self.path), 1)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name
