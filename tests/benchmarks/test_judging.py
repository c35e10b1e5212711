"""The faulty kernels and their twins. `python -m benchmarks.judging` judges them all."""

import pytest

from benchmarks.judging import judges, torch_operators
from benchmarks.judging.faults import FAULTS, TWINS, implementation, op_of, source_of
from opkiln.testing.judging.trials import Judge


def test_each_fault_differs_from_a_twin_that_has_a_spec_and_a_call():
    assert len(FAULTS) >= 40
    for name, fault in FAULTS.items():
        assert fault.host or source_of(name).replace(name, fault.twin) != TWINS[fault.twin]
        assert op_of(name) in judges.CALLS


@pytest.mark.parametrize(
    "name", ["no_bounds_test", "strides_ignored", "relu_is_the_identity", "maximum_starts_at_zero"]
)
def test_opkiln_catches_what_allclose_passes(name):
    def failures(kernel):
        return Judge(judges.trial_for(kernel, 0, examples=40), implementation(kernel)).run().tally.failures

    assert failures(name)
    assert not failures(FAULTS[name].twin)
    passed = []
    judges.Allclose(name, odd=False, seed=0)(passed.append)
    assert passed == [True]


def test_the_table_counts_catches_and_false_alarms():
    text = judges.table({"relu": [False, True, False], "strides_ignored": [True, False, False]})
    assert "| **faults caught** | 1 | 1 | 0 | 0 |" in text
    assert "| **false alarms** on right twins | 1 | 0 | 1 | 0 |" in text


def test_torch_agrees_on_an_operator(capsys):
    torch_operators.main(["-k", "relu", "--examples", "10"])
    assert capsys.readouterr().out.count("agrees") == 2
