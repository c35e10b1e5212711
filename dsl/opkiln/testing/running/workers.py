"""Child processes that run tasks, so that a kernel which crashes or hangs takes only its own task down."""

from __future__ import annotations

import multiprocessing
import os
import signal
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Generic, TypeVar

Send = Callable[[object], None]
TaskT = TypeVar("TaskT", bound=Callable[[Send], None])


@dataclass(frozen=True)
class Lost:
    """Takes the place of a task's remaining messages when its process has died or stopped answering."""

    reason: str
    hung: bool = False


@dataclass(frozen=True)
class Patience:
    """A task sends this to say how many seconds of silence mean, from now on, that it hangs."""

    seconds: float


@dataclass(frozen=True)
class _Finished:
    error: Exception | None = None


DEFAULT_PATIENCE = 300.0
# A process grows by megabytes with each build, so a new one takes over after this many tasks.
_MOST_TASKS = 200
_GRACE = 10.0


def _serve(connection: Connection, quiet: bool) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if quiet:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    while True:
        try:
            task = connection.recv()
        except EOFError:
            return
        try:
            task(connection.send)
        except Exception as error:  # The parent raises it.
            connection.send(_Finished(error))
        else:
            connection.send(_Finished())


class _Worker(Generic[TaskT]):
    def __init__(self, quiet: bool) -> None:
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, quiet), daemon=True)
        self.process.start()
        theirs.close()
        self.tasks = 0

    def start(self, task: TaskT) -> None:
        self.task, self.patience, self.heard = task, DEFAULT_PATIENCE, time.monotonic()
        self.tasks += 1
        self.connection.send(task)

    def listen(self) -> object | None:
        """The next message, if there is one."""
        if not self.connection.poll():
            silent = time.monotonic() - self.heard > self.patience
            return Lost(f"no answer for {self.patience:.0f} seconds", hung=True) if silent else None
        try:
            message: object = self.connection.recv()
        except (EOFError, OSError):
            self.process.join()
            status = self.process.exitcode or 0
            return Lost(f"the process died of {signal.Signals(-status).name}" if status < 0 else "the process ended")
        self.heard = time.monotonic()
        if isinstance(message, Patience):
            self.patience = message.seconds
            return None
        return message

    def stop(self, grace: float = 0.0) -> None:
        """An idle process ends by itself, within `grace` seconds, and clears up as it does."""
        self.connection.close()
        self.process.join(grace)
        self.process.kill()
        self.process.join()


class Pool(Generic[TaskT]):
    """Runs picklable tasks, each called with a function that sends a message back.

    `quiet` drops what the children write to standard error.
    """

    def __init__(self, jobs: int, *, quiet: bool = False) -> None:
        self._jobs, self._quiet = jobs, quiet
        self._waiting: deque[TaskT] = deque()

    def add(self, task: TaskT) -> None:
        """Queues a task ahead of the others. It may be called while `run` is under way."""
        self._waiting.appendleft(task)

    def run(self, tasks: Iterable[TaskT]) -> Iterator[tuple[TaskT, object]]:
        """Each message with its task, as it comes. An exception in a task is raised here."""
        upcoming = iter(tasks)
        # They start while the first task is being made.
        idle = [_Worker[TaskT](self._quiet) for _ in range(self._jobs)]
        busy: list[_Worker[TaskT]] = []
        try:
            while True:
                while len(busy) < self._jobs:
                    task = self._waiting.popleft() if self._waiting else next(upcoming, None)
                    if task is None:
                        break
                    busy.append(idle.pop() if idle else _Worker(self._quiet))
                    busy[-1].start(task)
                if not busy:
                    return
                wait([worker.connection for worker in busy], timeout=0.5)
                for worker in list(busy):
                    message = worker.listen()
                    if isinstance(message, _Finished):
                        if message.error is not None:
                            raise message.error
                        busy.remove(worker)
                        if worker.tasks < _MOST_TASKS:
                            idle.append(worker)
                        else:
                            worker.stop(_GRACE)
                    elif message is not None:
                        if isinstance(message, Lost):
                            busy.remove(worker)
                            worker.stop()
                        yield worker.task, message
        finally:
            for worker in idle:
                worker.connection.close()
            for worker in busy + idle:
                worker.stop(_GRACE if worker in idle else 0.0)
