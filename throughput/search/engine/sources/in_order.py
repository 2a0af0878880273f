"""The source of a search whose tasks come in a fixed order."""

from collections.abc import Iterable

from throughput.search.engine.sources import TaskSource, WorkLeft
from throughput.search.engine.tasks import FitTask


class InOrder(TaskSource):
    """Gives out tasks in the order in which they come. `total` is their number and cost.

    The tasks may come from a generator, so that a million take no memory.
    """

    def __init__(self, tasks: Iterable[FitTask], total: WorkLeft) -> None:
        self._tasks = iter(tasks)
        self._left = total

    def ask(self, after: FitTask | None) -> FitTask | None:
        task = next(self._tasks, None)
        if task is None:
            return None
        self._left = WorkLeft(self._left.tasks - 1, self._left.cost - task.cost)
        return task

    def remaining(self) -> WorkLeft:
        return self._left
