"""The source of a model for each group."""

from collections import deque
from collections.abc import Callable, Collection, Generator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from throughput.data.groups import Key, Partition, Rows, take_all
from throughput.records.run import ALL_ROWS
from throughput.search.engine.sources import TaskSource, WorkLeft
from throughput.search.engine.tasks import FitResult, FitTask

# Work that is divided among workers. It yields the parts of each stage, is sent their results in
# the same order, and returns the work of the task that makes the model.
GroupStages = Generator[Sequence[Any], list[FitResult], Any]

# Starting a fit takes about as long as fitting this many rows.
_FIXED_COST_ROWS = 1000


class GroupWork(NamedTuple):
    """What a task has of its group. Its rows are the `span` of those sent with its whole batch.

    The task's `fold` is 0 for the group's model, or numbers the parts of a divided search from 1.
    """

    key: Key | None
    step: Any
    batch_rows: Rows = {}  # noqa: RUF012
    span: slice | None = None

    def rows(self) -> Rows:
        return self.copied_rows() if self.span else self.batch_rows

    def copied_rows(self) -> Rows:
        return take_all(self.batch_rows, self.span or slice(None))


def is_part(result: FitResult) -> bool:
    """Whether it is one part of a divided group's search, and not the group's model."""
    return result.record.fold > 0


class LargestFirst(TaskSource):
    """Gives out the largest groups first, so that the last to finish are quick.

    A group with more than one worker's share of the rows would still finish last. So it is divided
    into `stages`, if there are any, and is lent more of the `lendable_cpus` if it `takes_threads`.
    `work` says what to do for a group that is not divided.
    """

    def __init__(
        self,
        partition: Partition,
        data: Rows,
        groups: Collection[int],
        workers: int = 1,
        work: Callable[[int], Any] = lambda group: None,
        stages: Callable[[int, int], GroupStages] | None = None,
        takes_threads: Callable[[int], bool] = lambda group: False,
    ) -> None:
        """`stages` takes a group, and the most parts that one of its stages should have."""
        self._partition, self._data = partition, data
        self._work, self._takes_threads = work, takes_threads
        # The last is that of ALL_ROWS.
        self._costs = [rows + _FIXED_COST_ROWS for rows in (*partition.sizes, len(partition.order))]
        self._total_cost = self._whole_cost = sum(self._costs[group] for group in groups)
        self._whole = deque(sorted(groups, key=lambda group: -self._costs[group]))
        self._ready: deque[FitTask] = deque()
        self._divided: dict[int, tuple[GroupStages, list[FitResult], int]] = {}
        while stages and self._whole:
            group = self._whole[0]
            parts = round(2 * workers * self._share(group))
            if parts <= 2 and group != ALL_ROWS:
                break
            self._whole_cost -= self._costs[self._whole.popleft()]
            self._begin_stage(group, stages(group, max(1, parts)), None)

    def ask(self, after: FitTask | None) -> FitTask | None:
        if self._ready:
            task = self._ready.popleft()
        elif self._whole:
            group = self._whole.popleft()
            self._whole_cost -= self._costs[group]
            task = self._task(group, self._work(group), 0, self._costs[group])
        else:
            return None
        (group,) = task.candidates
        workers = int(self.lendable_cpus * self._share(group)) // self.threads
        if workers < 2 or task.fold or not self._takes_threads(group):
            workers = 1
        return replace(task, borrowed_workers=workers - 1)

    def with_data(self, tasks: Sequence[FitTask]) -> Sequence[FitTask]:
        """One copy for the batch takes a tenth of the time of one for each small group."""
        rows = [self._partition.rows_of(*task.candidates) for task in tasks]
        batch_rows, ends = take_all(self._data, np.concatenate(rows)), accumulate(map(len, rows))
        spans = [slice(end - len(own), end) for own, end in zip(rows, ends, strict=True)]
        return [
            replace(task, work=task.work._replace(batch_rows=batch_rows, span=span))
            for task, span in zip(tasks, spans if len(tasks) > 1 else [None], strict=True)
        ]

    def tell(self, result: FitResult) -> None:
        if is_part(result):
            stages, results, parts = self._divided[group := result.record.candidate]
            results.append(result)
            if len(results) == parts:
                self._begin_stage(group, stages, sorted(results, key=lambda own: own.record.fold))

    def remaining(self) -> WorkLeft:
        """The later stages of a divided group are not known yet, and are left out."""
        ready_cost = sum(task.cost for task in self._ready)
        return WorkLeft(len(self._ready) + len(self._whole), ready_cost + self._whole_cost)

    def _share(self, group: int) -> float:
        return self._costs[group] / self._total_cost

    def _begin_stage(self, group: int, stages: GroupStages, results: Any) -> None:
        cost = self._costs[group] / 2
        try:
            parts = stages.send(results)
        except StopIteration as last:
            self._divided.pop(group, None)
            self._ready.append(self._task(group, last.value, 0, cost))
        else:
            self._divided[group] = stages, [], len(parts)
            numbered = enumerate(parts, start=1)
            self._ready += (self._task(group, part, n, cost / len(parts)) for n, part in numbered)

    def _task(self, group: int, work: Any, fold: int, cost: float) -> FitTask:
        key = None if group == ALL_ROWS else self._partition.keys[group]
        return FitTask({group: {}}, fold, cost=cost, work=GroupWork(key, work))
