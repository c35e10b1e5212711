import functools
import os
import pickle
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pytest
from numpy.testing import assert_array_equal

import opkiln
from opkiln import ArgumentError, DeviceError
from opkiln_runtime.backends.opencl import drivers, programs
from opkiln_runtime.choosing import discovery, probe
from opkiln_runtime.steering import Steering, steer
from tests.runtime.specs import ramp


class Listed(SimpleNamespace):
    """A device as a driver lists it."""

    def __init__(self, name, kind, version="OpenCL 1.2", platform="Some platform"):
        platform = SimpleNamespace(name=platform, version=version)
        super().__init__(name=name, type=kind, platform=platform, host_unified_memory=False)


@pytest.fixture
def machine(monkeypatch):
    """Sets the listed devices. The probe fails on those named "broken", and opening one gives its name."""

    def install(*devices):
        monkeypatch.delenv("OPKILN_DEVICE", raising=False)
        monkeypatch.setattr(drivers, "installed", lambda: devices)
        monkeypatch.setattr(discovery, "_chosen", {})
        monkeypatch.setattr(discovery, "_problem", lambda each: "cannot build" if "broken" in each.name else None)
        monkeypatch.setattr(probe, "has_failed", lambda each: "once" in each.name)
        monkeypatch.setattr(discovery, "_open", lambda each: each.name)

    return install


cpu, gpu = (functools.partial(Listed, kind=kind) for kind in (cl.device_type.CPU, cl.device_type.GPU))


def test_the_best_device_that_works_is_taken(machine, monkeypatch):
    machine(gpu("Oclgrind Simulator"), cpu("broken CPU"), cpu("Spare CPU"), gpu("broken GPU"), gpu("Good GPU"))
    assert [opkiln.device(which) for which in (None, "gpu", "CPU", "spare", "oclgrind")] == [
        *("Good GPU", "Good GPU", "Spare CPU", "Spare CPU", "Oclgrind Simulator")
    ]
    monkeypatch.setenv("OPKILN_DEVICE", "cpu")
    assert opkiln.device() == "Spare CPU"


def test_intels_driver_is_the_first_for_a_cpu_and_an_old_pocl_the_last(machine):
    old, current = cpu("Old", version="OpenCL 3.0 PoCL 3.0-rc2  Linux"), cpu("Current", version="OpenCL 3.0 PoCL 7.1")
    machine(old, current, cpu("Default", platform="Intel(R) OpenCL"))
    assert (opkiln.device(), opkiln.device("pocl")) == ("Default", "Current")
    machine(old, cpu("broken", platform="Intel(R) OpenCL"))
    assert opkiln.device() == "Old"


def test_a_device_that_has_failed_is_tried_again_only_if_no_other_works(machine):
    machine(gpu("Failed once"), cpu("Good"))
    assert opkiln.device() == "Good"
    machine(gpu("Failed once"), cpu("broken"))
    assert opkiln.device() == "Failed once"


@pytest.mark.parametrize(
    ("devices", "which", "message"),
    [
        ((), None, "no OpenCL driver was found.*pip install"),
        ((cpu("broken"), gpu("Oclgrind")), None, "(?s)broken .*: cannot build.*intel-opencl-rt"),
        ((cpu("Only"),), "gpu", r"no device matches 'gpu'. The devices are: Only \(cpu\)"),
    ],
)
def test_with_no_device_the_error_says_what_to_do(machine, devices, which, message):
    machine(*devices)
    with pytest.raises(DeviceError, match=message):
        opkiln.device(which)


def test_a_device_is_opened_once(dev):
    assert dev is opkiln.device(dev.name) is opkiln.device(queue=dev.queue) is pickle.loads(pickle.dumps(dev))
    assert (dev.name, None) in [(found.name, found.problem) for found in discovery.survey()]
    with pytest.raises(ArgumentError, match="must be a pyopencl.CommandQueue"):
        opkiln.device(queue="cpu")


def test_unregistered_drivers_are_added_after_the_users_own(tmp_path, monkeypatch):
    pocl = tmp_path / ".local/opt/pocl"
    for folder in tmp_path / "vendors", tmp_path / "lib", pocl / "etc/OpenCL/vendors":
        folder.mkdir(parents=True)
    (pocl / "libpocl.so").touch()
    (pocl / "etc/OpenCL/vendors/pocl.icd").write_text(str(pocl / "libpocl.so"))
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "vendors/mine.icd").write_text("libmine.so\n")
    (tmp_path / "lib/libintelocl.so").touch()
    monkeypatch.setenv("OCL_ICD_VENDORS", str(tmp_path / "vendors"))
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    monkeypatch.setattr(drivers, "_NVIDIA_SIGNS", (str(tmp_path),))
    found = [str(tmp_path / "lib/libintelocl.so"), str(pocl / "libpocl.so"), "libnvidia-opencl.so.1"]
    assert drivers.libraries() == ["libmine.so", *found]


@pytest.mark.parametrize(
    ("extensions", "limits_registers"),
    [("cl_nv_device_attribute_query", False), ("cl_nv_device_attribute_query cl_nv_compiler_options", True)],
)
def test_nvidias_option_goes_only_to_a_compiler_that_takes_it(extensions, limits_registers):
    listed = gpu("Some GPU")
    vars(listed).update(version="", driver_version="", single_fp_config=0, extensions=extensions)
    vars(listed).update(compute_capability_major_nv=8, compute_capability_minor_nv=6)
    options = programs.Programs(None, listed).options
    assert "-DNVIDIA=86" in options
    assert any(option.startswith("-cl-nv-") for option in options) == limits_registers


def test_oclgrind_runs_integer_idioms_that_llvm_has_names_for():
    if not drivers.oclgrind():
        pytest.skip("Oclgrind is not installed")
    spec = "op f(a: i64[N], b: u64[N]) -> (y: i64[N], z: u64[N]) {\n y = abs(a)\n z = b - min(b, 5)\n}"
    op = steer(opkiln.compile(spec).f, Steering(kernels=frozenset()))
    y, z = op(np.array([-3, 4]), np.array([2, 9], np.uint64), device=opkiln.device("oclgrind"))
    assert_array_equal([y, z], [[3, 4], [0, 4]])


def test_oclgrind_runs_beside_the_default_device(ops, dev, capfd):
    if not drivers.oclgrind():
        pytest.skip("Oclgrind is not installed")
    simulator = opkiln.device("oclgrind")
    assert simulator.kind == "simulator"
    assert_array_equal(ops.add(ramp(5, 3), ramp(3), device=simulator), ramp(5, 3) + ramp(3))
    assert capfd.readouterr() == ("", "")


def test_asking_for_oclgrind_first_hides_no_unregistered_driver(tmp_path):
    if not drivers.oclgrind():
        pytest.skip("Oclgrind is not installed")
    # Oclgrind itself stands for the driver that only the environment's own folder names.
    vendors = tmp_path / "etc/OpenCL/vendors"
    vendors.mkdir(parents=True)
    (vendors / "own.icd").write_text(next(filter(os.path.exists, drivers._OCLGRIND)))
    script = (
        "import sys; from opkiln_runtime.backends.opencl import drivers; sys.prefix = sys.argv[1]; "
        "drivers.oclgrind(); print(*map(drivers.kind, drivers.installed()))"
    )
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True, check=True)
    assert "simulator" in done.stdout.split()
