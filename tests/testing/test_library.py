"""Every op of the standard library against its spec, on a few builds each.

Builds take most of the time, so each op gets the kernels whose schedule and form have run least so far.
"""

from collections import Counter
from dataclasses import replace

import pytest

from opkiln import ops
from opkiln.targets import manifest
from opkiln.testing.checking import campaign
from opkiln.testing.checking.repro import origin_of
from opkiln.testing.checking.settings import PROFILES

BUILDS = 200
MANIFEST = manifest.read(ops.softmax.files("manifest.json"))["ops"]


def form_of(kernel):
    return kernel["schedule"], kernel["form"]


def spread():
    share = max(BUILDS // len(MANIFEST), 1)
    runs, chosen = Counter(), {}
    for name, entry in MANIFEST.items():
        # A call takes a build for each stage that it runs.
        count = max(share // len({kernel["stage"] for kernel in entry["kernels"]}), 1)
        chosen[name] = []
        for _ in range(min(count, len(entry["kernels"]))):
            kernel = min(
                (each for each in entry["kernels"] if each not in chosen[name]), key=lambda k: runs[form_of(k)]
            )
            runs[form_of(kernel)] += 1
            chosen[name].append(kernel)
    return chosen


KERNELS = spread()


def test_every_schedule_and_form_runs_several_times():
    runs = Counter(form_of(kernel) for kernels in KERNELS.values() for kernel in kernels)
    offers = Counter(form for entry in MANIFEST.values() for form in set(map(form_of, entry["kernels"])))
    assert {form: runs[form] for form, count in offers.items() if runs[form] < min(count, 3)} == {}


@pytest.mark.parametrize("name", MANIFEST)
def test_an_op_agrees_with_its_spec(name):
    op, kernels = getattr(ops, name), tuple(kernel["name"] for kernel in KERNELS[name])
    settings = replace(PROFILES["quick"], kernels=kernels, builds=len(kernels))
    tally = campaign.run_here(campaign.Job(op, origin_of(op, None), settings))
    if not tally.cases and tally.unreached:
        # A manifest may list a kernel whose guard no call of this op can meet.
        settings = replace(settings, kernels=("general",), builds=1)
        tally = campaign.run_here(campaign.Job(op, origin_of(op, None), settings))
    assert not tally.failures, tally.failures[0]
    assert tally.cases >= settings.examples
