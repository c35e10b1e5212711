"""The C planners must refuse, infer and launch exactly as the Python ones do."""

import itertools
import math
import re
from dataclasses import replace
from random import Random

import pytest

from opkiln.frontend.semantics import check_file, check_text
from opkiln.host.intrinsics import INTRINSICS
from opkiln.ir.expressions import FALSE, Named, Symbol, walk
from opkiln.ir.operations import ELEMENTWISE, STRUCTURAL
from opkiln.ir.program import Require
from opkiln.ir.types import BY_NAME, STORABLE
from opkiln.targets.c import host as c_host
from opkiln.targets.text import environment
from opkiln.testing.drawing import arrangement, cases, solving, strategies
from opkiln.testing.drawing.subject import Subject
from opkiln_runtime import layouts
from opkiln_runtime.abi import Layout
from tests.targets.c.building import LIBRARY, SANITIZERS, needs_c
from tests.targets.c.probing import CPU, GPU, TOO_LARGE, Call, Probe, python_answer

LIMITS = solving.Limits(work=1 << 24, turns=40)
HOSTILE = [2**31 - 1, 2**31, 2**32 + 1, 2**40, 2**62, 2**63 - 1]


def valid_calls(op, rng, count):
    """Pairs of a call to infer, and the same call with its outputs, in any layouts."""
    subject = Subject(op)
    statics = strategies.host_statics(subject, STORABLE, 4, 0, LIMITS, {})
    for number in range(count):
        size = solving.SIZES[number % len(solving.SIZES)]
        draft = solving.construct(subject.unknowns, statics[number % len(statics)], rng, LIMITS, size)
        if not (case := draft and cases.outline(subject, draft)):
            continue
        views = arrangement.draw_views(rng, rng.choice(arrangement.STYLES), list(case.inputs), list(case.outputs))
        shapes = {each.shape for each in case.outputs.values()}
        has_window = op.definition.windows and len(shapes) == 1 and rng.random() < 0.25
        placed = arrangement.Arrangement(views, arrangement.draw_margins(rng, *shapes) if has_window else ())
        inputs, out = (
            {name: placed.view(name).lay_out(each, 0)[0] for name, each in tensors.items()}
            for tensors in (case.inputs, case.outputs)
        )
        given = {**inputs, **case.settings}
        options = {f"${name}": value for name, value in case.options.items()}
        # C can only name the type of an output, and not that of an input that is left out.
        if options.get("$dtype") != next(iter(out.values())).dtype:
            options.pop("$dtype", None)
        yield Call(op, given | options), Call(op, given, out=out, window=replace(case, arrangement=placed).window)


def changed(call, rng, numbers):
    """The call with one of its integers replaced, or with an axis or element more or fewer."""
    name = rng.choice([name for name in call.given if name[0] != "$"])
    value, number = call.given[name], rng.choice(numbers)

    def varied(vector):
        position = rng.randrange(max(len(vector), 1))
        return rng.choice([(*vector[:position], number, *vector[position + 1 :])] * 4 + [vector[1:], (*vector, 1)])

    if isinstance(value, Layout):
        shape = tuple(map(abs, varied(value.shape)[:8]))
        strides = tuple(min(each, 2**63 - 1) for each in layouts.contiguous(value.dtype, shape).strides)
        retyped = value._replace(dtype=rng.choice(["f32", "u8", "bool"]), scale=1.0, zero_point=0)
        value = rng.choice([value._replace(shape=shape, strides=strides)] * 5 + [retyped])
    elif isinstance(value, tuple):
        value = varied(value)
    elif isinstance(value, str):
        value += "?"
    elif not isinstance(value, bool):
        value = type(value)(number)
    return replace(call, given=call.given | {name: value})


