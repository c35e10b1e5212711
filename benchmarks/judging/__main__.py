"""Counts the faulty kernels that opkiln catches and that `allclose` catches, and the right ones that each rejects.

python -m benchmarks.judging [-k TEXT] [--seed N] [--verbose]
"""

import argparse

import opkiln
from benchmarks.judging.faults import FAULTS, TWINS
from benchmarks.judging.judges import rejections, table


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", dest="texts", action="append", help="only kernels whose name has this text")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="say what each judge makes of each kernel")
    arguments = parser.parse_args(words)
    # The twins go first, before any fault can have harmed the process.
    names = [name for name in (*TWINS, *FAULTS) if any(text in name for text in arguments.texts or [""])]
    print(f"{opkiln.device('cpu').name}\n", flush=True)
    rejected = rejections(names, arguments.seed, arguments.verbose)
    print(table(rejected))
    if missed := [name for name in names if rejected[name][0] != (name in FAULTS)]:
        print(f"\nopkiln misjudges: {', '.join(missed)}")


if __name__ == "__main__":
    main()
