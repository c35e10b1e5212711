"""A stand-in for NVIDIA's drivers, under the real `cuda-bindings`. Its GPU is the default OpenCL device.

Device memory is the host's. A stream of its own runs nothing until it is waited for, so a missing wait gives a wrong
value; any other handle stands for one of torch's, and runs at once. Installing it is for good, so it needs a process.
"""

import ctypes
import dataclasses
import itertools
import subprocess
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from pathlib import Path

import pyopencl as cl

import opkiln
from opkiln_runtime import host
from opkiln_runtime.backends.cuda import contexts
from opkiln_runtime.backends.opencl import backend, drivers, programs

_LIBRARY = """
int (*resolver)(const char *, void **);
int cuGetProcAddress_v2(const char *name, void **found, int version, unsigned long flags, int *status) {
    if (status) *status = 0;
    return resolver(name, found);
}
"""
_OUT, CONTEXT, _NO_MEMORY, _NO_CONTEXT, _UNKNOWN = POINTER(c_void_p), 77, 2, 201, 999
_functions = {}


def _exported(*types, anywhere=False):
    """Unless it may be called from `anywhere`, the function needs a current context."""

    def export(function):
        def guarded(*arguments):
            try:
                return (function(driver, *arguments) or 0) if anywhere or driver.contexts else _NO_CONTEXT
            except BaseException as error:
                driver.errors.append(error)
                return _UNKNOWN

        _functions[function.__name__.encode()] = CFUNCTYPE(c_int, *types)(guarded)
        return function

    return export


