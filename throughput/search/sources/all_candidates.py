"""The source of a search that trains every candidate on every fold."""

from collections.abc import Iterable
from typing import Self

from msgspec.structs import replace

from throughput.records.layout import Layout
from throughput.search.sources import TaskSource, WorkLeft
from throughput.search.tasks import FitResult, FitTask


class AllCandidates(TaskSource):
    """`tasks` may be a generator, so that a million of them are never in memory together."""

    def __init__(self, tasks: Iterable[FitTask], total: WorkLeft) -> None:
        self._tasks, self._left = iter(tasks), total
        self._threads: int | None = None
        self._device = "cpu"

    @classmethod
    def longest_first(cls, tasks: Iterable[FitTask]) -> Self:
        """Order the tasks so that the search does not end with one worker on a long one."""
        ordered = sorted(tasks, key=lambda task: -task.cost)
        return cls(ordered, WorkLeft(len(ordered), sum(task.cost for task in ordered)))

    def train_at(self, layout: Layout) -> None:
        """Give the remaining tasks a layout's threads and device."""
        self._threads, self._device = layout.threads, layout.device

    def ask(self) -> FitTask | None:
        if (task := next(self._tasks, None)) is None:
            return None
        self._left = WorkLeft(self._left.tasks - 1, self._left.cost - task.cost)
        return replace(task, threads=self._threads, device=self._device)

    def tell(self, result: FitResult) -> None:
        """No result changes what is trained."""

    def remaining(self) -> WorkLeft:
        return self._left
