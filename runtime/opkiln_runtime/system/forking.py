"""What becomes of devices in a forked child.

A driver's threads do not survive `fork`, so a child that called into it would wait for ever. Nor may a child
release what it inherited, as Python would when it exits: NVIDIA's driver then frees the parent's memory.
"""

from __future__ import annotations

import ctypes
import os
import weakref
from typing import Protocol

from opkiln_runtime.errors import DeviceError


class Holder(Protocol):
    def holdings(self) -> object:
        """Something that refers to all of its objects in the driver."""


holders: weakref.WeakSet[Holder] = weakref.WeakSet()
driver_started = False
# True in a child whose parent had started a driver.
stranded = False


def check() -> None:
    if stranded:
        raise DeviceError(
            "this process was forked after its parent opened a device, and drivers do not survive a fork. "
            'Start workers with multiprocessing.get_context("spawn"), or fork before the first use of a device'
        )


def starting_driver() -> None:
    global driver_started
    check()
    driver_started = True


def _in_child() -> None:
    global stranded
    stranded = driver_started
    for holder in holders:
        # A reference that nothing owns outlives the interpreter.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(holder.holdings()))
    # As it unloads, Intel's driver waits for the kernels that were running at the fork. So once Python has shut down,
    # the first of C's exit handlers ends the process, with the status that it is given.
    if stranded and hasattr(libc := ctypes.CDLL(None), "on_exit"):
        libc.on_exit(libc["_exit"], None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
