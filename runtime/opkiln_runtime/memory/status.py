"""Checked reads: a run notes a fault in a status word of its own, and the next wait raises it."""

from __future__ import annotations

import collections
import functools
import threading
from collections.abc import Iterable

import numpy as np

from opkiln_runtime.backends.interface import Backend, Memory

# When this many runs' words are unread, the next run waits for them, so a loop without waits holds no more.
_MOST_UNREAD = 256


class Verdict:
    """What becomes of one run that may fault."""

    __slots__ = ("error", "message", "thread", "word")

    def __init__(self, word: Memory, error: type[Exception] = IndexError) -> None:
        self.word, self.error = word, error
        self.thread = threading.current_thread()
        # None until the word is read, and then empty if nothing went wrong.
        self.message: str | None = None


class Faults:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._lock = threading.Lock()
        # By token. 0 means that nothing went wrong.
        self._messages = [""]
        self._tokens: dict[tuple[str, ...], int] = {}
        # Held while words are read, which waits for the queue.
        self._reading = threading.Lock()
        self._clear_words: collections.deque[Memory] = collections.deque()
        self._unread: collections.deque[Verdict] = collections.deque()
        # Each thread's first fault since it last heard of one.
        self._unraised: dict[threading.Thread, Verdict] = {}

    def token(self, messages: tuple[str, ...]) -> int:
        """The token for a launch whose faults have these messages."""
        with self._lock:
            if messages not in self._tokens:
                first = len(self._messages)
                self._messages += messages
                self._tokens[messages] = first
            return self._tokens[messages]

    def message(self, status: int) -> str:
        """Empty if nothing went wrong."""
        known = 0 <= status < len(self._messages)
        return self._messages[status] if known else f"the driver gave a status of {status}, which no read sets"

    @functools.cached_property
    def idle_word(self) -> Memory:
        """For the runs whose planner has proved that they cannot fault."""
        return self._new_word()

    def _new_word(self) -> Memory:
        return Memory(self._backend.upload(np.zeros(4, np.uint8)), 4)

    def begin(self) -> Verdict:
        """For a run that may fault. Pass it to `queued` once the launches are."""
        if len(self._unread) >= _MOST_UNREAD:
            with self._reading:
                self._read_words()
        try:
            return Verdict(self._clear_words.pop())
        except IndexError:
            return Verdict(self._new_word())

    def queued(self, verdict: Verdict) -> None:
        self._unread.append(verdict)

    def check(self, sources: Iterable[Verdict] = (), *, every_thread: bool = False) -> None:
        """Raises a fault of these runs; or else, once, one of this thread's calls or of a thread that has ended."""
        if not (sources or self._unread or self._unraised):
            return
        with self._reading:
            self._read_words()
            failed, me = [each for each in sources if each.message], threading.current_thread()
            for thread, verdict in list(self._unraised.items()):
                if every_thread or thread is me or not thread.is_alive() or verdict in failed:
                    failed.append(self._unraised.pop(thread))
        if failed:
            raise failed[0].error(failed[0].message)

    def _read_words(self) -> None:
        word = np.zeros(1, np.uint32)
        for _ in range(len(self._unread)):
            # It stays in the list until it is read, for other threads and for Ctrl-C.
            verdict = self._unread[0]
            self._backend.read(verdict.word.buffer, 0, word.view(np.uint8))
            verdict.message = self.message(int(word[0]))
            if verdict.message:
                self._unraised.setdefault(verdict.thread, verdict)
            self._unread.popleft()
            if not verdict.message:
                self._clear_words.append(verdict.word)
