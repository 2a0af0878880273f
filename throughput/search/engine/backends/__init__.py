"""Backends, which run a search's tasks. There is a module for each kind."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from queue import Empty, SimpleQueue
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple

from throughput.errors import Failure
from throughput.machine.thread_pools import thread_pools
from throughput.records.layout import Layout
from throughput.search.engine.progress import Progress
from throughput.search.engine.tasks import FitResult, FitTask
from throughput.state.pickling import dumps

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

    With `may_queue`, further batches wait there for their turn, and don't start beside those. Each
    model gets its `threads` and `device`, or with `threads` None keeps its own. It may also have
    `spare_threads` when other workers are idle, if the model is the same on any number.
    """

    capacity: int = 1
    may_queue: bool = True
    threads: int | None = 1
    device: str = "cpu"
    spare_threads: int = 0


class Backend(ABC):
    """Workers that each have a copy of the trainer. They may come and go, and each has a name.

    The methods that are not abstract suit workers that never die.
    """

    # The workers that it has or has had, on its fullest host, and the most hosts at once.
    layout = Layout()
    hosts = 1
    is_caller = False

    @property
    def models_at_once(self) -> int:
        return self.layout.models_at_once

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

    def wait(self, seconds: float) -> bool:
        """Wait at most so long for a batch to end, and return whether the workers have changed."""
        calls = []
        with suppress(Empty):
            calls.append(self._calls.get(timeout=seconds))
            while True:
                calls.append(self._calls.get_nowait())
        for call in calls:
            call()
        return False

    def call_soon(self, call: Callable[[], object]) -> None:
        """From any thread, have `wait` make a call on the caller's own."""
        self._calls.put(call)

    @cached_property
    def _calls(self) -> SimpleQueue[Callable[[], object]]:
        return SimpleQueue()

    def peak_memory(self) -> int | None:
        """Return that of its workers and the caller together, if they are on this machine."""
        return None

    def show_demand(self, tasks: int, seconds_each: float | None) -> None:  # noqa: B027
        """Hear of the tasks that no worker has yet. It is called as often as `workers`."""

    def should_hand_over(self, progress: Progress) -> bool:
        """Whether to give up its tasks, because another backend would finish them sooner."""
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
        future: Future[Batch] = executor.submit(train, where, dumps(tasks))
        return future


def thread_limits(threads: int) -> AbstractContextManager[Any]:
    """Hold this process's BLAS, and this thread's OpenMP, to a number of threads."""
    limits: AbstractContextManager[Any] = thread_pools().limit(limits=threads)
    return limits
