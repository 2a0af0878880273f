"""The source of the tasks that make a model for each group.

A group is the rows that share a key, and `ALL_ROWS` numbers the model of every row. A task has its
group's number as its only candidate. Tasks go to a worker in batches. A large group's search is
divided: it runs as a series of stages, each of several parts, and each part is a task.
"""

from collections import deque
from collections.abc import Callable, Collection, Generator, Sequence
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
    """The `work` of a group's task: its key, what to do, and its rows.

    The task's `fold` is 0 for the group's model, or numbers the parts of a divided search from 1.
    """

    # None for the model of all rows.
    key: Key | None
    # What to do for the group, in a form that its trainer knows.
    step: Any
    # The rows of the task's whole batch, and the span of them that is this group's. With no span,
    # all of them are.
    batch_rows: Rows = {}  # noqa: RUF012
    span: slice | None = None

    def rows(self) -> Rows:
        """Return the group's rows, which are copied only if other groups share the batch."""
        return self.copied_rows() if self.span else self.batch_rows

    def copied_rows(self) -> Rows:
        """Return a copy of the group's rows, which the caller may change."""
        return take_all(self.batch_rows, self.span or slice(None))


def is_part(result: FitResult) -> bool:
    """Whether a result is of one part of a divided group's search, and not of the group's model."""
    return result.record.fold > 0


class _RunningStage(NamedTuple):
    """A divided group's stages, the results of the current one so far, and its count of parts."""

    stages: GroupStages
    results: list[FitResult]
    part_count: int


class LargestFirst(TaskSource):
    """A task source that gives out the largest groups first, so that the last to finish are quick.

    A group with more than one worker's share of the rows would still finish last. So it is divided
    into `stages`, if there are any, and is lent more of the `lendable_cpus` if it `takes_threads`.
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
        """Queue the `groups`, by their numbers in the `partition` of the rows in `data`.

        `work` returns what to do for a group that is not divided. `stages` takes a group, and the
        most parts that one of its stages should have.
        """
        self._partition = partition
        self._data = data
        self._work = work
        self._takes_threads = takes_threads

        # The last cost is that of all the rows, since `ALL_ROWS` is -1.
        sizes = (*partition.sizes, len(partition.order))
        self._costs = [rows + _FIXED_COST_ROWS for rows in sizes]
        self._total_cost = sum(self._costs[group] for group in groups)

        # The groups that are each still to be sent as a single task, and their cost.
        self._whole = deque(sorted(groups, key=lambda group: -self._costs[group]))
        self._whole_cost = self._total_cost
        # The tasks of divided groups that can be sent now, and each such group's current stage.
        self._ready: deque[FitTask] = deque()
        self._divided: dict[int, _RunningStage] = {}

        while stages and self._whole:
            group = self._whole[0]
            # A group gets two parts for each worker's share of the cost that it has.
            max_parts = round(2 * workers * self._share(group))
            if max_parts <= 2 and group != ALL_ROWS:
                break
            self._pop_largest()
            self._begin_stage(group, stages(group, max(1, max_parts)), results=None)

    def ask(self, after: FitTask | None) -> FitTask | None:
        """Return a divided group's next task, or else the largest whole group's, or else None.

        `after`, the worker's last task, is not used. The task's `borrowed_workers` is how many
        other workers stay idle to lend it their CPUs, of which each has `self.threads`.
        """
        if self._ready:
            task = self._ready.popleft()
        elif self._whole:
            group = self._pop_largest()
            task = self._task(group, self._work(group), fold=0, cost=self._costs[group])
        else:
            return None

        # A large group's model may take its share of the CPUs. A part of a search never does.
        (group,) = task.candidates
        workers = int(self.lendable_cpus * self._share(group)) // self.threads
        if workers < 2 or task.fold or not self._takes_threads(group):
            workers = 1
        return replace(task, borrowed_workers=workers - 1)

    def with_data(self, tasks: Sequence[FitTask]) -> Sequence[FitTask]:
        """Return a batch's tasks, each with the rows of the whole batch and its own span of them.

        One copy for the batch takes a tenth of the time of one for each small group.
        """
        rows_by_task = [self._partition.rows_of(*task.candidates) for task in tasks]
        batch_rows = take_all(self._data, np.concatenate(rows_by_task))

        with_rows = []
        start = 0
        for task, rows in zip(tasks, rows_by_task, strict=True):
            end = start + len(rows)
            span = slice(start, end) if len(tasks) > 1 else None
            work = task.work._replace(batch_rows=batch_rows, span=span)
            with_rows.append(replace(task, work=work))
            start = end
        return with_rows

    def tell(self, result: FitResult) -> None:
        """Note the result of a divided group's part. After the last, begin its next stage."""
        if not is_part(result):
            return
        group = result.record.candidate
        stages, results, part_count = self._divided[group]
        results.append(result)
        if len(results) == part_count:
            in_order = sorted(results, key=lambda part: part.record.fold)
            self._begin_stage(group, stages, in_order)

    def remaining(self) -> WorkLeft:
        """Return the count and cost of the unsent tasks, without a divided group's later stages."""
        ready_cost = sum(task.cost for task in self._ready)
        return WorkLeft(len(self._ready) + len(self._whole), ready_cost + self._whole_cost)

    def _pop_largest(self) -> int:
        """Take the largest group off the queue of whole ones, and return its number."""
        group = self._whole.popleft()
        self._whole_cost -= self._costs[group]
        return group

    def _share(self, group: int) -> float:
        """Return a group's fraction of the cost of all the groups."""
        return self._costs[group] / self._total_cost

    def _begin_stage(self, group: int, stages: GroupStages, results: Any) -> None:
        """Queue the parts of a divided group's next stage or, after the last, its model's task.

        `results` are those of the stage before, or None at the start.
        """
        stage_cost = self._costs[group] / 2  # A guess.
        try:
            parts = stages.send(results)
        except StopIteration as finished:
            self._divided.pop(group, None)
            self._ready.append(self._task(group, finished.value, fold=0, cost=stage_cost))
        else:
            self._divided[group] = _RunningStage(stages, [], len(parts))
            for number, part in enumerate(parts, start=1):
                self._ready.append(
                    self._task(group, part, fold=number, cost=stage_cost / len(parts))
                )

    def _task(self, group: int, work: Any, fold: int, cost: float) -> FitTask:
        """Return a group's task, as yet without its rows. `fold` is 0, or the number of a part."""
        key = None if group == ALL_ROWS else self._partition.keys[group]
        return FitTask({group: {}}, fold, cost=cost, work=GroupWork(key, work))
