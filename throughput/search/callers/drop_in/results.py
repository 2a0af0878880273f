"""Collects the results of the fits that scikit-learn asked for."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np

from throughput.records.run import Fitted
from throughput.search.callers.verbose import VerboseProgress
from throughput.search.engine.progress import Progress
from throughput.search.engine.tasks import FitResult
from throughput.search.training.predictions import in_order

if TYPE_CHECKING:
    from throughput.search.cache.scores import FitCache


class SearchResults:
    """Collects fits' results, and gives the caller their output, warnings and errors.

    A screen's result goes to the cache, and no further.
    """

    def __init__(self, candidates: Sequence[dict[str, Any]], folds: int, error_score: Any) -> None:
        # The refit may add to a candidate's own dict.
        self.candidates = [dict(params) for params in candidates]
        self.folds = folds
        self.progress = Progress()
        self._shown: VerboseProgress | None = None
        self._error_score = error_score
        self._results: dict[tuple[int, int], FitResult] = {}
        self._skipped: list[Fitted] = []
        self.cache: FitCache | None = None

    def add(self, results: list[FitResult], with_lines: bool = True, are_new: bool = True) -> None:
        if self.cache and are_new:
            self.cache.keep(results)
        for result in results:
            record = result.record
            if record.candidate >= len(self.candidates):
                continue
            self._results[record.candidate, record.fold] = result
            result.show()
            result.raise_exception()
            if record.error and self._error_score == "raise":
                raise RuntimeError(f"a fit failed: {record.error}")
            self._show(result, with_lines)

    def show_in(self, shown: VerboseProgress) -> None:
        """Show the results so far, and each new one."""
        self.progress = self._shown = shown
        for result in self._results.values():
            self._show(result, with_line=False)

    def _show(self, result: FitResult, with_line: bool) -> None:
        if self._shown:
            record = result.record
            scores = result.scores or self._no_scores(self._error_score, record.error)
            self._shown.add(record.candidate, record.fold, scores, with_line)

    def close(self, reason: str) -> None:
        """Note why the fits that have no result were not trained."""
        self._skipped = [
            Fitted(number, fold, 0, saved_by=reason)
            for number in self.unfinished()
            for fold in range(self.folds)
            if (number, fold) not in self._results
        ]

    def records(self) -> list[Fitted]:
        return [*(result.record for result in self._results.values()), *self._skipped]

    def unfinished(self) -> list[int]:
        numbers, folds = range(len(self.candidates)), range(self.folds)
        return [n for n in numbers if any((n, fold) not in self._results for fold in folds)]

    def has_failures(self) -> bool:
        return any(math.isnan(result.score()) for result in self._results.values())

    def mean_rounds(self) -> list[float | None]:
        """Return the rounds at which each candidate stopped early, if it did."""
        rounds: list[list[int]] = [[] for _ in self.candidates]
        for (number, _), result in self._results.items():
            if result.scores and "rounds" in result.scores:
                rounds[number].append(result.scores["rounds"])
        return [fmean(own) if own else None for own in rounds]

    def scores(self, numbers: Sequence[int] | None = None) -> list[dict[str, Any]]:
        """Return what scikit-learn's own fits would have, by candidate and then by fold."""
        untrained, scores = self._no_scores(math.nan, None), []
        untrained |= {"fit_time": math.nan, "score_time": math.nan}
        for number in range(len(self.candidates)) if numbers is None else numbers:
            for fold in range(self.folds):
                if not (result := self._results.get((number, fold))):
                    scores.append(dict(untrained))
                elif result.scores:
                    scores.append({k: v for k, v in result.scores.items() if k != "rounds"})
                else:
                    scores.append(self._no_scores(self._error_score, result.record.error))
        return scores

    def of_candidate(self, number: int) -> list[FitResult]:
        """Return a finished candidate's results, by fold."""
        return [self._results[number, fold] for fold in range(self.folds)]

    def predictions(self, order: np.ndarray) -> list[Any]:
        """Return each candidate's out-of-fold predictions, or None if a fold has none."""
        joined = []
        for number in range(len(self.candidates)):
            results = (self._results.get((number, fold)) for fold in range(self.folds))
            by_fold = [result.predictions if result else None for result in results]
            is_whole = all(own is not None for own in by_fold)
            joined.append(in_order(by_fold, order) if is_whole else None)
        return joined

    def _no_scores(self, score: Any, error: str | None) -> dict[str, Any]:
        """Describe a fit that gave no result, as scikit-learn describes one that raised."""
        scored = (own.scores for own in self._results.values() if own.scores)
        unknown: dict[str, Any] = {"test_scores": None}
        like = min(scored, key=lambda own: bool(own["fit_error"]), default=unknown)
        scores: dict[str, Any] = {"fit_error": error, "fit_time": 0, "score_time": 0}
        for key in like.keys() & {"test_scores", "train_scores"}:
            scores[key] = dict.fromkeys(like[key], score) if isinstance(like[key], dict) else score
        return {key: value for key, value in like.items() if key != "rounds"} | scores
