"""The backend interface, on an OpenGL ES context."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from opkiln_runtime.abi import Launch
from opkiln_runtime.backends.gles import limits
from opkiln_runtime.backends.gles.context import Context, Handle
from opkiln_runtime.backends.interface import Backend, Memory, Step
from opkiln_runtime.errors import DeviceError, UnsupportedError
from opkiln_runtime.host import Array
from opkiln_runtime.system import forking
from opkiln_runtime.system.bounded import Bounded

_PROGRAMS_KEPT = 1024
# Shaders read and write whole words, and a uniform block is whole vectors of four.
_WORD, _VECTOR = 4, 16


class GlesBackend(Backend):
    """Methods that start with an underscore run on the context's thread."""

    def __init__(self) -> None:
        forking.starting_driver()
        self._context = Context()
        self._gl = self._context.gl
        self.limits = self._context.call(partial(limits.query, self._gl))
        self.traits = self.limits.traits
        self._programs: Bounded[tuple[str, tuple[str, ...]], Handle] = Bounded(_PROGRAMS_KEPT)
        # Every block needs a buffer, even that of an absent tensor.
        self._nothing = self.allocate(_VECTOR)
        atexit.register(self.settle)

    def allocate(self, size: int) -> Any:
        return self._context.call(partial(self._allocate, size))

    def upload(self, data: Array) -> Any:
        return self._context.call(partial(self._upload, data))

    def read(self, buffer: Any, offset: int, into: Array) -> None:
        self._context.call(partial(self._read, buffer, offset, into))

    def write(self, buffer: Any, offset: int, data: Array) -> None:
        self._context.call(partial(self._write, buffer, offset, data))

    def copy(self, source: Any, offset: int, size: int, destination: Any) -> None:
        self._context.call(partial(self._copy, source, offset, size, destination))

    def wait(self) -> None:
        self._context.call(self._gl.glFinish)

    def settle(self) -> None:
        """A driver that is still at work while the process is torn down may crash it."""
        with contextlib.suppress(DeviceError, KeyboardInterrupt):
            if not forking.stranded:
                self.wait()

    def vet(self, launch: Launch) -> None:
        blocks, most = len(_block_positions(launch)), self.limits.storage_blocks
        if blocks > most:
            raise UnsupportedError(f"{launch.name} needs {blocks} storage blocks, and the driver allows {most}")

    def build(self, source: str, launch: Launch, token: int) -> Step:
        program = self._context.call(partial(self._program, source, launch))
        geometry = self.upload(np.frombuffer(launch.geometry + bytes(-len(launch.geometry) % _VECTOR), np.uint8))
        positions = _block_positions(launch)

        def step(memories: Sequence[Memory], slots: Sequence[int]) -> None:
            buffers = [memories[slots[position]].buffer or self._nothing for position in positions]
            self._context.call(partial(self._dispatch, program, geometry, buffers, launch.groups, token))

        return step

    def _allocate(self, size: int) -> Handle:
        gl = self._gl
        name = int(gl.glGenBuffers(1))
        buffer = self._context.own(name, partial(gl.glDeleteBuffers, 1, [name]))
        gl.glBindBuffer(gl.GL_COPY_WRITE_BUFFER, name)
        gl.glBufferData(gl.GL_COPY_WRITE_BUFFER, size + -size % _WORD, None, gl.GL_DYNAMIC_COPY)
        return buffer

    def _upload(self, data: Array) -> Handle:
        buffer = self._allocate(data.nbytes)
        self._write(buffer, 0, data)
        return buffer

    def _write(self, buffer: Handle, offset: int, data: Array) -> None:
        gl = self._gl
        gl.glBindBuffer(gl.GL_COPY_WRITE_BUFFER, buffer.name)
        gl.glBufferSubData(gl.GL_COPY_WRITE_BUFFER, offset, data.nbytes, ctypes.c_void_p(data.ctypes.data))

    def _read(self, buffer: Handle, offset: int, into: Array) -> None:
        gl = self._gl
        gl.glBindBuffer(gl.GL_COPY_READ_BUFFER, buffer.name)
        if mapped := gl.glMapBufferRange(gl.GL_COPY_READ_BUFFER, offset, into.nbytes, gl.GL_MAP_READ_BIT):
            ctypes.memmove(into.ctypes.data, mapped, into.nbytes)
        if not mapped or not gl.glUnmapBuffer(gl.GL_COPY_READ_BUFFER):
            raise DeviceError(f"{self.traits.name} could not read a buffer back")

    def _copy(self, source: Handle, offset: int, size: int, destination: Handle) -> None:
        gl = self._gl
        gl.glBindBuffer(gl.GL_COPY_READ_BUFFER, source.name)
        gl.glBindBuffer(gl.GL_COPY_WRITE_BUFFER, destination.name)
        gl.glCopyBufferSubData(gl.GL_COPY_READ_BUFFER, gl.GL_COPY_WRITE_BUFFER, offset, 0, size)

    def _program(self, source: str, launch: Launch) -> Handle:
        key = source, launch.options
        return self._programs.get(key) or self._programs.remember(key, self._link(source, launch))

    def _link(self, source: str, launch: Launch) -> Handle:
        gl = self._gl
        shader, name = gl.glCreateShader(gl.GL_COMPUTE_SHADER), int(gl.glCreateProgram())
        program = self._context.own(name, partial(gl.glDeleteProgram, name))
        gl.glAttachShader(name, shader)
        # It lives for as long as it is attached.
        gl.glDeleteShader(shader)
        gl.glShaderSource(shader, with_options(source, launch.options))
        gl.glCompileShader(shader)
        gl.glLinkProgram(name)
        if not gl.glGetProgramiv(name, gl.GL_LINK_STATUS):
            log = gl.glGetShaderInfoLog(shader) or gl.glGetProgramInfoLog(name)
            log = log.decode(errors="replace") if isinstance(log, bytes) else log
            flags = " ".join(launch.options)
            raise DeviceError(f"{self.traits.name} could not build kernel {launch.name} with {flags}:\n{log}")
        return program

    def _dispatch(self, program: Handle, geometry: Handle, buffers: Sequence[Handle], groups: int, token: int) -> None:
        gl, most = self._gl, self.limits.groups_per_dispatch
        gl.glUseProgram(program.name)
        gl.glBindBufferBase(gl.GL_UNIFORM_BUFFER, 0, geometry.name)
        for binding, buffer in enumerate(buffers):
            gl.glBindBufferBase(gl.GL_SHADER_STORAGE_BUFFER, binding, buffer.name)
        for first in range(0, groups, most):
            gl.glUniform2i(0, first, token)
            gl.glDispatchCompute(min(groups - first, most), 1, 1)
        gl.glMemoryBarrier(gl.GL_SHADER_STORAGE_BARRIER_BIT | gl.GL_BUFFER_UPDATE_BARRIER_BIT)


def with_options(source: str, options: Sequence[str]) -> str:
    """A shader's text with `-DNAME=value` options defined in it. Nothing may come before its `#version` line."""
    version, _, rest = source.partition("\n")
    defines = [f"#define {option.removeprefix('-D').replace('=', ' ', 1)}" for option in options]
    return "\n".join([version, *defines, "#line 2", rest])


def _block_positions(launch: Launch) -> list[int]:
    """For each storage block, its place among the launch's buffers. The status word comes after them."""
    return [*map(launch.buffers.index, dict.fromkeys(launch.buffers)), *[len(launch.buffers)] * bool(launch.faults)]
