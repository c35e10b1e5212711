"""Times whole jobs beside their peers, and says which miss their goals.

python -m benchmarks.workloads [GROUP ...] [-k REGEX] [--gpu] [--jobs N] [--first]
"""

import argparse
import re
import sys

from benchmarks.workloads.running import groups, rows_of, time_first_calls, time_runs
from opkiln import timing


def main(words: list[str] | None = None) -> int:
    """The status is 1 if a row fails or is wrong. A missed goal is only reported."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"some of {', '.join(groups())}")
    parser.add_argument("-k", dest="pattern", default="", help="only workloads whose label matches this")
    parser.add_argument("--gpu", action="store_true", help="the rows for an NVIDIA GPU, in place of the CPU's")
    parser.add_argument("--jobs", type=int, default=1, help="processes that prepare rows")
    parser.add_argument("--rounds", type=int, default=timing.ROUNDS, help="turns for each contender")
    parser.add_argument("--cpu-time", action="store_true", help="count processor time, for tuning on a busy machine")
    parser.add_argument("--first", action="store_true", help="time the first call, with its builds")
    arguments = parser.parse_args(words)
    if unknown := set(arguments.groups) - set(groups()):
        parser.error(f"no group {unknown.pop()!r}")
    rows = [(group, each.label) for group in arguments.groups or groups() for each in rows_of(group, arguments.gpu)]
    if not (rows := [row for row in rows if re.search(arguments.pattern, row[1])]):
        parser.error("no row matches")
    if arguments.first:
        return 0 if time_first_calls(rows, arguments.gpu, arguments.jobs) else 1
    return 0 if time_runs(rows, arguments.gpu, arguments.jobs, arguments.rounds, arguments.cpu_time) else 1


if __name__ == "__main__":
    sys.exit(main())
