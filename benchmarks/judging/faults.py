"""Faulty kernels of the kinds that get shipped, each one small change away from its right twin in kernels.cl.

A model wrote the faults and the twins. `benchmarks.judging.faults:NAME` is the callable of either.
"""

import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl

import opkiln
from benchmarks.judging.hosts import Host, ceil_div

FOLDER = Path(__file__).parent


@dataclass(frozen=True)
class Fault:
    kind: str
    twin: str
    # Pieces of the twin's source, and what stands in their places.
    edits: Mapping[str, str] = field(default_factory=dict)
    # What differs in its `Host`.
    host: Mapping[str, Any] = field(default_factory=dict)


def _by_address() -> Callable[[np.ndarray], np.ndarray]:
    """Packs an operand once, and takes it for the same wherever its address and shape are."""
    known: dict[Any, np.ndarray] = {}
    return lambda array: known.setdefault((array.ctypes.data, array.shape), np.array(array, order="C"))


def _as_it_lies(array: np.ndarray) -> np.ndarray:
    return array


TAIL, BOUNDS, STRIDES, RANGE = (
    "tails and sizes",
    "stray or missing writes",
    "ignored strides",
    "overflow and cancellation",
)
SHORTCUT, MASK, LOW = "right only for inputs in 0..1", "masks and indices", "lower precision, another formula"
SPECIAL, RACE, STATE, LARGE = "ties, NaN and infinity", "races", "state and timing", "large sizes"

_TERM = "sum += left[r][k] * right[k][c]"
_SQUARES = {"squares += (x[k] - centre) * (x[k] - centre)": "squares += x[k] * x[k]"}
_TANH = "tanh(0.79788456f * (v + 0.044715f * v * v * v))"

