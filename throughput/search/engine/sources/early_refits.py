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
        # Each candidate and fold that has been given out, and has neither ended nor been cancelled.
        self._due: set[tuple[int, int]] = set()
        self._running: dict[int, FitTask] = {}
        self._refits: dict[int, FitResult] = {}
        self._best: int | None = None

    @property
    def best_refit(self) -> FitResult | None:
        return None if self._best is None else self._refits.get(self._best)

    def ask(self, after: FitTask | None) -> FitTask | None:
        self._fits.workers = self.workers
        if task := self._fits.ask(after):
            self._due.update((number, task.fold) for number in task.candidates)
            return task
        if not self._due or self.workers == 1:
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
        self._due.discard((number, result.record.fold))
        results = self._fits.take(result)
        for own in results:
            self._board.note(own)
        return results

    def cancelled(self) -> Collection[FitTask]:
        tasks = list(self._fits.cancelled())
        self._due -= {(number, task.fold) for task in tasks for number in task.candidates}
        board = self._board
        if self._due or self._fits.remaining().tasks:
            wanted = self._contenders()
        else:
            finished = filter(board.is_finished, range(board.count))
            self._best = max(finished, key=board.mean, default=None)
            wanted = () if self._best is None else (self._best,)
        losers = [number for number in self._running if number not in wanted]
        return tasks + [self._running.pop(number) for number in losers]

    def remaining(self) -> WorkLeft:
        return self._fits.remaining()

    def most_tasks(self) -> int:
        tasks = self._fits.most_tasks()
        return tasks and tasks + self._board.count

    def _contenders(self) -> Sequence[int]:
        return self._board.field if self._board.prunes else range(self._board.count)

    def _leaders(self) -> list[int]:
        """Rank the candidates that may yet be the best.

        They have ended different folds, so each score counts against its own fold's mean.
        """
        board = self._board
        sound = [number for number in self._contenders() if not board.has_failed(number)]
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
