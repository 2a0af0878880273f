"""Uses the workers that a search's last fits leave idle to refit the candidates that lead."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from statistics import fmean

from throughput.search.engine.sources import TaskSource, WorkLeft
from throughput.search.engine.sources.scoreboard import Scoreboard
from throughput.search.engine.tasks import FitResult, FitTask


class EarlyRefits(TaskSource):
    """Gives out the tasks of `fits` and then, while any of those runs, those of `plan_refit`.

    When the last fit ends, only the best candidate's refit goes on. `best_refit` is then its
    result, unless it had not begun.
    """

    def __init__(
        self, fits: TaskSource, board: Scoreboard, plan_refit: Callable[[int], FitTask]
    ) -> None:
        self._fits = fits
        self._board = board
        self._plan_refit = plan_refit
        self._fits_due = 0
        self._running: dict[int, FitTask] = {}
        self._refits: dict[int, FitResult] = {}
        self._best: int | None = None

    @property
    def best_refit(self) -> FitResult | None:
        return None if self._best is None else self._refits.get(self._best)

    def ask(self, after: FitTask | None) -> FitTask | None:
        if task := self._fits.ask(after):
            self._fits_due += len(task.candidates)
            return task
        if not self._fits_due or self.workers == 1:
            return None
        for number in self._leaders():
            if number not in self._running and number not in self._refits:
                self._running[number] = self._plan_refit(number)
                return self._running[number]
        return None

    def take(self, result: FitResult) -> Sequence[FitResult]:
        number = result.record.candidate
        if number in self._running and result.record.fold == self._running[number].fold:
            del self._running[number]
            self._refits[number] = result
            return []
        self._fits_due -= 1
        self._board.note(result)
        if not self._fits_due and not self._fits.remaining().tasks:
            self._best = max(range(self._board.count), key=self._board.mean)
        return self._fits.take(result)

    def cancelled(self) -> Collection[FitTask]:
        if self._best is None:
            return ()
        losers = [number for number in self._running if number != self._best]
        return [self._running.pop(number) for number in losers]

    def remaining(self) -> WorkLeft:
        return self._fits.remaining()

    def most_tasks(self) -> int:
        tasks = self._fits.most_tasks()
        return tasks and tasks + self._board.count

    def _leaders(self) -> list[int]:
        """Rank the candidates that may yet be the best.

        They have ended different folds, so each score counts against its own fold's mean.
        """
        board = self._board
        sound = [number for number in range(board.count) if not board.has_failed(number)]
        by_fold = defaultdict(list)
        for number in sound:
            for fold, score in board.scores[number].items():
                by_fold[fold].append(score)
        means = {fold: fmean(scores) for fold, scores in by_fold.items()}

        def lead(number: int) -> float:
            leads = [score - means[fold] for fold, score in board.scores[number].items()]
            return fmean(leads) if leads else 0

        finished = [number for number in sound if board.is_finished(number)]
        to_beat = max(map(board.mean, finished), default=-math.inf)
        beaten = {number for number in finished if board.mean(number) < to_beat}
        return sorted((number for number in sound if number not in beaten), key=lead, reverse=True)
