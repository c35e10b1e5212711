"""`opkiln explain`: shows how a call would run, and why no faster kernel applies. It builds and runs none."""

import argparse
from collections import Counter
from collections.abc import Iterator

from opkiln.calling import options
from opkiln.cli import values
from opkiln.cli.costs import Cost, Costs
from opkiln.cli.sources import find_op
from opkiln.passes import optimize
from opkiln.passes.inlining import reasons_to_keep
from opkiln.reference.hook import checked_spec
from opkiln.schedules.stage import Stage
from opkiln.source import source_of
from opkiln.targets.package import Generator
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
    (checked,) = (each for each in checked_spec(op.files, op.definition.spec).ops if each.name == op.definition.name)
    scheduled = Generator(target=plan.device._traits.target.language).scheduled(checked)
    stages = {kernel.name: stage for stage in scheduled.stages for kernel in stage.kernels}
    costs = Costs(scheduled.op, plan._bound.types, plan._bound.arguments)
    counts = Counter(launch.name for launch in plan.kernels)
    launched = {name: stages[name.removesuffix("_cpu").removesuffix("_gpu")] for name in counts}
    for number, launch in enumerate(plan.kernels[:_MOST_LAUNCHES_SHOWN], 1):
        stage = launched[launch.name]
        print(f"\n{number}. {_account(launch, _work(costs.of(stage), stage, counts[launch.name]))}")
    if later := plan.kernels[_MOST_LAUNCHES_SHOWN:]:
        print(f"\nand {len(later)} more launches, of {', '.join(dict.fromkeys(launch.name for launch in later))}")
    schedules = {launch.name: launch.schedule for launch in plan.kernels}
    notes = [note for name, stage in launched.items() for note in _notes(name, schedules[name], stage, costs)]
    written = {store.tensor.name for stage in launched.values() for store in stage.block.stores}
    if plan.workspace_bytes:
        kept = reasons_to_keep(optimize(checked, scheduled.stages[0].abilities.regions)).items()
        notes += [f"in memory: {temp.name}: {reason}" for temp, reason in kept if temp.name in written]
    if notes:
        print("", *notes, sep="\n")
    return 0


def _work(cost: Cost, stage: Stage, launches: int) -> str:
    bound = "at least" if cost.depends_on_data else "about"
    shared = f", in its {launches} launches together" if launches > 1 and not stage.in_repeat else ""
    moved = f"{cost.bytes_read:,} bytes read, {cost.bytes_written:,} written"
    return f"{moved}, {bound} {cost.operations:,} operations{shared}"


def _notes(kernel: str, schedule: str, stage: Stage, costs: Costs) -> Iterator[str]:
    """What a user would want to change, or to know has been done."""
    yield from (f"quadratic: {sentence}" for sentence in costs.quadratic(stage))
    if schedule == "general":
        yield f"general: {costs.place(stage.block)}{kernel} takes one element at a time, with no vectors"
    elif stage.region and stage.region.softmax is None:
        yield f"region: {costs.place(stage.block)}a gradient's weights and their product in one pass; none are kept"
    elif stage.region and stage.region.weighted is None:
        yield f"region: {costs.place(stage.block)}the log-sum-exp of a product in one pass; no scores are kept"
    elif stage.region:
        yield f"region: {costs.place(stage.block)}a product, a softmax and a product in one pass; no scores are kept"


def _account(launch: Launch, work: str) -> str:
    lines = [
        f"kernel {launch.name}",
        f"schedule: {launch.schedule}",
        f"grid: {launch.groups} work-groups of {launch.group_size}",
        f"work: {work}",
        f"options: {' '.join(launch.options)}",
    ]
    if launch.may_fault:
        lines += [f"checked as it runs: {fault.splitlines()[0]}" for fault in launch.faults]
    lines += [f"not {kernel}: {reason}" for kernel, reason in launch.passed_over]
    return "\n   ".join(lines)
