"""What runs in a worker process of the caller's own, forked or fresh.

A message, either way, is a word and its content. The caller sends "begin" to a fresh worker, which
answers "imported", is sent its files, and answers "ready". Each "train" then ends in "trained",
and may first send "question"s and be sent their "answer"s, or a "cancel". "refused" says why the
caller must do the work itself, and "end" leaves a fresh worker waiting for another search.
"""

import gc
import os
import pickle
import threading
from collections.abc import Mapping
from importlib import import_module, invalidate_caches
from multiprocessing.connection import Connection
from tempfile import TemporaryFile
from typing import IO, Any, NamedTuple

from throughput.errors import NeedsCaller
from throughput.garbage import importing_libraries
from throughput.search.engine.backends.worker_loop import WorkerLoop
from throughput.search.engine.tasks import Trainer, ask_caller
from throughput.state.snapshot import Snapshot
from throughput.system import PROCESSES, SYSTEM

# As long as joblib keeps its own.
IDLE_SECONDS = 300.0


class Assignment(NamedTuple):
    """A worker's environment, CPUs and threads, and the CPUs that it may borrow."""

    env: Mapping[str, str]
    cpus: tuple[int, ...]
    threads: int
    all_cpus: tuple[int, ...]


def serve_forked(
    trainer: Trainer, assignment: Assignment, journal: IO[bytes], connection: Connection
) -> None:
    for name in os.environ.keys() - assignment.env.keys():
        del os.environ[name]
    os.environ |= dict(assignment.env.items() - os.environ.items())
    SYSTEM.set_affinity(assignment.cpus)
    _serve(trainer, assignment, journal, connection)


def main(connection: Connection) -> None:
    """Serve one search after another, as a fresh process."""
    while connection.poll(IDLE_SECONDS):
        _, (modules, assignment, checks_versions) = connection.recv()
        invalidate_caches()
        with importing_libraries():
            for module in modules:
                import_module(module)
        connection.send(("imported", None))
        with PROCESSES.receive_file(connection) as file:
            snapshot = Snapshot.mapped(file, is_writable=True)
        with PROCESSES.receive_file(connection) as journal:
            try:
                trainer = snapshot.restore(checks_versions)
            except NeedsCaller as error:
                connection.send(("refused", str(error)))
                return
            connection.send(("ready", None))
            _serve(trainer, assignment, journal, connection)
        del snapshot, trainer
        gc.collect()


def _serve(
    trainer: Trainer, assignment: Assignment, journal: IO[bytes], connection: Connection
) -> None:
    with TemporaryFile() as output:
        os.dup2(output.fileno(), 1)  # Standard error stays the log that the caller can read.
    loop = WorkerLoop(trainer, assignment.threads, assignment.all_cpus)
    inbox = _Inbox(connection)
    ask_caller.set(inbox.ask)
    while (tasks := inbox.next_of("train", "end")) is not None:
        journal.seek(0)
        journal.truncate()
        try:
            batch = loop.train(pickle.loads(tasks), journal, inbox.is_cancelled)
        except NeedsCaller as error:
            connection.send(("refused", str(error)))
        else:
            connection.send(("trained", batch))


class _Inbox:
    """The caller's messages. A "cancel" may come at any time."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._cancelled: set[int] = set()
        self._lock = threading.Lock()  # An objective may use its trial on several threads.

    def next_of(self, *words: str) -> Any:
        while True:
            word, content = self._connection.recv()
            if word in words:
                return content
            self._cancelled.add(content)

    def ask(self, question: bytes) -> bytes:
        with self._lock:
            self._connection.send(("question", question))
            answer: bytes = self.next_of("answer")
            return answer

    def is_cancelled(self, task_id: int) -> bool:
        with self._lock:
            while self._connection.poll():
                self._cancelled.add(self._connection.recv()[1])
        return task_id in self._cancelled
