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
from throughput.search.training.predictions import join_in_row_order

if TYPE_CHECKING:
    from throughput.search.cache.scores import FitCache


class SearchResults:
    """Collects fits' results, and passes their output, warnings and errors on to the user.

    `folds` is the number of folds, and `error_score` is scikit-learn's. A screen, which is a quick
    fit for pruning, has a number beyond the candidates'. Its result goes only to the cache.
    """

    def __init__(self, candidates: Sequence[dict[str, Any]], folds: int, error_score: Any) -> None:
        # These are copies, since the refit may add to a candidate's own dict.
        self.candidates = [dict(params) for params in candidates]
        self.folds = folds
        self.progress = Progress()
        self._display: VerboseProgress | None = None
        self._error_score = error_score
        # By the numbers of the candidate and the fold.
        self._results: dict[tuple[int, int], FitResult] = {}
        self._skipped: list[Fitted] = []
        self.cache: FitCache | None = None

    def add(self, results: list[FitResult], with_lines: bool = True, are_new: bool = True) -> None:
        """Keep and show some results, and raise the error of any fit that must end the search.

        `with_lines` allows `verbose`'s line for each fit. Results that `are_new` go to the cache.
        """
        if self.cache and are_new:
            self.cache.keep(results)

        for result in results:
            record = result.record
            is_screen = record.candidate >= len(self.candidates)
            if is_screen:
                continue

            self._results[record.candidate, record.fold] = result
            result.show()
            result.raise_exception()
            if record.error and self._error_score == "raise":
                raise RuntimeError(f"a fit failed: {record.error}")
            self._add_to_display(result, with_lines)

    def show_in(self, display: VerboseProgress) -> None:
        """Show the results so far in `verbose`'s progress bar, and each new one from now on."""
        self.progress = display
        self._display = display
        for result in self._results.values():
            self._add_to_display(result, with_line=False)

    def _add_to_display(self, result: FitResult, with_line: bool) -> None:
        """Count a fit in `verbose`'s progress bar, if there is one, and perhaps print its line."""
        if not self._display:
            return
        record = result.record
        scores = result.scores or self._placeholder_scores(self._error_score, record.error)
        self._display.add(record.candidate, record.fold, scores, with_line)

    def close(self, reason: str) -> None:
        """After training, make a record for each fit that was skipped, as by pruning.

        The record has 0 seconds, and `reason` as what saved the fit from being trained.
        """
        self._skipped = [
            Fitted(number, fold, 0, saved_by=reason)
            for number in self.unfinished()
            for fold in range(self.folds)
            if (number, fold) not in self._results
        ]

    def records(self) -> list[Fitted]:
        """Return the record of each fit that has a result, and then of each that was skipped."""
        records = [result.record for result in self._results.values()]
        return records + self._skipped

    def unfinished(self) -> list[int]:
        """Return the numbers of the candidates that lack a result on some fold."""
        folds = range(self.folds)
        return [
            number
            for number in range(len(self.candidates))
            if any((number, fold) not in self._results for fold in folds)
        ]

    def has_failures(self) -> bool:
        """Whether any fit failed, or gave a score that is not finite."""
        return any(math.isnan(result.score()) for result in self._results.values())

    def mean_rounds(self) -> list[float | None]:
        """Return, for each candidate, the mean round at which its folds stopped early, or None."""
        rounds_by_candidate: list[list[int]] = [[] for _ in self.candidates]
        for (number, _), result in self._results.items():
            if result.scores and "rounds" in result.scores:
                rounds_by_candidate[number].append(result.scores["rounds"])
        return [fmean(rounds) if rounds else None for rounds in rounds_by_candidate]

    def scores(self, numbers: Sequence[int] | None = None) -> list[dict[str, Any]]:
        """Return what scikit-learn's `_fit_and_score` would have, by candidate and then by fold.

        `numbers` picks some candidates. A fit that was never trained has NaN for its scores and
        times, and one that failed has the `error_score`.
        """
        if numbers is None:
            numbers = range(len(self.candidates))
        untrained = self._placeholder_scores(math.nan, error=None)
        untrained |= {"fit_time": math.nan, "score_time": math.nan}

        all_scores = []
        for number in numbers:
            for fold in range(self.folds):
                result = self._results.get((number, fold))
                if not result:
                    scores = dict(untrained)
                elif result.scores:
                    scores = _without_rounds(result.scores)
                else:
                    scores = self._placeholder_scores(self._error_score, result.record.error)
                all_scores.append(scores)
        return all_scores

    def of_candidate(self, number: int) -> list[FitResult]:
        """Return a finished candidate's results, by fold."""
        return [self._results[number, fold] for fold in range(self.folds)]

    def predictions(self, order: np.ndarray) -> list[Any]:
        """Return each candidate's out-of-fold predictions, or None for one that lacks a fold's.

        `order` puts the folds' predictions, once joined, back in the order of the rows.
        """
        by_candidate = []
        for number in range(len(self.candidates)):
            results = (self._results.get((number, fold)) for fold in range(self.folds))
            by_fold = [result.predictions if result else None for result in results]
            has_every_fold = all(predictions is not None for predictions in by_fold)
            by_candidate.append(join_in_row_order(by_fold, order) if has_every_fold else None)
        return by_candidate

    def _placeholder_scores(self, score: Any, error: str | None) -> dict[str, Any]:
        """Describe a fit that gave no scores, as scikit-learn describes one that raised `error`.

        Every metric gets `score`. The metrics and the other keys are copied from another fit, and
        from one that succeeded if there is any.
        """
        other_fits = (result.scores for result in self._results.values() if result.scores)
        minimal: dict[str, Any] = {"test_scores": None}
        template = min(other_fits, key=lambda scores: bool(scores["fit_error"]), default=minimal)

        placeholder = _without_rounds(template)
        placeholder |= {"fit_error": error, "fit_time": 0, "score_time": 0}
        for key in template.keys() & {"test_scores", "train_scores"}:
            if isinstance(template[key], dict):
                placeholder[key] = dict.fromkeys(template[key], score)
            else:
                placeholder[key] = score
        return placeholder


def _without_rounds(scores: dict[str, Any]) -> dict[str, Any]:
    """Copy a fit's scores without early stopping's "rounds", which scikit-learn does not expect."""
    return {key: value for key, value in scores.items() if key != "rounds"}
