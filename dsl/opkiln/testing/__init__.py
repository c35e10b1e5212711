"""Tests that are derived from a spec, for your own test suite. `opkiln check` runs the same ones."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from opkiln.testing.checking import campaign
from opkiln.testing.checking.implementations import check_implementation
from opkiln.testing.checking.repro import origin_of
from opkiln.testing.checking.settings import PROFILES
from opkiln.testing.drawing import arrangement, solving, strategies, values
from opkiln.testing.drawing.fitting import fitted
from opkiln.testing.drawing.subject import subject_of
from opkiln_runtime import Op
from opkiln_runtime.calls.op import for_device
from opkiln_runtime.choosing import discovery

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

__all__ = ["calls", "check"]

_CALL_LIMITS = solving.Limits(work=5_000, turns=6)


def calls(op: Op, *, types: Collection[Any] | None = None) -> SearchStrategy[dict[str, Any]]:
    """A Hypothesis strategy for valid calls of an op, as keyword arguments: `op(**call)`.

    Tensors are NumPy arrays, some of them views. `types` names the types to draw from; by default they
    are those of the op that NumPy has. Types and compiled-in parameters come from about 20 sets, so
    that a test which runs the calls waits for few builds.
    """
    from hypothesis import strategies as st  # Slow to import, and `check` does without it.

    subject, among = subject_of(op), None if types is None else strategies.named_types(types)
    limits = fitted(subject, _CALL_LIMITS)
    statics = strategies.host_statics(subject, among, PROFILES["default"].builds, 0, limits, {})
    sizes = st.sampled_from(("small", "small", "small", *solving.SIZES))

    @st.composite
    def call(draw: st.DrawFn) -> dict[str, Any] | None:
        chosen, size = draw(st.sampled_from(statics)), draw(sizes)
        kind, style = draw(st.sampled_from(("ties", *values.KINDS))), draw(st.sampled_from(arrangement.STYLES))
        rng = draw(st.randoms(use_true_random=False))
        case = strategies.host_case(subject, chosen, rng, limits, size, kind, style)
        return strategies.host_keywords(subject, case) if case else None

    return call().filter(lambda found: found is not None)  # type: ignore[return-value]


def check(
    op: Op,
    *,
    implementation: Callable[..., Any] | None = None,
    examples: int | None = None,
    seed: int = 0,
    types: Collection[Any] | None = None,
    where: Callable[[Mapping[str, Any]], bool] | None = None,
    device: str | None = None,
    profile: str = "default",
) -> None:
    """Tests an op against its spec, and raises `AssertionError` with a shrunk call if it fails.

    With an `implementation`, tests that callable in place of the op's kernels. It gets the op's arguments
    as NumPy arrays, on valid calls only, and only on those for which `where(arguments)` holds.

    `examples` is the number of cases, `types` names the types to keep to, and `profile` is "quick",
    "default" or "soak".
    """
    __tracebackhide__ = True
    if profile not in PROFILES:
        raise ValueError(f"profile must be one of {', '.join(PROFILES)}, not {profile!r}")
    if examples is not None and examples < 1:
        raise ValueError(f"examples must be at least 1, not {examples}")
    if where is not None and implementation is None:
        raise ValueError("where= chooses calls for an implementation=, and there is none")
    subject, among = subject_of(op), None if types is None else strategies.named_types(types)
    settings = replace(PROFILES[profile], seed=seed, device=device, types=among or PROFILES[profile].types)
    settings = settings.simulated() if device == "oclgrind" else settings
    settings = settings.counted(examples)
    origin = origin_of(op, device)
    if implementation is None and device != "oclgrind":
        op = for_device(op, discovery.device(device))
    job = campaign.Job(op, origin, settings)
    if implementation is not None:
        tally = check_implementation(subject, implementation, settings, among, where)
    elif device == "oclgrind":
        *_, last = campaign.run_in_children([job], 1, quiet=True)
        tally = last.tally
    else:
        tally = campaign.run_here(job)
    if tally.failures:
        raise AssertionError(f"{subject.name}: {tally.failures[0]}")
    for note in tally.unreached:
        warnings.warn(f"{subject.name}: {note}", stacklevel=2)
