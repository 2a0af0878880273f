"""The source of a search that trains every candidate on every fold.

A task's `cost` is a guess at its time. Tasks have the same `affinity` if they can reuse what a
worker has cached, such as one fold's fitted Pipeline steps.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable

from throughput.search.engine.sources import TaskSource, WorkLeft
from throughput.search.engine.tasks import FitTask, Key, Sharing


class LongestFirst(TaskSource):
    """Gives out the costliest tasks first, so that a search doesn't end with one worker on one.

    Tasks with the same affinity form a queue. One worker works through it, since that worker has
    cached what they share. When no queue is left to begin, a worker takes half of the longest.
    """

    def __init__(self, tasks: Iterable[FitTask]) -> None:
        by_affinity: dict[Hashable, list[FitTask]] = defaultdict(list)
        for task in tasks:
            affinity = ("alone", task.id) if task.affinity is None else task.affinity
            by_affinity[affinity].append(task)

        queues = sorted(by_affinity.values(), key=lambda queue: -max(task.cost for task in queue))
        self._unbegun = deque(deque(sorted(queue, key=_place_in_queue)) for queue in queues)
        # The rest of each queue that has been begun, by the id of the task that was taken last.
        self._begun: dict[int, deque[FitTask]] = {}
        self._left = WorkLeft(
            tasks=sum(len(queue) for queue in queues),
            cost=sum(_total_cost(queue) for queue in queues),
        )

    def ask(self, after: FitTask | None) -> FitTask | None:
        """Go on with the queue that `after` came from, or else begin or split another."""
        if not self._left.tasks:
            return None

        queue = self._begun.pop(after.id, None) if after else None
        if not queue:
            queue = self._unbegun.popleft() if self._unbegun else self._take_over_half()

        task = queue.popleft()
        if queue:
            self._begun[task.id] = queue
        self._left = WorkLeft(self._left.tasks - 1, self._left.cost - task.cost)
        return task

    def remaining(self) -> WorkLeft:
        return self._left

    def _take_over_half(self) -> deque[FitTask]:
        """Remove and return about half of the costliest queue that another worker has begun."""
        queue_id = max(self._begun, key=lambda task_id: _total_cost(self._begun[task_id]))
        queue = self._begun[queue_id]

        taken = deque[FitTask]()
        if _cache_keys(queue[0]) == _cache_keys(queue[-1]):
            # Every other task, so that the longest one that is waiting begins now.
            tasks = list(queue)
            taken += tasks[::2]
            queue = deque(tasks[1::2])
            self._begun[queue_id] = queue
        else:
            # The far end, so that tasks that use the same cached data stay together.
            cost_to_take = _total_cost(queue) / 2
            while queue and (not taken or cost_to_take > 0):
                task = queue.pop()
                taken.appendleft(task)
                cost_to_take -= task.cost

        if not queue:
            del self._begun[queue_id]
        return taken


class InBlocks(TaskSource):
    """Plans a large search one block at a time, so that its first fit need not wait for all.

    Each of the `plans` returns one block's tasks, which are given out longest first.
    """

    def __init__(self, plans: Iterable[Callable[[], list[FitTask]]]) -> None:
        self._plans = deque(plans)
        self._block = LongestFirst([])
        self._block_size = self._block.remaining()
        self._plan_ahead()

    def ask(self, after: FitTask | None) -> FitTask | None:
        task = self._block.ask(after)
        self._plan_ahead()
        return task

    def remaining(self) -> WorkLeft:
        """Estimate the work left, taking each block still to come to be like the latest."""
        left = self._block.remaining()
        blocks_to_come = len(self._plans)
        return WorkLeft(
            tasks=left.tasks + blocks_to_come * self._block_size.tasks,
            cost=left.cost + blocks_to_come * self._block_size.cost,
        )

    def _plan_ahead(self) -> None:
        """If the present block is used up, plan the next one that has any task."""
        while self._plans and not self._block.remaining().tasks:
            plan_block = self._plans.popleft()
            self._block = LongestFirst(plan_block())
            self._block_size = self._block.remaining()


def _place_in_queue(task: FitTask) -> tuple[object, ...]:
    """Return a sort key that keeps tasks with the same cached data together, costliest first."""
    return *_cache_keys(task), -task.cost


def _cache_keys(task: FitTask) -> tuple[list[Key], Key]:
    """Return the keys of what a task reuses: a Pipeline's fitted steps, and the prepared data."""
    sharing = task.sharing or Sharing()
    step_keys = [stage.key for stage in sharing.stages]
    return step_keys, sharing.data_key or 0


def _total_cost(tasks: Iterable[FitTask]) -> float:
    return sum(task.cost for task in tasks)
