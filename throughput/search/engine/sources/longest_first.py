"""The source of a search that trains every candidate on every fold."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable

from throughput.search.engine.sources import TaskSource, WorkLeft
from throughput.search.engine.tasks import FitTask, Key, Sharing


class LongestFirst(TaskSource):
    """Orders the tasks so that the search does not end with one worker on a long one.

    Tasks with the same affinity form a queue, which one worker works through, since it has what
    they share. When no queue is left to begin, a worker takes half of the longest.
    """

    def __init__(self, tasks: Iterable[FitTask]) -> None:
        alike: dict[Hashable, list[FitTask]] = defaultdict(list)
        for task in tasks:
            alike[("alone", task.id) if task.affinity is None else task.affinity].append(task)
        queues = sorted(alike.values(), key=lambda queue: -max(task.cost for task in queue))
        self._unbegun = deque(deque(sorted(queue, key=_place_in_queue)) for queue in queues)
        # The rest of each queue that has been begun, by the id of the task that was taken last.
        self._begun: dict[int, deque[FitTask]] = {}
        self._left = WorkLeft(sum(map(len, queues)), sum(map(_cost, queues)))

    def ask(self, after: FitTask | None) -> FitTask | None:
        if not self._left.tasks:
            return None
        queue = self._begun.pop(after.id, None) if after else None
        queue = queue or (self._unbegun.popleft() if self._unbegun else self._take_over_half())
        task = queue.popleft()
        if queue:
            self._begun[task.id] = queue
        self._left = WorkLeft(self._left.tasks - 1, self._left.cost - task.cost)
        return task

    def remaining(self) -> WorkLeft:
        return self._left

    def _take_over_half(self) -> deque[FitTask]:
        last_taken = max(self._begun, key=lambda task_id: _cost(self._begun[task_id]))
        queue = self._begun[last_taken]
        taken = deque[FitTask]()
        if _cached_data(queue[0]) == _cached_data(queue[-1]):
            # Every other task, so that the longest one that is waiting begins now.
            tasks = list(queue)
            taken += tasks[::2]
            queue = self._begun[last_taken] = deque(tasks[1::2])
        else:
            wanted = _cost(queue) / 2
            while queue and (not taken or wanted > 0):
                taken.appendleft(queue.pop())
                wanted -= taken[0].cost
        if not queue:
            del self._begun[last_taken]
        return taken


class InBlocks(TaskSource):
    """Plans a large search one block at a time, so that its first fit need not wait for all."""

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
        """The blocks still to come are taken to be like the latest."""
        left = self._block.remaining()
        tasks = left.tasks + len(self._plans) * self._block_size.tasks
        return WorkLeft(tasks, left.cost + len(self._plans) * self._block_size.cost)

    def _plan_ahead(self) -> None:
        while self._plans and not self._block.remaining().tasks:
            self._block = LongestFirst(self._plans.popleft()())
            self._block_size = self._block.remaining()


def _place_in_queue(task: FitTask) -> tuple[object, ...]:
    """Put tasks that use the same cached data side by side."""
    return *_cached_data(task), -task.cost


def _cached_data(task: FitTask) -> tuple[list[Key], Key]:
    shared = task.sharing or Sharing()
    return [stage.key for stage in shared.stages], shared.data_key or 0


def _cost(tasks: Iterable[FitTask]) -> float:
    return sum(task.cost for task in tasks)
