"""The source of one candidate's folds, which may be given up on the way.

`TaskSource` gives the number of `workers` and the `threads` of each. Its `lendable_cpus` is 0 if no
task may have another worker's CPUs, as when the user has fixed the threads.
"""

from collections import deque
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from throughput.search.engine.sources import TaskSource, WorkLeft
from throughput.search.engine.tasks import FitResult, FitTask


class FoldByFold(TaskSource):
    """Gives out a candidate's folds in stages, each of which waits for the one before.

    `note` is called with each result. `goes_on` is asked before each stage of folds, and drops
    the rest if it returns False. With it, a stage has one task for each worker. A `screen`, which
    is a cheap stand-in for the candidate, is a stage by itself and comes first.

    A stage that leaves workers idle is lent their CPUs, up to `max_threads` for each task. The
    folds that are left over when they don't divide evenly among the workers are such a stage.
    """

    def __init__(
        self,
        tasks: Sequence[FitTask],
        note: Callable[[FitResult], None],
        max_threads: int,
        goes_on: Callable[[], bool] | None = None,
        screen: FitTask | None = None,
    ) -> None:
        self._later_tasks = deque(tasks)
        self._note_result = note
        self._max_threads = max_threads
        self._goes_on = goes_on
        self._screen = screen
        self._stage: deque[FitTask] = deque()
        self._running_count = 0

    def ask(self, after: FitTask | None) -> FitTask | None:
        if not self._stage and not self._running_count:
            self._stage += self._with_idle_workers(self._next_stage())
        if not self._stage:
            return None
        self._running_count += 1
        return self._stage.popleft()

    def tell(self, result: FitResult) -> None:
        self._running_count -= 1
        self._note_result(result)

    def remaining(self) -> WorkLeft:
        tasks = [*self._stage, *self._later_tasks]
        return WorkLeft(len(tasks), sum(task.cost for task in tasks))

    def _next_stage(self) -> list[FitTask]:
        """Take the next stage's tasks from those that wait. There are none at the end."""
        if self._screen and self._later_tasks:
            screen = self._screen
            self._screen = None
            return [screen]

        if self._goes_on and self._later_tasks and not self._goes_on():
            self._later_tasks.clear()

        count = len(self._later_tasks)
        if self._goes_on:
            count = min(count, self.workers)
        elif count > self.workers:
            # The tasks of an uneven last round wait, if they can then have more threads.
            left_over = count % self.workers
            if self._workers_for_each(left_over) > 1:
                count -= left_over
        return [self._later_tasks.popleft() for _ in range(count)]

    def _with_idle_workers(self, stage: list[FitTask]) -> list[FitTask]:
        """Return a stage's tasks, each lent an equal share of the workers that it leaves idle."""
        borrowed = self._workers_for_each(len(stage)) - 1
        return [replace(task, borrowed_workers=borrowed) for task in stage]

    def _workers_for_each(self, tasks: int) -> int:
        """Return how many workers' CPUs each of so many `tasks` can have, if no others run."""
        if not tasks or not self.lendable_cpus:
            return 1
        return max(1, min(self.workers // tasks, self._max_threads // self.threads))
