"""`opkiln check --against`."""

import pytest

from opkiln.cli import main

KERNELS = """
import os, signal, time

def right(x, axis):
    return x + x

def wrong(x):
    return x + x + (x.shape == (300, 70))

def crashing(x):
    os.kill(os.getpid(), signal.SIGKILL)

def hanging(x):
    time.sleep(100)

def finite(call):
    return abs(call["x"]).max(initial=0) < 1e30
"""


@pytest.fixture
def against(tmp_path, monkeypatch, capsys):
    (tmp_path / "my_kernels.py").write_text(KERNELS)
    (tmp_path / "my.op").write_text("op double(x: f32[M, N], axis: int = 0) -> (y: f32[M, N]) { y = x + x }")
    monkeypatch.chdir(tmp_path)

    def run(*words):
        status = main(["check", "my.op", *words])
        return status, "".join(capsys.readouterr())

    return run


def test_a_right_kernel_passes(against):
    words = "--examples", "5", "--shapes", "x=[300, 70] axis=1", "--where", "my_kernels:finite"
    status, text = against("--against", "my_kernels:right", *words)
    assert status == 0, text
    assert "worst error as a share of its bound: 0 in f32" in text
    assert "x=f32[300,70] axis=1: " in text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("my_kernels:wrong --examples 0 --shapes x=[300,70]", "in the call x=f32[300,70]"),
        ("my_kernels:crashing", "the implementation crashes: the process died of SIGKILL\n\n      import numpy"),
        ("my_kernels:hanging --timeout 1", "the implementation hangs: no answer for 1 seconds"),
        ("my_kernels:absent", "error: my_kernels:absent cannot be loaded: AttributeError"),
    ],
)
def test_a_failure_is_reported(against, words, message):
    status, text = against("--against", *words.split())
    assert status == 1
    assert message in text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--shapes x=[3,4]", "--shapes goes with --against"),
        ("--against a:b --mutate", "--mutate does not go with --against"),
        ("--against a:b --shapes x=f32[3,4]", "is no shape"),
        ("--against a:b --examples 0", "unless there are --shapes"),
        ("--against a:b --device cpu", "needs --tensors torch"),
    ],
)
def test_wrong_usage(against, words, message):
    status, text = against(*words.split())
    assert status == 2
    assert message in text
