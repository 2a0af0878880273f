"""The loop of every worker process, whether it was forked, is fresh, or is one of Dask's.

A trainer holds a search's model and data, and trains its tasks. A stream is a thread that trains
one model at a time on a GPU, beside other streams. A worker on CPUs has just one.
"""

import faulthandler
import math
import mmap
import os
import pickle
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from threading import Lock, Timer
from time import monotonic, perf_counter
from typing import IO

from msgspec import Struct

from throughput.errors import NeedsCaller
from throughput.machine.environment import thread_variables
from throughput.search.engine.backends import Batch, thread_limits
from throughput.search.engine.backends.memory import LeakWatch
from throughput.search.engine.backends.streams import Streams
from throughput.search.engine.tasks import FitResult, FitTask, Trainer
from throughput.state.watch import Watch
from throughput.system import PROCESSES, SYSTEM

_STDOUT = 1
_STDERR = 2

# Whether this process is a worker, and so has only a share of the machine.
is_worker = False


class Journal(Struct):
    """What a worker has noted of its latest tasks, so that its death repeats none that had ended.

    `finished` has the results of each task that ended, and `running` the deadline of each that
    began and did not end. Both are by task id. A worker that `was_renewed` ended itself between
    tasks, to free what they had leaked.
    """

    finished: dict[int, list[FitResult]] = {}
    running: dict[int, float] = {}
    was_renewed: bool = False

    def read(self, file: IO[bytes]) -> None:
        """Add the entries of one journal file, which is a series of pickles.

        Each task has its id and deadline, and then its results if it ended. A None in place of a
        task means that the worker ended itself.
        """
        with suppress(OSError, EOFError, pickle.UnpicklingError):  # Its end may be cut off.
            while entry := pickle.load(file):
                task_id, deadline = entry
                self.running[task_id] = deadline
                self.finished[task_id] = pickle.load(file)
                del self.running[task_id]
            self.was_renewed = True


class WorkerLoop:
    """Trains batches in a process that runs nothing else.

    `threads` is the thread count that the process began with. A task that has more threads than
    the process has CPUs may use `all_cpus`.
    """

    def __init__(self, trainer: Trainer, threads: int, all_cpus: Collection[int]) -> None:
        global is_worker
        is_worker = True
        trainer.in_worker = True
        trainer.owns_process = True

        if trainer.loader and trainer.loader.pickled:
            trainer.loader.load()  # Only the libraries that it has imported can be given settings.
        trainer.settings.apply_to_process()
        # The user's own code may log to MLflow, and should find the caller's run active.
        if not trainer.references.is_library_code:
            trainer.settings.join_mlflow_run("mlflow" in trainer.references.packages)

        self._trainer = trainer
        self._run = Streams(trainer).run if trainer.gpu else trainer.run
        self._output = _OutputReader()
        self._threads = threads
        self._all_cpus = all_cpus
        self._leaks = LeakWatch(trainer.memory_limit_bytes)
        self._watch = None
        # The caller would never see a task's write to one of the user's variables, so `train` looks
        # for those, and raises `NeedsCaller` to have the work done in the calling process.
        if trainer.watches_variables:
            self._watch = Watch(trainer.references, trainer.watched_roots, may_import=True)

    def train(
        self, tasks: Sequence[FitTask], journal: IO[bytes], is_cancelled: Callable[[int], bool]
    ) -> Batch:
        """Train a batch, and note each task's start and results in `journal`, an unbuffered file.

        `is_cancelled` takes a task's id. The process exits at a task's timeout, and between tasks
        if it has leaked too much memory. With streams, as many threads may call this at once, each
        with a journal of its own.
        """
        start = perf_counter()
        if self._trainer.streams == 1:
            exit_after = _exit_after
            self._output.take()  # What came between two batches is no model's.
        else:
            exit_after = _exit_by_timer_after

        batch_results = []
        for task in tasks:
            if self._leaks.has_leaked_too_much():
                _write_entry(journal, None)  # This tells the caller that the exit was meant.
                os._exit(0)

            seconds = self._trainer.seconds_allowed(task)
            deadline = monotonic() + (seconds or math.inf)
            _write_entry(journal, (task.id, deadline))
            with exit_after(seconds), self._thread_count(task.threads or self._threads):
                results = self._run(task, partial(is_cancelled, task.id))

            # What the task printed goes back with its first result.
            printed, errors = self._output.take()
            if results and (printed or errors):
                first = results[0]
                results[0] = first._replace(output=first.output + printed, error_output=errors)
            _write_entry(journal, results)
            batch_results.append(results)
            self._leaks.note_task()

        changed_name = self._watch.changed() if self._watch else None
        if changed_name:
            raise NeedsCaller(f"{changed_name} is written to, and a worker can't hand that back")
        return Batch(batch_results, perf_counter() - start)

    @contextmanager
    def _thread_count(self, threads: int) -> Iterator[None]:
        """Overrule the thread counts that the worker started with, for a task that has its own."""
        with ExitStack() as stack:
            if threads != self._threads:
                stack.callback(os.environ.update, thread_variables(self._threads))
                os.environ |= thread_variables(threads)  # A command reads these.
                own_cpus = SYSTEM.affinity()
                if own_cpus and len(own_cpus) < threads:
                    stack.callback(SYSTEM.set_affinity, own_cpus)
                    SYSTEM.set_affinity(self._all_cpus)
                stack.enter_context(thread_limits(threads))
            yield


