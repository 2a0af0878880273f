"""What runs in a worker process of the caller's own, forked or fresh.

A message, either way, is a word and its content. The caller sends "begin" to a fresh worker, which
answers "imported", is sent its files, and answers "ready". Each "train" then ends in "trained",
and may first send "question"s and be sent their "answer"s, or a "cancel". "refused" says why the
caller must do the work itself, and "end" leaves a worker waiting for another search.

A worker has a batch for each of its streams, so "train" and "trained" carry a stream's number. A
stream is a thread that trains one model at a time on a GPU, beside other streams. A worker on CPUs
has just one.

A question is a call that only the caller can make, such as an Optuna trial's `suggest_int`. A
snapshot is a pickle of the trainer, which holds the search's model and data. A journal is a file
that notes each task's start and results, for the caller to read if the worker dies.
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

# How long an idle worker waits for another search. That is as long as joblib keeps its workers.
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
    """Run a forked worker: serve the search that it was forked for, then wait a little for more."""
    for name in os.environ.keys() - assignment.env.keys():
        del os.environ[name]
    changed_variables = dict(assignment.env.items() - os.environ.items())
    os.environ |= changed_variables
    SYSTEM.set_affinity(assignment.cpus)

    _serve_search(trainer, assignment, journals, connection)
    main(connection, _FORKED_IDLE_SECONDS)


def main(connection: Connection, idle_seconds: float = IDLE_SECONDS) -> None:
    """Serve one search after another, until none has come for `idle_seconds`.

    Each sends all that it needs: the modules to import, a snapshot, and a journal for each stream.
    """
    while connection.poll(idle_seconds):
        _, (modules, assignment, checks_versions) = connection.recv()
        invalidate_caches()
        # This pauses the garbage collector, which would slow the imports.
        with importing_libraries():
            for module in modules:
                import_module(module)
        connection.send(("imported", None))

        with PROCESSES.receive_file(connection) as file:
            snapshot = Snapshot.mapped(file, is_writable=True)
        with ExitStack() as stack:
            journals = [
                stack.enter_context(PROCESSES.receive_file(connection))
                for _ in range(assignment.streams)
            ]
            try:
                trainer = snapshot.restore(checks_versions)
            except NeedsCaller as error:
                connection.send(("refused", str(error)))
                return
            connection.send(("ready", None))
            _serve_search(trainer, assignment, journals, connection)

        del snapshot, trainer  # An idle worker must not hold the search's data.
        gc.collect()


def _serve_search(
    trainer: Trainer, assignment: Assignment, journals: Sequence[IO[bytes]], connection: Connection
) -> None:
    """Train the batches that the caller sends, until it ends the search.

    Standard output goes to a file, from which each task's output is sent back with its results.
    """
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
        self._send_lock = threading.Lock()
        self._ask_lock = threading.Lock()  # An objective may use its trial on several threads.

    def serve(self, train: Callable[[int, bytes], None]) -> None:
        """Call `train` with each batch's stream and pickled tasks, until the search ends."""
        while content := self._receive_until("train", "end"):
            stream, pickled_tasks = content
            train(stream, pickled_tasks)

    def send(self, word: str, content: Any) -> None:
        with self._send_lock:
            self._connection.send((word, content))

    def ask(self, question: bytes) -> bytes:
        """Send the caller a question, and wait for its answer."""
        with self._ask_lock:
            self.send("question", question)
            return self._next_answer()

    def is_cancelled(self, task_id: int) -> bool:
        """Whether the caller has cancelled a task, going by all the messages that have come."""
        with self._ask_lock:  # With no question open, any message during a task is a "cancel".
            while self._connection.poll():
                _, cancelled_id = self._connection.recv()
                self._cancelled.add(cancelled_id)
        return task_id in self._cancelled

    def _next_answer(self) -> bytes:
        answer: bytes = self._receive_until("answer")
        return answer

    def _receive_until(self, *words: str) -> Any:
        """Return the content of the next message with one of the `words`.

        A "cancel" may come at any time, and is noted on the way.
        """
        while True:
            word, content = self._connection.recv()
            if word in words:
                return content
            self._cancelled.add(content)


class _SharedInbox(_Inbox):
    """The caller's messages, for a worker with several streams.

    The main thread only reads, and each batch has a thread of its own.
    """

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._answers = SimpleQueue[bytes]()

    def serve(self, train: Callable[[int, bytes], None]) -> None:
        """Start a thread for each batch, and pass answers on to those, until the search ends.

        An error that escapes a batch ends the process, as it would on the main thread.
        """

        def train_or_exit(stream: int, pickled_tasks: bytes) -> None:
            try:
                train(stream, pickled_tasks)
            except BaseException:
                sys.__excepthook__(*sys.exc_info())
                os._exit(1)

        while content := self._receive_until("train", "answer", "end"):
            if isinstance(content, bytes):
                self._answers.put(content)
            else:
                stream, pickled_tasks = content
                arguments = (train_or_exit, stream, pickled_tasks)
                threading.Thread(target=copy_context().run, args=arguments, daemon=True).start()

    def is_cancelled(self, task_id: int) -> bool:
        return task_id in self._cancelled

    def _next_answer(self) -> bytes:
        return self._answers.get()
