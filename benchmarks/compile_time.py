"""Times `opkiln gen` on the library, and the compiler on ten copies of it: python -m benchmarks.compile_time"""

import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from opkiln.frontend.semantics import check_file
from opkiln.ir.program import Module
from opkiln.targets.package import generate

LIBRARY = Path(__file__).resolve().parent.parent / "dsl" / "ops"
COPIES = 10
GOAL_SECONDS = 5


def command_seconds(folder: Path) -> tuple[float, float]:
    """By the clock, and of all processors together. The package and the cache are kept in `folder`."""
    command = [sys.executable, "-m", "opkiln", "gen", LIBRARY, "-o", folder / "package"]
    before = os.times()
    subprocess.run(command, env=os.environ | {"OPKILN_CACHE_DIR": str(folder)}, check=True, capture_output=True)
    _, _, user, system, elapsed = (now - then for now, then in zip(os.times(), before, strict=True))
    return elapsed, user + system


def compiler_seconds(folder: Path, copies: int) -> float:
    """Checks that many copies of the library, and generates one package from them all."""
    places = [folder / str(copy) for copy in range(copies)]
    for place in places:
        place.mkdir(parents=True)
        for spec in LIBRARY.glob("*.op"):
            # Each copy's text differs, so that no cache can serve one from another.
            (place / spec.name).write_text(f"{spec.read_text(encoding='utf-8')}\n# {place}\n", encoding="utf-8")
    start = time.process_time()
    generate([renamed(check_file(spec), f"_{place.name}") for place in places for spec in sorted(place.glob("*.op"))])
    return time.process_time() - start


def renamed(module: Module, suffix: str) -> Module:
    return Module(
        module.name + suffix,
        tuple(replace(op, name=op.name + suffix) for op in module.ops),
        tuple((name + suffix, text) for name, text in module.sources),
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for state in ("empty cache", "nothing changed"):
            seconds, processors = command_seconds(folder / "command")
            verdict = f"{'met' if seconds < GOAL_SECONDS else 'MISSED'}: under {GOAL_SECONDS} s"
            print(f"opkiln gen dsl/ops, {state}: {seconds:.1f} s ({verdict}); CPU time {processors:.1f} s", flush=True)
        # Loading the grammar and the templates is no part of the growth.
        generate([check_file(LIBRARY / "softmax.op")])
        one, many = compiler_seconds(folder / "one", 1), compiler_seconds(folder / "many", COPIES)
        print(f"CPU time: the library {one:.1f} s; {COPIES} copies of it {many:.1f} s, or {many / one:.1f} times that")


if __name__ == "__main__":
    main()
