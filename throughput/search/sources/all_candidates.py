"""The source of a search that trains every candidate on every fold."""

from collections.abc import Iterable
from typing import Self

from msgspec.structs import replace

from throughput.search.sources import TaskSource, WorkLeft
from throughput.search.tasks import FitResult, FitTask


class AllCandidates(TaskSource):
    """Gives out fixed tasks. They may come from a generator, so that a million take no memory."""

    def __init__(self, tasks: Iterable[FitTask], total: WorkLeft) -> None:
        self._tasks, self._left = iter(tasks), total

    @classmethod
    def longest_first(cls, tasks: Iterable[FitTask]) -> Self:
        """Order the tasks so that the search does not end with one worker on a long one."""
        ordered = sorted(tasks, key=lambda task: -task.cost)
        return cls(ordered, WorkLeft(len(ordered), sum(task.cost for task in ordered)))

    def ask(self) -> FitTask | None:
        if (task := next(self._tasks, None)) is None:
            return None
        self._left = WorkLeft(self._left.tasks - 1, self._left.cost - task.cost)
        return replace(task, threads=self.threads, device=self.device)

    def tell(self, result: FitResult) -> None:
        """No result changes what is trained."""

    def remaining(self) -> WorkLeft:
        return self._left
