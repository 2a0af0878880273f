"""Threads of the calling process as backends: for one GPU, and for boosters' folds on CPUs.

A trainer holds a search's model and data, and trains its tasks. A stream is a thread that trains
one model at a time on a GPU, beside other streams. `Streams` runs those threads, and ends some if
the card runs out of memory.
"""

import threading
import warnings
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from contextvars import copy_context
from functools import partial

from msgspec.structs import replace

from throughput.machine.thread_pools import openmp_threads, stop_openmp_threads
from throughput.records.layout import Layout
from throughput.search.engine.backends import Backend, Batch, WorkerHandle, thread_limits
from throughput.search.engine.backends.streams import Streams
from throughput.search.engine.tasks import FitResult, FitTask, Trainer
from throughput.state import seeds


class GpuThreadBackend(Backend):
    """Trains several models at once on one GPU, on threads of the calling process.

    Unlike a worker, a thread needs no import and no second CUDA context, which each take seconds.
    """

    def __init__(self, trainer: Trainer, layout: Layout) -> None:
        self.layout = layout
        self._trainer = trainer
        self._cancelled: set[int] = set()
        self._stack = ExitStack()

    def start(self) -> None:
        """Start the streams, and save the process's state that they may change, until `close`."""
        trainer = self._trainer.copy()
        trainer.in_worker = True  # A new thread has none of the caller's settings.
        # Only a call on the main thread may seed the process's global generators for its fits.
        trainer.owns_process = threading.current_thread() is threading.main_thread()

        stack = self._stack
        if trainer.owns_process:
            stack.enter_context(seeds.preserving_global_state())
        # Libraries swap the process's filters, and on threads may put the wrong ones back.
        stack.enter_context(warnings.catch_warnings())
        stack.enter_context(thread_limits(self.layout.threads))

        # Each of these threads hands one batch's tasks to the streams, and waits for them.
        self._batch_threads = stack.enter_context(ThreadPoolExecutor(self.layout.streams, "batch"))
        self._streams = Streams(trainer)
        stack.callback(self._close_streams)

    def close(self) -> None:
        self._stack.close()

    def workers(self) -> dict[str, WorkerHandle]:
        handle = WorkerHandle(self.layout.streams, may_queue=False, threads=self.layout.threads)
        return {"the caller": handle}

    def submit(self, worker: str, tasks: Sequence[FitTask]) -> Future[Batch]:
        run = self._streams.run
        results = (run(task, partial(self._is_cancelled, task)) for task in tasks)
        return self._batch_threads.submit(Batch.of, results)

    def cancel(self, worker: str, task: FitTask) -> None:
        self._cancelled.add(task.id)

    def _is_cancelled(self, task: FitTask) -> bool:
        return task.id in self._cancelled

    def _close_streams(self) -> None:
        """Stop the streams, and note in `layout` how many the card had memory for."""
        self.layout = replace(self.layout, streams=self._streams.count)
        self._streams.close()
        del self._streams  # This frees the card's memory before a refit.


class CpuThreadBackend(Backend):
    """Trains on CPUs with a thread for each worker, so what is built stays in this process.

    Its tasks must ask often whether they are cancelled, since closing waits for them.

    Each thread that has used GNU OpenMP keeps a team of idle threads. Once the teams together
    outnumber the CPUs, OpenMP sleeps at each barrier instead of spinning, which made LightGBM ten
    times slower on a VM. So no team outlives its task, and the caller's is stopped at the start.
    """

    def __init__(self, trainer: Trainer, layout: Layout) -> None:
        self.layout = layout
        self._trainer = trainer.copy()
        self._trainer.in_worker = True  # A new thread has none of the caller's settings.
        self._cancelled: set[int] = set()
        self._is_closed = False
        self._threads = ThreadPoolExecutor(layout.workers, "fold")

    def start(self) -> None:
        stop_openmp_threads()

    def close(self) -> None:
        self._is_closed = True
        self._threads.shutdown()

    def workers(self) -> dict[str, WorkerHandle]:
        handle = WorkerHandle(may_queue=False, threads=self.layout.threads)
        return {f"thread-{number}": handle for number in range(self.layout.workers)}

    def submit(self, worker: str, tasks: Sequence[FitTask]) -> Future[Batch]:
        # This is lazy, so the tasks are trained on the pool's thread, in a copy of this context.
        results = map(self._run, tasks)
        return self._threads.submit(copy_context().run, Batch.of, results)

    def cancel(self, worker: str, task: FitTask) -> None:
        self._cancelled.add(task.id)

    def _run(self, task: FitTask) -> list[FitResult]:
        """Train a task on its number of OpenMP threads, and then stop those threads."""
        try:
            with openmp_threads(task.threads or 1):
                return self._trainer.run(task, partial(self._is_cancelled, task))
        finally:
            stop_openmp_threads()

    def _is_cancelled(self, task: FitTask) -> bool:
        return self._is_closed or task.id in self._cancelled
