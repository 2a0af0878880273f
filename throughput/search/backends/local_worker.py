"""What runs in a local worker, and the files through which it and the caller share their state."""

import faulthandler
import math
import mmap
import os
import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import cycle
from pathlib import Path
from time import monotonic, perf_counter
from typing import NamedTuple

from throughput.machine.environment import THREAD_COUNT_VARIABLES, thread_variables
from throughput.records.machine import Machine
from throughput.search.backends import Batch, enough_cpus, thread_limits, train_unless_cancelled
from throughput.search.backends.leaks import LeakWatch
from throughput.search.tasks import FitResult, FitTask, Trainer
from throughput.system import PROCESSES

_ALIGNMENT = 64
# The last batch's results may still be on their way, so two journal files are used in turn.
_JOURNALS = (0, 1)
_journal_turns = cycle(_JOURNALS)


class Journal(NamedTuple):
    """What a worker has noted of its latest tasks, so that its death repeats none that had ended.

    Both are by task id. `running` has the deadline of a task that has begun and not ended.
    """

    finished: dict[int, list[FitResult]]
    running: dict[int, float]


def save_trainer(folder: Path, trainer: Trainer, threads: int, machine: Machine) -> None:
    """Write the trainer for workers to load, with its arrays in a file that they can map."""
    with (folder / "trainer").open("wb") as file:
        buffers = trainer.dump(file)
    spans = []
    with (folder / "arrays").open("wb") as file:
        for buffer in buffers:
            spans.append((file.tell(), file.write(buffer.raw())))
            file.write(bytes(-file.tell() % _ALIGNMENT))
        file.write(b"\0")  # An empty file can't be mapped.
    (folder / "contents").write_bytes(pickle.dumps((spans, threads, machine.cpu_ids)))


def cancellation_file(folder: Path, task_id: int) -> Path:
    return folder / f"cancelled-{task_id}"


def renewal_file(folder: Path, pid: int) -> Path:
    return folder / f"renewed-{pid}"


def read_journal(folder: Path, pid: int) -> Journal:
    journal = Journal({}, {})
    for turn in _JOURNALS:
        at_its_end = suppress(OSError, EOFError, pickle.UnpicklingError)  # It may be cut off.
        with at_its_end, _journal_file(folder, pid, turn).open("rb") as file:
            while True:
                task_id, deadline = pickle.load(file)
                journal.running[task_id] = deadline
                journal.finished[task_id] = pickle.load(file)
                del journal.running[task_id]
    return journal


def train(folder: Path, pickled_tasks: bytes) -> Batch:
    """Train a batch of tasks."""
    trainer, usual_threads, all_cpus = load_trainer(folder)
    tasks: list[FitTask] = pickle.loads(pickled_tasks)
    leaks = _leaks_of(folder)
    results, start, output = [], perf_counter(), _Output()
    with _journal_file(folder, os.getpid(), next(_journal_turns)).open("wb", 0) as journal:
        for task in tasks:
            if leaks.have_taken_half():
                renewal_file(folder, os.getpid()).touch()
                os._exit(0)
            seconds = trainer.seconds_allowed(task)
            pickle.dump((task.id, monotonic() + (seconds or math.inf)), journal)
            threads = task.threads or usual_threads
            with _exit_after(seconds), _own_threads(threads, usual_threads, all_cpus):
                is_cancelled = cancellation_file(folder, task.id).exists
                own = train_unless_cancelled(trainer, task, is_cancelled)
            printed, errors = output.take()
            if own and (printed or errors):
                own[0] = own[0]._replace(output=own[0].output + printed, error_output=errors)
            pickle.dump(own, journal)
            results.append(own)
            leaks.note_task()
    return Batch(results, perf_counter() - start)


@contextmanager
def _exit_after(seconds: float) -> Iterator[None]:
    """End the worker at a timeout, unless that is 0. This works even if the model holds the GIL."""
    if seconds:
        faulthandler.dump_traceback_later(seconds, exit=True, file=2)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


@contextmanager
def _own_threads(threads: int, usual_threads: int, all_cpus: tuple[int, ...]) -> Iterator[None]:
    """Overrule the thread counts that the worker started with, for a task that has its own."""
    if threads == usual_threads:
        yield
        return
    before = {name: os.environ[name] for name in THREAD_COUNT_VARIABLES}
    os.environ |= thread_variables(threads)  # A command reads these.
    try:
        with enough_cpus(threads, all_cpus), thread_limits(threads):
            yield
    finally:
        os.environ |= before


def _journal_file(folder: Path, pid: int, turn: int) -> Path:
    return folder / f"journal-{pid}-{turn}"


class _Output:
    """Reads back what this process has written to its logs. Its two streams may share one."""

    def __init__(self) -> None:
        self._sizes = dict.fromkeys([1] if os.path.sameopenfile(1, 2) else [1, 2], 0)
        self._measure()

    def take(self) -> tuple[bytes, bytes]:
        """Return what is new on standard output, and on standard error."""
        before = dict(self._sizes)
        self._measure()
        new = {}
        for fd, size in before.items():
            os.lseek(fd, size, os.SEEK_SET)
            new[fd] = os.read(fd, self._sizes[fd] - size)
        return new[1], new.get(2, b"")

    def _measure(self) -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        PROCESSES.flush_c_output()
        self._sizes = {fd: os.fstat(fd).st_size for fd in self._sizes}


@lru_cache(maxsize=1)
def _leaks_of(folder: Path) -> LeakWatch:
    return LeakWatch(load_trainer(folder)[0].memory_limit_bytes)


@lru_cache(maxsize=1)
def load_trainer(folder: Path) -> tuple[Trainer, int, tuple[int, ...]]:
    """Return the trainer, the threads that workers begin with, and the machine's CPUs."""
    spans, threads, all_cpus = pickle.loads((folder / "contents").read_bytes())
    with (folder / "arrays").open("rb") as file:
        # The pages are shared, and no model can change what the next one sees.
        mapped = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    with (folder / "trainer").open("rb") as file:
        trainer = pickle.load(file, buffers=[mapped[start:][:length] for start, length in spans])
    trainer.owns_process = True
    return trainer, threads, all_cpus
