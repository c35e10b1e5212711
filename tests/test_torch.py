"""Ops inside torch."""

import copy
import functools
import pickle

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

import opkiln
from opkiln import ops
from opkiln.torch import wrap

TEXT = """
op scaled<T: float>(x: T[M, N], w: T[N], bias: T[N]?, lambda: float = 1.0) -> (y: T[M, N]) {
    for m in M, n in N {
        y[m, n] = tanh(lambda * x[m, n] * w[n]) + (bias[n] ?? 0)
    }
}

op best<T: float>(x: T[M, N]) -> (top: T[M], at: i64[M], squares: T[M]) {
    require N > 0, "a row is empty"
    for m in M {
        at[m] = argmax(x[m, k] for k in N)
        top[m] = max(x[m, k] for k in N)
        squares[m] = sum(x[m, k] * x[m, k] for k in N)
    }
}

op pairs<T: float>(x: T[M, N], extra: int in 0.. = 0) -> (y: T[M, N // 2 + extra]) {
    for m in M, n in N // 2 + extra {
        y[m, n] = (x[m, 2 * n] ?? 0) * (x[m, 2 * n + 1] ?? 0)
    }
}

op append<T: float>(inout cache: T[S, D], key: T[D], at: i64[1]) -> (old: T[D]) {
    for d in D {
        old[d] = cache[at[0], d]
        cache[at[0], d] = key[d]
    }
}

op double<T: float>(inout x: T[N]) -> () {
    x = 2 * x
}

op look_up<T: float>(table: T[V], ids: i64[N]) -> (y: T[N]) {
    for n in N {
        y[n] = table[ids[n]]
    }
}
"""


@functools.cache
def own(name):
    return wrap(getattr(opkiln.compile(TEXT), name))


def normal(*shape, dtype=torch.float64, grad=False):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, dtype=torch.float64).to(dtype).requires_grad_(grad)


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()


def test_any_strides_are_used_where_they_lie(monkeypatch):
    backend, x = opkiln.device()._backend, normal(6, 8, dtype=torch.float32)
    borrow, lent = backend.borrow, []
    monkeypatch.setattr(backend, "borrow", lambda data, written: lent.append(data) or borrow(data, written))
    for view in x, x.T, x[1::2, 3:], x[0].expand(3, 8), x[2, 3]:
        for _ in range(2):
            lent.clear()
            y = wrap(ops.add)(view, view)
            assert_close(y, view + view)
            for tensor in view, y:
                assert any(0 <= tensor.data_ptr() - data.ctypes.data < data.nbytes for data in lent)
    assert_close(wrap(ops.add)(x[:0], x[:1]), x[:0])
    assert_close(wrap(ops.add)(torch.complex(x, x).conj().imag, x), torch.zeros_like(x))


@pytest.mark.parametrize(
    "name",
    [
        "bool",
        "int8",
        "int16",
        "int32",
        "int64",
        "uint8",
        "uint16",
        "uint32",
        "uint64",
        "float16",
        "bfloat16",
        "float32",
        "float64",
    ],
)
def test_every_type(name):
    x = torch.arange(6).reshape(2, 3).to(getattr(torch, name))
    y = wrap(ops.copy)(x)
    assert (y.dtype, y.tolist()) == (x.dtype, x.tolist())