def _write_entry(journal: IO[bytes], entry: object) -> None:
    with suppress(OSError):  # On a full disk, a worker's death only repeats more.
        journal.write(pickle.dumps(entry))


@contextmanager
def _exit_after(seconds: float) -> Iterator[None]:
    """End the process if the block takes `seconds`, even if it holds the GIL. 0 is no limit."""
    with ExitStack() as stack:
        if seconds:
            faulthandler.dump_traceback_later(seconds, exit=True, file=_STDERR)
            stack.callback(faulthandler.cancel_dump_traceback_later)
        yield


@contextmanager
def _exit_by_timer_after(seconds: float) -> Iterator[None]:
    """End the process if the block takes `seconds`, for one of several streams. 0 is no limit.

    This uses a timer's thread, since `faulthandler` keeps only one deadline for a process.
    """
    with ExitStack() as stack:
        if seconds:
            timer = Timer(seconds, os._exit, [1])
            timer.start()
            stack.callback(timer.cancel)
        yield


class _OutputReader:
    """Reads back this process's standard output and error, which go to files, or to one file."""

    def __init__(self) -> None:
        # The size of each file when it was last read, by its descriptor.
        self._sizes = {_STDOUT: 0}
        if not os.path.sameopenfile(_STDOUT, _STDERR):
            self._sizes[_STDERR] = 0
        self._lock = Lock()
        self._update_sizes()

    def take(self) -> tuple[bytes, bytes]:
        """Return what is new on standard output, and on standard error, since the last call."""
        new_output = {}
        with self._lock:
            old_sizes = dict(self._sizes)
            self._update_sizes()
            for fd, old_size in old_sizes.items():
                new_output[fd] = _read_range(fd, old_size, self._sizes[fd] - old_size)
        return new_output[_STDOUT], new_output.get(_STDERR, b"")

    def _update_sizes(self) -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        PROCESSES.flush_c_output()
        self._sizes = {fd: os.fstat(fd).st_size for fd in self._sizes}


def _read_range(fd: int, start: int, length: int) -> bytes:
    """Return part of an open file. Its position stays at the end, where others may be writing."""
    if length <= 0:
        return b""
    with mmap.mmap(fd, 0, access=mmap.ACCESS_READ) as content:
        os.lseek(fd, 0, os.SEEK_END)  # On Windows, mapping a file moves to its start.
        return content[start : start + length]
