"""Trains the longest of several xgboost candidates on a cached matrix, and scores its prefixes.

The steps are those of `XGBModel.fit` and `predict`.
"""

from collections.abc import Callable, Iterator
from functools import cache, partial
from time import perf_counter
from typing import Any

import numpy as np
import xgboost
from scipy import sparse
from sklearn.base import is_classifier

from throughput.data.dataset import is_full_and_unsorted
from throughput.search.training.sharing import FitGroup, SharedFit
from throughput.search.training.sharing.steps import FoldData, NotShared, Part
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
    data = group.data
    matrix, params = group.cached(partial(_training_matrix, data, model), data.size_bytes / 2)
    params = model.get_xgb_params() | params
    if is_classifier(model):
        params |= _class_params(data.classes, params["objective"], data.encodes_labels)

    # `xgboost.train` would add an empty evaluation to each round, and a copy of the model.
    booster, trained = xgboost.Booster(params, [matrix]), 0
    while trained < rounds[shortest_first[-1]] and group.may_go_on(perf_counter() - start):
        booster.update(matrix, trained)
        trained += 1
    seconds = perf_counter() - start

    prefixes = _Prefixes(booster, data, model.missing, trained)
    for number in shortest_first:
        if rounds[number] > trained:
            return
        start, predict = perf_counter(), partial(prefixes.predict, rounds[number])
        predict("test")  # Now, so that its time is known.
        answer = (
            partial(_as_classifier, predict, data)
            if is_classifier(model)
            else partial(_as_regressor, predict)
        )
        yield SharedFit(number, answer, seconds * rounds[number] / trained, perf_counter() - start)


def prepare_thread(device: str) -> None:
    """Make xgboost's warnings Python's, and refuse a GPU that it would silently do without."""
    # On a thread that did not import xgboost, its warnings would go straight to stderr.
    library: Any = xgboost.core._LIB
    library.XGBRegisterLogCallback(library.callback)
    if device == "cuda":
        _require_usable_gpu()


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


def _as_regressor(predict: Callable[[Part], np.ndarray], method: str, part: Part) -> np.ndarray:
    return predict(part).copy()


def _as_classifier(
    predict: Callable[[Part], np.ndarray], data: FoldData, method: str, part: Part
) -> np.ndarray:
    predicted = predict(part).copy()
    if method == "predict_proba":
        return predicted if predicted.ndim == 2 else np.vstack((1.0 - predicted, predicted)).T
    numbers = predicted.argmax(axis=1) if predicted.ndim == 2 else (predicted > 0.5).astype(int)
    return np.asarray(data.classes[numbers] if data.encodes_labels else numbers)


def _training_matrix(data: FoldData, model: Any) -> tuple[xgboost.DMatrix, dict[str, float]]:
    """Return a fold's training rows as xgboost takes them, and the parameters that go with that."""
    options = {"missing": model.missing, "enable_categorical": model.enable_categorical}
    options |= {"weight": data.weights, "nthread": model.n_jobs}
    if is_full_and_unsorted(data.X):  # A DMatrix would sort it, and the refit will not.
        raise NotShared("a step gives a sparse matrix whose indices are not sorted")
    if sparse.issparse(data.X) and model.device in (None, "cpu"):
        return xgboost.DMatrix(data.X, data.y, **options), _FOR_SPARSE_DATA
    return xgboost.QuantileDMatrix(data.X, data.y, max_bin=model.max_bin, **options), {}


class _Prefixes:
    """Predicts by ever longer prefixes, each of which adds only its own trees to the margins."""

    def __init__(
        self, booster: xgboost.Booster, data: FoldData, missing: float, longest: int
    ) -> None:
        self._booster, self._data, self._missing, self._longest = booster, data, missing, longest
        # The test rows' margins after some rounds, and their latest predictions by the rounds.
        self._margins: np.ndarray | None = None
        self._rounds_in_margins = 0
        self._latest: dict[int, np.ndarray] = {}

    def predict(self, rounds: int, part: Part) -> np.ndarray:
        if part == "train":
            return self._predict(part, iteration_range=(0, rounds))
        if rounds not in self._latest:
            # A call gives margins or predictions, so one round is kept back for the second call.
            if self._rounds_in_margins < rounds - 1 and rounds < self._longest:
                self._margins = self._go_on_to(rounds - 1, "margin")
                self._rounds_in_margins = rounds - 1
            self._latest = {rounds: self._go_on_to(rounds, "value")}
        return self._latest[rounds]

    def _go_on_to(self, rounds: int, kind: str) -> np.ndarray:
        span, margins = (self._rounds_in_margins, rounds), self._margins
        return self._predict("test", iteration_range=span, predict_type=kind, base_margin=margins)

    def _predict(self, part: Part, **options: Any) -> np.ndarray:
        X = self._data.features(part)
        # This is the only sparse type that xgboost predicts from in place.
        X = sparse.csr_matrix(X) if sparse.issparse(X) else X
        return np.asarray(self._booster.inplace_predict(X, missing=self._missing, **options))
