"""What a search of the drop-in classes does with the results of its fits."""

import pickle
import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from throughput.records.run import Fitted
from throughput.search import caught_warnings
from throughput.search.progress import Progress
from throughput.search.tasks import FitResult
from throughput.search.verbose import VerboseProgress


class SearchResults:
    """Collects fits' results, and gives the caller their output, warnings and errors."""

    def __init__(self, shown: VerboseProgress | None, error_score: Any) -> None:
        self._shown, self._error_score, self.progress = shown, error_score, shown or Progress()
        self._results: list[FitResult] = []
        # Makes a call on the caller's own thread, where a fit may have the warnings redirected.
        self.in_caller: Callable[[Callable[[], object]], object] = lambda call: call()

    def add(self, results: Iterable[FitResult], with_lines: bool = True) -> None:
        for result in results:
            self._results.append(result)
            for stream, text in ((sys.stdout, result.output), (sys.stderr, result.error_output)):
                if text:
                    print(text.decode(errors="replace"), end="", file=stream)
            if result.warnings:
                self.in_caller(partial(caught_warnings.show, result.warnings))
            if error := result.exception:
                raise pickle.loads(error) if isinstance(error, bytes) else error
            if result.record.error and self._error_score == "raise":
                raise RuntimeError(f"a fit failed: {result.record.error}")
            if self._shown:
                scores = result.scores or self._scores_of_lost(result)
                self._shown.add(result.record.candidate, result.record.fold, scores, with_lines)

    def records(self) -> list[Fitted]:
        return [result.record for result in self._results]

    def scores(self) -> list[dict[str, Any]]:
        ordered = sorted(self._results, key=lambda own: (own.record.candidate, own.record.fold))
        return [result.scores or self._scores_of_lost(result) for result in ordered]

    def _scores_of_lost(self, lost: FitResult) -> dict[str, Any]:
        """Describe a fit whose worker died as scikit-learn describes one that raised."""
        like = next((own.scores for own in self._results if own.scores), {"test_scores": None})
        scores: dict[str, Any] = {"fit_error": lost.record.error, "fit_time": 0, "score_time": 0}
        for key in like.keys() & {"test_scores", "train_scores"}:
            names = like[key] if isinstance(like[key], dict) else None
            scores[key] = dict.fromkeys(names, self._error_score) if names else self._error_score
        return like | scores
