"""The generated C interface, on a device."""

import ctypes as ct
import itertools
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pyopencl as cl
import pytest

import opkiln
from opkiln import ops
from opkiln.frontend.semantics import check_file, check_text
from opkiln.targets.package import generate
from opkiln.testing import check
from opkiln_runtime.backends.opencl import drivers
from tests.targets.c.building import LIBRARY, SANITIZERS, WARNINGS, compile_c, needs_c, run, write_host
from tests.targets.c.calling import TYPES, CError, Host, Number, tensor

ROOT = Path(__file__).parents[3]
EXAMPLE = ROOT / "examples" / "c_host"
OWN = """
op twice(x: f32[*S]) -> (y: f32[*S]) { y = 2 * x }
op look(x: f32[N], at: i32[M], bias: f32[M]?) -> (y: f32[M]) {
    for m in M { y[m] = x[at[m]] + (bias[m] if present(bias) else 0) }
}
op peek(x: f32[N], at: i32[M]) -> (y: f32[M]) {
    for m in M { y[m] = x[at[m] + 1] }
}
op append(inout cache: f32[S, D], key: f32[D], at: i32[1]) -> () {
    for d in D { cache[at[0], d] = key[d] }
}
op same<T: any>(n: int, value: T) -> (y: T[n]) { y = value }
"""
X = np.arange(24, dtype=np.float32)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    wanted = {"softmax", "max_pool2d", "add", "permute", "crop", "tanh_rnn"}
    specs = [LIBRARY / f"{name}.op" for name in ("softmax", "pooling", "elementwise", "movement", "image", "recurrent")]
    modules = [replace(each, ops=tuple(op for op in each.ops if op.name in wanted)) for each in map(check_file, specs)]
    folder = tmp_path_factory.mktemp("host")
    write_host(folder, [*modules, check_text(OWN)])
    return compile_c(folder, folder / "opkiln.c", "host.so", "-shared", "-fPIC")


@pytest.fixture(scope="module")
def host(library):
    opened = Host(library, opkiln.device().queue)
    yield opened
    opened.close()


@needs_c
@pytest.mark.parametrize(
    ("name", "dtype"),
    [("softmax", "f32"), ("max_pool2d", "f16"), ("add", "qi8"), ("permute", "i64"), ("crop", "u8")],
)
def test_an_op_run_from_c_agrees_with_its_spec(host, name, dtype):
    # These two compile parameters in, so that each case takes a build.
    examples = 6 if name in ("max_pool2d", "add") else 20
    check(getattr(ops, name), implementation=partial(host.run, name), types=[dtype], examples=examples)


@needs_c
def test_strides_offsets_and_a_window(host):
    source, target = host.upload(X), host.upload(np.full(30, -1, np.float32))
    x, y = tensor(source, "f32", (3, 4), (-8, 2), 17), tensor(target, "f32", (3, 4), (1, 5), 6)
    host.enqueue("twice", host.args("twice", x=x, y=y), start=(1, 0), extent=(2, 3))
    expected = np.full(30, -1, np.float32)
    expected[6:26].reshape(4, 5).T[1:3, :3] = 2 * X.reshape(3, 8)[::-1, 1::2][1:, :3]
    np.testing.assert_array_equal(host.download(target, "f32"), expected)
    host.enqueue("twice", host.args("twice", x=x, y=y), start=(0, 0), extent=(0, 4))
    np.testing.assert_array_equal(host.download(target, "f32"), expected)
    for start, extent in [((2, 0), (2, 4)), ((-1, 0), (1, 1)), ((0,), (1,)), ((2**63 - 1, 0), (2**63 - 1, 1))]:
        with pytest.raises(CError, match=r"argument \| twice: window has start .* but the output has shape \(3, 4\)"):
            host.enqueue("twice", host.args("twice", x=x, y=y), start=start, extent=extent)


@needs_c
def test_inferring_again_keeps_only_what_the_caller_chose(host):
    args = host.args("add")

    def inferred(dtype, scale=0, zero_point=0):
        args.a = args.b = tensor(None, dtype, (3,), scale=scale, zero_point=zero_point)
        host.call("add_infer", ct.byref(args))
        return TYPES[args.y.type], args.y.scale, args.y.zero_point

    assert inferred("qu8", 0.5, 3) == ("qu8", 0.5, 3)
    assert inferred("qu8", 8, 100) == ("qu8", 8, 100)
    assert inferred("f16") == ("f16", 0, 0)
    assert inferred("qi8", 2, -1) == ("qi8", 2, -1)
    args.y.scale = 4
    assert inferred("qi8", 2, -1) == inferred("qi8", 1, 9) == ("qi8", 4, -1)


