"""Tests that are derived from a spec, for your own test suite. `opkiln check` runs the same ones."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from hypothesis import strategies as st

from opkiln.testing.checking import campaign
from opkiln.testing.checking.repro import origin_of
from opkiln.testing.checking.settings import PROFILES
from opkiln.testing.drawing import arrangement, solving, strategies, values
from opkiln.testing.drawing.fitting import fitted
from opkiln.testing.drawing.subject import subject_of
from opkiln.testing.judging.trials import Judge, Report, Trial
from opkiln.testing.running.pinning import pin
from opkiln_runtime import Op
from opkiln_runtime.calls.op import for_device
from opkiln_runtime.choosing import discovery

__all__ = ["calls", "check", "pin"]

_CALL_LIMITS = solving.Limits(work=5_000, turns=6)


def calls(op: Op, *, types: Collection[Any] | None = None) -> st.SearchStrategy[dict[str, Any]]:
    """A Hypothesis strategy for valid calls of an op, as keyword arguments: `op(**call)`.

    Tensors are NumPy arrays, some of them views. `types` names the types to draw from; by default they
    are those of the op that NumPy has. Types and compiled-in parameters come from about 20 sets, so
    that a test which runs the calls waits for few builds.
    """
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
    tensors: str = "numpy",
    shapes: Sequence[Mapping[str, Any]] = (),
    precision: str | Collection[str] = (),
) -> Report | None:
    """Tests an op against its spec, and raises `AssertionError` with a shrunk call if it fails.

    `examples` is the number of cases, `types` names the types to keep to, and `profile` is "quick",
    "default" or "soak".

    With an `implementation`, tests that callable in place of the op's kernels, and returns a report of its worst
    errors. It gets valid calls only, and only those for which `where(arguments)` holds. Its `tensors` are "numpy"
    or "torch", on torch's `device`. Each of `shapes` is a further call of any size, such as `{"x": (4096, 1024)}`.
    `precision` declares what it rounds more coarsely than the spec says, such as "tf32".
    """
    __tracebackhide__ = True
    if profile not in PROFILES:
        raise ValueError(f"profile must be one of {', '.join(PROFILES)}, not {profile!r}")
    if examples is not None and examples < (least := 0 if shapes else 1):
        raise ValueError(f"examples must be at least {least}, not {examples}")
    if where is not None and implementation is None:
        raise ValueError("where= chooses calls for an implementation=, and there is none")
    if implementation is None and (tensors != "numpy" or shapes or precision):
        raise ValueError("tensors=, shapes= and precision= are for an implementation=, and there is none")
    subject, among = subject_of(op), None if types is None else strategies.named_types(types)
    settings = replace(PROFILES[profile], seed=seed, device=device, types=among or PROFILES[profile].types)
    settings = settings.simulated() if device == "oclgrind" else settings
    settings = settings.counted(examples)
    origin, report = origin_of(op, device), None
    if implementation is not None:
        declared = (precision,) if isinstance(precision, str) else tuple(precision)
        sized = (shapes,) if isinstance(shapes, Mapping) else tuple(shapes)
        report = Judge(Trial(op, settings, among, tensors, declared, sized), implementation, where).run()
        tally = report.tally
    elif device == "oclgrind":
        *_, last = campaign.run_in_children([campaign.Job(op, origin, settings)], 1, quiet=True)
        tally = last.tally
    else:
        tally = campaign.run_here(campaign.Job(for_device(op, discovery.device(device)), origin, settings))
    if tally.failures:
        raise AssertionError(f"{subject.name}: {tally.failures[0]}")
    for note in tally.unreached:
        warnings.warn(f"{subject.name}: {note}", stacklevel=2)
    return report
