"""What the judge catches besides wrong values, and what it lets pass."""

import textwrap
import threading
import time
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis.database import InMemoryExampleDatabase

from opkiln.testing import check
from tests.testing.spoiled import compiled

double = compiled("op double(x: f32[M, N]) -> (y: f32[M, N]) { y = x + x }")
product = compiled(
    """op product(a: f32[M, K] in -2.0..2.0, b: f32[K, N] in -2.0..2.0) -> (y: f32[M, N]) {
        for i in M, j in N { y[i, j] = sum(a[i, k] * b[k, j] for k in K) }
    }"""
)
total = compiled("op total(x: f32[N]) -> (y: f32[]) { y = sum(x[k] for k in N) }")

LIBRARIES = {"numpy": np, "torch": torch}
libraries = pytest.mark.parametrize("tensors", LIBRARIES)


def beyond(tensor, more):
    """A flat view that goes past a contiguous tensor's end, as a raw pointer does."""
    array = np.asarray(tensor)
    return np.lib.stride_tricks.as_strided(array, (array.size + more,), (array.itemsize,))


def failure(implementation, tensors="numpy", op=double, **more):
    with pytest.raises(AssertionError) as raised:
        check(op, implementation=implementation, tensors=tensors, examples=60, where=filled, **more)
    return str(raised.value)


def filled(call):
    return all(each.size for each in call.values())


def replayed(text, implementation):
    with np.errstate(all="ignore"):
        exec(textwrap.dedent(text.partition("\n\n")[2]), {"implementation": implementation})


@libraries
def test_a_right_kernel_passes_however_it_gets_its_output(tensors):
    seen = set()

    def returning(x):
        seen.add(type(x))
        y = LIBRARIES[tensors].empty_like(x)
        y[...] = x + x
        return y

    def writing(x, out):
        out[...] = x + x

    def writing_by_name(x, y):
        y[...] = x + x

    for each in (returning, writing, writing_by_name, lambda out, first: writing(first, out)):
        assert check(double, implementation=each, tensors=tensors, examples=12).cases == 12
    assert seen == {np.ndarray if tensors == "numpy" else torch.Tensor}


@libraries
def test_a_changed_input(tensors):
    def in_place(x):
        x[-1, -1] = 12345
        return x * 2

    assert "it changed its input, at x[0, 0]" in failure(in_place, tensors)


@libraries
def test_a_write_past_an_output_that_it_allocates(tensors):
    def overrunning(x):
        y = LIBRARIES[tensors].empty(tuple(x.shape), dtype=x.dtype)
        y[...] = x + x
        beyond(y, 1)[-1] = 0
        return y

    assert "1 byte past the end of a tensor of 4 bytes that it had allocated" in failure(overrunning, tensors)


def test_a_write_past_an_output_that_it_is_given():
    def overrunning(x, out):
        assert out.flags.c_contiguous
        out[...] = x + x
        beyond(out, 3)[-1] = 0

    assert "it wrote 3 elements past the end of y" in failure(overrunning)


@libraries
def test_unwritten_elements(tensors):
    def only_nonzero(x):
        y = LIBRARIES[tensors].empty_like(x)
        y[x != 0] = (x + x)[x != 0]
        return y

    assert "it was never written" in failure(only_nonzero, tensors)


@libraries
def test_a_result_left_from_an_earlier_call(tensors):
    def caching():
        known = []

        def cached(x):
            if not known or known[0] is not x:
                known[:] = x, x + x
            return known[1]

        return cached

    text = failure(caching(), tensors)
    assert "This is the y of the call before" in text
    with pytest.raises(AssertionError):
        replayed(text, caching())
    replayed(text, lambda x: x + x)


def test_a_result_that_the_next_call_overwrites():
    buffers = {}

    def reusing(x):
        return np.add(x, x, out=buffers.setdefault(x.shape, x.copy()))

    assert "it overwrote the y that it had returned" in failure(reusing)


def test_a_view_of_an_input_is_a_fine_result():
    same = compiled("op same(x: f32[M, N]) -> (y: f32[M, N]) { y = x }")
    assert check(same, implementation=lambda x: x, examples=10).cases == 10


@libraries
def test_ignored_strides(tensors):
    def flat(x):
        return (beyond(x, 0) * 2).reshape(x.shape)

    text = failure(flat, tensors)
    assert "look at how it takes strides" in text
    replayed(text, lambda x: x + x)


def test_a_layout_that_is_refused_is_no_fault():
    def strict(x):
        assert x.flags.c_contiguous, "x must be contiguous"
        return x + x

    assert "only on plain tensors, after AssertionError: x must be contiguous" in str(
        check(double, implementation=strict, examples=30)
    )


