"""The speed goals, each a ratio of times within one run."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import geometric_mean

from benchmarks.suite.measuring import Result

MEMORY_BOUND = ("aligned", "awkward")


@dataclass(frozen=True)
class Goal:
    """Our speed over that of the fastest of `peers`, on rows of these kinds."""

    name: str
    peers: tuple[str, ...]
    kinds: tuple[str, ...]
    least_mean: float | None = None
    least_row: float | None = None


@dataclass(frozen=True)
class Verdict:
    goal: Goal
    rows: int
    mean: float
    # torch has no integer kernel for most quantized rows, which flatters us: this mean leaves them out.
    float_mean: float | None
    worst: float
    worst_label: str
    rows_below: tuple[str, ...]
    met: bool


_CONTRACTIONS = (
    Goal("matmul against torch", ("torch",), ("matmul",), least_row=0.5),
    Goal("convolution against torch", ("torch",), ("convolution",), least_row=0.4),
)
CPU_GOALS = (
    Goal("against the faster of torch and ONNX Runtime", ("torch", "onnx"), MEMORY_BOUND, 1.7, 0.9),
    *_CONTRACTIONS,
)
GPU_GOALS = (
    Goal("aligned rows against a copy", ("copy",), ("aligned",), least_row=0.9),
    Goal("awkward rows against a copy", ("copy",), ("awkward",), least_row=0.5),
    Goal("against torch eager", ("torch",), MEMORY_BOUND, 1.5, 0.9),
    Goal("against torch.compile", ("compile",), MEMORY_BOUND, 1.2),
    *_CONTRACTIONS,
)


def verdicts(kind: str, peers: Sequence[str], results: Sequence[Result]) -> dict[Goal, Verdict | None]:
    """On each goal for this kind of device; None where one of its peers did not run."""
    wanted = GPU_GOALS if kind == "gpu" else CPU_GOALS
    return {goal: judge(goal, results) if set(goal.peers) <= set(peers) else None for goal in wanted}


def judge(goal: Goal, results: Sequence[Result]) -> Verdict | None:
    """None if no row was timed for this goal. A row of ours that failed misses it."""
    rows = [result for result in results if result.kind in goal.kinds]
    speedups = {row.label: speedup for row in rows if (speedup := row.speedup(*goal.peers))}
    if not speedups:
        return None
    floats = [speedups[row.label] for row in rows if row.label in speedups and row.type != "qu8"]
    mean, worst = geometric_mean(speedups.values()), min(speedups, key=speedups.__getitem__)
    below = [label for label, speedup in speedups.items() if speedup < (goal.least_row or 0)]
    below += [row.label for row in rows if not row.timings]
    return Verdict(
        goal,
        len(speedups),
        mean,
        geometric_mean(floats) if floats else None,
        speedups[worst],
        worst,
        tuple(below),
        met=not below and mean >= (goal.least_mean or 0),
    )
