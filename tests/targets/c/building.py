"""Generates a C host, and compiles it as strictly as its users may."""

import shutil
import subprocess
from importlib import resources
from pathlib import Path

import pyopencl as cl
import pytest

from opkiln.targets.package import Generator
from opkiln_runtime.package import from_files

LIBRARY = Path(str(resources.files("opkiln.specs")))
WARNINGS = ("-Wall", "-Wextra", "-Werror", "-pedantic")
SANITIZERS = ("-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all")
# pyopencl's wheel has its own loader, and beside it the file that registers the embedded driver.
BUNDLED = Path(cl.__file__).parent / ".libs"
LOADER = [f"{path}" for path in BUNDLED.glob("libOpenCL*")] or ["-lOpenCL"]
LINK = (*LOADER, f"-Wl,-rpath,{BUNDLED}", "-lm")


def _has_headers():
    probe = ["cc", "-fsyntax-only", "-x", "c", "-"]
    return subprocess.run(probe, input=b"#include <CL/cl.h>\n", capture_output=True, check=False).returncode == 0


needs_c = pytest.mark.skipif(
    not (shutil.which("cc") and _has_headers()), reason="needs a C compiler and the OpenCL headers"
)


def run(*command, **settings):
    ended = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **settings)
    assert ended.returncode == 0, f"{ended.stdout[-2000:]}{ended.stderr[:6000]}"
    return ended.stdout


def write_host(folder, modules, **selection):
    """Writes opkiln.h and opkiln.c, and gives the Python package that was generated with them."""
    generator = Generator(hosts=("c",), **selection)
    files = generator.assemble(list(map(generator.part, modules)))
    for name in ("opkiln.h", "opkiln.c"):
        (folder / name).write_text(files[name])
    return from_files(files)


def compile_c(folder, source, output, *flags):
    run("cc", "-std=c99", *WARNINGS, *flags, f"-I{folder}", source, "-o", folder / output, *LINK)
    return folder / output
