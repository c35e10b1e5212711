"""A GL context on a thread of its own.

A context is current in one thread at a time, and a thread has one current context. So any thread may hand work to
this one, and a context that the application has made current is never disturbed.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

from opkiln_runtime.backends.gles import egl
from opkiln_runtime.backends.interface import OutOfMemoryError
from opkiln_runtime.errors import DeviceError, Error

Result = TypeVar("Result")

_GL_OUT_OF_MEMORY = 0x0505
_Request = tuple[Callable[[], Any], Future[Any]]


class Handle:
    """One of GL's objects, which is deleted once nothing refers to this."""

    __slots__ = ("__weakref__", "name")

    def __init__(self, name: int) -> None:
        self.name = name


class Context:
    def __init__(self) -> None:
        self._requests: SimpleQueue[_Request | weakref.ref[Handle]] = SimpleQueue()
        self._deleters: dict[weakref.ref[Handle], Callable[[], None]] = {}
        opened: Future[Any] = Future()
        threading.Thread(target=self._serve, args=(opened,), name="opkiln-gles", daemon=True).start()
        # GL's functions. Only what `call` runs may use them.
        self.gl: Any = opened.result()

    def call(self, work: Callable[[], Result]) -> Result:
        """Runs GL commands, after all that were handed over before."""
        done: Future[Result] = Future()
        self._requests.put((work, done))
        return done.result()

    def own(self, name: int, delete: Callable[[], None]) -> Handle:
        # The callback is no Python code, in which a Ctrl-C would be lost.
        handle = Handle(name)
        self._deleters[weakref.ref(handle, self._requests.put)] = delete
        return handle

    def _serve(self, opened: Future[Any]) -> None:
        try:
            opened.set_result(egl.open_context())
        except Exception as error:  # The opening thread raises it.
            opened.set_exception(error)
            return
        while True:
            self._answer(self._requests.get())

    def _answer(self, request: _Request | weakref.ref[Handle]) -> None:
        work, done = request if isinstance(request, tuple) else (self._deleters.pop(request), Future())
        try:
            result = work()
            # An application may have turned PyOpenGL's own check off.
            if code := self.gl.glGetError():
                raise _failure(code, "")
        except Error as error:
            done.set_exception(error)
        except Exception as error:  # The caller raises it.
            code = getattr(error, "err", None)
            function = getattr(getattr(error, "baseOperation", None), "__name__", "")
            done.set_exception(_failure(code, function) if code else error)
        else:
            done.set_result(result)


def _failure(code: int, function: str) -> DeviceError:
    if code == _GL_OUT_OF_MEMORY:
        return OutOfMemoryError("the OpenGL ES driver is out of memory")
    return DeviceError(f"the OpenGL ES driver reports error 0x{code:04X}{f' from {function}' if function else ''}")
