"""The public C interface through ctypes, on pyopencl's queues and buffers."""

import ctypes as ct
import re

import numpy as np
import pyopencl as cl

from opkiln.ir.types import STORABLE
from opkiln_runtime.dtypes import CODES, numpy_dtype, type_name
from opkiln_runtime.host import HostTensor

TYPES = [None, *map(str, STORABLE)]
STATUSES = ("ok", "argument", "index", "device", "memory")


class CError(Exception):
    """Its text is the status and then the message."""


def struct(**fields):
    return type("Struct", (ct.Structure,), {"_fields_": list(fields.items())})


Tensor = struct(
    buffer=ct.c_void_p,
    type=ct.c_int,
    rank=ct.c_int,
    shape=ct.c_int64 * 8,
    strides=ct.c_int64 * 8,
    offset=ct.c_int64,
    scale=ct.c_float,
    zero_point=ct.c_int32,
    inferred=struct(type=ct.c_int, scale=ct.c_float, zero_point=ct.c_int32),
)
Ints = struct(values=ct.POINTER(ct.c_int64), count=ct.c_size_t)
Number = struct(real=ct.c_double, integer=ct.c_int64, unsigned_integer=ct.c_uint64)
Options = struct(workspace=ct.c_void_p, window_start=Ints, window_extent=Ints)
_C_TYPES = {
    "opkiln_tensor": Tensor,
    "opkiln_ints": Ints,
    "opkiln_number": Number,
    "int64_t": ct.c_int64,
    "double": ct.c_double,
    "bool": ct.c_bool,
    "const char *": ct.c_char_p,
}


def ints(values):
    return Ints((ct.c_int64 * len(values))(*values), len(values))


def tensor(buffer, dtype, shape, strides=None, offset=0, scale=0, zero_point=0):
    strides = [int(np.prod(shape[d + 1 :])) for d in range(len(shape))] if strides is None else strides
    address = buffer and buffer.int_ptr
    return Tensor(address, TYPES.index(dtype), len(shape), tuple(shape), tuple(strides), offset, scale, zero_point)


def _converted(c_type, value):
    if hasattr(c_type, "given"):
        return c_type(_converted(c_type._fields_[0][1], value), True)
    if c_type is Number and not isinstance(value, Number):
        return Number(real=value) if isinstance(value, float) else Number(integer=value)
    return ints(value) if c_type is Ints else value.encode() if isinstance(value, str) else value


class Host:
    """A compiled C host with a context on one queue."""

    def __init__(self, library, queue):
        self.c, self.queue = ct.CDLL(str(library)), queue
        self.c.opkiln_bytes.restype = ct.c_size_t
        self._header = library.with_name("opkiln.h").read_text()
        self.context = ct.c_void_p()
        self.call("open", ct.c_void_p(queue.int_ptr), ct.byref(self.context))

    def close(self):
        self.c.opkiln_close(self.context)

    def call(self, function, *arguments):
        error = ct.create_string_buffer(2048)
        if status := getattr(self.c, f"opkiln_{function}")(*arguments, error):
            raise CError(f"{STATUSES[status]} | {error.value.decode()}")

    def args(self, op, **values):
        """The op's struct, laid out as the header declares it."""
        body = self._header.partition(f"}} opkiln_{op}_args;")[0].rpartition("typedef struct {")[2]
        fields = {}
        for optional, plain, name in re.findall(r"^    (?:struct \{ (\w+) .*\}|(.*?)) ?(\w+);", body, re.MULTILINE):
            fields[name] = struct(value=_C_TYPES[optional], given=ct.c_bool) if optional else _C_TYPES[plain]
        given = {name: _converted(fields[name], value) for name, value in values.items() if value is not None}
        return struct(**fields)(**given)

    def upload(self, array, flags=cl.mem_flags.READ_WRITE):
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        return cl.Buffer(self.queue.context, flags | cl.mem_flags.COPY_HOST_PTR, hostbuf=data) if data.size else None

    def download(self, buffer, dtype, shape=-1):
        data = np.empty(buffer.size if buffer else 0, np.uint8)
        if buffer:
            cl.enqueue_copy(self.queue, data, buffer)
        return data.view(numpy_dtype(dtype)).reshape(shape)

    def workspace(self, op, args):
        size = ct.c_size_t(123)
        self.call(f"{op}_workspace", self.context, ct.byref(args), ct.byref(size))
        return size.value

    def enqueue(self, op, args, workspace=None, start=(), extent=()):
        options = Options(workspace and workspace.int_ptr, ints(start), ints(extent))
        self.call(f"{op}_enqueue", self.context, ct.byref(args), ct.byref(options))

    def finish(self):
        self.call("finish", self.context)

    def run(self, op, *, dtype=None, out_scale=0, out_zero_point=0, **values):
        """Calls an op whose output is `y` on arrays, as a C program would."""
        buffers = []
        for name, value in values.items():
            if isinstance(value, np.ndarray | HostTensor):
                array, *facts = value if isinstance(value, HostTensor) else (value, type_name(value.dtype), 0, 0)
                buffers.append(self.upload(array))
                values[name] = tensor(buffers[-1], facts[0], array.shape, None, 0, *facts[1:])
        y = tensor(None, dtype and type_name(dtype), (), scale=out_scale, zero_point=out_zero_point)
        args = self.args(op, y=y, **values)
        self.call(f"{op}_infer", ct.byref(args))
        result = self.upload(np.full(self.c.opkiln_bytes(ct.byref(args.y)), 0x7B, np.uint8))
        args.y.buffer = result and result.int_ptr
        workspace = self.upload(np.full(self.workspace(op, args), 0x7B, np.uint8))
        self.enqueue(op, args, workspace)
        self.finish()
        name = TYPES[args.y.type]
        array = self.download(result, name, args.y.shape[: args.y.rank])
        return HostTensor(array, name, args.y.scale, args.y.zero_point) if name in CODES else array