def test_work_that_goes_on_after_the_call():
    def early(x):
        y, own = np.empty_like(x), x.copy()
        threading.Thread(target=lambda: (time.sleep(0.02), np.add(own, own, out=y))).start()
        return y

    assert "still being written after the call had returned" in failure(early)


def test_a_result_that_varies_from_run_to_run():
    seen = Counter()

    def flaky(x):
        seen[x.tobytes()] += 1
        return x + x + (x.size > 2000 and seen[x.tobytes()] == 7)

    assert "it has a race or keeps some state" in failure(flaky)


@libraries
def test_an_inout_tensor_may_change_where_the_spec_says(tensors):
    append = compiled(
        """op append(inout cache: f32[B, S, D], key: f32[B, D], at: i64[B] in 0..S) -> () {
            for b in B, d in D { cache[b, at[b], d] = key[b, d] }
        }"""
    )

    def right(cache, key, at):
        cache[np.arange(len(at)), at] = key

    def one_early(cache, key, at):
        right(cache, key, (at - 1).clip(0))

    def one_more(cache, key, at):
        right(cache, key, at)
        cache[len(at) // 2, cache.shape[1] // 3, cache.shape[2] // 3] = 12345

    large = {"examples": 0, "shapes": [{"cache": (3, 50_001, 70), "key": (3, 70), "at": (3,)}]}
    for calls in ({"examples": 15}, large):
        assert check(append, implementation=right, tensors=tensors, **calls).cases
        for wrong in (one_early, one_more, lambda cache, key, at: None):
            with pytest.raises(AssertionError, match=r"cache\[.* expected"):
                check(append, implementation=wrong, tensors=tensors, where=filled, **calls)


def test_a_compiled_function_runs_compiled():
    def wrong_backend(graph, inputs):
        return lambda *given: [each + 1 for each in graph(*given)]

    kernel = torch.compile(lambda x: x + x, backend=wrong_backend)
    with pytest.raises(AssertionError, match="expected"):
        check(double, implementation=lambda x: kernel(x), tensors="torch", examples=0, shapes=[{"x": (3, 4)}])


def test_a_device_that_torch_lacks_is_named():
    with pytest.raises(ValueError, match="torch cannot use the device 'abacus'"):
        check(double, implementation=lambda x: x + x, tensors="torch", device="abacus")


def tf32_product(a, b):
    a, b = ((np.array(each).view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32) for each in (a, b))
    return a @ b


def f16_product(a, b):
    terms = a.astype(np.float16)[:, :, None] * b.astype(np.float16)[None]
    return np.add.accumulate(terms, axis=1)[:, -1].astype(np.float32)


@pytest.mark.parametrize(("kernel", "enough", "too_little"), [(tf32_product, "tf32", ()), (f16_product, "f16", "tf32")])
def test_a_lower_precision_passes_only_if_it_is_declared(kernel, enough, too_little):
    report = check(product, implementation=kernel, precision=enough, examples=40, where=filled)
    assert 0.2 < report.shares["f32"] <= 1
    assert "expected" in failure(kernel, op=product, precision=too_little)


def test_a_declared_precision_still_catches_a_dropped_term():
    assert "expected" in failure(
        lambda a, b: f16_product(a, b * (np.arange(len(b)) != 5)[:, None]), op=product, precision="f16"
    )


def test_precisions_are_known_and_do_not_clash():
    with pytest.raises(ValueError, match="a precision is one of tf32"):
        check(product, implementation=np.matmul, precision="1e-3")
    with pytest.raises(ValueError, match="declare one of them"):
        check(product, implementation=np.matmul, precision=["tf32", "f16"])


def test_one_running_total_is_a_fair_way_to_sum():
    def running(x):
        return np.add.accumulate(np.append(np.float32(0), x))[-1]

    assert check(total, implementation=running, examples=100).shares["f32"] <= 1


def test_a_failure_is_tried_first_the_next_time():
    def rarely_wrong(x):
        shapes.append(x.shape)
        return x + x + (x.shape[1] > 100)

    parent, shapes = settings(), []
    settings.register_profile("keeping", parent, derandomize=False, database=InMemoryExampleDatabase())
    before = settings.get_current_profile_name()
    settings.load_profile("keeping")
    try:
        failure(rarely_wrong)
        shapes.clear()
        failure(rarely_wrong, seed=1)
    finally:
        settings.load_profile(before)
    assert shapes[0][0] == 1
    assert shapes[0][1] > 100
