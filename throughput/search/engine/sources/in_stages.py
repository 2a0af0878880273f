"""The source of a race, which uses idle workers for the fits that it will probably want next."""

from collections.abc import Collection, Sequence

from throughput.search.engine.sources import TaskSource, WorkLeft
from throughput.search.engine.sources.longest_first import LongestFirst
from throughput.search.engine.sources.race import Stages, likely_next
from throughput.search.engine.sources.scoreboard import Scoreboard
from throughput.search.engine.tasks import FitResult, FitTask

# A candidate and a fold.
Fit = tuple[int, int]


class InStages(TaskSource):
    """Gives out one stage at a time, and tells the board of each result.

    While a stage's last fits run, idle workers train ahead. The board and the store get such a
    result only if a later stage asks for it, so what is pruned does not depend on timing.
    """

    def __init__(self, board: Scoreboard, stages: Stages) -> None:
        self.board = board
        self._stages = stages
        self._stage = LongestFirst([])
        # Those of the present stage's fits that have yet to end.
        self._due: set[Fit] = set()
        self._running_ahead: dict[Fit, FitTask] = {}
        self._ended_ahead: dict[Fit, FitResult] = {}
        self._unwanted: list[FitTask] = []
        self._begin_stage()

    def ask(self, after: FitTask | None) -> FitTask | None:
        task = self._stage.ask(after)
        if task or not self._due or self.workers == 1:
            return task
        for fit in likely_next(self.board):
            if not any(
                fit in begun for begun in (self._due, self._running_ahead, self._ended_ahead)
            ):
                number, fold = fit
                (self._running_ahead[fit],) = self.board.tasks([number], [fold])
                return self._running_ahead[fit]
        return None

    def take(self, result: FitResult) -> Sequence[FitResult]:
        fit = result.record.candidate, result.record.fold
        self._running_ahead.pop(fit, None)
        if fit not in self._due:
            self._ended_ahead[fit] = result
            return []
        self._due.remove(fit)
        self.board.note(result)
        return [result] if self._due else [result, *self._begin_stage()]

    def cancelled(self) -> Collection[FitTask]:
        unwanted = self._unwanted
        self._unwanted = []
        return unwanted

    def remaining(self) -> WorkLeft:
        """Later stages are not known yet, and are left out."""
        return self._stage.remaining()

    def most_tasks(self) -> int:
        return self.board.count * self.board.folds if self._due else 0

    def _begin_stage(self) -> list[FitResult]:
        """Go on to a stage that has a fit to wait for, and return the results that were ready."""
        ready = []
        for tasks in self._stages:
            fits = {(number, task.fold) for task in tasks for number in task.candidates}
            for fit in sorted(fits & self._ended_ahead.keys()):
                ready.append(self._ended_ahead.pop(fit))
                self.board.note(ready[-1])
                fits.remove(fit)
            if fits:
                self._due = fits
                self._stage = LongestFirst(part for task in tasks for part in self._unbegun(task))
                break
        for fit in list(self._running_ahead):
            if fit not in self._due and (not self._due or fit[0] not in self.board.field):
                self._unwanted.append(self._running_ahead.pop(fit))
        return ready

    def _unbegun(self, task: FitTask) -> list[FitTask]:
        """Return a task without those of its candidates that were trained ahead."""
        fits = ((number, task.fold) for number in task.candidates)
        numbers = [fit[0] for fit in fits if fit in self._due and fit not in self._running_ahead]
        if len(numbers) == len(task.candidates):
            return [task]
        return self.board.tasks(numbers, [task.fold])
