"""The caller's end of a worker process, and the workers that wait for another search.

A worker's files have no names, so nothing is left of them however the processes end.

An assignment is a worker's environment, CPUs and threads, and its streams: how many models it
trains at once. A snapshot is a pickle of the trainer, which holds a search's model and data. A
journal is a file in which a stream notes its latest tasks, for the caller to read if the worker
dies. A warm worker is an idle one that an earlier search left waiting.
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
    """Starts a worker process, and exchanges messages with it.

    With a `trainer`, the worker is forked and is ready at once. Otherwise it is a fresh process,
    which must be told to `begin`.
    """

    def __init__(self, assignment: Assignment, trainer: Trainer | None = None) -> None:
        self.assignment = assignment
        self.is_forked = trainer is not None
        self.is_ready = self.is_forked
        self._start_conditions = _start_conditions(assignment)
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
        weakref.finalize(self, _close_files, self._log, *self._journals)

    @property
    def has_ended(self) -> bool:
        return self._group.leader.poll() is not None

    def begin(self, modules: Iterable[str], checks_versions: bool) -> None:
        """Have a fresh or a warm worker import some modules, and then ask for its snapshot.

        With `checks_versions`, it refuses the work if a library's version differs from the
        caller's.
        """
        self.is_ready = False
        self.send("begin", (modules, self.assignment, checks_versions))

    def send(self, word: str, content: Any = None) -> None:
        """Send a message, and ignore a worker that has died. `word` is the message's kind."""
        with suppress(OSError):  # Receiving says what became of the process.
            self.connection.send((word, content))

    def send_snapshot(self, file: IO[bytes]) -> None:
        """Pass the worker the open `file` that holds a search's snapshot, and then its journals."""
        with suppress(OSError):  # Receiving says what became of the process.
            for open_file in (file, *self._journals):
                PROCESSES.send_file(self.connection, open_file, self.pid)

    def receive(self) -> tuple[str, Any]:
        """Wait for the worker's next message, and return its kind and its content.

        Raise `NeedsCaller` if the worker refuses the work, and `ProcessError` if it has died.
        """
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
        if word == "ready":
            self.is_ready = True
        return word, content

    def journal(self) -> Journal:
        """Return what the worker has noted of its latest tasks, on all of its streams.

        The files are read through maps, which leave the worker's positions in them alone.
        """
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
        """End the worker and all that it has started, unless that has been done already."""
        if not self.connection.closed:  # Otherwise its process id may be another's by now.
            self._group.wind_down()
            self._group.close()
            self.connection.close()

    def keep_warm(self) -> None:
        """Leave a worker that ran only stateless code for a later search to take."""
        self.send("end")
        _warm.append(self)


_warm: list[WorkerProcess] = []


def take_warm(assignment: Assignment) -> WorkerProcess | None:
    """Take an idle worker that was started just as a new one would be, if there is one."""
    dead = [worker for worker in _warm if worker.has_ended]
    for worker in dead:
        _warm.remove(worker)
        worker.close()

    for worker in _warm:
        if worker._start_conditions == _start_conditions(assignment):
            _warm.remove(worker)
            return worker
    return None


def has_warm() -> bool:
    """Whether any worker of an earlier search is alive and waiting for another."""
    return any(not worker.has_ended for worker in _warm)


def has_warm_forks() -> bool:
    """Whether any forked worker of an earlier search is alive and waiting for another."""
    return any(worker.is_forked and not worker.has_ended for worker in _warm)


def close_warm() -> None:
    """End all the workers that wait for another search."""
    close_all(_warm)
    _warm.clear()


def close_all(workers: list[WorkerProcess]) -> None:
    for worker in workers:
        worker.kill()  # All at once, since each takes a moment to end.
    for worker in workers:
        worker.close()


def _start_conditions(assignment: Assignment) -> object:
    """Return what a worker started now would begin with: its assignment, folder and import path.

    If the working folder has been deleted, return an object that is equal to no other.
    """
    with suppress(OSError):
        return assignment, Path.cwd(), list(sys.path)
    return object()


def _close_files(*files: IO[bytes]) -> None:
    for file in files:
        file.close()


# A forked child must not take its parent's warm workers for its own.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_warm.clear)
