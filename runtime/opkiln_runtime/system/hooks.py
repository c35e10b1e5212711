"""Finds what the compiler offers through entry points. The runtime never imports it, and works without it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any


@functools.cache
def find(name: str) -> Callable[..., Any] | None:
    """The function in the group `opkiln_runtime.<name>`. The search reads a file of every installed package."""
    from importlib.metadata import entry_points  # Slow to import, and rarely needed.

    for entry in entry_points(group=f"opkiln_runtime.{name}"):
        with contextlib.suppress(ImportError):
            hook: Callable[..., Any] = entry.load()
            return hook
    return None
