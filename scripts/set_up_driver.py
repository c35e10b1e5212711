"""Makes sure that this Python environment has an OpenCL device that works.

The embedded driver lists a device even on processors that it cannot compile for, so only a kernel
that builds and runs counts. If none does, this installs the larger driver and tries again.
"""

import platform
import subprocess
import sys
import tomllib
from pathlib import Path

PYPROJECT = Path(__file__).resolve().parent.parent / "pyproject.toml"
PROBE = """
import sys, opkiln
try:
    print(opkiln.device())
except opkiln.DeviceError as error:
    sys.exit(str(error))
"""


def probe() -> bool:
    """Opens a device in a new process: the loader looks for drivers only once, and a bad one may crash."""
    return subprocess.run([sys.executable, "-c", PROBE], check=False).returncode == 0


def install(extra: str) -> bool:
    requirements = tomllib.loads(PYPROJECT.read_text(encoding="utf-8"))["project"]["optional-dependencies"][extra]
    return subprocess.run([sys.executable, "-m", "pip", "install", "-q", *requirements], check=False).returncode == 0


def main() -> int:
    if probe():
        return 0
    if platform.machine().lower() in ("x86_64", "amd64"):
        print("No OpenCL device works yet: installing Intel's CPU driver (850 MB).", flush=True)
        if install("intel") and probe():
            return 0
    print("No OpenCL device works. Install your GPU's driver, or PoCL (Debian: pocl-opencl-icd).", file=sys.stderr)
    return 1


if __name__ == "__main__":
    sys.exit(main())
