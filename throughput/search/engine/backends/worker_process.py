"""The caller's end of a worker process, and the workers that wait for another search.

A worker's files have no names, so nothing is left of them however the processes end.
"""

import mmap
import os
import sys
import weakref
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from io import BytesIO
from pathlib import Path
from subprocess import TimeoutExpired
from tempfile import TemporaryFile
from typing import IO, Any

from throughput.errors import Failure, NeedsCaller, ProcessError, describe_exit, tail
from throughput.local.children import start_module
from throughput.local.forking import fork_worker
from throughput.search.engine.backends import pool_worker
from throughput.search.engine.backends.pool_worker import Assignment
from throughput.search.engine.backends.worker_loop import Journal
from throughput.search.engine.tasks import Trainer
from throughput.system import PROCESSES
from throughput.system.processes import GRACE_SECONDS


class WorkerProcess:
    """With a `trainer`, it is forked and ready. Otherwise it is fresh, and must `begin`."""

    def __init__(self, assignment: Assignment, trainer: Trainer | None = None) -> None:
        self.assignment = assignment
        self.is_forked = self.is_ready = trainer is not None
        self._origin = _origin(assignment)
        self._log = TemporaryFile(buffering=0)  # noqa: SIM115
        self._journals = [TemporaryFile(buffering=0) for _ in range(assignment.streams)]  # noqa: SIM115
        if trainer:
            serve = partial(pool_worker.serve_forked, trainer, assignment, self._journals)
            self._group, self.connection = fork_worker(
                serve, self._log, [self._log, *self._journals]
            )
        else:
            self._group, self.connection = start_module(
                pool_worker.__name__, assignment.env, self._log, assignment.cpus
            )
        self._group.end_with_this_process()
        self.pid = self._group.leader.pid
        weakref.finalize(self, _close, self._log, *self._journals)

    @property
    def has_ended(self) -> bool:
        return self._group.leader.poll() is not None

    def begin(self, modules: Iterable[str], checks_versions: bool) -> None:
        """Have a fresh or a warm worker import some modules, and then ask for its snapshot."""
        self.is_ready = False
        self.send("begin", (modules, self.assignment, checks_versions))

    def send(self, word: str, content: Any = None) -> None:
        with suppress(OSError):  # Receiving says what became of the process.
            self.connection.send((word, content))

    def send_snapshot(self, file: IO[bytes]) -> None:
        with suppress(OSError):
            for own in (file, *self._journals):
                PROCESSES.send_file(self.connection, own, self.pid)

    def receive(self) -> tuple[str, Any]:
        """Return a message that has come. A refusal, or the worker's death, is an error."""
        try:
            if self.has_ended and not self.connection.poll():
                raise EOFError  # What it forked holds the connection open.
            word, content = self.connection.recv()
        except (EOFError, OSError):
            with suppress(TimeoutExpired):  # Its connection closes just before it has a status.
                self._group.leader.wait(GRACE_SECONDS)
            self.close()
            ending = describe_exit(self._group.leader.returncode)
            raise ProcessError(Failure.with_output(ending, tail(self._log))) from None
        if word == "refused":
            raise NeedsCaller(content)
        self.is_ready |= word == "ready"
        return word, content

    def journal(self) -> Journal:
        """Read it through a map, which leaves the worker's position in the file alone."""
        journal = Journal()
        for file in self._journals:
            with (
                suppress(ValueError),  # It is empty.
                mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
            ):
                journal.read(BytesIO(content.read()))
        return journal

    def kill(self) -> None:
        self._group.leader.kill()

    def close(self) -> None:
        if not self.connection.closed:  # Otherwise its process id may be another's by now.
            self._group.wind_down()
            self._group.close()
            self.connection.close()

    def keep_warm(self) -> None:
        """Leave a worker that ran only library code for a later search to take."""
        self.send("end")
        _warm.append(self)


_warm: list[WorkerProcess] = []


def take_warm(assignment: Assignment) -> WorkerProcess | None:
    """Return an idle worker that was started just as a new one would be."""
    for worker in [worker for worker in _warm if worker.has_ended]:
        _warm.remove(worker)
        worker.close()
    for worker in _warm:
        if worker._origin == _origin(assignment):
            _warm.remove(worker)
            return worker
    return None


def has_warm() -> bool:
    return any(not worker.has_ended for worker in _warm)


def has_warm_forks() -> bool:
    return any(worker.is_forked and not worker.has_ended for worker in _warm)


def close_warm() -> None:
    close_all(_warm)
    _warm.clear()


def close_all(workers: list[WorkerProcess]) -> None:
    for worker in workers:
        worker.kill()  # All at once, since each takes a moment to end.
    for worker in workers:
        worker.close()


def _origin(assignment: Assignment) -> object:
    with suppress(OSError):  # The working folder may have been deleted.
        return assignment, Path.cwd(), list(sys.path)
    return object()


def _close(*files: IO[bytes]) -> None:
    for file in files:
        file.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_warm.clear)
