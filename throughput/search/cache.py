"""The folder of `cache=`, which keeps the scores of finished fits from one search to the next.

Each search that trains anything appends to a file of its own, so no lock is needed:

    format-1/KEY/RANDOM.jsonl     KEY is of all that the search's fits have in common
    {"fit": KEY, "scores": ...}   a line for each fit: its parameters and fold, and its scores
"""

import json
import logging
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np

from throughput.errors import InputError
from throughput.records.run import Fitted
from throughput.search.cache_keys import Unkeyable, key_of
from throughput.search.sharing.planner import is_plain
from throughput.search.tasks import FitResult
from throughput.store import open_private

FORMAT_FOLDER = "format-1"
FROM_CACHE = "a fit of an earlier search, from the cache"

Params = Mapping[str, Any]


def read_scores(folder: Path) -> dict[str, dict[str, Any]]:
    """Return the scores in the folder of one key. A line that a crash cut off is passed over."""
    found = {}
    for path in sorted(folder.glob("*.jsonl")):
        for line in path.read_bytes().splitlines():
            with suppress(ValueError, TypeError, KeyError):
                entry = json.loads(line)
                found[entry["fit"]] = dict(entry["scores"])
    return found


class FitCache:
    """The fits of one search. `common` is all that their scores depend on, bar those below.

    `splits` has each fold's rows. `defaults` are the estimator's own parameters, since a candidate
    that sets one to that value is the same as one that does not.
    """

    def __init__(
        self,
        folder: Path,
        common: Any,
        splits: Sequence[tuple[Any, Any]],
        defaults: Params,
        error_score: Any,
    ) -> None:
        self._defaults, self._fold_keys = defaults, list(map(key_of, splits))
        self._keys: dict[tuple[int, int], str] = {}
        self._own_file: Path | None = None
        self._scores: dict[str, dict[str, Any]] = {}
        self._error_score, self._has_warned = error_score, False
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            own = folder / FORMAT_FOLDER / key_of(common)
            own.mkdir(parents=True, exist_ok=True)
            self._scores, self._own_file = read_scores(own), own / f"{uuid4().hex}.jsonl"
        except OSError as error:
            raise InputError(f"cache: can't use {folder} ({error.strerror})") from None
        except Unkeyable as doubt:
            self.stop_keeping(str(doubt))

    def find(self, candidates: Mapping[int, Params], folds: Collection[int]) -> list[FitResult]:
        """Return the results that it has of these. It can then keep those of the others."""
        results = []
        for number, params in candidates.items() if self._own_file else ():
            try:
                key = key_of(
                    [(k, params[k]) for k in sorted(params) if not self._is_default(k, params)]
                )
            except Unkeyable as doubt:
                self._warn(f"Some candidates are not cached, because {doubt}.")
                continue
            for fold in folds:
                self._keys[number, fold] = fit = f"{key}-{self._fold_keys[fold]}"
                if scores := self._scores.get(fit):
                    seconds = {"fit_time": scores["fit_time"]}
                    record = Fitted(number, fold, 0, seconds, saved_by=FROM_CACHE)
                    results.append(FitResult(record, dict(scores)))
        return results

    def keep(self, results: Iterable[FitResult]) -> None:
        """A fit or a scorer that failed is not kept, since it may have been short of memory."""
        lines = [
            json.dumps({"fit": key, "scores": result.scores}, default=lambda number: number.item())
            for result in results
            if result.scores and self._is_sound(result.scores)
            if (key := self._keys.get((result.record.candidate, result.record.fold)))
        ]
        if lines and self._own_file:
            try:
                with open_private(self._own_file, "ab") as file:
                    file.write("".join(f"{line}\n" for line in lines).encode())
            except OSError as error:
                self.stop_keeping(f"its folder can't be written to ({error.strerror})")

    def stop_keeping(self, reason: str) -> None:
        self._own_file = None
        self._warn(f"This search is not cached, because {reason}.")

    def _is_sound(self, scores: Mapping[str, Any]) -> bool:
        """Whether nothing failed. A scorer's failure shows only as the `error_score`."""
        parts = (scores[key] for key in ("test_scores", "train_scores") if key in scores)
        values = [
            v for part in parts for v in (part.values() if isinstance(part, dict) else [part])
        ]
        return not scores["fit_error"] and not any(
            math.isnan(value) or value == self._error_score for value in values
        )

    def _is_default(self, name: str, params: Params) -> bool:
        value, default = params[name], self._defaults.get(name, self)
        value = value.item() if isinstance(value, np.generic) else value
        # Where a step is replaced, the estimator's own parameters say nothing of the new one's.
        is_simple = all(map(is_plain, params.values()))
        return is_simple and type(value) is type(default) and repr(value) == repr(default)

    def _warn(self, text: str) -> None:
        if not self._has_warned:
            logging.getLogger("throughput").warning(text)
        self._has_warned = True
