"""Trains the longest of several xgboost candidates on a cached matrix, and scores its prefixes.

The steps are those of `XGBModel.fit` and `predict`.

A `FitGroup` has one fold's data, and the candidates of a search that differ only in their rounds. A
prefix is a booster's first rounds, and a part is the fold's "train" or "test" rows. A card is a
GPU, and its streams are the threads of one process that each train a model on it.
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
    """A trained booster: the rounds that it reached, and the time that they took.

    `predict(rounds, part)` predicts a part of the fold with only so many of its first rounds.
    """

    rounds: int
    seconds: float
    predict: Callable[[int, Part], np.ndarray]


def fit_longest(group: FitGroup) -> Iterator[SharedFit]:
    """Train the longest candidate, and yield each as its first rounds, the shortest first.

    Each gets its own rounds' share of the time. Those that the timeout cut short are left out.
    """
    rounds = {number: model.get_num_boosting_rounds() for number, model in group.estimators.items()}
    shortest_first = sorted(rounds, key=rounds.__getitem__)
    longest = group.estimators[shortest_first[-1]]
    data = group.data
    if is_full_and_unsorted(data.X):  # A DMatrix would sort it, and the refit will not.
        raise NotShared("a step gives a sparse matrix whose indices are not sorted")

    params = longest.get_xgb_params()
    if is_classifier(longest):
        params |= _class_params(data.classes, params["objective"], data.encodes_labels)
    train = _train_on_cpus if longest.device in (None, "cpu") else _train_on_card
    trained = train(group, longest, params, set(rounds.values()))

    for number in shortest_first:
        if rounds[number] > trained.rounds:
            return
        start = perf_counter()
        predict_part = partial(trained.predict, rounds[number])
        predict_part("test")  # Now, so that its time is known.

        if is_classifier(longest):
            predict = partial(_classifier_output, predict_part, data)
        else:
            predict = partial(_regressor_output, predict_part)
        fit_seconds = trained.seconds * rounds[number] / trained.rounds
        yield SharedFit(number, predict, fit_seconds, perf_counter() - start)


def _train_on_cpus(
    group: FitGroup, model: Any, params: dict[str, Any], rounds: Collection[int]
) -> _Trained:
    """Train a booster for the most of the candidates' `rounds`, on the fold's cached matrix."""
    start = perf_counter()
    data = group.data
    make_matrix = partial(_training_matrix, data, model, model.n_jobs)
    # Tasks on the same fold reuse the matrix. The second argument is a guess at its size.
    matrix, matrix_params = group.cached(make_matrix, data.size_bytes / 2)

    booster, trained_rounds = _boost(group, params | matrix_params, matrix, max(rounds), start)
    prefixes = _Prefixes(booster, data, model.missing, trained_rounds)
    return _Trained(trained_rounds, perf_counter() - start, prefixes.predict)


def _train_on_card(
    group: FitGroup, model: Any, params: dict[str, Any], rounds: Collection[int]
) -> _Trained:
    """Train a booster on a GPU for the most of the candidates' `rounds`, on cached matrices.

    The test rows are predicted now for each of the `rounds`, so that scoring needs only the host.
    """
    data = group.data
    test_X = data.features("test")
    # With no card set up for this process, act as its only stream.
    card = this_card.get() or Card(GpuUse())

    def make_matrices() -> Matrices:
        with card.idle_cpus() as idle_cpus:
            threads = idle_cpus or model.n_jobs
            train, _ = _training_matrix(data, model, threads)
            return Matrices(train, xgboost.DMatrix(test_X, **_matrix_options(model, threads)))

    # On a card, a binned value takes at most 4 bytes, and one that is to be predicted takes 8.
    size_bytes = 4 * _count_values(data.X) + 8 * _count_values(test_X)
    fold: FoldOnCard = group.cached_on_card(FoldOnCard, size_bytes)
    params = params | {"n_jobs": 1}
    # Streams may have to take turns at code that is not safe on threads. This block is safe, so
    # `out_of_turn` lets the others run. `training` counts this stream's CPU as busy.
    with (
        card.out_of_turn(),
        fold.in_use(make_matrices, params, is_shared=card.use.streams > 1) as matrices,
        card.training(),
    ):
        start = perf_counter()
        booster, trained_rounds = _boost(group, params, matrices.train, max(rounds), start)
        seconds = perf_counter() - start
        # Longest first. A booster would add to its last predictions, which rounds differently.
        predictions = {
            count: booster.predict(matrices.test, iteration_range=(0, count))
            for count in sorted(rounds, reverse=True)
            if count <= trained_rounds
        }
    prefixes = _Prefixes(booster, data, model.missing, trained_rounds)

    def predict(count: int, part: Part) -> np.ndarray:
        return predictions[count] if part == "test" else prefixes.predict(count, part)

    return _Trained(trained_rounds, seconds, predict)


def _count_values(X: Any) -> int:
    """Return the number of values that a dense or sparse matrix stores."""
    return int(X.nnz if sparse.issparse(X) else math.prod(np.shape(X)))


def _boost(
    group: FitGroup, params: dict[str, Any], matrix: xgboost.DMatrix, rounds: int, start: float
) -> tuple[xgboost.Booster, int]:
    """Train a booster, and return it with the number of its `rounds` that the timeout allowed.

    The timeout counts from `start`, which is a time from `perf_counter`.
    """
    trained_rounds = 0
    # A booster's `verbosity` would stay in force for all that the process trains afterwards.
    with xgboost.config_context(verbosity=params.get("verbosity")):
        # `xgboost.train` would add an empty evaluation to each round, and a copy of the model.
        booster = xgboost.Booster(params, [matrix])
        while trained_rounds < rounds and group.may_go_on(perf_counter() - start):
            booster.update(matrix, trained_rounds)
            trained_rounds += 1
    return booster, trained_rounds


def _class_params(classes: np.ndarray, objective: str, are_numbered: bool) -> dict[str, Any]:
    """Return the booster parameters that `XGBClassifier.fit` would add for these classes.

    `are_numbered` says that the labels have been replaced by their classes' numbers. What can't be
    shared raises an error, so that each candidate gets a plain fit.
    """
    if len(classes) < 2 or not (are_numbered or np.array_equal(classes, range(len(classes)))):
        raise ValueError("the classes don't run from 0")
    if len(classes) > 2:
        return {"objective": "multi:softprob", "num_class": len(classes)}
    if objective != "binary:logistic":
        raise ValueError("a multiclass objective has only two classes")
    return {}


def _regressor_output(predict: Callable[[Part], np.ndarray], method: str, part: Part) -> np.ndarray:
    """Return a copy of a booster's predictions. A regressor has only one `method`."""
    return predict(part).copy()


