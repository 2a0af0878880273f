"""Trains the longest of several xgboost candidates on a cached matrix, and scores its prefixes.

The steps are those of `XGBModel.fit` and `predict`.
"""

import math
from collections.abc import Callable, Collection, Iterator
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import xgboost
from scipy import sparse
from sklearn.base import is_classifier

from throughput.data.dataset import is_full_and_unsorted
from throughput.search.engine.card import Card, GpuUse, this_card
from throughput.search.training.sharing import FitGroup, SharedFit
from throughput.search.training.sharing.steps import FoldData, NotShared, Part
from throughput.search.training.sharing.xgboost.on_card import FoldOnCard, Matrices
from throughput.workloads.boosting import training_matrix


class _Trained(NamedTuple):
    """A booster's rounds and their time. `predict` takes a number of rounds and a part."""

    rounds: int
    seconds: float
    predict: Callable[[int, Part], np.ndarray]


def fit_longest(group: FitGroup) -> Iterator[SharedFit]:
    """Yield each candidate, shortest first. Each gets the time that its own rounds took."""
    rounds = {number: model.get_num_boosting_rounds() for number, model in group.estimators.items()}
    shortest_first = sorted(rounds, key=rounds.__getitem__)
    model = group.estimators[shortest_first[-1]]
    data = group.data
    if is_full_and_unsorted(data.X):  # A DMatrix would sort it, and the refit will not.
        raise NotShared("a step gives a sparse matrix whose indices are not sorted")
    params = model.get_xgb_params()
    if is_classifier(model):
        params |= _class_params(data.classes, params["objective"], data.encodes_labels)
    train = _on_cpus if model.device in (None, "cpu") else _on_card
    trained = train(group, model, params, set(rounds.values()))

    for number in shortest_first:
        if rounds[number] > trained.rounds:
            return
        start = perf_counter()
        predict = partial(trained.predict, rounds[number])
        predict("test")  # Now, so that its time is known.
        answer = (
            partial(_as_classifier, predict, data)
            if is_classifier(model)
            else partial(_as_regressor, predict)
        )
        fit_seconds = trained.seconds * rounds[number] / trained.rounds
        yield SharedFit(number, answer, fit_seconds, perf_counter() - start)


def _on_cpus(
    group: FitGroup, model: Any, params: dict[str, Any], rounds: Collection[int]
) -> _Trained:
    start = perf_counter()
    data = group.data
    make = partial(_training_matrix, data, model, model.n_jobs)
    matrix, for_matrix = group.cached(make, data.size_bytes / 2)
    booster, trained = _boost(group, params | for_matrix, matrix, max(rounds), start)
    prefixes = _Prefixes(booster, data, model.missing, trained)
    return _Trained(trained, perf_counter() - start, prefixes.predict)


def _on_card(
    group: FitGroup, model: Any, params: dict[str, Any], rounds: Collection[int]
) -> _Trained:
    """Make every prediction of the test rows now, so that scoring needs only the host."""
    data = group.data
    test_X = data.features("test")
    card = this_card.get() or Card(GpuUse())

    def make() -> Matrices:
        with card.idle_cpus() as idle_cpus:
            threads = idle_cpus or model.n_jobs
            train, _ = _training_matrix(data, model, threads)
            return Matrices(train, xgboost.DMatrix(test_X, **_matrix_options(model, threads)))

    # On a card, a binned value takes at most 4 bytes, and one that is to be predicted takes 8.
    size_bytes = 4 * _count_values(data.X) + 8 * _count_values(test_X)
    fold: FoldOnCard = group.cached_on_card(FoldOnCard, size_bytes)
    params = params | {"n_jobs": 1}
    with (
        card.out_of_turn(),
        fold.in_use(make, params, is_shared=card.use.streams > 1) as matrices,
        card.training(),
    ):
        start = perf_counter()
        booster, trained = _boost(group, params, matrices.train, max(rounds), start)
        seconds = perf_counter() - start
        # Longest first. A booster would add to its last predictions, which rounds differently.
        predictions = {
            count: booster.predict(matrices.test, iteration_range=(0, count))
            for count in sorted(rounds, reverse=True)
            if count <= trained
        }
    prefixes = _Prefixes(booster, data, model.missing, trained)

    def predict(count: int, part: Part) -> np.ndarray:
        return predictions[count] if part == "test" else prefixes.predict(count, part)

    return _Trained(trained, seconds, predict)


def _count_values(X: Any) -> int:
    return int(X.nnz if sparse.issparse(X) else math.prod(np.shape(X)))


def _boost(
    group: FitGroup, params: dict[str, Any], matrix: xgboost.DMatrix, rounds: int, start: float
) -> tuple[xgboost.Booster, int]:
    """Return a booster, and the rounds that its timeout allowed."""
    trained = 0
    # A booster's `verbosity` would stay in force for all that the process trains afterwards.
    with xgboost.config_context(verbosity=params.get("verbosity")):
        # `xgboost.train` would add an empty evaluation to each round, and a copy of the model.
        booster = xgboost.Booster(params, [matrix])
        while trained < rounds and group.may_go_on(perf_counter() - start):
            booster.update(matrix, trained)
            trained += 1
    return booster, trained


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


def _training_matrix(
    data: FoldData, model: Any, threads: int | None
) -> tuple[xgboost.DMatrix, dict[str, float]]:
    options = _matrix_options(model, threads)
    return training_matrix(data.X, data.y, model.get_xgb_params(), weight=data.weights, **options)


def _matrix_options(model: Any, threads: int | None) -> dict[str, Any]:
    return {
        "missing": model.missing,
        "enable_categorical": model.enable_categorical,
        "nthread": threads,
    }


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
        predicted: Any = self._booster.inplace_predict(X, missing=self._missing, **options)
        is_on_a_card = hasattr(predicted, "__cuda_array_interface__")
        return np.asarray(predicted.get() if is_on_a_card else predicted)
