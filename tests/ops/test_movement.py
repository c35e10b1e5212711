import numpy as np
import pytest

import opkiln
from opkiln import ArgumentError, ops
from opkiln_runtime.host import HostTensor
from tests.ops.drawing import DTYPES, INTEGERS, LAYOUTS, QUANTIZED, TYPES, both_ways, matrix
from tests.ops.expecting import assert_holds, assert_same_bits, laid_out, quantization, real, stored


def any_bits(draw, type_, shape):
    """A tensor in which every bit pattern may occur, NaNs with a payload among them."""
    x = draw.tensor(type_, shape)
    if type_ != "bool":
        stored(x).reshape(-1).view(np.uint8)[:] = draw.random.integers(0, 256, stored(x).nbytes)
    return x


def zero(x):
    return x.zero_point if isinstance(x, HostTensor) else 0


@matrix(type_=TYPES, kernels=["f16", "qu8"])
def test_copy_and_reshape(run, draw, type_):
    shape = draw.shape(0)
    x = any_bits(draw, type_, shape)
    assert_same_bits(run("copy", x), stored(x))
    target = draw.choice(shape[::-1], (-1,), (1, -1, *shape[:1]))
    assert_same_bits(run("reshape", x, target), stored(x).reshape(target))


@matrix(type_=TYPES, kernels=["bf16", "u8"])
def test_permute(run, draw, type_):
    x = any_bits(draw, type_, draw.shape(1, 5))
    order = draw.random.permutation(stored(x).ndim)
    order = tuple((order - len(order) * draw.random.integers(2, size=len(order))).tolist())
    assert_same_bits(run("permute", x, order), stored(x).transpose(order))


@matrix(
    type_=TYPES,
    mode=("constant", "reflect", "symmetric", "edge", "wrap"),
    kernels=[("qi8", "constant"), ("f16", "reflect"), ("u8", "symmetric")],
    examples=4,
)
def test_pad(run, draw, type_, mode):
    x = any_bits(draw, type_, draw.shape())
    before, after = (draw.integers(stored(x).ndim, 0, 7) for _ in range(2))
    options = {"constant_values": zero(x)} if mode == "constant" else {}
    expected = np.pad(stored(x), list(zip(before, after, strict=True)), mode, **options)
    assert_same_bits(run("pad", x, before, after, mode=mode), expected)


@matrix(type_=TYPES, kernels=["f64"], examples=12)
def test_slice_and_flip(run, draw, type_):
    shape = draw.shape()
    x, axis = any_bits(draw, type_, shape), draw.axis(shape)
    start, stop = ([draw.choice(0, size, -1, 1, -size - 1, 2**63 - 1, -(2**63)) for size in shape] for _ in range(2))
    forward = [len(range(size)[first:end]) > 0 for first, end, size in zip(start, stop, shape, strict=True)]
    step = [draw.choice(1, 2, 2**62) * (1 if each else -1) for each in forward]
    assert_same_bits(run("slice", x, start, stop, step), stored(x)[tuple(map(slice, start, stop, step))])
    assert_same_bits(run("flip", x, axis), np.flip(stored(x), axis))


def test_every_slice_of_a_short_row():
    x = np.arange(3, dtype=np.int32)
    for start, stop, step in np.ndindex(9, 9, 5):
        if step != 2:
            actual = ops.slice.reference(x, [start - 4], [stop - 4], [step - 2])
            assert_same_bits(actual, x[start - 4 : stop - 4 : step - 2])


@matrix(type_=TYPES, kernels=["i16", "qu8"])
def test_concat(run, draw, type_):
    shape = list(draw.shape())
    a, axis = any_bits(draw, type_, shape), draw.axis(shape)
    shape[axis] = draw.choice(2, 0, 21)
    b = any_bits(draw, type_, shape)
    if type_ in QUANTIZED:
        assert_holds(run("concat", a, b, axis), np.concatenate([real(a), real(b)], axis), type_, quantization(a))
    else:
        assert_same_bits(run("concat", a, b, axis), np.concatenate([a, b], axis))


@matrix(
    types=[(each, "i32") for each in TYPES] + [("f32", each) for each in INTEGERS],
    kernels=[(("f16", "u8"),), (("bool", "i32"),)],
)
def test_gather(run, draw, types):
    shape = draw.shape()
    x, axis = any_bits(draw, types[0], shape), draw.axis(shape)
    indices = draw.tensor(types[1], draw.shape(0, 2))
    indices[...] = draw.random.integers(0 if types[1][0] == "u" else -shape[axis], shape[axis], indices.shape)
    assert_same_bits(run("gather", x, indices, axis), np.take(stored(x), indices.astype(int), axis))


@both_ways
@pytest.mark.parametrize("indices", [np.int64([3]), np.int64([-4]), np.int64([2**32]), np.uint64([2**64 - 1])], ids=str)
def test_gather_refuses_an_index_out_of_range(run, indices):
    with pytest.raises(IndexError):
        run("gather", np.float32([1, 2, 3]), indices)


