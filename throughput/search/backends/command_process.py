"""Runs a sweep's commands for a user's Dask worker, which has no fork server to end them.

They run under a child process of this package's own. So they get their variables without any
change to the worker's, and they end with their timeout, their task or the worker.
"""

import os
import signal
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from threading import Lock
from typing import NoReturn, Self

from throughput.errors import Failure, ProcessError
from throughput.local.children import Child, kill_descendants, serve
from throughput.machine.environment import THREAD_COUNT_VARIABLES
from throughput.search.tasks import Cancelled, FitResult, FitTask, Trainer
from throughput.units import duration

_POLL_SECONDS = 0.1


class CommandProcess(Trainer):
    """Passes each task to `trainer` in a child process. Each copy has a process of its own."""

    def __init__(self, trainer: Trainer, env: Mapping[str, str], folder: Path) -> None:
        self._trainer, self._env, self._folder = trainer, env, folder
        self._child: Child | None = None
        self._lock, self._copies = Lock(), list[CommandProcess]()

    def copy(self) -> Self:
        self._copies.append(copy := type(self)(self._trainer, self._env, self._folder))
        return copy

    def train(self, task: FitTask, is_cancelled: Callable[[], bool]) -> list[FitResult]:
        with self._lock:
            try:
                return self._train(task, is_cancelled)
            except ProcessError as error:
                self._end_child()
                return task.failed(error.failure.after("the command's parent process"))

    def close(self) -> None:
        """End this one's process and its copies'. Their tasks must have been cancelled."""
        for process in (self, *self._copies):
            with process._lock:
                process._end_child()

    def _train(self, task: FitTask, is_cancelled: Callable[[], bool]) -> list[FitResult]:
        if not self._child:
            self._child = Child(__name__, self._env, self._folder / "commands.log")
            self._child.send(self._trainer)
        self._child.send(("train", (task,)))
        while not self._child.has_answered(_POLL_SECONDS):
            if is_cancelled():
                self._end_child()
                raise Cancelled
        results: list[FitResult] = self._child.receive()
        return results

    def _end_child(self) -> None:
        if self._child:
            self._child.close()
            self._child = None


def main(connection: Connection) -> None:
    serve(connection, _Runner(connection.recv()))


class _Runner:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        signal.signal(signal.SIGALRM, self._time_out)

    def train(self, task: FitTask) -> list[FitResult]:
        if task.threads:
            os.environ |= dict.fromkeys(THREAD_COUNT_VARIABLES, str(task.threads))
        signal.setitimer(signal.ITIMER_REAL, self._trainer.timeout_seconds)
        try:
            return self._trainer.train(task, lambda: False)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            with suppress(ChildProcessError):
                # This raises if the command left no process, and is far quicker than a search.
                os.waitpid(-1, os.WNOHANG)
                kill_descendants()

    def _time_out(self, *_: object) -> NoReturn:
        timeout = duration(self._trainer.timeout_seconds)
        raise ProcessError(Failure.plain(f"it ran past its timeout of {timeout}"))
