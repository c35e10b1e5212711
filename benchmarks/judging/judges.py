"""Gives each faulty kernel and each twin to opkiln's judge and to `allclose`."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np

import opkiln
from benchmarks.judging.faults import FAULTS, FOLDER, TWINS, implementation, op_of
from opkiln.testing.checking.settings import PROFILES
from opkiln.testing.judging.children import Hearing, hear
from opkiln.testing.judging.libraries import NumPy
from opkiln.testing.judging.trials import Trial
from opkiln.testing.running.workers import Pool, Send

TOLERANCE, INPUTS = 1e-4, 5
_ROWS = [{"x": (16, 8192)}, {"x": (17, 1001)}]
_FLAT = [{"x": (16384,)}, {"x": (10001,)}]
# For each op, the call that `allclose` makes: with sizes that are powers of two, and with odd ones.
CALLS = {
    **dict.fromkeys(("relu", "softmax", "log_softmax", "rms_norm", "argmax", "cumsum", "max_pool"), _ROWS),
    **dict.fromkeys(("gelu", "silu", "total"), _FLAT),
    "add": [{"a": each["x"], "b": each["x"]} for each in _FLAT],
    "quantize": [each | {"scale": 0.02} for each in _FLAT],
    "add_bias": [each | {"bias": each["x"][1:]} for each in _ROWS],
    "layer_norm": [each | {"weight": each["x"][1:]} for each in _ROWS],
    "matmul": [{"a": (128, 128), "b": (128, 128)}, {"a": (67, 131), "b": (131, 93)}],
    "attention": [
        {"q": (64, 4, 32), "k": (64, 4, 32), "v": (64, 4, 32)},
        {"q": (19, 9, 21), "k": (37, 3, 21), "v": (37, 3, 21)},
    ],
    "embedding": [{"table": (1024, 256), "ids": (512,)}, {"table": (1001, 77), "ids": (301,)}],
    "embedding_backward": [{"g": (256, 32), "ids": (256,), "V": 128}, {"g": (301, 21), "ids": (301,), "V": 101}],
}
# The `shapes=` that opkiln gets besides its own small calls. The table takes 2.2 GB.
SHAPES = {
    "embedding": ({"table": (540_000, 4096), "ids": (512,)},),
    "add_bias": ({"x": (4100, 4100), "bias": (4100,)},),
}


@cache
def op_for(name: str) -> opkiln.Op:
    return getattr(_specs(), op_of(name))


@cache
def _specs():
    return opkiln.load(FOLDER / "specs.op")


@cache
def _uniform_calls(name: str, odd: bool, seed: int) -> list[tuple[dict, np.ndarray]]:
    op, call, rng = op_for(name), CALLS[name][odd], np.random.default_rng(seed)

    def drawn(parameter: str, shape: tuple[int, ...]) -> np.ndarray:
        if parameter == "ids":
            return rng.integers(call.get("V") or call["table"][0], size=shape, dtype=np.int32)
        if parameter == "table":
            return rng.integers(-128, 128, shape, np.int8)
        return rng.random(shape, np.float32).astype(np.float16 if name == "rms_norm" else np.float32)

    made = [
        {key: drawn(key, each) if isinstance(each, tuple) else each for key, each in call.items()}
        for _ in range(INPUTS)
    ]
    return [(arguments, op.reference(**arguments)) for arguments in made]


@dataclass(frozen=True)
class Allclose:
    """The usual test. It sends whether the kernel passes."""

    name: str
    odd: bool
    seed: int

    def __call__(self, send: Send) -> None:
        def roomy(size: int, zeroed: bool) -> np.ndarray:
            """As from a GPU library's pool, where a write past the end does no harm."""
            return np.frombuffer(bytearray(size + 65536), np.uint8) if zeroed else np.ndarray(size + 65536, np.uint8)

        function, close = implementation(self.name), []
        for arguments, expected in _uniform_calls(op_of(self.name), self.odd, self.seed):
            fresh = {key: np.copy(each) if isinstance(each, np.ndarray) else each for key, each in arguments.items()}
            with NumPy().allocating(roomy):
                found = function(**fresh)
            # A test waits for the device before it compares.
            function.__self__.queue.finish()
            close.append(np.allclose(found, expected, rtol=TOLERANCE, atol=TOLERANCE))
        send(all(close))


def trial_for(name: str, seed: int, examples: int | None = None) -> Trial:
    settings = replace(PROFILES["default"], seed=seed).counted(examples)
    return Trial(op_for(name), settings, shapes=SHAPES.get(op_of(name), ()), shrinks=False)


def rejections(names: list[str], seed: int, verbose: bool) -> dict[str, list[bool]]:
    """For each kernel, whether opkiln rejects it, and whether `allclose` does on round and on odd sizes."""
    rejected = {name: [False, False, False] for name in names}
    for task, passed in Pool[Allclose](1).run(Allclose(name, odd, seed) for odd in (False, True) for name in names):
        rejected[task.name][1 + task.odd] = passed is not True
    for hearing, report in hear(Hearing(trial_for(name, seed), f"benchmarks.judging.faults:{name}") for name in names):
        name, failures = hearing.against.partition(":")[2], report.tally.failures
        rejected[name][0] = bool(failures)
        if verbose:
            marks = " ".join("x" if each else "." for each in rejected[name])
            found = f"case {report.cases}: {failures[0].splitlines()[0]}" if failures else report.summary()
            print(f"{marks} {name}: {found}", flush=True)
    return rejected


def table(rejected: dict[str, list[bool]]) -> str:
    def row(label: str, names: list[str]) -> str:
        counts = (sum(rejected[name][judge] for name in names) for judge in range(3))
        return f"| {label} | {len(names)} | {' | '.join(map(str, counts))} |"

    faults = [name for name in rejected if name in FAULTS]
    lines = ["| | kernels | opkiln | `allclose`, round sizes | `allclose`, odd sizes |", "|---|---|---|---|---|"]
    for kind in dict.fromkeys(FAULTS[name].kind for name in faults):
        lines.append(row(kind, [name for name in faults if FAULTS[name].kind == kind]))
    lines.append(row("**faults caught**", faults))
    lines.append(row("**false alarms** on right twins", [name for name in rejected if name in TWINS]))
    return "\n".join(lines)