@needs_c
def test_a_checked_read_is_reported_once_under_its_ops_name(host):
    np.testing.assert_array_equal(host.run("look", x=X, at=np.int32([5, 0])), [5, 0])
    np.testing.assert_array_equal(host.run("look", x=X, at=np.int32([5, 0]), bias=X[1:3]), [6, 2])
    python = opkiln.compile(OWN)
    for name, at in [("look", 24), ("peek", 23), ("look", -1)]:
        with pytest.raises(IndexError) as expected:
            getattr(python, name).reference(X, np.int32([0, at]))
        with pytest.raises(CError) as raised:
            host.run(name, x=X, at=np.int32([0, at]))
        assert str(raised.value) == f"index | {name}: {expected.value}"
        host.finish()


@needs_c
def test_a_workspace_is_checked_and_an_unordered_queue_keeps_its_launches_in_order(library, host):
    rng = np.random.default_rng(0)
    shapes = {"x": (9, 2, 3), "w": (4, 3), "r": (4, 4), "bias": (4,), "h0": (2, 4)}
    arrays = {name: rng.uniform(-1, 1, shape).astype(np.float32) for name, shape in shapes.items()}
    expected = ops.tanh_rnn.reference(**arrays)
    unordered = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE & host.queue.device.queue_properties
    other = Host(library, cl.CommandQueue(host.queue.context, properties=unordered))
    buffers = {name: other.upload(array) for name, array in arrays.items()}
    args = other.args("tanh_rnn", **{name: tensor(buffers[name], "f32", shape) for name, shape in shapes.items()})
    other.call("tanh_rnn_infer", ct.byref(args))
    for name in ops.tanh_rnn.definition.outputs:
        buffers[name] = other.upload(np.zeros(1000, np.float32))
        getattr(args, name).buffer = buffers[name].int_ptr
    size = other.workspace("tanh_rnn", args)
    assert size == ops.tanh_rnn.plan(**arrays).workspace_bytes > 0
    for workspace, message in [
        (None, f"workspace has no buffer, but this call needs {size} bytes"),
        (other.upload(np.zeros(size - 1, np.uint8)), f"workspace has {size - 1} bytes, but this call needs {size}"),
        (buffers["y"], "workspace overlaps out"),
    ]:
        with pytest.raises(CError, match=message):
            other.enqueue("tanh_rnn", args, workspace)
    workspace = other.upload(np.zeros(size, np.uint8))
    with pytest.raises(CError, match="window must be the whole output, because each step"):
        other.enqueue("tanh_rnn", args, workspace, (0, 0, 0), (1, 2, 4))
    other.enqueue("tanh_rnn", args, workspace)
    other.close()
    y = expected[0] if isinstance(expected, tuple) else expected
    np.testing.assert_allclose(other.download(buffers["y"], "f32")[: y.size], y.ravel(), atol=1e-5)


@needs_c
def test_an_output_may_share_a_buffer_with_an_input_only_where_that_is_safe(host):
    buffer = host.upload(X)

    def twice(x, y):
        host.enqueue("twice", host.args("twice", x=tensor(buffer, "f32", *x), y=tensor(buffer, "f32", *y)))

    twice(((24,),), ((24,),))
    twice(((4, 3), (6, 1), 0), ((4, 3), (6, 1), 3))
    np.testing.assert_array_equal(
        host.download(buffer, "f32", (4, 6)), np.tile(X.reshape(4, 6)[:, :3], 2) * np.repeat([2, 4], 3)
    )
    with pytest.raises(CError, match="softmax: out overlaps x"):
        host.enqueue("softmax", host.args("softmax", x=tensor(buffer, "f32", (24,)), y=tensor(buffer, "f32", (24,))))

    # The window is empty, so that only the verdict is tried.
    views = [
        ((2, 3), strides, offset) for strides in [(3, 1), (1, 2), (7, 2), (-6, 2), (4, -1)] for offset in (6, 7, 12)
    ]
    for x, y in itertools.product(views, views):
        places = [{offset + i * a + j * b for i in range(2) for j in range(3)} for _, (a, b), offset in (x, y)]
        args = host.args("twice", x=tensor(buffer, "f32", *x), y=tensor(buffer, "f32", *y))
        if x != y and places[0] & places[1]:
            with pytest.raises(CError, match="twice: out overlaps x"):
                host.enqueue("twice", args, start=(0, 0), extent=(0, 0))
        else:
            host.enqueue("twice", args, start=(0, 0), extent=(0, 0))


