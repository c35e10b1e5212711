"""The trial that a device must pass."""

import re
import sys

import pytest

import opkiln
import opkiln_probe
from opkiln_runtime.backends.opencl import drivers, programs
from opkiln_runtime.choosing import probe
from opkiln_runtime.system import storage
from tests.targets.opencl.clang import compile_launch, needs_clang


@pytest.fixture
def verdict(dev, tmp_path, monkeypatch):
    """The default device's problem, in a new cache. A shell script may stand in for the trial's process."""
    monkeypatch.setenv("OPKILN_CACHE_DIR", str(tmp_path))

    def ask(script=None):
        with monkeypatch.context() as patch:
            if script:
                (tmp_path / "python").write_text(f"#!/bin/sh\n{script}\n")
                (tmp_path / "python").chmod(0o755)
                patch.setattr(sys, "executable", str(tmp_path / "python"))
            return probe.problem(dev.queue.device)

    return ask


def test_a_crash_is_remembered_until_the_device_passes_and_a_pass_until_the_kernels_change(dev, verdict, monkeypatch):
    crash = "echo unknown target CPU >&2; kill -ABRT $$"
    assert verdict(crash) == "the driver crashed on a test kernel (SIGABRT) unknown target CPU"
    assert probe.has_failed(dev.queue.device)
    assert verdict() is None
    assert verdict(crash) is None
    assert not probe.has_failed(dev.queue.device)
    monkeypatch.setattr(probe, "_kernels", lambda: "others")
    assert "crashed" in verdict(crash)


def test_a_trial_that_was_cut_short_is_not_held_against_the_device(dev, verdict):
    assert "status -9" in verdict("kill -KILL $$")
    assert not probe.has_failed(dev.queue.device)


def test_pocl_is_tried_again_where_it_has_no_linker(dev, verdict, monkeypatch):
    monkeypatch.setattr(drivers, "is_pocl", lambda listed: True)
    monkeypatch.setattr(drivers, "kind", lambda listed: "cpu")
    monkeypatch.setattr(probe.shutil, "which", lambda name: "/bin/ld")
    assert verdict("echo 'verdict: [null, true]'") is None
    monkeypatch.setattr(probe.shutil, "which", lambda name: None)
    assert "needs `ld`" in verdict("exit 3")


def test_a_verdict_of_the_first_release_has_lapsed(dev, verdict):
    storage.store(f"devices/{drivers.fingerprint(dev.queue.device)}", dev.name.encode())
    assert "status 3" in verdict("exit 3")


@pytest.mark.parametrize(
    ("fault", "problem"),
    [
        ("#undef cos\n#define cos(x) sin(x)\n", r"gave \d+ wrong float32 values of 2331, such as \S+ for "),
        ("#error unknown target CPU\n", "a test kernel failed: .* could not build kernel .*unknown target CPU"),
    ],
    ids=["wrong", "no build"],
)
def test_a_faulty_compiler_fails_with_its_reason(dev, fault, problem, tmp_path, monkeypatch):
    build = programs.from_source
    monkeypatch.setenv("OPKILN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(programs, "from_source", lambda *args: build(*args[:2], fault + args[2], args[3]))
    found = probe._try_here(dev.queue.device)
    assert re.search(problem, found.problem)
    assert found.lasting


@needs_clang
def test_the_kernels_hold_what_drivers_are_known_to_get_wrong():
    """PoCL 3.0 on Zen 4 spoils calls that pass 512 bits or more, and rusticl 22.3 drops a struct's last padding."""
    dev = opkiln.device("cpu")
    compiled = [
        compile_launch(op, dev, launch, "-target", "x86_64-linux-gnu", "-march=znver3", "-Wpadded")
        for op, arguments, _ in probe.trials(has_f64=True)
        for launch in op.plan(*arguments, device=dev).kernels
        if op is opkiln_probe.wave
    ]
    calls = set(re.findall(r"call .*@_Z\d([a-z]+)Dv16_([fd])", "".join(each.stdout for each in compiled)))
    assert {("cos", "f"), ("cos", "d")} <= calls
    assert any("padding size of" in each.stderr for each in compiled)
