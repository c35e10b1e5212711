"""The standard library's kernels, and a check that fails unless those it asks for have run."""

import re
from dataclasses import replace

from opkiln import ops
from opkiln.targets import manifest
from opkiln.testing.checking import campaign, repro
from opkiln.testing.checking.settings import PROFILES

MANIFEST = manifest.read(ops.softmax.files("manifest.json"))["ops"]
KERNELS = {name: entry["kernels"] for name, entry in MANIFEST.items()}
STAGES = {name: len({each["stage"] for each in kernels}) for name, kernels in KERNELS.items()}
_FEWEST_CASES = 4


def family_of(op, kernel):
    """A kernel's name without its op and stage, such as `split_row_gpu`."""
    return re.sub(rf"^{op}_(\d+_)?", "", kernel["name"])


def job_of(name, **changes):
    op, settings = getattr(ops, name), PROFILES["quick"]
    settings = replace(settings, **changes)
    return campaign.Job(op, repro.origin_of(op, settings.device), settings)


def assert_they_run_and_are_right(name, kernels, **changes):
    job = job_of(name, kernels=tuple(kernels), builds=len(kernels), thorough=True, **changes)
    tally = campaign.run_here(job)
    assert not tally.failures, tally.failures[0]
    assert tally.cases >= job.settings.examples
    seldom = [each for each in kernels if tally.kernels[each] < _FEWEST_CASES]
    assert not seldom, f"{seldom} ran in too few cases; these ran: {dict(tally.kernels)}"