def test_settings_numbers_and_named_outputs():
    x, w = normal(3, 4), normal(4)
    assert_close(own("scaled")(x, w=w, lambda_=0.5), torch.tanh(0.5 * x * w))
    assert_close(wrap(ops.add)(x.float(), 2), x.float() + 2)
    assert_close(wrap(ops.fill)((2, 3), 1.5), torch.full((2, 3), 1.5))
    for dtype in torch.bfloat16, "bf16":
        assert_close(wrap(ops.cast)(x.float(), dtype=dtype), x.bfloat16())
    image = x.float()[None, None]
    assert_close(wrap(ops.max_pool2d)(image, kernel=2, stride=(1, 2)), torch.max_pool2d(image, 2, (1, 2)))
    assert_close(own("best")(x).at, x.argmax(1))
    assert own("pairs")(x.to("meta"), 3).shape == (3, 5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: own("scaled")(x, x[0, 1:]), r"scaled: w has shape \(3,\)"),
        (lambda x: own("scaled")(x, x[0].float()), "must have the same type"),
        (lambda x: own("scaled")(x), "scaled: w is missing"),
        (lambda x: own("scaled")(x, x[0], w=x[0]), "w is given twice"),
        (lambda x: own("scaled")(x, x[0], out=x), "no parameter 'out' inside torch"),
        (lambda x: own("pairs")(x, 1, 2), "at most 2 positional"),
        (lambda x: own("pairs")(x.numpy()), "x must be a torch tensor"),
        (lambda x: own("pairs")(x.to_sparse()), "to_dense"),
        (lambda x: own("pairs")(x.cdouble()), "unknown type"),
        (lambda x: wrap(ops.add)(x.int(), 1.5), "b is 1.5, which torch.int32 cannot hold"),
        (lambda x: wrap(ops.add)(x.byte(), -1), "b is -1"),
        (lambda x: torch.func.jvp(own("pairs"), (x,), (x,)), "pairs: x has a tangent"),
        (lambda x: wrap(torch.add), "takes an op"),
    ],
)
def test_a_wrong_call_is_refused_by_name(call, message):
    with pytest.raises(opkiln.ArgumentError, match=message):
        call(normal(3, 4))


def test_a_result_is_on_the_device_of_its_tensors():
    with FakeTensorMode():
        x = torch.empty(2, 2, device="cuda")
        assert wrap(ops.add)(x, 1).device == x.device
        with pytest.raises(opkiln.ArgumentError, match="a and b must be on one device, but are on cuda:0 and cpu"):
            wrap(ops.add)(x, torch.empty(2, 2))


def test_an_index_out_of_range_is_an_index_error():
    table = normal(4, grad=True)
    with pytest.raises(IndexError, match="look_up"):
        own("look_up")(table, torch.tensor([1, 4]))
    assert_close(own("look_up")(table, torch.tensor([1, 3])), table[[1, 3]])


def test_a_module_that_holds_a_wrapped_op_copies_and_pickles():
    module = torch.nn.Module()
    module.op = wrap(ops.add)
    assert copy.deepcopy(module).op is pickle.loads(pickle.dumps(module)).op is wrap(ops.add)


def test_sizes_stay_symbolic(fresh_compiler):
    counter, pairs, best = CompileCounterWithBackend("aot_eager"), own("pairs"), own("best")

    @torch.compile(fullgraph=True, dynamic=True, backend=counter)
    def model(x):
        return wrap(ops.mul)(best(pairs(x, extra=x.shape[0])).squares, 2)

    for shape in (3, 8), (5, 13), (9, 6):
        x = normal(*shape)
        assert_close(model(x), 2 * (x[:, : shape[1] // 2 * 2].unflatten(1, (-1, 2)).prod(2) ** 2).sum(1))
    assert counter.frame_count == 1


def test_an_inout_tensor_is_a_mutated_argument(fresh_compiler):
    append, double = own("append"), own("double")

    def step(cache, key, at):
        old = append(cache, key, at)
        double(cache[:, 0])
        return old + cache[0]

    key, at = normal(2), torch.tensor([1])
    torch.library.opcheck(append, (normal(3, 2), key, at))
    expected = normal(3, 2)
    expected[1] = key
    expected[:, 0] *= 2
    for run in step, torch.compile(step, fullgraph=True, backend="aot_eager"):
        cache = normal(3, 2)
        assert_close(run(cache, key, at), normal(3, 2)[1] + expected[0])
        assert_close(cache, expected)

    saved = normal(2)
    y = (normal(2, grad=True) * saved).sum()
    double(saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()
    with pytest.raises(opkiln.ArgumentError, match="append: key requires grad"):
        append(cache, normal(2, grad=True), at)
    with pytest.raises(IndexError):
        append(cache, key, at + 2)


def test_gradients_of_the_first_and_second_order():
    arguments = normal(3, 4, grad=True), normal(4, grad=True), normal(4, grad=True) * 2, 0.7
    assert torch.autograd.gradcheck(own("scaled"), arguments, fast_mode=True)
    assert torch.autograd.gradgradcheck(own("scaled"), arguments, fast_mode=True)
    # Only one input wants its gradient, one is absent, and one output holds integers.
    assert torch.autograd.gradcheck(own("scaled"), (normal(3, 4), normal(4, grad=True)), fast_mode=True)
    assert torch.autograd.gradcheck(own("best"), (normal(3, 4, grad=True),), fast_mode=True)


def test_it_passes_opcheck():
    torch.library.opcheck(own("scaled"), (normal(4, 3).T, normal(4, grad=True)))
    torch.library.opcheck(own("best"), (normal(3, 4, grad=True),))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.sweep)])
def test_a_training_step_compiles_whole_with_dynamic_sizes(fresh_compiler, backend):
    counter = CompileCounterWithBackend(backend)

    def loss(x, w):
        return own_best(own_scaled(x.T, w, lambda_=0.5)).squares.sum()

    own_scaled, own_best = own("scaled"), own("best")
    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend=counter)
    for rows, columns in (3, 4), (7, 5):
        x, w = normal(columns, rows), normal(columns, grad=True)
        expected = (torch.tanh(0.5 * x.T * w) ** 2).sum()
        assert_close(found := compiled(x, w), expected)
        assert_close(torch.autograd.grad(found, w), torch.autograd.grad(expected, w))
    assert counter.frame_count == 1


