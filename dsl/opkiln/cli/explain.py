"""`opkiln explain`: shows how a call would run, and why no faster kernel applies. It builds and runs none."""

import argparse

from opkiln.calling import options
from opkiln.cli import values
from opkiln.cli.sources import find_op
from opkiln.source import source_of
from opkiln_runtime import device
from opkiln_runtime.abi import Launch
from opkiln_runtime.steering import Steering, steer

# A `repeat` launches its kernels again for every step.
_MOST_LAUNCHES_SHOWN = 12


def configure(parser: argparse.ArgumentParser) -> None:
    values.add_call(parser, "a literal, a .npy file, or a type and shape such as f32[8,128]")
    parser.add_argument("--form", choices=("cpu", "gpu"), help="show these kernels, whatever the device")
    parser.add_argument(
        "--source", action="store_true", help="print the call's kernels as plain OpenCL C, and nothing else"
    )


def run(arguments: argparse.Namespace) -> int:
    texts = values.split(arguments.values)
    op = find_op(arguments.spec, arguments.op)
    if arguments.form:
        op = steer(op, Steering(gpu=arguments.form == "gpu"))
    plan = op.plan(**values.read(op, texts), **options(op, device=device(arguments.device)))
    if arguments.source:
        print(source_of(op, plan).source, end="")
        return 0
    print(op.definition.signature)
    print(f"device: {plan.device.name} ({plan.device.kind})")
    for name, output in zip(op.definition.outputs, plan.outputs, strict=True):
        print(f"output {name}: {values.spelling(output)}")
    print(f"workspace: {plan.workspace_bytes} bytes")
    print(f"launches: {len(plan.kernels)}")
    for number, launch in enumerate(plan.kernels[:_MOST_LAUNCHES_SHOWN], 1):
        print(f"\n{number}. {_account(launch)}")
    if later := plan.kernels[_MOST_LAUNCHES_SHOWN:]:
        print(f"\nand {len(later)} more launches, of {', '.join(dict.fromkeys(launch.name for launch in later))}")
    return 0


def _account(launch: Launch) -> str:
    lines = [
        f"kernel {launch.name}",
        f"schedule: {launch.schedule}",
        f"grid: {launch.groups} work-groups of {launch.group_size}",
        f"options: {' '.join(launch.options)}",
    ]
    if launch.may_fault:
        lines += [f"checked as it runs: {fault.splitlines()[0]}" for fault in launch.faults]
    lines += [f"not {kernel}: {reason}" for kernel, reason in launch.passed_over]
    return "\n   ".join(lines)