@matrix(types=[("f32", "i64"), ("f16", "u8"), ("i8", "i32"), ("u64", "i16")], kernels=[(("f32", "i64"),)])
def test_scatter_add(run, draw, types):
    shape = draw.shape()
    axis, count = draw.axis(shape), draw.choice(0, 5, 700)
    indices = draw.random.integers(0 if types[1][0] == "u" else -shape[axis], shape[axis], count)
    x, updates = (
        draw.random.integers(0, 3, size).astype(DTYPES[types[0]])
        for size in (shape, np.take(np.empty(shape), indices, axis).shape)
    )
    expected = x.copy()
    np.add.at(np.moveaxis(expected, axis, 0), indices, np.moveaxis(updates, axis, 0))
    assert_same_bits(run("scatter_add", x, indices.astype(DTYPES[types[1]]), updates, axis), expected)


def test_scatter_add_gives_the_same_bits_every_time():
    random = np.random.default_rng(0)
    indices, updates = random.integers(0, 7, 300_000), random.standard_normal(300_000, "f4")
    assert_same_bits(*(ops.scatter_add(np.zeros(7, "f4"), indices, updates) for _ in range(2)))


@both_ways
@pytest.mark.parametrize("indices", [np.int64([3]), np.int64([-4]), np.int64([2**32])], ids=str)
def test_scatter_add_refuses_an_index_out_of_range(run, indices):
    with pytest.raises(IndexError, match="out of range"):
        run("scatter_add", np.float32([1, 2, 3]), indices, np.float32([1]))


@matrix(type_=TYPES, layout=LAYOUTS, kernels=[("qu8", "NHWC"), ("f32", "NCHW")], examples=4)
def test_space_to_batch_and_back(run, draw, type_, layout):
    block = (2, 3)
    images, channels, rows, columns = draw.integer(1, 3), draw.length(), draw.integer(2, 3), draw.choice(2, 18)
    pad = draw.integers(4, 0, 1)
    x = any_bits(draw, type_, (images, channels, rows * 2 - pad[0] - pad[2], columns * 3 - pad[1] - pad[3]))
    padded = np.pad(stored(x), [(0, 0), (0, 0), pad[::2], pad[1::2]], constant_values=zero(x))
    expected = np.concatenate([padded[..., u::2, v::3] for u, v in np.ndindex(block)])
    actual = run("space_to_batch", laid_out(x, layout), block, pad, layout)
    assert_same_bits(actual, laid_out(expected, layout))
    dealt = x._replace(array=actual) if type_ in QUANTIZED else actual
    assert_same_bits(run("batch_to_space", dealt, block, pad, layout), stored(laid_out(x, layout)))


@matrix(type_=TYPES, layout=LAYOUTS, kernels=[("qi8", "NCHW")], examples=4)
def test_upsample_zeros(run, draw, type_, layout):
    x, pad = any_bits(draw, type_, draw.shape(4, 4)), draw.integers(4, 0, 3)
    *outer, rows, columns = stored(x).shape
    spread = np.full((*outer, rows * 2 - 1, columns * 3 - 2), zero(x), stored(x).dtype)
    spread[..., ::2, ::3] = stored(x)
    expected = np.pad(spread, [(0, 0), (0, 0), pad[::2], pad[1::2]], constant_values=zero(x))
    assert_same_bits(run("upsample_zeros", laid_out(x, layout), (2, 3), pad, layout), laid_out(expected, layout))


def test_copy_and_fill_write_a_box():
    device = opkiln.device()
    expected = np.zeros((4, 5), np.float32)
    y = device.tensor(expected.copy())
    ops.copy(device.tensor(np.ones((2, 3), np.float32)), out=y[1:3, 2:])
    ops.fill((4, 5), 7.0, out=y, window=(slice(2, 4), slice(0, 3)))
    expected[1:3, 2:], expected[2:, :3] = 1, 7
    assert_same_bits(y.numpy(), expected)


@pytest.mark.parametrize(
    ("name", "shape", "arguments", "message"),
    [
        ("reshape", (4,), [(-1, -1)], "only one -1"),
        ("reshape", (0,), [(0, -1)], "leaves its -1 open"),
        ("reshape", (4,), [(3,)], "as many elements"),
        ("pad", (0,), [(1,), (0,), 0, "edge"], "empty axis"),
        ("slice", (4,), [(0,), (4,), (0,)], "step must not be 0"),
        ("space_to_batch", (1, 1, 3, 4), [(2, 2)], "padded height"),
        ("batch_to_space", (3, 1, 2, 2), [(2, 2)], "number of images"),
        ("batch_to_space", (4, 1, 2, 2), [(2, 2), (3, 0, 2, 0)], "crop exceeds"),
    ],
)
def test_impossible_shapes_are_refused(name, shape, arguments, message):
    with pytest.raises(ArgumentError, match=message):
        getattr(ops, name)(np.zeros(shape, np.float32), *arguments)
