"""Checked reads: kernels note a fault in a status word, and the next wait raises it."""

from __future__ import annotations

import threading

import numpy as np

from opkiln_runtime.backend import Backend, Memory


class Status:
    """One thread's status word, so that a fault is raised in the thread whose call it spoiled."""

    def __init__(self, backend: Backend) -> None:
        self.memory = Memory(backend.upload(np.zeros(4, np.uint8)), 4)
        self.thread = threading.current_thread()
        self.lock = threading.Lock()
        # Whether a launch that may fault has been queued since the word was last read.
        self.unread = False


class Faults:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._lock = threading.Lock()
        # By token. 0 means that nothing went wrong.
        self._messages = [""]
        self._tokens: dict[tuple[str, ...], int] = {}
        self._local = threading.local()
        self._words: list[Status] = []

    def token(self, messages: tuple[str, ...]) -> int:
        """The token for a launch whose faults have these messages."""
        with self._lock:
            if messages not in self._tokens:
                first = len(self._messages)
                self._messages += messages
                self._tokens[messages] = first
            return self._tokens[messages]

    def status(self) -> Status:
        """The calling thread's word."""
        status: Status | None = getattr(self._local, "status", None)
        if status is None:
            status = self._local.status = Status(self._backend)
            with self._lock:
                self._words = [each for each in self._words if each.unread or each.thread.is_alive()] + [status]
        return status

    def check(self, also: Status | None = None, *, every_thread: bool = False) -> None:
        """Raises, once, a fault of this thread's calls, of a thread that has ended, or in `also`."""
        for status in self._words:
            if status.unread and (
                every_thread
                or status is also
                or status.thread is threading.current_thread()
                or not status.thread.is_alive()
            ):
                self._read(status)

    def _read(self, status: Status) -> None:
        word = np.zeros(1, np.uint32)
        with status.lock:
            self._backend.read(status.memory.buffer, 0, word.view(np.uint8))
            if word[0]:
                self._backend.write(status.memory.buffer, 0, np.zeros(4, np.uint8))
            status.unread = False
        if word[0]:
            raise IndexError(self._messages[word[0]])
