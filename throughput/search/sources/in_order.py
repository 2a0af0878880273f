"""The source of a search whose tasks come in a fixed order."""

from collections.abc import Iterable

from msgspec.structs import replace

from throughput.search.sources import TaskSource, WorkLeft
from throughput.search.tasks import FitResult, FitTask


class InOrder(TaskSource):
    """The tasks may come from a generator, so that a million take no memory."""

    def __init__(self, tasks: Iterable[FitTask], total: WorkLeft) -> None:
        self._tasks, self._left = iter(tasks), total

    def ask(self, after: FitTask | None) -> FitTask | None:
        if (task := next(self._tasks, None)) is None:
            return None
        self._left = WorkLeft(self._left.tasks - 1, self._left.cost - task.cost)
        return replace(task, threads=self.threads, device=self.device)

    def tell(self, result: FitResult) -> None:
        """No result changes what is trained."""

    def remaining(self) -> WorkLeft:
        return self._left
