"""The C planners choose and lay out the launches of recurrences and stencils as the Python ones do."""

from dataclasses import replace
from pathlib import Path
from random import Random

from opkiln.frontend.semantics import check_file
from tests.targets.c.building import needs_c
from tests.targets.c.probing import GPU, Probe
from tests.targets.c.test_planners import assert_as_in_python, valid_calls

SPECS = Path(__file__).parents[2] / "schedules" / "specs"


@needs_c
def test_recurrences_and_stencils_plan_as_in_python(tmp_path):
    probe = Probe(tmp_path, [check_file(SPECS / name) for name in ("recurrences.op", "stencils.op")])
    # No drawn call has as many turns as this one's loop.
    names = [name for name in probe.names if name != "counted"]
    drawn = (pair for name in names for pair in valid_calls(getattr(probe.package, name), Random(name), 8))
    calls = [each for _, call in drawn for each in (call, replace(call, target=GPU))]
    answers = probe.answers(calls)
    assert_as_in_python(calls, answers)
    for kernel in ("scan_repeat_steps_cpu", "diffused_repeat_steps_gpu", "diffused_2_", "_taps_cpu", "_taps_gpu"):
        assert any(kernel in text for text in answers), kernel