def _classifier_output(
    predict: Callable[[Part], np.ndarray], data: FoldData, method: str, part: Part
) -> np.ndarray:
    """Turn a booster's probabilities into what `XGBClassifier`'s `method` would return."""
    probabilities = predict(part).copy()
    # With two classes, a booster gives only the second one's probabilities.
    is_binary = probabilities.ndim != 2
    if method == "predict_proba":
        return np.vstack((1.0 - probabilities, probabilities)).T if is_binary else probabilities

    class_numbers = (probabilities > 0.5).astype(int) if is_binary else probabilities.argmax(axis=1)
    return np.asarray(data.classes[class_numbers] if data.encodes_labels else class_numbers)


def _training_matrix(
    data: FoldData, model: Any, threads: int | None
) -> tuple[xgboost.DMatrix, dict[str, float]]:
    """Return the training rows as xgboost's matrix, and any booster parameters that go with it."""
    options = _matrix_options(model, threads)
    return training_matrix(data.X, data.y, model.get_xgb_params(), weight=data.weights, **options)


def _matrix_options(model: Any, threads: int | None) -> dict[str, Any]:
    """Return the keyword arguments with which a model's own `fit` would make a matrix."""
    return {
        "missing": model.missing,
        "enable_categorical": model.enable_categorical,
        "nthread": threads,
    }


class _Prefixes:
    """Predicts with a booster's first rounds, for ever more rounds up to the `longest`.

    The test rows' margins (raw scores) are kept, so each call adds only its own new trees to them.
    """

    def __init__(
        self, booster: xgboost.Booster, data: FoldData, missing: float, longest: int
    ) -> None:
        self._booster = booster
        self._data = data
        self._missing = missing
        self._longest = longest
        # The test rows' margins after some rounds, and their latest predictions by the rounds.
        self._margins: np.ndarray | None = None
        self._rounds_in_margins = 0
        self._latest: dict[int, np.ndarray] = {}

    def predict(self, rounds: int, part: Part) -> np.ndarray:
        """Predict a part with the first `rounds`. For the test rows, those must never go down."""
        if part == "train":
            return self._predict(part, iteration_range=(0, rounds))
        if rounds not in self._latest:
            # A call gives margins or predictions, so one round is kept back for the second call.
            if self._rounds_in_margins < rounds - 1 and rounds < self._longest:
                self._margins = self._predict_from_margins(rounds - 1, "margin")
                self._rounds_in_margins = rounds - 1
            self._latest = {rounds: self._predict_from_margins(rounds, "value")}
        return self._latest[rounds]

    def _predict_from_margins(self, rounds: int, kind: str) -> np.ndarray:
        """Add the trees up to `rounds` to the test rows' kept margins, and return the result.

        `kind` is "margin" for raw scores, or "value" for predictions.
        """
        return self._predict(
            "test",
            iteration_range=(self._rounds_in_margins, rounds),
            predict_type=kind,
            base_margin=self._margins,
        )

    def _predict(self, part: Part, **options: Any) -> np.ndarray:
        """Call the booster's `inplace_predict` on a part, and return an array on the host."""
        X = self._data.features(part)
        # This is the only sparse type that xgboost predicts from in place.
        X = sparse.csr_matrix(X) if sparse.issparse(X) else X
        predicted: Any = self._booster.inplace_predict(X, missing=self._missing, **options)
        is_on_a_card = hasattr(predicted, "__cuda_array_interface__")
        return np.asarray(predicted.get() if is_on_a_card else predicted)
