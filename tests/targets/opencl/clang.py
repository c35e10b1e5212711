"""Compiles the programs of a plan with clang, for a device that is not here."""

import shutil
import subprocess

import pytest

needs_clang = pytest.mark.skipif(not shutil.which("clang"), reason="clang is not installed")


def compile_launch(op, device, launch, *flags):
    """The finished process, whose output is the program in LLVM's assembly."""
    command = ["clang", "-x", "cl", "-cl-std=CL1.2", "-S", "-emit-llvm", "-O0", *flags, *launch.options, "-o", "-", "-"]
    return subprocess.run(command, input=op._planner._source(device._traits), capture_output=True, text=True)