class Driver:
    def __init__(self):
        self.errors, self.contexts, self.launched, self.graph_launches = [], [], [], 0
        self.blocks, self.kernels, self.queued, self.capturing, self.graphs = {}, [], {}, {}, {}
        self.room, self._handles = 1 << 40, itertools.count(1000)

    def install(self, folder: Path):
        (folder / "cuda.c").write_text(_LIBRARY)
        command = ["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "cuda.c", "-o", "libcuda.so.1"]
        subprocess.run(command, cwd=folder, check=True)
        self._library = ctypes.CDLL(str(folder / "libcuda.so.1"), ctypes.RTLD_GLOBAL)
        self._resolver = CFUNCTYPE(c_int, c_char_p, _OUT)(self._resolve)
        c_void_p.in_dll(self._library, "resolver").value = ctypes.cast(self._resolver, c_void_p).value
        self._name, traits, function = opkiln.device().name, backend._traits, contexts.Context.function

        def as_gpu(device):
            found = traits(device)
            target = found.target._replace(gpu=True, largest_group=1024)
            return dataclasses.replace(found, kind="gpu", target=target, host_alignment=None, shares_memory=False)

        def binary(compiler, source, name, options):
            self.kernels.append((name, compiler.kernel(source, name, options).another(), self._loading))
            return f".entry k{len(self.kernels) - 1}(.param .u64 a)\n{{ mov.b32 %r1, %envreg0; }}\0".encode()

        # The real driver finds the arguments' sizes in the PTX.
        def noting(context, source, launch):
            self._loading = launch
            return function(context, source, launch)

        backend._traits, programs.Programs.binary, contexts.Context.function = as_gpu, binary, noting
        drivers.compute_capability, drivers.is_pocl = lambda _: 75, lambda _: False

    def _resolve(self, name, found):
        found[0] = ctypes.cast(_functions[name], c_void_p) if name in _functions else None
        return 0

    def _submit(self, stream, work):
        if stream in self.capturing:
            self.capturing[stream].append(work)
        elif stream in self.queued:
            self.queued[stream].append(work)
        else:
            work()

    @_exported(c_uint, anywhere=True)
    def cuInit(self, flags):
        assert flags == 0

    @_exported(POINTER(c_int), anywhere=True)
    def cuDeviceGetCount(self, count):
        count[0] = 1

    @_exported(POINTER(c_int), c_int, anywhere=True)
    def cuDeviceGet(self, device, number):
        device[0] = number

    @_exported(POINTER(c_int), c_int, c_int, anywhere=True)
    def cuDeviceGetAttribute(self, value, attribute, device):
        value[0] = {75: 7, 76: 5}[attribute]

    @_exported(c_void_p, c_int, c_int, anywhere=True)
    def cuDeviceGetName(self, name, length, device):
        text = self._name.encode() + b"\0"
        ctypes.memmove(name, text, len(text))

    @_exported(_OUT, c_int, anywhere=True)
    def cuDevicePrimaryCtxRetain(self, context, device):
        context[0] = CONTEXT

    @_exported(c_void_p, anywhere=True)
    def cuCtxPushCurrent(self, context):
        assert context == CONTEXT
        self.contexts.append(context)

    @_exported(_OUT, anywhere=True)
    def cuCtxGetCurrent(self, context):
        context[0] = self.contexts[-1] if self.contexts else None

    @_exported(_OUT)
    def cuCtxPopCurrent(self, context):
        context[0] = self.contexts.pop()

    @_exported(_OUT, c_uint)
    def cuStreamCreate(self, stream, flags):
        stream[0] = handle = next(self._handles)
        self.queued[handle] = []

    @_exported(c_void_p)
    def cuStreamDestroy(self, stream):
        assert not self.queued.pop(stream)

    @_exported(c_void_p)
    def cuStreamSynchronize(self, stream):
        assert stream not in self.capturing
        while self.queued.get(stream):
            self.queued[stream].pop(0)()

    @_exported(POINTER(c_uint64), c_size_t)
    def cuMemAlloc(self, address, size):
        if size + sum(each.size for each in self.blocks.values()) > self.room:
            return _NO_MEMORY
        block = host.empty("u8", (size,))
        block[:], address[0], self.blocks[block.ctypes.data] = 0xAB, block.ctypes.data, block
        return 0

    @_exported(c_uint64)
    def cuMemFree(self, address):
        self.blocks.pop(address)[:] = 0xCD

    def _copy(self, to, source, size, stream):
        self._submit(stream, lambda: ctypes.memmove(to, source, size))

    @_exported(c_uint64, c_void_p, c_size_t, c_void_p)
    def cuMemcpyHtoDAsync(self, *arguments):
        self._copy(*arguments)

    @_exported(c_void_p, c_uint64, c_size_t, c_void_p)
    def cuMemcpyDtoHAsync(self, *arguments):
        self._copy(*arguments)

    @_exported(c_uint64, c_uint64, c_size_t, c_void_p)
    def cuMemcpyDtoDAsync(self, *arguments):
        self._copy(*arguments)

    @_exported(_OUT, c_char_p)
    def cuModuleLoadData(self, module, text):
        assert text.endswith(b"%r1, 0; }")
        module[0] = next(self._handles)

    @_exported(_OUT, c_void_p, c_char_p)
    def cuModuleGetFunction(self, function, module, name):
        function[0] = int(name[1:]) + 1

    @_exported(c_void_p, *[c_uint] * 7, c_void_p, _OUT, c_void_p)
    def cuLaunchKernel(self, function, groups, _y, _z, group, _down, _deep, shared, stream, pointers, extra):
        name, kernel, launch = self.kernels[function - 1]
        geometry, count = ctypes.string_at(pointers[0], len(launch.geometry)), len(launch.buffers) + bool(launch.faults)
        addresses = [c_uint64.from_address(pointers[1 + n]).value for n in range(count)]
        token = ctypes.string_at(pointers[count + 1], 4) if launch.faults else None
        self.launched.append((name, stream, addresses))

        def run():
            kernel.set_arg(0, geometry)
            for position, address in enumerate(addresses, 1):
                kernel.set_arg(position, cl.SVM(host.bytes_at(address, 1, None)) if address else None)
            if token:
                kernel.set_arg(count + 1, token)
            cl.enqueue_nd_range_kernel(cl.CommandQueue(kernel.context), kernel, (groups * group,), (group,)).wait()

        self._submit(stream, run)

    @_exported(c_void_p, c_int)
    def cuStreamBeginCapture(self, stream, mode):
        self.capturing[stream] = []

    @_exported(c_void_p, _OUT)
    def cuStreamEndCapture(self, stream, graph):
        graph[0] = handle = next(self._handles)
        self.graphs[handle] = self.capturing.pop(stream)

    @_exported(_OUT, c_void_p, c_uint64)
    def cuGraphInstantiateWithFlags(self, ready, graph, flags):
        ready[0] = handle = next(self._handles)
        self.graphs[handle] = self.graphs[graph]

    @_exported(c_void_p)
    def cuGraphDestroy(self, graph):
        del self.graphs[graph]

    @_exported(c_void_p)
    def cuGraphExecDestroy(self, ready):
        del self.graphs[ready]

    @_exported(c_void_p, c_void_p)
    def cuGraphLaunch(self, ready, stream):
        self.graph_launches += 1
        for work in self.graphs[ready]:
            self._submit(stream, work)


driver = Driver()