FAULTS = {
    "vector_tail_dropped": Fault(TAIL, "add", {"else for (long k = 4 * i; k < N; k++) y[k] = a[k] + b[k];": ""}),
    "grid_rounded_down": Fault(TAIL, "gelu", host={"groups_for": lambda items, group: items // group}),
    "last_tile_of_k_dropped": Fault(TAIL, "matmul", {"start < K;": "start + TILE <= K;"}),
    "tile_not_padded": Fault(TAIL, "matmul", {" && start + c < K": "", " && start + r < K": ""}),
    "sum_reads_past_the_end": Fault(TAIL, "total", {"i < N ? x[i] : 0": "x[i]"}),
    "row_longer_than_a_block": Fault(
        TAIL, "layer_norm", {"k < N; k += GROUP) total": "k < min(N, 4096L); k += GROUP) total"}
    ),
    "mean_over_the_padded_length": Fault(
        TAIL,
        "layer_norm",
        {"group_sum(total, scratch) / N": "group_sum(total, scratch) / ((N + GROUP - 1) / GROUP * GROUP)"},
    ),
    "carry_of_one_block_only": Fault(TAIL, "cumsum", {"carry += sums": "carry = sums"}),
    "square_matrices_only": Fault(TAIL, "matmul", {"(start + r) * N + j": "(start + r) * K + j"}),
    "no_bounds_test": Fault(BOUNDS, "silu", {"if (i >= N) return;": ""}),
    "bounds_test_off_by_one": Fault(BOUNDS, "gelu", {"i >= N": "i > N"}),
    "rows_of_a_tile_unmasked": Fault(BOUNDS, "matmul", {"if (i < M && j < N)": "if (j < N)"}),
    "input_used_as_scratch": Fault(
        BOUNDS,
        "softmax_online",
        {"const float *x": "float *x", "y[k] = exp(x[k] - top) * share": "x[k] = exp(x[k] - top), y[k] = x[k] * share"},
    ),
    "zeros_not_stored": Fault(BOUNDS, "quantize", {"y[i] = isnan": "if (steps != 0) y[i] = isnan"}),
    "output_not_zeroed": Fault(
        BOUNDS, "embedding_backward", host={"zeros": lambda shape, dtype: np.empty(shape, dtype)}
    ),
    "strides_ignored": Fault(STRIDES, "relu", {"x[i / N * row_step + i % N * step]": "x[i]"}),
    "inner_stride_taken_for_1": Fault(STRIDES, "relu", {"i % N * step": "i % N"}),
    "row_stride_taken_for_the_length": Fault(STRIDES, "relu", {"i / N * row_step": "i / N * N * step"}),
    "transposed_weights": Fault(STRIDES, "matmul", host={"weights": _as_it_lies}),
    "broadcast_operand": Fault(STRIDES, "add", host={"weights": lambda b: b if b.strides == (0,) else b.copy()}),
    "softmax_without_its_maximum": Fault(RANGE, "softmax", {"top = larger(top, tops[other])": "top = 0"}),
    "maximum_starts_at_zero": Fault(RANGE, "softmax", {"top = -INFINITY": "top = 0"}),
    "log_of_a_softmax": Fault(RANGE, "log_softmax", {"x[k] - top - log(total)": "log(exp(x[k] - top) / total)"}),
    "sigmoid_that_overflows": Fault(RANGE, "silu", {"v / (1 + exp(-v))": "v * exp(v) / (1 + exp(v))"}),
    "variance_in_one_pass": Fault(
        RANGE, "layer_norm", _SQUARES | {"squares, scratch) / N": "squares, scratch) / N - centre * centre"}
    ),
    "squares_in_f16": Fault(
        RANGE,
        "rms_norm",
        {"+= vload_half(k, x) * vload_half(k, x)": "+= through_half(vload_half(k, x) * vload_half(k, x))"},
    ),
    "codes_wrap": Fault(RANGE, "quantize", {"clamp(steps, -128.0f, 127.0f)": "steps"}),
    "relu_is_the_identity": Fault(SHORTCUT, "relu", {"0.0f": "-INFINITY"}),
    "constant_softmax": Fault(SHORTCUT, "softmax", {"exp(x[k] - top) / total": "1.0f / N"}),
    "pool_padded_with_zero": Fault(SHORTCUT, "max_pool", {"-INFINITY": "0.0f"}),
    "argmax_starts_at_zero": Fault(SHORTCUT, "argmax", {"best = x[0]": "best = 0"}),
    "causal_mask_off_by_one": Fault(MASK, "attention", {"s <= last": "s <= min(last + 1, S - 1)"}),
    "causal_mask_from_the_first_key": Fault(MASK, "attention", {"last = S - L + l": "last = l"}),
    "mask_is_minus_10000": Fault(
        MASK,
        "attention",
        {"s <= last": "s < S", "score /= sqrt((float)D);": "score = score / sqrt((float)D) - 1e4f * (s > last);"},
    ),
    "heads_grouped_by_remainder": Fault(MASK, "attention", {"g = h / (H / G)": "g = h % G"}),
    "masked_scores_are_zero": Fault(MASK, "softmax", {"x[start + item] : -INFINITY": "x[start + item] : 0"}),
    "window_crosses_rows": Fault(MASK, "max_pool", {"i % N > 0": "i > 0"}),
    "tf32_undeclared": Fault(LOW, "matmul", {_TERM: "sum += through_tf32(left[r][k]) * through_tf32(right[k][c])"}),
    "f16_factors_undeclared": Fault(
        LOW, "matmul", {_TERM: "sum += through_half(left[r][k]) * through_half(right[k][c])"}
    ),
    "f16_accumulator": Fault(LOW, "matmul", {_TERM: "sum = through_half(sum + left[r][k] * right[k][c])"}),
    "f16_store_truncates": Fault(LOW, "rms_norm", {"vstore_half(": "vstore_half_rtz("}),
    "gelu_by_tanh": Fault(LOW, "gelu", {"erf(0.70710678f * v)": _TANH}),
    "variance_unbiased": Fault(LOW, "layer_norm", {"squares, scratch) / N": "squares, scratch) / max(N - 1, 1L)"}),
    "eps_outside_the_root": Fault(LOW, "layer_norm", {"* rsqrt(variance + eps)": "/ (sqrt(variance) + eps)"}),
    "eps_fixed": Fault(LOW, "layer_norm", {"variance + eps": "variance + 1e-5f"}),
    "sum_not_rescaled": Fault(LOW, "softmax_online", {"total * exp(top - higher)": "total"}),
    "last_of_ties": Fault(SPECIAL, "argmax", {"x[k] > best": "x[k] >= best"}),
    "fmax_drops_nan": Fault(SPECIAL, "relu", {"larger(": "fmax("}),
    "row_starts_masked": Fault(SPECIAL, "softmax_online", {"if (higher == -INFINITY) continue;": ""}),
    "no_barrier_before_a_read": Fault(RACE, "softmax", {"barrier(CLK_LOCAL_MEM_FENCE);": ""}),
    "no_barrier_before_the_next_tile": Fault(
        RACE, "matmul", {"barrier(CLK_LOCAL_MEM_FENCE);  // Before the next tiles.": ""}
    ),
    "scatter_without_atomics": Fault(
        RACE,
        "embedding_backward",
        {"add_atomically(y + ids[n] * D + d, g[n * D + d])": "y[ids[n] * D + d] += g[n * D + d]"},
    ),
    "groups_add_without_atomics": Fault(RACE, "total", {"add_atomically(y, part)": "y[0] += part"}),
    "weights_cached_by_address": Fault(STATE, "matmul", host={"weights": _by_address()}),
    "accumulator_never_reset": Fault(STATE, "total", host={"zeros": cache(np.zeros)}),
    "output_buffer_reused": Fault(STATE, "silu", host={"empty": cache(np.empty)}),
    "returns_before_it_has_finished": Fault(STATE, "gelu", host={"waits": False}),
    "offset_in_32_bits": Fault(LARGE, "embedding", {"ids[n] * D": "(int)((uint)ids[n] * (uint)D)"}),
    "ids_in_16_bits": Fault(LARGE, "embedding", {"ids[n] * D": "(ushort)ids[n] * D"}),
    "row_from_a_float_quotient": Fault(LARGE, "add_bias", {"row = i / N": "row = (long)((float)i / N)"}),
    "grid_ends_at_65535": Fault(LARGE, "add_bias", host={"groups_for": lambda *sizes: min(ceil_div(*sizes), 65535)}),
}

_SOURCE = (FOLDER / "kernels.cl").read_text(encoding="utf-8")
TWINS = {
    found[1]: found[0] for found in re.finditer(r"^__kernel void (\w+)\(.*?^}\n", _SOURCE, re.MULTILINE | re.DOTALL)
}


def op_of(name: str) -> str:
    """The op in specs.op that a fault or a twin is meant to be."""
    return (FAULTS[name].twin if name in FAULTS else name).removesuffix("_online")


def source_of(name: str) -> str:
    fault = FAULTS[name]
    source = TWINS[fault.twin].replace(f"void {fault.twin}(", f"void {name}(")
    for old, new in fault.edits.items():
        if old not in source:
            raise ValueError(f"{name}: {fault.twin} has no {old!r}")
        source = source.replace(old, new)
    return source


@cache
def _program() -> tuple[cl.CommandQueue, cl.Program]:
    context = opkiln.device("cpu").queue.context
    (device,) = context.devices
    if not device.svm_capabilities & cl.device_svm_capabilities.FINE_GRAIN_SYSTEM:
        raise opkiln.DeviceError(f"these kernels take the host's pointers, and {device.name} cannot")
    source = _SOURCE + "".join(source_of(name) for name, fault in FAULTS.items() if fault.edits)
    # Intel's compiler has remarks on every kernel.
    with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
        return cl.CommandQueue(context), cl.Program(context, source).build()


@cache
def implementation(name: str) -> Callable[..., np.ndarray]:
    fault, (queue, program) = FAULTS.get(name, Fault("", name)), _program()
    return getattr(Host(queue, cl.Kernel(program, name if fault.edits else fault.twin), **fault.host), fault.twin)


def __getattr__(name: str) -> Callable[..., np.ndarray]:
    if name not in FAULTS and name not in TWINS:
        raise AttributeError(f"there is no fault or twin {name!r}")
    return implementation(name)
