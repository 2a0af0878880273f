"""The source of one candidate's folds, which may be given up on the way."""

from collections import deque
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from throughput.search.engine.sources import TaskSource, WorkLeft
from throughput.search.engine.tasks import FitResult, FitTask


class FoldByFold(TaskSource):
    """Gives out the tasks in stages, each of which waits for the one before. `tell` is `note`.

    With `goes_on`, which is asked before each stage, that has one task for each worker, and a
    `screen` is a stage by itself. A stage that leaves workers idle is lent their CPUs, so that
    each task has at most `max_threads`. The folds that don't divide evenly are such a stage.
    """

    def __init__(
        self,
        tasks: Sequence[FitTask],
        note: Callable[[FitResult], None],
        max_threads: int,
        goes_on: Callable[[], bool] | None = None,
        screen: FitTask | None = None,
    ) -> None:
        self._later = deque(tasks)
        self._note = note
        self._max_threads = max_threads
        self._goes_on = goes_on
        self._screen = screen
        self._stage: deque[FitTask] = deque()
        self._running = 0

    def ask(self, after: FitTask | None) -> FitTask | None:
        if not self._stage and not self._running:
            self._stage += self._with_idle_workers(self._next_stage())
        if not self._stage:
            return None
        self._running += 1
        return self._stage.popleft()

    def tell(self, result: FitResult) -> None:
        self._running -= 1
        self._note(result)

    def remaining(self) -> WorkLeft:
        tasks = [*self._stage, *self._later]
        return WorkLeft(len(tasks), sum(task.cost for task in tasks))

    def _next_stage(self) -> list[FitTask]:
        if self._screen and self._later:
            screen = self._screen
            self._screen = None
            return [screen]
        if self._goes_on and self._later and not self._goes_on():
            self._later.clear()
        count = len(self._later)
        if self._goes_on:
            count = min(count, self.workers)
        elif count > self.workers and self._workers_for_each(count % self.workers) > 1:
            count -= count % self.workers
        return [self._later.popleft() for _ in range(count)]

    def _with_idle_workers(self, stage: list[FitTask]) -> list[FitTask]:
        borrowed = self._workers_for_each(len(stage)) - 1
        return [replace(task, borrowed_workers=borrowed) for task in stage]

    def _workers_for_each(self, tasks: int) -> int:
        """Return the workers whose CPUs each of some tasks can have, if no others run."""
        if not tasks or not self.lendable_cpus:
            return 1
        return max(1, min(self.workers // tasks, self._max_threads // self.threads))
