"""Task sources, which decide what a search trains next. There is a module for each kind."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from throughput.records.layout import Layout
from throughput.search.tasks import FitResult, FitTask


class WorkLeft(NamedTuple):
    """A number of tasks, and the sum of their costs."""

    tasks: int
    cost: float


class TaskSource(ABC):
    """Like a trial policy, a source trains nothing and knows nothing of workers.

    A search ends when its source has no task to give, and none that it gave is unfinished.
    """

    # What the tasks that it gives out from now on are to have. None leaves a model's own threads.
    threads: int | None = None
    device = "cpu"
    # The CPUs among which it may give one task the threads of several workers.
    lendable_cpus = 0

    def wake_with(self, wake: Callable[[], None]) -> None:  # noqa: B027 (it is optional)
        """Take what to call, from any thread, when a task has come that no result led to."""

    def set_layout(self, layout: Layout) -> None:
        self.threads, self.device = layout.threads, layout.device

    @abstractmethod
    def ask(self, after: FitTask | None) -> FitTask | None:
        """Return the next task, or None if there is none until more results are in.

        `after` is the last task of the worker that will get it, and so says what that has cached.
        """

    def with_data(self, tasks: Sequence[FitTask]) -> Sequence[FitTask]:
        """Return a batch as it is to be sent. Data that is added only now is not held for long."""
        return tasks

    @abstractmethod
    def tell(self, result: FitResult) -> None:
        """Take one candidate's result on one fold. Each comes once, unless it was cancelled."""

    def cancelled(self) -> Collection[FitTask]:
        """Return the tasks given out that have become unwanted since the last call.

        It is called after each task's results have been told, and ten times a second.
        """
        return ()

    @abstractmethod
    def remaining(self) -> WorkLeft:
        """Estimate what has yet to be given out. That sizes the batches, and makes the forecast."""
