"""The calling thread itself as a backend.

Work that may be quick begins here, and is handed over to workers if it proves slow.
"""

import math
import threading
import warnings
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from time import monotonic

from msgspec.structs import replace

from throughput.machine.thread_pools import openmp_threads
from throughput.records.layout import Layout
from throughput.search.engine.backends import Backend, Batch, WorkerHandle, thread_limits
from throughput.search.engine.progress import Progress
from throughput.search.engine.tasks import FitTask, Trainer
from throughput.state import seeds
from throughput.state.caught_warnings import LAYOUT_WARNING

# A process's first fits are slow, so no forecast counts before this share of the time has passed.
_MIN_SHARE_TIMED = 0.1


class CallerBackend(Backend):
    """Trains one task at a time on the calling thread, inside `wait`.

    With a `layout`, each model gets the threads of one of that layout's workers. Otherwise models
    keep their own. With `seeds_fits`, the global generators are seeded for each fit as in a worker,
    and are put back at the end. It hands over once the work looks like taking over `max_seconds`.
    """

    is_caller = True

    def __init__(
        self,
        trainer: Trainer,
        layout: Layout | None = None,
        seeds_fits: bool = False,
        max_seconds: float = math.inf,
    ) -> None:
        self.layout = replace(layout, workers=1) if layout else Layout(pin=False)
        self._threads = layout.threads if layout else None

        self._trainer = trainer.copy()
        # Other threads draw from the same generators, and only the main one may take them over.
        self._is_main_thread = threading.current_thread() is threading.main_thread()
        self._trainer.owns_process = seeds_fits and self._is_main_thread and trainer.seeds_each_task

        self._max_seconds = max_seconds
        self._began = monotonic()
        self._submitted: list[tuple[Future[Batch], Sequence[FitTask]]] = []
        self._stack = ExitStack()

    def start(self) -> None:
        """Save the random state and limit the threads, as far as is needed, until `close`."""
        if self._trainer.owns_process:
            self._stack.enter_context(seeds.preserving_global_state())
        if self._threads:
            # BLAS's limit is the whole process's, and threads could put the wrong one back.
            limits = thread_limits if self._is_main_thread else openmp_threads
            self._stack.enter_context(limits(self._threads))
            self._stack.enter_context(warnings.catch_warnings())
            # scikit-learn may warn of an `n_jobs` that we have set, and the user has not.
            warnings.filterwarnings("ignore", LAYOUT_WARNING)

    def close(self) -> None:
        self._trainer = self._trainer.copy()  # This frees its caches before a refit.
        self._stack.close()

    def workers(self) -> dict[str, WorkerHandle]:
        return {"the caller": WorkerHandle(may_queue=False, threads=self._threads)}

    def submit(self, worker: str, tasks: Sequence[FitTask]) -> Future[Batch]:
        future = Future[Batch]()
        self._submitted.append((future, tasks))
        return future

    def wait(self, seconds: float) -> bool:
        """Train the batch that has been submitted, however long that takes."""
        if not self._submitted:
            return True  # Claiming that the workers have changed brings the next batch at once.

        future, tasks = self._submitted.pop()
        results = (self._trainer.run(task, lambda: False) for task in tasks)
        future.set_result(Batch.of(results))
        return super().wait(0)

    def cancel(self, worker: str, task: FitTask) -> None:
        """Do nothing, since this thread can't be asked to cancel a task while it is training."""

    def should_hand_over(self, progress: Progress) -> bool:
        """Whether the work is forecast to take over `max_seconds`, and so should go to workers."""
        spent = monotonic() - self._began
        if not progress.seconds_left or spent < _MIN_SHARE_TIMED * self._max_seconds:
            return False
        return spent + progress.seconds_left > self._max_seconds
