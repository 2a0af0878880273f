"""Trains the longest of several xgboost candidates on a cached matrix, and scores its prefixes.

The steps are those of `XGBModel.fit` and `predict`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from time import perf_counter
from typing import Any

import numpy as np
import xgboost
from scipy import sparse
from sklearn.base import is_classifier

from throughput.search.sharing import FitGroup, SharedFit, stand_in_for
from throughput.workloads.boosting import require_gpu

# xgboost splits rows much faster on a column that it stores densely, which by default is one that
# is 20% full. For a matrix that is used many times, the memory is worth it down to 2%. The trees
# are the same. Only a plain DMatrix takes this, and it gets the same quantiles.
_FOR_SPARSE_DATA = {"sparse_threshold": 0.02}


def fit_longest(group: FitGroup) -> Iterator[SharedFit]:
    """Yield each candidate, shortest first. Each gets the time that its own rounds took."""
    rounds = {number: model.get_num_boosting_rounds() for number, model in group.estimators.items()}
    shortest_first = sorted(rounds, key=rounds.__getitem__)
    start, model = perf_counter(), group.estimators[shortest_first[-1]]
    fold: _FoldMatrices = group.cached(partial(_FoldMatrices, group, model))
    params = model.get_xgb_params() | fold.params
    classes = fold.classes
    if is_classifier(model):
        params |= _class_params(classes, params["objective"], group.numbers_classes)
        classes = classes if group.numbers_classes else np.arange(len(classes))

    # `xgboost.train` would add an empty evaluation to each round, and a copy of the model.
    booster, trained = xgboost.Booster(params, [fold.train]), 0
    while trained < rounds[shortest_first[-1]] and group.may_go_on(perf_counter() - start):
        booster.update(fold.train, trained)
        trained += 1
    seconds = perf_counter() - start

    prefixes = _Prefixes(booster, fold, model.missing, trained)
    for number in shortest_first:
        if rounds[number] > trained:
            return
        start, predict = perf_counter(), partial(prefixes.predict, rounds[number])
        predict(fold.test_rows)  # Now, since other threads must wait during the scoring.
        answer = (
            partial(_as_classifier, predict, classes)
            if is_classifier(model)
            else partial(_as_regressor, predict)
        )
        stand_in = stand_in_for(model, classes, answer)
        yield SharedFit(
            number, stand_in, seconds * rounds[number] / trained, perf_counter() - start
        )


@contextmanager
def configured(verbosity: int, device: str) -> Iterator[None]:
    """Make xgboost's warnings Python's, and refuse a GPU that it would silently do without."""
    # On a thread that did not import xgboost, its warnings would go straight to stderr.
    library: Any = xgboost.core._LIB
    library.XGBRegisterLogCallback(library.callback)
    with xgboost.config_context(verbosity=verbosity):
        if device == "cuda":
            _require_usable_gpu()
        yield


@cache
def _require_usable_gpu() -> None:
    """Train one tiny tree to find out, since the real models can't all be looked at."""
    require_gpu(xgboost.train({"device": "cuda"}, xgboost.DMatrix(np.eye(2), [0, 1]), 1))


def _class_params(classes: np.ndarray, objective: str, are_numbered: bool) -> dict[str, Any]:
    if len(classes) < 2 or not (are_numbered or np.array_equal(classes, range(len(classes)))):
        raise ValueError("the classes don't run from 0")
    if len(classes) > 2:
        return {"objective": "multi:softprob", "num_class": len(classes)}
    if objective != "binary:logistic":
        raise ValueError("a multiclass objective has only two classes")
    return {}


def _as_regressor(
    predict: Callable[[np.ndarray], np.ndarray], method: str, rows: np.ndarray
) -> np.ndarray:
    return predict(rows)


def _as_classifier(
    predict: Callable[[np.ndarray], np.ndarray], classes: np.ndarray, method: str, rows: np.ndarray
) -> np.ndarray:
    predicted = predict(rows)
    if method == "predict_proba":
        return predicted if predicted.ndim == 2 else np.vstack((1.0 - predicted, predicted)).T
    numbers = predicted.argmax(axis=1) if predicted.ndim == 2 else (predicted > 0.5).astype(int)
    return np.asarray(classes[numbers])


class _FoldMatrices:
    """One fold as xgboost takes it. Its quantiles are those of the training rows alone."""

    def __init__(self, group: FitGroup, model: Any) -> None:
        X, y, weights, self.classes, self._features = group.training_data()
        options = {"missing": model.missing, "enable_categorical": model.enable_categorical}
        options |= {"weight": weights, "nthread": model.n_jobs}
        self.params: dict[str, float] = {}
        if sparse.issparse(X) and model.device in (None, "cpu"):
            self.train, self.params = xgboost.DMatrix(X, y, **options), _FOR_SPARSE_DATA
        else:
            self.train = xgboost.QuantileDMatrix(X, y, max_bin=model.max_bin, **options)
        self.test_rows = np.asarray(group.fold.test)
        self.test = self.features(self.test_rows)

    def features(self, rows: np.ndarray) -> Any:
        X = self._features(rows)
        # This is the only sparse type that xgboost predicts from in place.
        return sparse.csr_matrix(X) if sparse.issparse(X) else X


class _Prefixes:
    """Predicts by ever longer prefixes, each of which adds only its own trees to the margins."""

    def __init__(
        self, booster: xgboost.Booster, fold: _FoldMatrices, missing: float, longest: int
    ) -> None:
        self._booster, self._fold, self._missing, self._longest = booster, fold, missing, longest
        # The test rows' margins after some rounds, and their latest predictions by the rounds.
        self._margins: np.ndarray | None = None
        self._rounds_in_margins = 0
        self._latest: dict[int, np.ndarray] = {}

    def predict(self, rounds: int, rows: np.ndarray) -> np.ndarray:
        if not np.array_equal(rows, self._fold.test_rows):
            return self._predict(self._fold.features(rows), iteration_range=(0, rounds))
        if rounds not in self._latest:
            # A call gives margins or predictions, so one round is kept back for the second call.
            if self._rounds_in_margins < rounds - 1 and rounds < self._longest:
                self._margins = self._go_on_to(rounds - 1, "margin")
                self._rounds_in_margins = rounds - 1
            self._latest = {rounds: self._go_on_to(rounds, "value")}
        return self._latest[rounds]

    def _go_on_to(self, rounds: int, kind: str) -> np.ndarray:
        span, X = (self._rounds_in_margins, rounds), self._fold.test
        return self._predict(X, iteration_range=span, predict_type=kind, base_margin=self._margins)

    def _predict(self, X: Any, **options: Any) -> np.ndarray:
        return np.asarray(self._booster.inplace_predict(X, missing=self._missing, **options))
