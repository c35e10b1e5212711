"""`opkiln devices`: lists the OpenCL devices, best first, and probes each; then the OpenGL ES device."""

import argparse

from opkiln_runtime import DeviceError, device
from opkiln_runtime.choosing.discovery import survey


def configure(parser: argparse.ArgumentParser) -> None:
    """It takes no arguments."""


def run(arguments: argparse.Namespace) -> int:
    for finding in survey():
        state = "works" if finding.problem is None else f"does not work: {finding.problem}"
        print(f"{finding.kind}: {finding.name}\n  {finding.platform}, driver {finding.driver}\n  {state}")
    print(_gles())
    # If none works, this raises the error that says what to install.
    print(f"default: {device().name}")
    return 0


def _gles() -> str:
    try:
        found = device("gles")
    except DeviceError as error:
        return f"gles: none\n  {error}"
    return f'gles: {found.name}\n  OpenGL ES on a {found.kind}, chosen by the name "gles"\n  opens'
