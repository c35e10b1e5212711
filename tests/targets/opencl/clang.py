"""Compiles the programs of a plan with clang, for a device that is not here."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

needs_clang = pytest.mark.skipif(not shutil.which("clang"), reason="clang is not installed")


def compile_launch(op, device, launch, *flags):
    """The finished process, whose output is the program in LLVM's assembly."""
    command = ["clang", "-x", "cl", "-cl-std=CL1.2", "-S", "-emit-llvm", "-O0", *flags, *launch.options, "-o", "-", "-"]
    return subprocess.run(command, input=op._planner._source(device._traits), capture_output=True, text=True)


def assembled(op, device, launch):
    """The program as PTX, which NVIDIA's assembler has accepted if it is here. OpenCL's built-ins stay external."""
    target = ["-target", "nvptx64-nvidia-cuda", "-march=sm_80", "-Xclang", "-target-feature", "-Xclang", "+ptx70"]
    driver = ["-Xclang", "-finclude-default-header", "-Dcl_nv_pragma_unroll", "-DNVIDIA=80", "-Dasm=__asm__"]
    command = ["clang", "-x", "cl", "-cl-std=CL1.2", "-S", "-O1", "-w", *target, *driver, *launch.options]
    source = op._planner._source(device._traits)
    done = subprocess.run([*command, "-o", "-", "-"], input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    if shutil.which("ptxas"):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "kernel.ptx").write_text(done.stdout)
            subprocess.run(["ptxas", "-arch=sm_80", "-c", "kernel.ptx"], cwd=folder, check=True)
    return done.stdout