@needs_c
def test_an_inout_tensor_is_updated_in_place_and_held_to_an_outputs_rules(host):
    whole, keys, places = host.upload(X), host.upload(-X), host.upload(np.int32([1, 3]))
    fixed = host.upload(X, cl.mem_flags.READ_ONLY)

    def append(place=0, window=(), **changed):
        given = {"cache": tensor(whole, "f32", (3, 4), offset=4), "key": tensor(keys, "f32", (4,))} | changed
        args = host.args("append", at=tensor(places, "i32", (1,), offset=place), **given)
        host.call("append_infer", ct.byref(args))
        host.enqueue("append", args, start=window, extent=window)
        host.finish()

    append()
    for changed, message in [
        ({"place": 1}, "index . append: "),
        ({"key": tensor(whole, "f32", (4,), offset=2)}, "key overlaps cache"),
        ({"cache": tensor(whole, "f32", (3, 4), (0, 1))}, "cache overlaps itself"),
        ({"cache": tensor(fixed, "f32", (3, 4))}, "cache is read-only"),
        ({"window": (1, 1)}, "takes no window, as it updates cache in place"),
    ]:
        with pytest.raises(CError, match=message):
            append(**changed)
    np.testing.assert_array_equal(host.download(whole, "f32"), [*X[:8], *-X[:4], *X[12:]])


@needs_c
def test_overlap_is_seen_through_sub_buffers_and_host_pointers(host):
    context, array = host.queue.context, np.zeros(4096, np.float32)
    whole = host.upload(array)
    lent = [cl.Buffer(context, cl.mem_flags.USE_HOST_PTR, hostbuf=part) for part in (array, array[1024:])]
    for first, later in [(whole, whole.get_sub_region(4096, 8192)), lent]:
        y = tensor(later, "f32", (8,))
        host.enqueue("twice", host.args("twice", x=tensor(first, "f32", (8,), offset=1016), y=y))
        with pytest.raises(CError, match="out overlaps x"):
            host.enqueue("twice", host.args("twice", x=tensor(first, "f32", (8,), offset=1017), y=y))
    host.finish()


@needs_c
def test_bad_tensors_are_refused_and_nothing_is_written(host):
    source, target = host.upload(X), host.upload(X)
    read_only, write_only = (host.upload(X, flag) for flag in (cl.mem_flags.READ_ONLY, cl.mem_flags.WRITE_ONLY))
    elsewhere = cl.Context([host.queue.device])
    foreign = cl.Buffer(elsewhere, cl.mem_flags.READ_WRITE, 96)
    deep, strange = tensor(source, "f32", (4, 6)), tensor(source, "f32", (4, 6))
    deep.rank, strange.type = 9, 99
    for change, message in [
        ({"x": tensor(source, "f32", (4, 6), offset=1)}, "x has 96 bytes, but this call needs 100"),
        ({"x": tensor(source, "f32", (4, 6), (-6, 1))}, "x starts 72 bytes before its buffer"),
        ({"x": tensor(source, "f32", (4, 6), (2**62, 1))}, "its sizes or parameters are too large to plan"),
        ({"x": tensor(source, "f32", (4, 6), offset=-(2**63))}, "its sizes or parameters are too large to plan"),
        ({"x": tensor(None, "f32", (4, 6))}, "x has no buffer, but this call needs 96 bytes"),
        ({"x": tensor(source, "f32", (4, -6))}, "x has a negative size in its shape (4, -6)"),
        ({"x": tensor(source, "i32", (4, 6))}, "x must have type f32, not i32"),
        ({"x": tensor(source, None, (4, 6))}, "x has no type"),
        ({"x": tensor(foreign, "f32", (4, 6))}, "x is in another OpenCL context than the queue"),
        ({"x": deep}, "x has 9 axes, but the most is 8"),
        ({"x": strange}, "x has the unknown type 99"),
        ({"x": None}, "x is missing from twice(x: f32[*S]) -> (y: f32[*S])"),
        ({"y": None}, "y is missing from twice(x: f32[*S]) -> (y: f32[*S])"),
        ({"y": tensor(target, "f32", (6, 4))}, "out must have shape (4, 6), not (6, 4)"),
        ({"y": tensor(target, "f16", (4, 6))}, "out must have type f32, not f16"),
        ({"y": tensor(target, "f32", (4, 6), (7, 1))}, "out has 96 bytes, but this call needs 108"),
        ({"y": tensor(target, "f32", (4, 6), (5, 1))}, "out overlaps itself: some of its elements share their memory"),
        ({"y": tensor(target, "f32", (4, 6), (0, 1))}, "out overlaps itself: some of its elements share their memory"),
        ({"y": tensor(read_only, "f32", (4, 6))}, "out is read-only"),
        ({"y": tensor(write_only, "f32", (4, 6))}, "out is write-only, but kernels must be able to read it"),
    ]:
        good = {"x": tensor(source, "f32", (4, 6)), "y": tensor(target, "f32", (4, 6))}
        with pytest.raises(CError) as raised:
            host.enqueue("twice", host.args("twice", **good | change))
        assert str(raised.value) == f"argument | twice: {message}"
    np.testing.assert_array_equal(host.download(target, "f32"), X)


