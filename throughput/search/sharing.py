"""Trains the longest of several xgboost candidates on a cached matrix, and scores its prefixes.

The steps are those of `XGBModel.fit` and `predict`. Scoring is still scikit-learn's: it is given
a stand-in that answers with a prefix's predictions, and row numbers in place of X.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any, Self

import numpy as np
import xgboost
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, is_classifier
from sklearn.utils import _safe_indexing  # Public and documented, despite its name.

from throughput.search.allow_list import split_off_booster
from throughput.search.folds import Fold
from throughput.search.work import Unit

# xgboost splits rows much faster on a column that it stores densely, which by default is one that
# is 20% full. For a matrix that is used many times, the memory is worth it down to 2%. The trees
# are the same. Only a plain DMatrix takes this, and it gets the same quantiles.
_FOR_SPARSE_DATA = {"sparse_threshold": 0.02}


class _Prefix(BaseEstimator):  # type: ignore[misc]
    """`seconds` is the time that its answer for the test rows took, which is ready."""

    def __init__(self, answer: Callable[[np.ndarray], np.ndarray], seconds: float) -> None:
        self.answer, self.seconds = answer, seconds

    def __sklearn_clone__(self) -> Self:
        return self

    def fit(self, rows: np.ndarray, y: Any, sample_weight: Any = None) -> Self:
        return self


class _Regressor(RegressorMixin, _Prefix):  # type: ignore[misc]
    def predict(self, rows: np.ndarray) -> np.ndarray:
        return self.answer(rows)


class _Classifier(ClassifierMixin, _Prefix):  # type: ignore[misc]
    classes_: np.ndarray

    def predict_proba(self, rows: np.ndarray) -> np.ndarray:
        predicted = self.answer(rows)
        return predicted if predicted.ndim == 2 else np.vstack((1.0 - predicted, predicted)).T

    def predict(self, rows: np.ndarray) -> np.ndarray:
        predicted = self.answer(rows)
        numbers = predicted.argmax(axis=1) if predicted.ndim == 2 else (predicted > 0.5).astype(int)
        return np.asarray(self.classes_[numbers])


@dataclass
class _Fold:
    """One fold after a Pipeline's earlier steps. Its quantiles are of the training rows alone."""

    train: xgboost.DMatrix
    hints: dict[str, float]
    classes: np.ndarray
    features: Callable[[np.ndarray], Any]
    test_rows: np.ndarray
    test: Any


class _Predictions:
    """Predicts by ever longer prefixes, each of which adds only its own trees to the margins."""

    def __init__(self, booster: xgboost.Booster, fold: _Fold, missing: float, longest: int) -> None:
        self._booster, self._missing = booster, missing
        self._fold, self._longest = fold, longest
        self._margins: np.ndarray | None = None
        self._summed = 0
        self._answers: dict[int, np.ndarray] = {}
        self.error: Exception | None = None

    def of(self, rounds: int, rows: np.ndarray) -> np.ndarray:
        try:
            return self._of(rounds, rows)
        except Exception as error:
            self.error = error
            raise

    def _of(self, rounds: int, rows: np.ndarray) -> np.ndarray:
        if not np.array_equal(rows[:, 0], self._fold.test_rows):
            X = self._fold.features(rows[:, 0])
            return self._predict(X, iteration_range=(0, rounds))
        if rounds not in self._answers:
            # A call gives margins or predictions, so one round is kept back for the second.
            if self._summed < rounds - 1 and rounds < self._longest:
                self._margins, self._summed = self._go_on_to(rounds - 1, "margin"), rounds - 1
            self._answers = {rounds: self._go_on_to(rounds, "value")}
        return self._answers[rounds]

    def _go_on_to(self, rounds: int, kind: str) -> np.ndarray:
        span, X = (self._summed, rounds), self._fold.test
        return self._predict(X, iteration_range=span, predict_type=kind, base_margin=self._margins)

    def _predict(self, X: Any, **options: Any) -> np.ndarray:
        return np.asarray(self._booster.inplace_predict(X, missing=self._missing, **options))


