"""The cache of searches and cross-validation: a line for each fit, with its scores.

format-1/KEY/RANDOM.jsonl     {"fit": KEY, "scores": ...}, by the fit's parameters and fold
format-1/KEY/RANDOM.npz       one fit's predictions, which its line names under "predictions"
"""

import json
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from throughput.errors import Unkeyable
from throughput.records.run import Fitted
from throughput.search.cache.folder import CacheFolder
from throughput.search.cache.predictions import SavedPredictions, save_predictions
from throughput.search.engine.tasks import FitResult
from throughput.search.training.cross_validation import Scoring
from throughput.search.training.sharing.planner import is_plain

FORMAT_FOLDER = "format-1"
FROM_CACHE = "a fit of an earlier search, from the cache"

Params = Mapping[str, Any]


class Entry(NamedTuple):
    """One cached fit: its scores and times, and where its predictions are, if those are wanted."""

    scores: dict[str, Any]
    predictions: SavedPredictions | None


def read_entries(
    lines: Iterable[tuple[Path, bytes]], method: str | None = None
) -> dict[str, Entry]:
    """Parse a cache's lines into entries by their fits' keys, skipping any that is damaged.

    With a `method`, such as "predict", return only the fits that have its predictions.
    """
    entries = {}
    for _, line in lines:
        with suppress(ValueError, TypeError, KeyError):  # A crash may have cut it off.
            entry = json.loads(line)
            predictions = SavedPredictions(**entry["predictions"][method]) if method else None
            entries[entry["fit"]] = Entry(dict(entry["scores"]), predictions)
    return entries


class FitCache:
    """The cached fits of one search.

    `common` is all that their scores depend on, apart from a candidate's parameters and its fold.
    `splits` has each fold's rows, and those that it holds out to stop early. `defaults` are the
    estimator's own parameters, since a candidate that sets one to that value is the same as one
    that does not.
    """

    def __init__(
        self,
        folder: Path,
        common: Any,
        splits: Sequence[tuple[Any, ...]],
        defaults: Params,
        scoring: Scoring,
    ) -> None:
        self._defaults = defaults
        self._scoring = scoring
        # The key of each fit that `find` was asked for, by its candidate and fold.
        self._keys: dict[tuple[int, int], str] = {}
        self.folder = CacheFolder(
            folder, FORMAT_FOLDER, lambda: common, "This search is not cached"
        )
        self._fold_keys: list[str] = []
        if self.folder.own_file:
            self._fold_keys = [self.folder.keys.key_for(split) for split in splits]
        # The cache has no models, so a fit whose model is wanted must be trained.
        lines = () if scoring.returns_models else self.folder.lines()
        self._entries = read_entries(lines, scoring.method)

    def find(self, candidates: Mapping[int, Params], folds: Collection[int]) -> list[FitResult]:
        """Return the cached results of these candidates on these folds.

        It also notes each fit's key, so that `keep` can store those that were not found.
        """
        if not self.folder.own_file:
            return []
        results = []
        for number, params in candidates.items():
            try:
                changed = [
                    (name, params[name])
                    for name in sorted(params)
                    if not self._is_default(name, params)
                ]
                candidate_key = self.folder.keys.key_for(changed)
            except Unkeyable as doubt:
                self.folder.warn(f"Some candidates are not cached, because {doubt}.")
                continue

            for fold in folds:
                fit_key = f"{candidate_key}-{self._fold_keys[fold]}"
                self._keys[number, fold] = fit_key
                result = self._cached_result(number, fold, self._entries.get(fit_key))
                if result:
                    results.append(result)
        return results

    def keep(self, results: Iterable[FitResult]) -> None:
        """Add new results to the cache, of the fits that `find` was asked for.

        One whose fit or scorer failed is not kept, since it may have been short of memory.
        """
        try:
            lines = []
            for result in results:
                if self.folder.own_file and result.scores and self._has_no_failure(result.scores):
                    key = self._keys.get((result.record.candidate, result.record.fold))
                    if key:
                        lines.append(self._line_for(key, result))
            self.folder.append("".join(f"{line}\n" for line in lines).encode())
        except OSError as error:
            self.folder.stop_keeping(f"its folder can't be written to ({error.strerror})")

    def _cached_result(self, number: int, fold: int, entry: Entry | None) -> FitResult | None:
        """Turn an entry into a fit's result. None if there is none, or its predictions are lost."""
        if not entry or not self.folder.own_file:
            return None
        predictions = None
        if entry.predictions:
            predictions = entry.predictions.load(self.folder.own_file.parent)
            if predictions is None:
                return None

        seconds = {"fit_time": entry.scores["fit_time"]}
        # The fit took 0 seconds in this search, and `saved_by` says why it was not trained.
        record = Fitted(number, fold, 0, seconds, saved_by=FROM_CACHE)
        return FitResult(record, dict(entry.scores), predictions=predictions)

    def _line_for(self, key: str, result: FitResult) -> str:
        """Return the JSON line for a result, and save its predictions in a file of their own."""
        assert self.folder.own_file
        entry: dict[str, Any] = {"fit": key, "scores": result.scores}
        if result.predictions is not None:
            saved = save_predictions(result.predictions, self.folder.own_file.parent)
            if saved:
                entry["predictions"] = {self._scoring.method: saved._asdict()}
            else:
                self.folder.warn("Predictions are cached only as arrays of numbers or of text.")
        return json.dumps(entry, default=lambda number: number.item())  # For NumPy's numbers.

    def _has_no_failure(self, scores: Mapping[str, Any]) -> bool:
        """Whether a fit and its scorers worked. A scorer's failure shows only as `error_score`."""
        if scores["fit_error"]:
            return False
        values: list[Any] = []
        for key in ("test_scores", "train_scores"):
            if key in scores:
                part = scores[key]  # It is a dict if there are several scorers.
                values += part.values() if isinstance(part, dict) else [part]
        return not any(math.isnan(value) or value == self._scoring.error_score for value in values)

    def _is_default(self, name: str, params: Params) -> bool:
        """Whether a candidate sets a parameter to the value that the estimator has already."""
        value = params[name]
        default = self._defaults.get(name, self)  # No value is like `self`.
        if isinstance(value, np.generic):
            value = value.item()
        # Where a step is replaced, the estimator's own parameters say nothing of the new one's. A
        # plain value, such as a number or a text, can't be a step.
        is_simple = all(map(is_plain, params.values()))
        return is_simple and type(value) is type(default) and repr(value) == repr(default)