@needs_c
def test_mistakes_that_only_c_allows_are_refused(host):
    args = host.args("softmax", x=tensor(None, "f32", (2, 3)))
    assert host.c.opkiln_softmax_infer(None, None) == host.c.opkiln_finish(None, None) == 1
    assert host.c.opkiln_open(None, None, None) == host.c.opkiln_softmax_enqueue(None, ct.byref(args), None, None) == 1
    assert host.c.opkiln_softmax_workspace(host.context, ct.byref(args), None, None) == 1
    args.axis.value = 1
    with pytest.raises(CError, match="softmax: axis has a value, but `given` is false"):
        host.call("softmax_infer", ct.byref(args))
    with pytest.raises(CError, match="x has a scale that must be a positive, finite and normal f32, not 0.0"):
        host.call("softmax_infer", ct.byref(host.args("softmax", x=tensor(None, "qu8", (2,)))))
    with pytest.raises(CError, match="same: value has more than one value"):
        host.run("same", n=2, value=Number(1.0, 1), dtype="f32")
    with pytest.raises(CError, match="same: needs the type of y, which may be bool, i8"):
        host.run("same", n=2, value=1)
    with pytest.raises(CError, match="too large"):
        host.run("same", n=2**62, value=1, dtype="u64")
    assert host.run("same", n=2, value=Number(unsigned_integer=2**64 - 1), dtype="u64").tolist() == [2**64 - 1] * 2
    assert host.c.opkiln_bytes(ct.byref(tensor(None, "f32", (2**62, 2), (2, 1)))) == ct.c_size_t(-1).value


@needs_c
def test_a_context_builds_a_program_once(host):
    """Each program holds a reference to its OpenCL context."""
    host.run("twice", x=X)
    before = host.queue.context.reference_count
    for size in range(1, 24):
        np.testing.assert_array_equal(host.run("twice", x=X[:size]), 2 * X[:size])
    assert host.queue.context.reference_count - before < 5


@needs_c
def test_the_manuals_call_runs(library, host, tmp_path):
    text = (ROOT / "docs" / "c.md").read_text().partition("```c\n")[2].partition("```")[0]
    head = "void call(cl_command_queue queue, cl_mem x_buffer, cl_mem y_buffer, cl_mem scratch)"
    (tmp_path / "call.c").write_text(f'#include "opkiln.h"\n{head} {{\n{text}}}\n')
    linked = compile_c(
        library.parent, tmp_path / "call.c", "call.so", "-shared", "-fPIC", "-Wl,--no-as-needed", library
    )
    x, y, scratch = (host.upload(np.ones((8, 1000), np.float32)) for _ in range(3))
    ct.CDLL(str(linked)).call(*(ct.c_void_p(each.int_ptr) for each in (host.queue, x, y, scratch)))
    np.testing.assert_allclose(host.download(y, "f32"), 1 / 8, rtol=1e-6)