def assert_as_in_python(calls, answers):
    found = []
    for call, answer in zip(calls, answers, strict=True):
        expected = python_answer(call)
        if answer != expected:
            agreeing = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(answer, expected, strict=False))
            start = max(len(list(agreeing)) - 100, 0)
            found.append(f"{call}\n     C: {answer[start:][:200]}\nPython: {expected[start:][:200]}")
    assert not found, f"{len(found)} of {len(calls)} calls differ:\n" + "\n".join(found[:: len(found) // 8 + 1])


@needs_c
def test_the_whole_library_compiles_and_plans_as_python_does(tmp_path):
    """One test, so that several workers do not each compile the library."""
    probe = Probe(tmp_path, [check_file(path) for path in sorted(LIBRARY.glob("*.op"))])
    # Drawn calls are seldom long enough to be split.
    long = layouts.contiguous("f32", (2, 200_000))
    calls = [Call(probe.package.softmax, {"x": long}, target, {"y": long}) for target in (CPU, GPU)]
    codes = layouts.contiguous("qu8", (2,), 0.5, 200)
    calls += [Call(probe.package.cast, {"x": codes, "$dtype": name}) for name in ("qi8", "qi16")]
    for name in probe.names:
        rng = Random(name)
        for inferred, placed in valid_calls(getattr(probe.package, name), rng, 12):
            calls += [inferred, placed, replace(placed, target=GPU)]
            calls += [changed(each, rng, [0, 1, 2, 5, 9, -1, -3]) for each in (inferred, inferred, placed)]
    answers = probe.answers(calls)
    assert_as_in_python(calls, answers)

    launched = {
        (call.op.definition.name, call.target) for call, text in zip(calls, answers, strict=True) if "-D" in text
    }
    assert launched == set(itertools.product(probe.names, (CPU, GPU)))
    kernels = " ".join(set(re.findall(r"\t(\w+) -D", "".join(answers))))
    for schedule in ("map", "transpose", "stencil", "row", "column", "split_row", "contraction"):
        assert all(re.search(rf"_{schedule}\w*_{form}\b", kernels) for form in ("cpu", "gpu")), schedule
    assert sum(not text[0].isdigit() for text in answers) > len(calls) // 10


@needs_c
def test_a_gradients_own_schedules_and_saved_results_plan_as_in_python(tmp_path):
    derived = "op norm = grad(layer_norm)\nop saves = saving(attention)\nop reads = grad(saves, wrt = q)"
    probe = Probe(tmp_path, [check_text(f"import attention\nimport normalisation\n{derived}", "training")])
    calls = []
    for name in probe.names:
        for inferred, placed in valid_calls(getattr(probe.package, name), Random(name), 8):
            calls += [inferred, placed, replace(placed, target=GPU)]
    # Drawn calls are seldom large enough for one pass to take rows and columns.
    for shape, target in itertools.product([(130, 64), (4096, 2048), (300, 4100), (64, 9000)], (CPU, GPU)):
        x, weight = layouts.contiguous("f32", shape), layouts.contiguous("f32", shape[1:])
        out = {"grad_x": x, "grad_weight": weight, "grad_bias": weight}
        calls.append(Call(probe.package.norm, {"x": x, "weight": weight, "grad_y": x}, target, out))
    answers = probe.answers(calls)
    assert_as_in_python(calls, answers)
    assert all(f"two_way_{form}" in "".join(answers) for form in ("cpu", "gpu"))


# For each op: its parameters, and expressions for the host to work out.
ARITHMETIC = {
    "reals": (
        "<T: float>(x: T[N], a: T, b: T",
        "a + b; a - b; a * b; a / b; a // b; a % b; -a; abs(a); sign(a); a < b; a <= b; a == b; max(a, 1.0)",
    ),
    "rounded": (
        "<T: float>(x: T[N], a: T",
        "floor(a); ceil(a); trunc(a); round(a); sqrt(a); isnan(a); isinf(a); i32(a); u64(a); f16(a); bf16(a);"
        "bitcast(f16(a), i16); bitcast(bf16(a), u16); bitcast(f32(a), u32); bitcast(f64(a), i64); f32(atan2(a, -1.0))",
    ),
    "wholes": (
        "<T: integer>(x: T[N], a: T, b: T",
        "a + b; a - b; a * b; a // b; a % b; a ** b; -a; abs(a); sign(a); min(a, b); max(a, b)",
    ),
    "bits": (
        "<T: integer>(x: T[N], a: T, b: T",
        "a & b; a | b; a ^ b; ~a; a << b; a >> b; a < b; a != b; u8(a); f32(a); i64(a);"
        "saturate(a * b, T); saturate(a + b, T); saturate(a - b, T); saturate(a, u16); popcount(a);"
        "bitcast(u16(a), f16) * 3; bitcast(i16(a), bf16); bitcast(i32(a), f32); bitcast(u64(a), f64)",
    ),
    "loops": (
        "(x: f32[*S], v: int[*], n: int",
        "sum(v[k] for k in n if v[k] > 0); argmax(v[k] for k in n); argmin(f32(v[k]) for k in n);"
        "fold((b, a + b * v[k]) for k in n with a, b = (2, 3))[0];"
        "sum(f32(v[k // 99]) / 7 for k in 99 * n);"
        "fold(acc * 2 + v[k] for k in n with acc = 1); [v[k] * k for k in n]; v // 2; v % 3; -v; sum(s[0] for *s in S);"
        "max(v[k] for k in n) if n > 1 and any(v[k] == 3 for k in n) else prod(v[k] for k in n)",
    ),
}


def showing(name):
    """An op that refuses every call, with the values of its expressions as the message."""
    signature, expressions = ARITHMETIC[name]
    vectors = [each.strip().startswith(("[", "v ", "-v")) for each in expressions.split(";")]
    lets = [f"let shown_{number} = {each}" for number, each in enumerate(expressions.split(";"))]
    uses = [f"f32(shown_{number}{'[i]' * vector})" for number, vector in enumerate(vectors)]
    body = "\n".join([*lets, f"for i in 9 {{ y[i] = {' + '.join(uses)} }}"])
    module = check_text(f"op {name}{signature}) -> (y: f32[9]) {{\n{body}\n}}", name)
    (op,) = module.ops
    named = {each.name: each for each in walk(op.body[0].stores[0].value) if isinstance(each, Named | Symbol)}
    message = [part for number in range(len(lets)) for part in (" ", named[f"shown_{number}"])]
    return replace(module, ops=(replace(op, steps=(*op.steps, Require(FALSE, tuple(message[1:])))),))


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    wanted = {
        "softmax",
        "add",
        "permute",
        "crop",
        "avg_pool2d",
        "pad",
        "slice",
        "gather",
        "resize",
        "reshape",
        "matmul",
    }
    specs = [
        LIBRARY / f"{name}.op" for name in ("softmax", "elementwise", "movement", "pooling", "image", "contraction")
    ]
    modules = [replace(each, ops=tuple(op for op in each.ops if op.name in wanted)) for each in map(check_file, specs)]
    return Probe(tmp_path_factory.mktemp("sanitized"), [*modules, *map(showing, ARITHMETIC)], *SANITIZERS)


def hostile_calls(op):
    rng = Random(op.definition.name)
    numbers = [*HOSTILE, *(-each for each in HOSTILE)]
    for inferred, placed in valid_calls(op, rng, 12):
        yield from (replace(changed(inferred, rng, numbers), target=target) for target in (CPU, GPU) * 4)
        for name, layout in placed.given.items():
            if isinstance(layout, Layout):
                strides = tuple(rng.choice([stride, stride, rng.choice(numbers)]) for stride in layout.strides)
                moved = layout._replace(strides=strides, offset=rng.choice([0, 0, *numbers[:4], -(2**63)]))
                yield replace(placed, given=placed.given | {name: moved}, target=rng.choice((CPU, GPU)))


def arithmetic_calls(package):
    reals = [0.0, -0.0, 0.1, -2.5, 3.5, 1e-7, 1e16, 65504.0, 65520.0, -1e30, 1e300, math.inf, math.nan]
    for name in ("f16", "bf16", "f32", "f64"):
        x = layouts.contiguous(name, (1,))
        yield from (Call(package.reals, {"x": x, "a": a, "b": b}) for a in reals for b in reals)
        yield from (Call(package.rounded, {"x": x, "a": a}) for a in reals)
    for name in ("i8", "i32", "u32", "i64", "u64"):
        low, high = BY_NAME[name].limits
        values = [each for each in (low, -7, -1, 0, 1, 3, 31, 64, 300, high) if each >= 0 or low]
        for op, a, b in itertools.product((package.wholes, package.bits), values, values):
            yield Call(op, {"x": layouts.contiguous(name, (1,)), "a": a, "b": b})
    for v in [(), (3,), (1, -4, 3, 3, -4), (2, 5)]:
        yield Call(package.loops, {"x": layouts.contiguous("f32", (2, 3)), "v": v, "n": len(v)})


@needs_c
def test_under_sanitizers_host_arithmetic_is_pythons_and_what_overflows_is_refused(sanitized):
    calls = list(arithmetic_calls(sanitized.package))
    answers = sanitized.answers(calls)
    assert_as_in_python(calls, answers)
    assert "wholes: 2 -4 -3 -1 2 -1 1 1 -1 -1 3" in answers

    ops = [getattr(sanitized.package, name) for name in sanitized.names if name not in ARITHMETIC]
    calls = [call for op in ops for call in hostile_calls(op)]
    kept = [pair for pair in zip(calls, sanitized.answers(calls), strict=True) if not pair[1].endswith(TOO_LARGE)]
    assert_as_in_python(*zip(*kept, strict=True))
    assert len(calls) // 2 < len(kept) < len(calls) - 50
    assert any("-DINDEX=64" in answer for _, answer in kept)


def test_every_intrinsic_and_operation_has_a_c_definition():
    source = c_host.helpers(environment(None), ())
    defined = set(re.findall(r"^OK_HELPER \w+ ok_(\w+)\(", source, re.MULTILINE))
    with_call = set(re.findall(r"^OK_HELPER \w+ ok_(\w+)\(\s*ok_call \*c", source, re.MULTILINE))
    assert set(INTRINSICS) - with_call == set()
    # These are printed as C's own operators, or as `ok_at`. Only laws have `close`.
    assert set(STRUCTURAL) - defined == {"select", "element", "rank"}
    assert {name for name in ELEMENTWISE if f"case OK_OP_{name.upper()}:" not in source} == {
        "and",
        "or",
        "not",
        "close",
    }
