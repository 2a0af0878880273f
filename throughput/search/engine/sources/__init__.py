"""Task sources, which decide what a search trains next. There is a module for each kind."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import NamedTuple

from throughput.search.engine.tasks import FitResult, FitTask


class WorkLeft(NamedTuple):
    """A number of tasks, and the sum of their costs."""

    tasks: int
    cost: float


class TaskSource(ABC):
    """Like a trial policy, a source trains nothing and knows nothing of workers.

    A search ends when its source has no task to give, and none that it gave is unfinished.
    """

    # Of the backend in use: the models that it trains at once, and the threads of each.
    workers = 1
    threads = 1
    is_in_caller = False
    # The CPUs among which it may give one task the threads of several workers.
    lendable_cpus = 0
    max_batch_tasks = 2000

    @abstractmethod
    def ask(self, after: FitTask | None) -> FitTask | None:
        """Return the next task, or None if there is none until more results are in.

        `after` is the last task of the worker that will get it, and so says what that has cached.
        """

    def with_data(self, tasks: Sequence[FitTask]) -> Sequence[FitTask]:
        """Return a batch as it is to be sent. Data that is added only now is not held for long."""
        return tasks

    def tell(self, result: FitResult) -> None:  # noqa: B027 (it is optional)
        """Hear of one candidate's result on one fold. Each comes once, unless it was cancelled."""

    def take(self, result: FitResult) -> Sequence[FitResult]:
        """As `tell`, and return the results to store now. A source may hold some back."""
        self.tell(result)
        return [result]

    def cancelled(self) -> Collection[FitTask]:
        """Return the tasks given out that have become unwanted since the last call.

        It is called after each task's results have been told, and ten times a second.
        """
        return ()

    @abstractmethod
    def remaining(self) -> WorkLeft:
        """Estimate what has yet to be given out. That sizes the batches, and makes the forecast."""

    def needs_caller(self) -> str | None:
        """Say why its next tasks can't run on the workers that have run the others."""
        return None

    def most_tasks(self) -> int:
        """Estimate how many it may give out in all, which decides how many workers are of use."""
        return self.remaining().tasks
