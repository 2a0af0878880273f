"""Backends in the caller's own process. They start at once, which workers don't."""

import os
import threading
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from time import thread_time
from typing import Any

from throughput.machine.environment import BINDING_VARIABLES, OVERRULED_VARIABLES
from throughput.placement import place
from throughput.records.layout import Layout
from throughput.records.machine import Machine
from throughput.search.backends import (
    Backend,
    Batch,
    WorkerHandle,
    enough_cpus,
    thread_limits,
    train_unless_cancelled,
)
from throughput.search.progress import Progress
from throughput.search.tasks import FitResult, FitTask, Trainer
from throughput.system import SYSTEM

# More threads would wait for the GIL from the start, and each has a copy of the data.
MAX_THREADS, MAX_COPIED_BYTES = 8, 256_000_000
# About what workers take to start, and then to build the matrices that threads already have.
WORKERS_START_SECONDS = 3.0


class CallerBackend(Backend):
    """The calling thread itself, for a search that may use no other."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def workers(self) -> dict[str, WorkerHandle]:
        return {"the caller": WorkerHandle(may_queue=False)}

    def submit(self, worker: str, tasks: Sequence[FitTask]) -> Future[Batch]:
        future = Future[Batch]()
        future.set_result(Batch.of(self._trainer.train(task, lambda: False) for task in tasks))
        return future

    def cancel(self, worker: str, task: FitTask) -> None:
        """Every task that was submitted has already ended."""


def threads_can_take(layout: Layout, data_bytes: int) -> bool:
    """Whether this process can give a layout what workers would."""
    overruling = OVERRULED_VARIABLES if layout.threads > 1 else BINDING_VARIABLES
    return (
        layout.workers <= MAX_THREADS
        and 0 < layout.workers * data_bytes <= MAX_COPIED_BYTES
        and not any(name in os.environ for name in overruling)
        # Two searches at once would each put back the other's warning filters.
        and threading.current_thread() is threading.main_thread()
    )


class ThreadBackend(Backend):
    """Placed threads, for a library that trains without the GIL.

    Scoring does hold the GIL. So the threads measure how long they wait, and hand the search over
    when workers would be quicker. `make_trainer` makes each thread's own trainer, and is given a
    lock for that to hold while it runs scikit-learn's own code.
    """

    def __init__(
        self,
        machine: Machine,
        layout: Layout,
        make_trainer: Callable[[AbstractContextManager[Any]], Trainer],
    ) -> None:
        self._machine, self._layout, self._make_trainer = machine, layout, make_trainer
        self._threads: dict[str, tuple[ThreadPoolExecutor, Trainer]] = {}
        self._cancelled: set[int] = set()
        self._is_closing, self._stack = False, ExitStack()
        self._timings_lock = threading.Lock()
        self._wall_seconds = self._cpu_seconds = 0.0

    def start(self) -> None:
        # Libraries change the warning filters and put them back, and on several threads one may
        # put back another's. So the threads take turns at scikit-learn's code, and the end resets
        # the filters.
        self._stack.enter_context(warnings.catch_warnings())
        self._stack.enter_context(thread_limits(self._layout.threads))
        lock = threading.Lock()
        for number, slot in enumerate(place(self._machine, self._layout)):
            name, trainer = f"throughput {number}", self._make_trainer(lock)
            trainer.memory_limit_bytes = self._machine.available_bytes // self._layout.workers
            thread = ThreadPoolExecutor(1, name, partial(SYSTEM.set_affinity, slot.cpus))
            self._stack.callback(thread.shutdown, cancel_futures=True)
            self._threads[name] = thread, trainer
            # A thread that Ctrl-C catches as it starts is never waited for, so none has a task yet.
            thread.submit(int).result()

    def close(self) -> None:
        self._is_closing = True
        self._stack.close()
        self._threads.clear()  # This frees the trainers' matrices before a refit.

    def workers(self) -> dict[str, WorkerHandle]:
        return dict.fromkeys(self._threads, WorkerHandle())

    def submit(self, worker: str, tasks: Sequence[FitTask]) -> Future[Batch]:
        thread, trainer = self._threads[worker]
        return thread.submit(self._train, trainer, tasks)

    def cancel(self, worker: str, task: FitTask) -> None:
        self._cancelled.add(task.id)

    def should_hand_over(self, progress: Progress) -> bool:
        threads = self._layout.workers
        if progress.tasks_done < threads or not progress.seconds_left:
            return False
        with self._timings_lock:
            waiting_share = 1 - self._cpu_seconds / self._wall_seconds
        # Before the move, each thread that has finished waits for the last: half a task on average.
        task_seconds = progress.seconds_left * threads / max(1, progress.tasks_left)
        return waiting_share * progress.seconds_left > WORKERS_START_SECONDS + task_seconds / 2

    def _train(self, trainer: Trainer, tasks: Sequence[FitTask]) -> Batch:
        def train(task: FitTask) -> list[FitResult]:
            with enough_cpus(task.threads, self._machine.cpu_ids):
                return train_unless_cancelled(trainer, task, partial(self._is_cancelled, task))

        cpu_start, batch = thread_time(), Batch.of(map(train, tasks))
        with self._timings_lock:
            self._wall_seconds += batch.seconds
            self._cpu_seconds += thread_time() - cpu_start
        return batch

    def _is_cancelled(self, task: FitTask) -> bool:
        return self._is_closing or task.id in self._cancelled
