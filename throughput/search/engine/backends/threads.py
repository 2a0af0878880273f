"""Threads of the calling process as a backend, for several models at once on one GPU."""

import threading
import warnings
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

from msgspec.structs import replace

from throughput.records.layout import Layout
from throughput.search.engine.backends import Backend, Batch, WorkerHandle, thread_limits
from throughput.search.engine.backends.streams import Streams
from throughput.search.engine.tasks import FitTask, Trainer
from throughput.state import seeds


class ThreadBackend(Backend):
    """It needs no import and no second CUDA context, which would each take seconds."""

    def __init__(self, trainer: Trainer, layout: Layout) -> None:
        self.layout = layout
        self._trainer = trainer
        self._cancelled: set[int] = set()
        self._stack = ExitStack()

    def start(self) -> None:
        trainer = self._trainer.copy()
        trainer.in_worker = True  # A new thread has none of the caller's settings.
        trainer.owns_process = threading.current_thread() is threading.main_thread()
        stack = self._stack
        if trainer.owns_process:
            stack.enter_context(seeds.global_state_kept())
        # Libraries swap the process's filters, and on threads may put the wrong ones back.
        stack.enter_context(warnings.catch_warnings())
        stack.enter_context(thread_limits(self.layout.threads))
        self._batches = stack.enter_context(ThreadPoolExecutor(self.layout.streams, "batch"))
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
        return self._batches.submit(Batch.of, results)

    def cancel(self, worker: str, task: FitTask) -> None:
        self._cancelled.add(task.id)

    def _is_cancelled(self, task: FitTask) -> bool:
        return task.id in self._cancelled

    def _close_streams(self) -> None:
        self.layout = replace(self.layout, streams=self._streams.count)
        self._streams.close()
        del self._streams  # This frees the card's memory before a refit.
