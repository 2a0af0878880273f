"""What runs in a worker process of the caller's own, forked or fresh.

A message, either way, is a word and its content. The caller sends "begin" to a fresh worker, which
answers "imported", is sent its files, and answers "ready". Each "train" then ends in "trained",
and may first send "question"s and be sent their "answer"s, or a "cancel". "refused" says why the
caller must do the work itself, and "end" leaves a worker waiting for another search.

A worker has a batch for each of its streams, so "train" and "trained" carry a stream's number.
"""

import gc
import os
import pickle
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from contextvars import copy_context
from importlib import import_module, invalidate_caches
from multiprocessing.connection import Connection
from queue import SimpleQueue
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
# A forked worker holds on to whatever the caller had at the fork, even once that has freed it.
_FORKED_IDLE_SECONDS = 2.0


class Assignment(NamedTuple):
    """A worker's environment, CPUs and threads, the CPUs that it may borrow, and its streams."""

    env: Mapping[str, str]
    cpus: tuple[int, ...]
    threads: int
    all_cpus: tuple[int, ...]
    streams: int = 1


def serve_forked(
    trainer: Trainer, assignment: Assignment, journals: Sequence[IO[bytes]], connection: Connection
) -> None:
    for name in os.environ.keys() - assignment.env.keys():
        del os.environ[name]
    os.environ |= dict(assignment.env.items() - os.environ.items())
    SYSTEM.set_affinity(assignment.cpus)
    _serve(trainer, assignment, journals, connection)
    main(connection, _FORKED_IDLE_SECONDS)


def main(connection: Connection, idle_seconds: float = IDLE_SECONDS) -> None:
    """Serve one search after another, each of which sends all that it needs."""
    while connection.poll(idle_seconds):
        _, (modules, assignment, checks_versions) = connection.recv()
        invalidate_caches()
        with importing_libraries():
            for module in modules:
                import_module(module)
        connection.send(("imported", None))
        with PROCESSES.receive_file(connection) as file:
            snapshot = Snapshot.mapped(file, is_writable=True)
        with ExitStack() as stack:
            received = (PROCESSES.receive_file(connection) for _ in range(assignment.streams))
            journals = list(map(stack.enter_context, received))
            try:
                trainer = snapshot.restore(checks_versions)
            except NeedsCaller as error:
                connection.send(("refused", str(error)))
                return
            connection.send(("ready", None))
            _serve(trainer, assignment, journals, connection)
        del snapshot, trainer
        gc.collect()


def _serve(
    trainer: Trainer, assignment: Assignment, journals: Sequence[IO[bytes]], connection: Connection
) -> None:
    with TemporaryFile() as output:
        os.dup2(output.fileno(), 1)  # Standard error stays the log that the caller can read.
    loop = WorkerLoop(trainer, assignment.threads, assignment.all_cpus)
    inbox = _Inbox(connection) if assignment.streams == 1 else _SharedInbox(connection)
    ask_caller.set(inbox.ask)

    def train(stream: int, pickled_tasks: bytes) -> None:
        journal = journals[stream]
        journal.seek(0)
        journal.truncate()
        try:
            batch = loop.train(pickle.loads(pickled_tasks), journal, inbox.is_cancelled)
        except NeedsCaller as error:
            inbox.send("refused", str(error))
        else:
            inbox.send("trained", (stream, batch))

    inbox.serve(train)


class _Inbox:
    """The caller's messages, for a worker that trains one batch at a time on its main thread."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._cancelled: set[int] = set()
        self._sending = threading.Lock()
        self._asking = threading.Lock()  # An objective may use its trial on several threads.

    def serve(self, train: Callable[[int, bytes], None]) -> None:
        while batch := self._next_of("train", "end"):
            train(*batch)

    def send(self, word: str, content: Any) -> None:
        with self._sending:
            self._connection.send((word, content))

    def ask(self, question: bytes) -> bytes:
        with self._asking:
            self.send("question", question)
            return self._next_answer()

    def is_cancelled(self, task_id: int) -> bool:
        with self._asking:
            while self._connection.poll():
                self._cancelled.add(self._connection.recv()[1])
        return task_id in self._cancelled

    def _next_answer(self) -> bytes:
        answer: bytes = self._next_of("answer")
        return answer

    def _next_of(self, *words: str) -> Any:
        """A "cancel" may come at any time."""
        while True:
            word, content = self._connection.recv()
            if word in words:
                return content
            self._cancelled.add(content)


class _SharedInbox(_Inbox):
    """For a worker with streams. Its main thread only reads, and each batch has a thread."""

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._answers = SimpleQueue[bytes]()

    def serve(self, train: Callable[[int, bytes], None]) -> None:
        def train_or_exit(stream: int, pickled_tasks: bytes) -> None:
            try:
                train(stream, pickled_tasks)
            except BaseException:
                sys.__excepthook__(*sys.exc_info())
                os._exit(1)

        while content := self._next_of("train", "answer", "end"):
            if isinstance(content, bytes):
                self._answers.put(content)
            else:
                arguments = (train_or_exit, *content)
                threading.Thread(target=copy_context().run, args=arguments, daemon=True).start()

    def is_cancelled(self, task_id: int) -> bool:
        return task_id in self._cancelled

    def _next_answer(self) -> bytes:
        return self._answers.get()
