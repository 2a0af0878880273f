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
    scores: dict[str, Any]
    predictions: SavedPredictions | None


def read_entries(
    lines: Iterable[tuple[Path, bytes]], method: str | None = None
) -> dict[str, Entry]:
    """With a `method`, return only the fits that have its predictions."""
    found = {}
    for _, line in lines:
        with suppress(ValueError, TypeError, KeyError):  # A crash may have cut it off.
            entry = json.loads(line)
            predictions = SavedPredictions(**entry["predictions"][method]) if method else None
            found[entry["fit"]] = Entry(dict(entry["scores"]), predictions)
    return found


class FitCache:
    """The fits of one search. `common` is all that their scores depend on, bar those below.

    `splits` has each fold's rows, and those that it holds out to stop early.
    `defaults` are the estimator's own parameters, since a candidate
    that sets one to that value is the same as one that does not.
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
        self._keys: dict[tuple[int, int], str] = {}
        self.folder = CacheFolder(
            folder, FORMAT_FOLDER, lambda: common, "This search is not cached"
        )
        self._fold_keys = list(map(self.folder.keys.of, splits)) if self.folder.own_file else []
        # It has no models, so a fit whose model is wanted must be trained.
        lines = () if scoring.returns_models else self.folder.lines()
        self._entries = read_entries(lines, scoring.method)

    def find(self, candidates: Mapping[int, Params], folds: Collection[int]) -> list[FitResult]:
        """Return the results that it has of these. It can then keep those of the others."""
        results = []
        for number, params in candidates.items() if self.folder.own_file else ():
            try:
                key = self.folder.keys.of(
                    [(k, params[k]) for k in sorted(params) if not self._is_default(k, params)]
                )
            except Unkeyable as doubt:
                self.folder.warn(f"Some candidates are not cached, because {doubt}.")
                continue
            for fold in folds:
                self._keys[number, fold] = fit = f"{key}-{self._fold_keys[fold]}"
                if result := self._result(number, fold, self._entries.get(fit)):
                    results.append(result)
        return results

    def keep(self, results: Iterable[FitResult]) -> None:
        """A fit or a scorer that failed is not kept, since it may have been short of memory."""
        try:
            lines = [
                self._line(key, result)
                for result in results
                if self.folder.own_file and result.scores and self._is_sound(result.scores)
                if (key := self._keys.get((result.record.candidate, result.record.fold)))
            ]
            self.folder.append("".join(f"{line}\n" for line in lines).encode())
        except OSError as error:
            self.folder.stop_keeping(f"its folder can't be written to ({error.strerror})")

    def _result(self, number: int, fold: int, entry: Entry | None) -> FitResult | None:
        if not entry or not self.folder.own_file:
            return None
        predictions = None
        if entry.predictions:
            predictions = entry.predictions.load(self.folder.own_file.parent)
            if predictions is None:
                return None
        seconds = {"fit_time": entry.scores["fit_time"]}
        record = Fitted(number, fold, 0, seconds, saved_by=FROM_CACHE)
        return FitResult(record, dict(entry.scores), predictions=predictions)

    def _line(self, key: str, result: FitResult) -> str:
        assert self.folder.own_file
        entry: dict[str, Any] = {"fit": key, "scores": result.scores}
        if result.predictions is not None:
            if saved := save_predictions(result.predictions, self.folder.own_file.parent):
                entry["predictions"] = {self._scoring.method: saved._asdict()}
            else:
                self.folder.warn("Predictions are cached only as arrays of numbers or of text.")
        return json.dumps(entry, default=lambda number: number.item())

    def _is_sound(self, scores: Mapping[str, Any]) -> bool:
        """Whether nothing failed. A scorer's failure shows only as the `error_score`."""
        parts = (scores[key] for key in ("test_scores", "train_scores") if key in scores)
        values = [
            v for part in parts for v in (part.values() if isinstance(part, dict) else [part])
        ]
        return not scores["fit_error"] and not any(
            math.isnan(value) or value == self._scoring.error_score for value in values
        )

    def _is_default(self, name: str, params: Params) -> bool:
        value, default = params[name], self._defaults.get(name, self)
        value = value.item() if isinstance(value, np.generic) else value
        # Where a step is replaced, the estimator's own parameters say nothing of the new one's.
        is_simple = all(map(is_plain, params.values()))
        return is_simple and type(value) is type(default) and repr(value) == repr(default)
