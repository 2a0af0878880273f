"""The source of a race, which uses idle workers for the fits that it will probably want next.

A race gives candidates their folds a few at a time, and prunes the losers after each such stage.
The board has the scores so far, and plans tasks. Its `field` is the candidates still in the race.
"""

from collections.abc import Collection, Sequence

from throughput.search.engine.sources import TaskSource, WorkLeft
from throughput.search.engine.sources.longest_first import LongestFirst
from throughput.search.engine.sources.race import Stages, likely_next
from throughput.search.engine.sources.scoreboard import Scoreboard
from throughput.search.engine.tasks import FitResult, FitTask

# A candidate and a fold.
Fit = tuple[int, int]


class InStages(TaskSource):
    """Gives out a race's tasks one stage at a time, and notes each result on the board.

    While a stage's last fits run, idle workers train ahead. The board and the store get such a
    result only if a later stage asks for it, so what is pruned does not depend on timing.
    """

    def __init__(self, board: Scoreboard, stages: Stages) -> None:
        self.board = board
        self._stages = stages
        self._stage = LongestFirst([])
        # Those of the present stage's fits that have yet to end.
        self._pending_fits: set[Fit] = set()
        # The fits that were begun before any stage asked for them.
        self._running_ahead: dict[Fit, FitTask] = {}
        self._ended_ahead: dict[Fit, FitResult] = {}
        self._unwanted: list[FitTask] = []
        self._begin_stage()

    def ask(self, after: FitTask | None) -> FitTask | None:
        """Return a task of this stage or, while its last ones run, one that may be wanted next."""
        task = self._stage.ask(after)
        if task or not self._pending_fits or self.workers == 1:
            return task

        for fit in likely_next(self.board):
            if fit in self._pending_fits or fit in self._running_ahead or fit in self._ended_ahead:
                continue
            number, fold = fit
            (task,) = self.board.tasks([number], [fold])
            self._running_ahead[fit] = task
            return task
        return None

    def take(self, result: FitResult) -> Sequence[FitResult]:
        """Hold back a result that no stage has asked for. A stage's last one begins the next."""
        fit = (result.record.candidate, result.record.fold)
        self._running_ahead.pop(fit, None)
        if fit not in self._pending_fits:
            self._ended_ahead[fit] = result
            return []

        self._pending_fits.remove(fit)
        self.board.note(result)
        if self._pending_fits:
            return [result]
        return [result, *self._begin_stage()]

    def cancelled(self) -> Collection[FitTask]:
        unwanted = self._unwanted
        self._unwanted = []
        return unwanted

    def remaining(self) -> WorkLeft:
        """Return what is left of the present stage. Later stages are not known yet."""
        return self._stage.remaining()

    def most_tasks(self) -> int:
        """Count every fold of every candidate, as if none were pruned, or 0 if the race is over."""
        return self.board.count * self.board.folds if self._pending_fits else 0

    def _begin_stage(self) -> list[FitResult]:
        """Go on to the next stage that has a fit to wait for, if there is one.

        Return the results that were trained ahead, and that the stages have now asked for.
        """
        ready_results = []
        for tasks in self._stages:
            fits = {(number, task.fold) for task in tasks for number in task.candidates}
            for fit in sorted(fits & self._ended_ahead.keys()):
                result = self._ended_ahead.pop(fit)
                ready_results.append(result)
                self.board.note(result)
                fits.remove(fit)

            if fits:
                self._pending_fits = fits
                unbegun = (part for task in tasks for part in self._unbegun_parts(task))
                self._stage = LongestFirst(unbegun)
                break

        self._drop_needless_fits()
        return ready_results

    def _drop_needless_fits(self) -> None:
        """Cancel the fits that run ahead for pruned candidates, or all if the race is over."""
        is_race_over = not self._pending_fits
        for fit in list(self._running_ahead):
            if fit in self._pending_fits:
                continue
            number, _ = fit
            if is_race_over or number not in self.board.field:
                self._unwanted.append(self._running_ahead.pop(fit))

    def _unbegun_parts(self, task: FitTask) -> list[FitTask]:
        """Return the tasks for those of a task's candidates that were not begun ahead."""
        numbers = []
        for number in task.candidates:
            fit = (number, task.fold)
            if fit in self._pending_fits and fit not in self._running_ahead:
                numbers.append(number)

        if len(numbers) == len(task.candidates):
            return [task]
        return self.board.tasks(numbers, [task.fold])