AWKWARD = r"""
# */ /* ??/ ??) é %s %n \
op register(class: f32[long], errno: f32[long]?, new: int = 1, new_: int = 2, NULL: bool = true, int64_t: f32 = 0.5,
            _Bool: int[*] = [],
            c: "??/" | "é\\" | "1LONG" | "2LONG" | "3LONG" = "??/", linux: int = 0,
) -> (this: f32[long], args: f32[long]) {
    require new > 0, "%s %n ??/ ??) */ é {new} LONG"
    this = class * int64_t if c == "??/" and NULL else -class
    args = class + new_
}
op register_infer(x: f32[N]) -> (y: f32[N]) { y = x }
op open(x: f32[N]) -> (y: f32[N]) { y = x }
op ok_add(ok_add: f32[EOF]) -> (OK_INT: f32[EOF]) { OK_INT = ok_add }
""".replace("LONG", "long " + "語" * 900)
CLIENT = r"""
#include <errno.h>
#include <stdio.h>
#include "opkiln.h"
int main(void) {
    static opkiln_register_args args;
    opkiln_error error;
    const int64_t shape[] = {3};
    args.class_ = opkiln_contiguous(NULL, OPKILN_F32, 1, shape);
    if (opkiln_register_infer(&args, &error)) return 1;
    printf("%d %d\n", (int)args.this_.shape[0], (int)opkiln_bytes(&args.args));
    args.new_2_.given = true;
    if (opkiln_register_infer(&args, &error) == OPKILN_ARGUMENT_ERROR) printf("%.37s", error.message);
    return 0;
}
"""


@needs_c
def test_any_name_and_any_text_work_from_c_and_from_cpp(tmp_path):
    write_host(tmp_path, [check_text(AWKWARD)])
    run("cc", "-std=c99", *WARNINGS, "-O2", "-c", "opkiln.c", cwd=tmp_path)
    (tmp_path / "client.c").write_text(CLIENT)
    dialects = [("c", "c99"), ("c", "gnu17"), *[("c++", "c++11"), ("c++", "gnu++20")] * bool(shutil.which("c++"))]
    for language, standard in dialects:
        run("cc", "-x", language, f"-std={standard}", *WARNINGS, "-c", "client.c", cwd=tmp_path)
        program = compile_c(tmp_path, tmp_path / "client.o", "client", tmp_path / "opkiln.o")
        assert run(program) == "3 12\nregister: %s %n ??/ ??) */ é {new} l"


def test_a_c_host_is_only_for_opencl():
    with pytest.raises(opkiln.Error, match="no generator for gles and c"):
        generate([], target="gles", hosts=("c",))


@needs_c
def test_the_example_runs_under_sanitizers(tmp_path):
    """With CMake where there is one, and on the driver that Python has chosen."""
    tools = os.environ | {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}
    if shutil.which("cmake"):
        flags = " ".join([*WARNINGS, *SANITIZERS])
        run("cmake", "-S", EXAMPLE, "-B", tmp_path, f"-DCMAKE_C_FLAGS={flags}", env=tools)
        run("cmake", "--build", tmp_path, env=tools)
    else:
        write_host(tmp_path, [check_file(EXAMPLE / "rows.op")])
        compile_c(tmp_path, EXAMPLE / "main.c", "rows", tmp_path / "opkiln.c", *SANITIZERS)

    libraries = drivers.libraries()
    # Drivers keep their compilers' memory to the end. The planners' own is checked for leaks with no driver.
    settings = {"ASAN_OPTIONS": "detect_leaks=0"}
    if libraries:
        (tmp_path / "vendors").mkdir()
        for number, library in enumerate(libraries):
            (tmp_path / "vendors" / f"{number}.icd").write_text(library)
        settings["OCL_ICD_VENDORS"] = str(tmp_path / "vendors")
    expected = ["25% 25% 50%", "10% 30% 60%", "share: x has shape (2,), but must have 2 axes: [M, N]"]

    def start(_):
        assert run(tmp_path / "rows", tmp_path / "programs", env=os.environ | settings).splitlines() == expected

    # Two processes fill one folder at once, and a third only reads it.
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(start, range(2)))
    (entry,) = (tmp_path / "programs").iterdir()
    written = entry.stat().st_mtime_ns
    start(2)
    assert entry.stat().st_mtime_ns == written