def test_what_watches_torchs_ops_sees_a_call_that_has_been_made_before():
    class Watcher(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function.name())
            return function(*args, **kwargs or {})

    x, seen = torch.ones(3), []
    wrap(ops.tanh)(x)
    with Watcher():
        wrap(ops.tanh)(x)
    with torch.profiler.profile() as profile:
        wrap(ops.tanh)(x)
    for names in seen, [each.name for each in profile.events()]:
        assert any(name.startswith("opkiln::tanh") for name in names)


def attended(q, k, v):
    return (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v


def heads(length=5):
    return [normal(1, 2, length + n, 4)[:, :, n:].requires_grad_() for n in range(3)]


def names_in(run):
    with torch.profiler.profile() as profile:
        run()
    names = [each.name for each in profile.events()]
    stem = wrap(ops.attention)._qualname
    return [name.removeprefix(stem) for name in names if name.startswith("opkiln::")], names


def test_attentions_backward_pass_reads_what_its_forward_pass_saved():
    attention, given, seed = wrap(ops.attention), heads(), normal(1, 2, 5, 4)
    y = attention(*given)
    assert_close(y, attended(*given))
    assert_close(torch.autograd.grad(y, given, seed), torch.autograd.grad(attended(*given), given, seed))
    own, everything = names_in(lambda: torch.autograd.grad(attention(*given), given, seed))
    assert own == ["_saving", "_saving_grad_0_1_2"]
    assert "aten::zeros" not in everything
    with torch.no_grad():
        assert names_in(lambda: attention(*given))[0] == [""]


def test_a_second_gradient_reaches_through_what_was_saved():
    (q, k, v), found = heads(), []
    for function in wrap(ops.attention), attended:
        (first,) = torch.autograd.grad(function(q, k.detach(), v.detach()).square().sum(), q, create_graph=True)
        found.append(torch.autograd.grad(first.square().sum(), q))
    assert_close(*found)


def test_an_op_that_saves_results_compiles_whole_and_exports_as_itself(fresh_compiler):
    class Model(torch.nn.Module):
        def forward(self, q, k, v):
            return wrap(ops.attention)(q, k, v).square().sum()

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(Model(), fullgraph=True, dynamic=True, backend=counter)
    for given in heads(5), heads(7):
        expected = torch.autograd.grad(attended(*given).square().sum(), given)
        assert_close(torch.autograd.grad(compiled(*given), given), expected)
    assert counter.frame_count == 1
    assert "_saving" in counter.graphs[0].code
    assert "_saving" not in torch.export.export(Model(), tuple(given)).graph_module.code


def test_an_op_with_no_derivative_still_runs_forwards():
    op = opkiln.compile("op f(x: f32[N]) -> (y: f32[N]) {\n    y = bitcast(bitcast(x, u32) >> 0, f32)\n}").f
    y = wrap(op)(x := normal(3, dtype=torch.float32, grad=True))
    assert_close(y, x)
    with pytest.raises(opkiln.SpecError, match="bitcast"):
        y.sum().backward()
