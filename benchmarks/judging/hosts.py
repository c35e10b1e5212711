"""The Python side of each kernel in kernels.cl: it allocates the output and launches, as a Triton wrapper does."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyopencl as cl

from opkiln_runtime.host import bytes_at

GROUP, TILE = 64, 8


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@dataclass
class Host:
    """The defaults are right. A fault replaces one of them."""

    queue: cl.CommandQueue
    kernel: cl.Kernel
    # Makes an input contiguous.
    packed: Callable[[np.ndarray], np.ndarray] = np.ascontiguousarray
    # The same for the second operand.
    weights: Callable[[np.ndarray], np.ndarray] = np.ascontiguousarray
    empty: Callable[..., np.ndarray] = lambda shape, dtype: np.empty(shape, dtype)
    zeros: Callable[..., np.ndarray] = lambda shape, dtype: np.zeros(shape, dtype)
    groups_for: Callable[[int, int], int] = ceil_div
    waits: bool = True
    _in_flight: deque[Any] = field(default_factory=lambda: deque(maxlen=4))

    def launch(self, items: int, *arguments: Any) -> None:
        """Kernels get the arrays' own addresses, so what they do out of bounds really happens."""

        def passed(value: Any) -> Any:
            if isinstance(value, np.ndarray):
                return cl.SVM(bytes_at(value.ctypes.data, 1, value))
            return np.float32(value) if isinstance(value, float) else np.int64(value)

        if groups := self.groups_for(items, GROUP):
            self.kernel(self.queue, (groups * GROUP,), (GROUP,), *map(passed, arguments))
            self._in_flight.append(arguments * (not self.waits))
            self.queue.finish() if self.waits else self.queue.flush()

    def _map(self, x: np.ndarray, items: int, *more: Any, dtype: Any = None) -> np.ndarray:
        y = self.empty(x.shape, dtype or x.dtype)
        self.launch(items, self.packed(x), y, *more)
        return y

    def add(self, a, b):
        y = self.empty(a.shape, a.dtype)
        self.launch(ceil_div(a.size, 4), self.packed(a), self.weights(b), y, a.size)
        return y

    def relu(self, x):
        y = self.empty(x.shape, x.dtype)
        self.launch(x.size, x, y, *x.shape, *(stride // 4 for stride in x.strides))
        return y

    def gelu(self, x):
        return self._map(x, x.size, x.size)

    silu = gelu

    def add_bias(self, x, bias):
        y = self.empty(x.shape, x.dtype)
        self.launch(x.size, self.packed(x), self.weights(bias), y, *x.shape)
        return y

    def quantize(self, x, scale):
        return self._map(x, x.size, x.size, scale, dtype=np.int8)

    def softmax(self, x):
        return self._map(x, len(x) * GROUP, x.shape[1])

    rms_norm = cumsum = softmax

    def softmax_online(self, x):
        return self._map(x, len(x), *x.shape)

    log_softmax = softmax_online

    def layer_norm(self, x, weight, eps=1e-5):
        y = self.empty(x.shape, x.dtype)
        self.launch(len(x) * GROUP, self.packed(x), self.weights(weight), y, x.shape[1], eps)
        return y

    def total(self, x):
        y = self.zeros((1,), x.dtype)
        self.launch(x.size, self.packed(x), y, x.size)
        return y

    def argmax(self, x):
        y = self.empty((len(x),), np.int64)
        self.launch(len(x), self.packed(x), y, *x.shape)
        return y

    def matmul(self, a, b):
        y = self.empty((len(a), b.shape[1]), a.dtype)
        tiles = ceil_div(y.shape[0], TILE) * ceil_div(y.shape[1], TILE)
        self.launch(tiles * GROUP, self.packed(a), self.weights(b), y, len(a), *b.shape)
        return y

    def attention(self, q, k, v):
        y = self.empty(q.shape, q.dtype)
        self.launch(len(q) * q.shape[1], *map(self.packed, (q, k, v)), y, *q.shape, *k.shape[:2])
        return y

    def max_pool(self, x):
        return self._map(x, x.size, *x.shape)

    def embedding(self, table, ids):
        y = self.empty((len(ids), table.shape[1]), table.dtype)
        self.launch(len(ids) * GROUP, self.packed(table), self.packed(ids), y, table.shape[1])
        return y

    def embedding_backward(self, g, ids, V):
        y = self.zeros((V, g.shape[1]), g.dtype)
        self.launch(len(g), self.packed(g), self.packed(ids), y, *g.shape)
        return y
