"""Puts the same calls to an op's C planner and to its Python one. No device is involved."""

from dataclasses import dataclass, field
from pathlib import Path

from opkiln.ir.types import STORABLE
from opkiln_runtime import ArgumentError
from opkiln_runtime.abi import Layout, Target
from opkiln_runtime.calls import binding, planning
from opkiln_runtime.dtypes import CODES
from tests.targets.c.building import compile_c, run, write_host

TYPES = [None, *map(str, STORABLE)]
CPU, GPU = Target(False, 8, 4096, 1 << 19, 8), Target(True, 132, 1024, 49152, 1, matrix_units=True)
TOO_LARGE = "its sizes or parameters are too large to plan"


@dataclass(frozen=True)
class Call:
    op: object
    # Layouts and values by parameter, and those of `dtype`, `out_scale` and `out_zero_point` after a "$".
    given: dict
    target: Target = CPU
    # With these, launches are compared too. Without, the outputs are inferred.
    out: dict = field(default_factory=dict)
    window: tuple | None = None


class Probe:
    def __init__(self, folder, modules, *flags, **selection):
        self.package = write_host(folder, modules, **selection)
        self.names = [op.name for module in modules for op in module.ops]
        listed = ", ".join(f"&op_{name}_definition" for name in self.names)
        (folder / "ops.h").write_text(f"static const ok_op *const ops[] = {{{listed}}};\n")
        self._program = compile_c(folder, Path(__file__).with_name("probe.c"), "probe", *flags)

    def answers(self, calls):
        lines = [" ".join(map(str, [self.names.index(call.op.definition.name), *_words(call)])) for call in calls]
        answers = run(self._program, input="\n".join(lines)).split("\n")[:-1]
        assert len(answers) == len(calls)
        return answers


def _ints(values):
    return [-1] if values is None else [len(values), *values]


def _tensor(layout):
    if layout is None:
        return [0, 0, 0, 0, 0]
    quantization = (float(layout.scale).hex(), layout.zero_point) if layout.dtype in CODES else (0, 0)
    return [TYPES.index(layout.dtype), len(layout.shape), *layout.shape, *layout.strides, layout.offset, *quantization]


def _words(call):
    definition, given = call.op.definition, call.given
    words = [*map(int, call.target[:5]), int(call.target.matrix_units), int(bool(call.out))]
    words += _ints(call.window and [each.start for each in call.window])
    words += _ints(call.window and [each.stop - each.start for each in call.window])
    for parameter in definition.parameters:
        value = given.get(parameter.name)
        if parameter.kind == "tensor":
            words += _tensor(value)
        elif parameter.kind in ("ints", "choice"):
            words += _ints(value.encode() if isinstance(value, str) else value)
        elif isinstance(value, float):
            words += [1, value.hex(), 0, 0]
        elif value is None:
            words += [0, 0, 0, 0]
        else:
            words += [1, 0, int(value), 0] if value < 1 << 63 else [1, 0, 0, value - (1 << 64)]
    for number, name in enumerate(definition.outputs):
        asked = [TYPES.index(None if number else given.get("$dtype")), 0, 0]
        quantization = [float(given.get("$out_scale", 0)).hex(), given.get("$out_zero_point", 0)]
        words += _tensor(call.out[name]) if call.out else asked + quantization
    return words


def python_answer(call):
    """What `c_probe.c` must print."""
    definition = call.op.definition
    given = call.given | ({"$out": tuple(call.out.values())} if call.out else {})
    try:
        bound = binding.bind_matched(definition, given, data=False)
        outputs = planning.infer(definition, bound)
        window = planning.partial_window(definition, call.window, outputs)
        planned = planning.plan_launches(definition, bound, window, call.target)
    except ArgumentError as error:
        # C has no `out_scale` and no `dev.tensor` to speak of.
        message = str(error).replace("the call needs out_scale=", "it needs a scale")
        message = message.replace("the call needs out_zero_point=", "it needs a scale and a zero point")
        return message.replace("out_scale is for", "a scale is for").partition("; dev.tensor")[0]
    launches = planned.launches if call.out else ()
    return "\t".join([str(planned.workspace_bytes), *map(_output, outputs.values()), *map(_launch, launches)])


def _output(layout: Layout):
    quantization = f" {layout.scale} {layout.zero_point}" if layout.dtype in CODES else ""
    return f"{layout.dtype} {layout.shape} {layout.strides}{quantization}"


def _launch(launch):
    faults = (int(launch.may_fault), launch.faults[0]) if launch.faults else ()
    grid = launch.groups, launch.group_size
    return " ".join(map(str, (launch.name, *launch.options, *grid, launch.geometry.hex(), *launch.buffers, *faults)))
