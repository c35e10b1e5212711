"""Overrides a planner's choices, so that checks and tuning can reach every kernel."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from opkiln_runtime.abi import Launch


@dataclass(frozen=True)
class Steering:
    # Forces kernels' GPU or CPU forms.
    gpu: bool | None = None
    # These run wherever they are legal, and the general kernel runs otherwise.
    kernels: frozenset[str] | None = None
    # Settings by (kernel, knob).
    knobs: Mapping[tuple[str, str], int] = field(default_factory=dict)
    # Changes the op's kernel text, but not the prelude, before it is built.
    edit: Callable[[str], str] | None = None
    # Build options that every launch gets, in place of any that it has of the same name.
    options: Mapping[str, int] = field(default_factory=dict)

    def applied(self, launch: Launch) -> Launch:
        kept = [each for each in launch.options if each[2:].partition("=")[0] not in self.options]
        return launch._replace(options=(*kept, *(f"-D{name}={value}" for name, value in self.options.items())))


class Steerable(Protocol):
    files: Callable[[str], str]

    def __init__(self, files: Callable[[str], str], steering: Steering) -> None: ...


SomeOp = TypeVar("SomeOp", bound=Steerable)


def steer(op: SomeOp, steering: Steering) -> SomeOp:
    """A copy of an op that plans under `steering`, and ignores the tuning file."""
    return type(op)(op.files, steering)
