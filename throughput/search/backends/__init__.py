"""Backends, which run a search's tasks. There is a module for each kind."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple

from throughput.errors import Failure
from throughput.search.progress import Progress
from throughput.search.tasks import Cancelled, FitResult, FitTask, Trainer, pickled_for_workers
from throughput.system import SYSTEM

if TYPE_CHECKING:
    from throughput.remote.client import ClusterClient


class Batch(NamedTuple):
    """What comes back of tasks that were sent together: each one's results, and their time."""

    results: list[list[FitResult]]
    seconds: float

    @classmethod
    def of(cls, results: Iterable[list[FitResult]]) -> "Batch":
        """Time a generator that trains one task after another."""
        start = perf_counter()
        return cls(list(results), perf_counter() - start)


class WorkerHandle(NamedTuple):
    """A worker that is ready to train `capacity` models at once.

    With `may_queue`, further batches wait there for their turn, and don't start beside those.
    """

    capacity: int = 1
    may_queue: bool = True


class Backend(ABC):
    """Workers that each have a copy of the trainer. They may come and go, and each has a name.

    The methods that are not abstract suit workers that never die.
    """

    def start(self) -> None:  # noqa: B027 (it is optional)
        """Start the workers. This is not called for a search that has no task."""

    def close(self) -> None:  # noqa: B027
        """Stop whatever is still running, and free all that was taken. It may not have started."""

    @abstractmethod
    def workers(self) -> Mapping[str, WorkerHandle]:
        """Return those that are ready now. It is called ten times a second."""

    @abstractmethod
    def submit(self, worker: str, tasks: Sequence[FitTask]) -> Future[Batch]:
        """Have one worker train some tasks, one after another."""

    @abstractmethod
    def cancel(self, worker: str, task: FitTask) -> None:
        """Keep a submitted task from starting, and stop it where that can be done."""

    def show_demand(self, tasks: int, seconds_each: float | None) -> None:  # noqa: B027
        """Hear of the tasks that no worker has yet. It is called as often as `workers`."""

    def should_hand_over(self, progress: Progress) -> bool:
        """Whether to take no new tasks, because another backend would finish them sooner."""
        return False

    def is_worker_loss(self, worker: str, error: Exception) -> bool:
        """Whether a batch's error means that its worker has gone. If so, it is forgotten."""
        return False

    def exit_reason(self, worker: str) -> Failure:
        """Finish the sentence "The worker ...", of one that has gone."""
        return Failure.plain("died")

    def was_renewed(self, worker: str) -> bool:
        """Whether one that has gone ended itself between tasks, to free what they had leaked."""
        return False

    def saved_results(self, worker: str) -> Mapping[int, list[FitResult]]:
        """Return, by task id, the results that a worker had not sent back when it died."""
        return {}

    def timed_out(self, worker: str) -> Collection[int]:
        """Return the ids of a worker's tasks that run, or ran, past their timeout."""
        return ()


class DaskBackend(Backend):
    """A backend whose workers are Dask's. They are named by their addresses."""

    _cluster: "ClusterClient"

    def is_worker_loss(self, worker: str, error: Exception) -> bool:
        from distributed import KilledWorker  # The search classes rarely need Dask.

        from throughput.remote.worker_state import StateReleased

        # Dask's executor gives an unrelated error if a worker dies as its result arrives.
        has_left = worker not in self._cluster.refresh_threads()  # It raises with no scheduler.
        # Dask cancels a task whose data went with the worker.
        if is_loss := has_left or isinstance(error, KilledWorker | StateReleased | CancelledError):
            self._forget(worker)
        return is_loss

    @abstractmethod
    def _forget(self, worker: str) -> None: ...

    def _send(
        self,
        worker: str,
        train: Callable[[Any, bytes], Batch],
        where: Any,
        tasks: Sequence[FitTask],
    ) -> Future[Batch]:
        """Have one worker call `train`, with where it finds the trainer and with the tasks."""
        executor = self._cluster.client.get_executor(pure=False, workers=[worker])
        # As bytes, the tasks need nothing of the user's to be installed on the scheduler.
        future: Future[Batch] = executor.submit(train, where, pickled_for_workers(tasks))
        return future


def train_unless_cancelled(
    trainer: Trainer, task: FitTask, is_cancelled: Callable[[], bool]
) -> list[FitResult]:
    try:
        return [] if is_cancelled() else trainer.train(task, is_cancelled)
    except Cancelled:
        return []


@contextmanager
def enough_cpus(threads: int | None, all_cpus: Collection[int]) -> Iterator[None]:
    """Unpin the calling thread for a task that has more threads than its worker has CPUs."""
    own = SYSTEM.affinity()
    if not own or len(own) >= (threads or 0):
        yield
        return
    SYSTEM.set_affinity(all_cpus)
    try:
        yield
    finally:
        SYSTEM.set_affinity(own)


def thread_limits(threads: int) -> AbstractContextManager[Any]:
    """Hold this process's BLAS, and this thread's OpenMP, to a number of threads."""
    limits: AbstractContextManager[Any] = _thread_pools(len(sys.modules)).limit(limits=threads)
    return limits


@lru_cache(maxsize=1)
def _thread_pools(modules_imported: int) -> Any:
    """Finding the libraries takes 20 ms, so it is repeated only after further imports."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()
