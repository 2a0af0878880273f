"""Task sources, which decide what a search trains next. There is a module for each kind.

A task is one fold of one or more candidates. Its cost is a guess at its time, in any unit.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import NamedTuple

from throughput.search.engine.tasks import FitResult, FitTask


class WorkLeft(NamedTuple):
    """A number of tasks, and the sum of their costs."""

    tasks: int
    cost: float


class TaskSource(ABC):
    """Decides which tasks a search trains next, and hears of their results.

    A source trains nothing and does not know which worker gets a task. A search ends when its
    source has no task to give, and none that it gave is unfinished.
    """

    # Set from the backend in use: the models that it trains at once, the threads of each, and
    # whether it is the calling thread itself.
    workers = 1
    threads = 1
    is_in_caller = False
    # The number of CPUs that may be shared out anew, to give a task the threads of several workers.
    lendable_cpus = 0
    # The most tasks that may be sent to a worker together.
    max_batch_tasks = 2000

    @abstractmethod
    def ask(self, after: FitTask | None) -> FitTask | None:
        """Return the next task, or None if there is none until more results are in.

        `after` is the last task of the worker that will get the new one. It shows what data that
        worker has cached.
        """

    def with_data(self, tasks: Sequence[FitTask]) -> Sequence[FitTask]:
        """Return a batch of tasks as it is to be sent, with any data that they need attached.

        Data that is attached only now is not held in memory for long.
        """
        return tasks

    def tell(self, result: FitResult) -> None:  # noqa: B027 (it is optional)
        """Hear of one candidate's result on one fold. Each comes once, unless it was cancelled."""

    def take(self, result: FitResult) -> Sequence[FitResult]:
        """Receive a result, and return the results to store now. A source may hold some back."""
        self.tell(result)
        return [result]

    def cancelled(self) -> Collection[FitTask]:
        """Return the tasks given out that have become unwanted since the last call.

        It is called after each task's results have been told, and ten times a second.
        """
        return ()

    @abstractmethod
    def remaining(self) -> WorkLeft:
        """Estimate the work not yet given out. That sizes the batches, and makes the forecast."""

    def needs_caller(self) -> str | None:
        """Return why the next tasks must run in the calling process, or None if they need not."""
        return None

    def most_tasks(self) -> int:
        """Estimate how many tasks there may be in all, which decides how many workers to use."""
        return self.remaining().tasks
