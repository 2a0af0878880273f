"""The loop of every worker process, whether it was forked, is fresh, or is one of Dask's."""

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

# Whether this process is a worker, and so has only a share of the machine.
is_worker = False


class Journal(Struct):
    """What a worker has noted of its latest tasks, so that its death repeats none that had ended.

    Both are by task id. `running` has the deadline of a task that has begun and not ended. A
    worker that `was_renewed` ended itself between tasks, to free what they had leaked.
    """

    finished: dict[int, list[FitResult]] = {}
    running: dict[int, float] = {}
    was_renewed: bool = False

    def read(self, file: IO[bytes]) -> None:
        with suppress(OSError, EOFError, pickle.UnpicklingError):  # Its end may be cut off.
            while entry := pickle.load(file):
                task_id, deadline = entry
                self.running[task_id] = deadline
                self.finished[task_id] = pickle.load(file)
                del self.running[task_id]
            self.was_renewed = True


class WorkerLoop:
    """Trains batches in a process that runs nothing else, and that began with `threads`."""

    def __init__(self, trainer: Trainer, threads: int, all_cpus: Collection[int]) -> None:
        global is_worker
        is_worker = True
        trainer.in_worker = trainer.owns_process = True
        if trainer.loader and trainer.loader.pickled:
            trainer.loader.load()  # Only the libraries that it has imported can be given settings.
        trainer.settings.apply_to_process()
        if not trainer.references.is_library_code:
            trainer.settings.join_mlflow_run("mlflow" in trainer.references.packages)
        self._trainer = trainer
        self._run = Streams(trainer).run if trainer.gpu else trainer.run
        self._output = _Output()
        self._threads = threads
        self._all_cpus = all_cpus
        self._leaks = LeakWatch(trainer.memory_limit_bytes)
        self._watch = None
        if trainer.watches_variables:
            self._watch = Watch(trainer.references, trainer.watched_roots, may_import=True)

    def train(
        self, tasks: Sequence[FitTask], journal: IO[bytes], is_cancelled: Callable[[int], bool]
    ) -> Batch:
        """`journal` must not be buffered. `is_cancelled` takes a task's id.

        With streams, as many threads may call this at once, each with a journal of its own.
        """
        start = perf_counter()
        exit_after = _exit_after if self._trainer.streams == 1 else _exit_by_timer_after
        if self._trainer.streams == 1:
            self._output.take()  # What came between two batches is no model's.
        batch = []
        for task in tasks:
            if self._leaks.have_taken_half():
                _note(journal, None)
                os._exit(0)
            seconds = self._trainer.seconds_allowed(task)
            _note(journal, (task.id, monotonic() + (seconds or math.inf)))
            with exit_after(seconds), self._on_threads(task.threads or self._threads):
                results = self._run(task, partial(is_cancelled, task.id))
            printed, errors = self._output.take()
            if results and (printed or errors):
                first = results[0]
                results[0] = first._replace(output=first.output + printed, error_output=errors)
            _note(journal, results)
            batch.append(results)
            self._leaks.note_task()
        if self._watch and (label := self._watch.changed()):
            raise NeedsCaller(f"{label} is written to, and a worker can't hand that back")
        return Batch(batch, perf_counter() - start)

    @contextmanager
    def _on_threads(self, threads: int) -> Iterator[None]:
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


def _note(journal: IO[bytes], entry: object) -> None:
    with suppress(OSError):  # On a full disk, a worker's death only repeats more.
        journal.write(pickle.dumps(entry))


@contextmanager
def _exit_after(seconds: float) -> Iterator[None]:
    """End the worker at a timeout, unless that is 0. This works even if the model holds the GIL."""
    with ExitStack() as stack:
        if seconds:
            faulthandler.dump_traceback_later(seconds, exit=True, file=2)
            stack.callback(faulthandler.cancel_dump_traceback_later)
        yield


@contextmanager
def _exit_by_timer_after(seconds: float) -> Iterator[None]:
    """As `_exit_after`, for one of several streams. A process has only one such deadline."""
    with ExitStack() as stack:
        if seconds:
            timer = Timer(seconds, os._exit, [1])
            timer.start()
            stack.callback(timer.cancel)
        yield


class _Output:
    """Reads back what this process has written to its logs. Its two streams may share one."""

    def __init__(self) -> None:
        self._sizes = dict.fromkeys([1] if os.path.sameopenfile(1, 2) else [1, 2], 0)
        self._lock = Lock()
        self._measure()

    def take(self) -> tuple[bytes, bytes]:
        """Return what is new on standard output, and on standard error."""
        new = {}
        with self._lock:
            before = dict(self._sizes)
            self._measure()
            for fd, size in before.items():
                new[fd] = _read(fd, size, self._sizes[fd] - size)
        return new[1], new.get(2, b"")

    def _measure(self) -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        PROCESSES.flush_c_output()
        self._sizes = {fd: os.fstat(fd).st_size for fd in self._sizes}


def _read(fd: int, start: int, length: int) -> bytes:
    """Leave the file's position at its end, where another stream may be writing."""
    if length <= 0:
        return b""
    with mmap.mmap(fd, 0, access=mmap.ACCESS_READ) as content:
        os.lseek(fd, 0, os.SEEK_END)  # On Windows, mapping a file moves to its start.
        return content[start : start + length]