class SharedWork:
    """With `numbers_classes`, any labels will do, as they do for `NumberedClasses`."""

    def __init__(self, cache_size: int, numbers_classes: bool) -> None:
        self._cache_size, self._numbers_classes = cache_size, numbers_classes
        self._folds: dict[tuple[int | None, int], _Fold] = {}

    def prefixes(
        self, models: Mapping[int, Any], unit: Unit, data: Fold, goes_on: Callable[[], bool]
    ) -> Iterator[tuple[int, Any, float]]:
        """Yield each candidate, shortest first, with its stand-in and its share of the seconds.

        `goes_on` is asked before each round. Once it says no, longer candidates are left out.
        """
        rounds = {at: split_off_booster(m)[1].get_num_boosting_rounds() for at, m in models.items()}
        longest = max(rounds, key=rounds.__getitem__)
        start = perf_counter()
        earlier_steps, model = split_off_booster(models[longest])
        fold = self._fold(unit, data, earlier_steps, model)
        params = model.get_xgb_params() | fold.hints
        if is_classifier(model):
            is_numbered = np.array_equal(fold.classes, range(len(fold.classes)))
            if len(fold.classes) < 2 or not (is_numbered or self._numbers_classes):
                raise ValueError("the classes don't run from 0")
            if len(fold.classes) > 2:
                params |= {"objective": "multi:softprob", "num_class": len(fold.classes)}
            elif params["objective"] != "binary:logistic":
                raise ValueError("a multiclass objective has only two classes")
        # `xgboost.train` would add an empty evaluation to each round, and a copy of the model.
        booster, trained = xgboost.Booster(params, [fold.train]), 0
        while trained < rounds[longest] and goes_on():
            booster.update(fold.train, trained)
            trained += 1
        seconds = perf_counter() - start

        predictions = _Predictions(booster, fold, model.missing, trained)
        for candidate in sorted(
            (at for at in rounds if rounds[at] <= trained), key=rounds.__getitem__
        ):
            start, answer = perf_counter(), partial(predictions.of, rounds[candidate])
            answer(fold.test_rows[:, None])  # Now, as other threads wait during the scoring.
            kind = _Classifier if is_classifier(model) else _Regressor
            stand_in = kind(answer, perf_counter() - start)
            if isinstance(stand_in, _Classifier):
                stand_in.classes_ = (
                    fold.classes if self._numbers_classes else np.arange(len(fold.classes))
                )
            yield candidate, stand_in, seconds * rounds[candidate] / trained
            # scikit-learn has turned it into `error_score`, but a plain fit may well predict.
            if predictions.error:
                raise predictions.error

    def _fold(self, unit: Unit, data: Fold, earlier_steps: Any, model: Any) -> _Fold:
        key = unit.matrix, unit.fold
        if key not in self._folds and len(self._folds) >= self._cache_size:
            del self._folds[next(iter(self._folds))]
        fold = self._folds.pop(key, None) or self._build(data, earlier_steps, model)
        self._folds[key] = fold  # It is now the most recently used.
        return fold

    def _build(self, data: Fold, earlier_steps: Any, model: Any) -> _Fold:
        X, y, train_rows, test_rows, fit_params, _ = data
        if np.ndim(y) != 1:
            raise ValueError("there are several targets")

        def features(rows: np.ndarray) -> Any:
            part = _safe_indexing(X, rows)
            part = earlier_steps.transform(part) if earlier_steps else part
            # It is the only sparse type that xgboost predicts from in place.
            return sparse.csr_matrix(part) if sparse.issparse(part) else part

        part, labels = _safe_indexing(X, train_rows), _safe_indexing(y, train_rows)
        classes = np.unique(labels)
        labels = np.searchsorted(classes, labels) if self._numbers_classes else labels
        part = earlier_steps.fit_transform(part, labels) if earlier_steps else part
        weights = fit_params.get("sample_weight")
        weights = None if weights is None else _safe_indexing(weights, train_rows)
        options = {"missing": model.missing, "enable_categorical": model.enable_categorical}
        options |= {"weight": weights, "nthread": model.n_jobs}
        if sparse.issparse(part) and model.device in (None, "cpu"):
            train, hints = xgboost.DMatrix(part, labels, **options), _FOR_SPARSE_DATA
        else:
            train, hints = (
                xgboost.QuantileDMatrix(part, labels, max_bin=model.max_bin, **options),
                {},
            )
        test = features(test_rows)
        return _Fold(train, hints, classes, features, np.asarray(test_rows), test)
