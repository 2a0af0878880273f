"""Uses the workers that a search's last fits leave idle to refit the candidates that lead.

A refit trains a candidate on all of the rows, as a search does with its best at the end. The
`board` has each candidate's scores so far, by fold. In a race, which prunes losing candidates as
their folds end, its `field` is those that are left.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from statistics import fmean

from throughput.search.engine.sources import TaskSource, WorkLeft
from throughput.search.engine.sources.scoreboard import Scoreboard
from throughput.search.engine.tasks import FitResult, FitTask


class EarlyRefits(TaskSource):
    """Wraps the source `fits`, and has idle workers refit the leaders while the last fits run.

    `plan_refit` returns the task that refits a candidate, given its number. When the last fit
    ends, only the best candidate's refit goes on.
    """

    def __init__(
        self, fits: TaskSource, board: Scoreboard, plan_refit: Callable[[int], FitTask]
    ) -> None:
        self._fits = fits
        self._board = board
        self._plan_refit = plan_refit
        # Each candidate and fold that has been given out, and has neither ended nor been cancelled.
        self._pending_fits: set[tuple[int, int]] = set()
        # Both are by the candidate's number.
        self._running_refits: dict[int, FitTask] = {}
        self._ended_refits: dict[int, FitResult] = {}
        self._best: int | None = None

    @property
    def best_refit(self) -> FitResult | None:
        """The result of the best candidate's refit, or None if that was not trained here."""
        if self._best is None:
            return None
        return self._ended_refits.get(self._best)

    def ask(self, after: FitTask | None) -> FitTask | None:
        """Return the next fit or, while the last fits run, the refit of the likeliest winner."""
        self._fits.workers = self.workers
        task = self._fits.ask(after)
        if task:
            self._pending_fits.update((number, task.fold) for number in task.candidates)
            return task

        if not self._pending_fits or self.workers == 1:
            return None
        for number in self._leaders():
            if number not in self._running_refits and number not in self._ended_refits:
                refit = self._plan_refit(number)
                self._running_refits[number] = refit
                return refit
        return None

    def take(self, result: FitResult) -> Sequence[FitResult]:
        """Keep a refit's result, which is not stored. Pass a fit's on to the wrapped source."""
        number = result.record.candidate
        fold = result.record.fold
        if number in self._running_refits and fold == self._running_refits[number].fold:
            del self._running_refits[number]
            self._ended_refits[number] = result
            return []

        self._pending_fits.discard((number, fold))
        results_to_store = self._fits.take(result)
        for fit_result in results_to_store:
            self._board.note(fit_result)
        return results_to_store

    def cancelled(self) -> Collection[FitTask]:
        """Return the wrapped source's cancelled fits, and the refits of candidates that lost."""
        tasks = list(self._fits.cancelled())
        self._pending_fits -= {(number, task.fold) for task in tasks for number in task.candidates}

        board = self._board
        if self._pending_fits or self._fits.remaining().tasks:
            wanted = self._contenders()
        else:
            finished = [number for number in range(board.count) if board.is_finished(number)]
            self._best = max(finished, key=board.mean, default=None)
            wanted = () if self._best is None else (self._best,)

        losers = [number for number in self._running_refits if number not in wanted]
        return tasks + [self._running_refits.pop(number) for number in losers]

    def remaining(self) -> WorkLeft:
        return self._fits.remaining()

    def most_tasks(self) -> int:
        """Count a refit for each candidate too, unless there are no fits to train."""
        fit_tasks = self._fits.most_tasks()
        return fit_tasks + self._board.count if fit_tasks else 0

    def _contenders(self) -> Sequence[int]:
        """Return the candidates that are still in the race, or all of them if none is pruned."""
        return self._board.field if self._board.prunes else range(self._board.count)

    def _leaders(self) -> list[int]:
        """Return the candidates that may yet be the best, the most promising first.

        They have ended different folds, so each score is compared with its own fold's mean.
        """
        board = self._board
        contenders = [number for number in self._contenders() if not board.has_failed(number)]

        scores_by_fold = defaultdict(list)
        for number in contenders:
            for fold, score in board.scores[number].items():
                scores_by_fold[fold].append(score)
        fold_means = {fold: fmean(scores) for fold, scores in scores_by_fold.items()}

        def mean_lead(number: int) -> float:
            leads = [score - fold_means[fold] for fold, score in board.scores[number].items()]
            return fmean(leads) if leads else 0

        finished = [number for number in contenders if board.is_finished(number)]
        best_mean = max((board.mean(number) for number in finished), default=-math.inf)
        beaten = {number for number in finished if board.mean(number) < best_mean}
        unbeaten = [number for number in contenders if number not in beaten]
        return sorted(unbeaten, key=mean_lead, reverse=True)
