"""Every op of the standard library against its spec, on a few builds each.

Builds take most of the time, so each op gets the kernels of the families that have run least so far.
"""

from collections import Counter

import pytest

from tests.testing.library import KERNELS, STAGES, assert_they_run_and_are_right, family_of

BUILDS_PER_OP = 2


def form_of(kernel):
    return kernel["schedule"], kernel["form"]


def ops_by_form(kernels):
    return Counter(form for own in kernels.values() for form in set(map(form_of, own)))


def spread():
    runs, chosen = Counter(), {}
    # A call takes a build for each stage that it runs, so an op of several gets one kernel, and the first choice.
    for name, kernels in sorted(KERNELS.items(), key=lambda each: -STAGES[each[0]]):
        count = max(BUILDS_PER_OP // STAGES[name], 1)
        chosen[name] = sorted(kernels, key=lambda each: runs[family_of(name, each)])[:count]
        runs.update(family_of(name, each) for each in chosen[name])
    # What only such ops have may need more than that.
    for form, count in ops_by_form(KERNELS).items():
        for name in sorted(KERNELS, key=STAGES.get):
            own = [each for each in KERNELS[name] if form_of(each) == form]
            if own and form not in map(form_of, chosen[name]) and ops_by_form(chosen)[form] < min(count, 3):
                chosen[name] += own[:1]
    return chosen


CHOSEN = spread()


def test_every_schedule_is_asked_for_several_times_in_each_form():
    asked = ops_by_form(CHOSEN)
    assert {form: asked[form] for form, count in ops_by_form(KERNELS).items() if asked[form] < min(count, 3)} == {}


def test_a_kernel_that_does_not_run_fails_the_test():
    with pytest.raises(AssertionError, match=r"\['abs_row_cpu'\] ran in too few cases"):
        assert_they_run_and_are_right("abs", ["abs_general", "abs_row_cpu"], examples=8)


@pytest.mark.parametrize("name", KERNELS)
def test_an_op_agrees_with_its_spec(name):
    assert_they_run_and_are_right(name, [each["name"] for each in CHOSEN[name]])
