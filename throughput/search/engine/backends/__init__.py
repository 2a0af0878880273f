"""Backends, which run a search's tasks. There is a module for each kind.

A layout divides a machine into workers, and gives each worker's models some threads. A trainer
holds a search's model and data, and trains its tasks. The dispatcher is the loop in the calling
process that feeds a backend its tasks.
"""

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
    """The outcome of tasks that were sent together: each task's results, and their total time."""

    results: list[list[FitResult]]
    seconds: float

    @classmethod
    def of(cls, results: Iterable[list[FitResult]]) -> "Batch":
        """Run and time a generator that trains one task after another, and collect its results."""
        start = perf_counter()
        task_results = list(results)
        return cls(task_results, perf_counter() - start)


class WorkerHandle(NamedTuple):
    """Describes a worker that is ready to train `capacity` models at once.

    With `may_queue`, it can be sent more batches than that, and they wait for their turn. Each
    model gets the worker's `threads` and `device`, or keeps its own threads if `threads` is None.
    When other workers are idle, a model that is the same on any number of threads may also have
    `spare_threads`.
    """

    capacity: int = 1
    may_queue: bool = True
    threads: int | None = 1
    device: str = "cpu"
    spare_threads: int = 0


class Backend(ABC):
    """Runs tasks on named workers, each with a copy of the trainer. Workers may come and go.

    The methods that are not abstract suit workers that never die.
    """

    # The workers that it has or has had, on its fullest host.
    layout = Layout()
    # The most hosts that it has had at once.
    hosts = 1
    # Whether the tasks run on the calling thread itself.
    is_caller = False

    @property
    def models_at_once(self) -> int:
        return self.layout.models_at_once

    def start(self) -> None:  # noqa: B027 (it is optional)
        """Start the workers. This is not called for a search that has no task."""

    def close(self) -> None:  # noqa: B027
        """Stop whatever is running, and free everything. This is safe even before `start`."""

    @abstractmethod
    def workers(self) -> Mapping[str, WorkerHandle]:
        """Return the workers that are ready now, by name. This is called ten times a second."""

    @abstractmethod
    def submit(self, worker: str, tasks: Sequence[FitTask]) -> Future[Batch]:
        """Have one worker train some tasks, one after another."""

    @abstractmethod
    def cancel(self, worker: str, task: FitTask) -> None:
        """Keep a submitted task from starting, and stop it where that can be done."""

    def wait(self, seconds: float) -> bool:
        """Wait up to `seconds` for a batch to end, and return whether the workers have changed.

        A batch's end arrives through `call_soon`, and every call that is queued there is made now.
        """
        calls = []
        with suppress(Empty):
            calls.append(self._pending_calls.get(timeout=seconds))
            while True:
                calls.append(self._pending_calls.get_nowait())

        for call in calls:
            call()
        return False

    def call_soon(self, call: Callable[[], object]) -> None:
        """Queue a call, from any thread, for `wait` to make on the dispatcher's thread."""
        self._pending_calls.put(call)

    @cached_property
    def _pending_calls(self) -> SimpleQueue[Callable[[], object]]:
        return SimpleQueue()

    def peak_memory(self) -> int | None:
        """Return the peak memory of the workers and the calling process together, or None.

        That is known only for worker processes on this machine.
        """
        return None

    def note_demand(self, tasks: int, seconds_each: float | None) -> None:  # noqa: B027
        """Hear how many tasks no worker has yet, so that more workers can be started for them.

        `seconds_each` is None until a task has been timed. This is called as often as `workers`.
        """

    def should_hand_over(self, progress: Progress) -> bool:
        """Whether to give up its tasks, because another backend would finish them sooner."""
        return False

    def is_worker_loss(self, worker: str, error: Exception) -> bool:
        """Whether a batch's error means that its worker has gone. If so, it is forgotten."""
        return False

    def exit_reason(self, worker: str) -> Failure:
        """Say why a worker has gone, in words that finish the sentence "The worker ..."."""
        return Failure.plain("died")

    def was_renewed(self, worker: str) -> bool:
        """Whether a worker that has gone ended itself between tasks, to free leaked memory."""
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

        # Dask's executor gives an unrelated error if a worker dies as its result arrives, so the
        # scheduler is asked too. That raises an error if the scheduler has gone.
        has_left = worker not in self._cluster.refresh_threads()
        # `StateReleased` means that the worker no longer has the search's trainer. Dask cancels a
        # task whose data went with the worker.
        is_loss = has_left or isinstance(error, KilledWorker | StateReleased | CancelledError)
        if is_loss:
            self._forget(worker)
        return is_loss

    @abstractmethod
    def _forget(self, worker: str) -> None:
        """Stop counting on a worker that has been lost."""

    def _send(
        self,
        worker: str,
        train: Callable[[Any, bytes], Batch],
        trainer_location: Any,
        tasks: Sequence[FitTask],
    ) -> Future[Batch]:
        """Have one worker call `train(trainer_location, pickled_tasks)`.

        `trainer_location` tells `train` where the worker has the trainer: a folder, or a Dask key.
        """
        executor = self._cluster.client.get_executor(pure=False, workers=[worker])
        # As bytes, the tasks need nothing of the user's to be installed on the scheduler.
        future: Future[Batch] = executor.submit(train, trainer_location, dumps(tasks))
        return future


def thread_limits(threads: int) -> AbstractContextManager[Any]:
    """Hold this process's BLAS, and this thread's OpenMP, to a number of threads."""
    limits: AbstractContextManager[Any] = thread_pools().limit(limits=threads)
    return limits
