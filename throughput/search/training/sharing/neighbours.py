"""Nearest neighbours: one query at the largest k answers for every k and both weightings.

Where neighbours tie at a candidate's cut, which of them a query keeps depends on its k. Rows for
which that could matter are predicted again by the candidate's own model.
"""

import copy
from collections.abc import Hashable, Iterator, Mapping
from functools import partial
from time import perf_counter
from typing import Any

import joblib
import numpy as np
import sklearn
from scipy import sparse
from sklearn.base import is_classifier
from sklearn.utils import _safe_indexing  # Public and documented, despite its name.

from throughput.search.training import sharing
from throughput.search.training.sharing import (
    FitGroup,
    Settings,
    SharedFit,
    SharingKeys,
    SharingStrategy,
)
from throughput.search.training.sharing.steps import FoldData, NotShared, Part
from throughput.state.caught_warnings import filters_kept_from_threads

NEIGHBOURS = ("KNeighborsClassifier", "KNeighborsRegressor")
QUERY_PARAMS = {"algorithm", "leaf_size", "metric", "p", "n_jobs"}
METRICS = ("minkowski", "euclidean", "manhattan", "chebyshev")
# The query goes this far past the largest k, to see where a tie at that cut ends.
_EXTRA_NEIGHBOURS = 4
# With more features than this, `algorithm="auto"` compares all pairs.
_MAX_TREE_FEATURES = 15


class NeighboursStrategy(SharingStrategy):
    name, module, classes = "neighbours", "sklearn.neighbors", NEIGHBOURS
    saves, can_stop = "the nearest of a larger query's neighbours", False

    def refusal(self, estimator: Any, settings: Settings) -> str | None:
        return sharing.usual_refusal(settings, {*QUERY_PARAMS, "weights"}, "n_neighbors") or (
            sharing.refusal_of_values(
                settings, metric=METRICS, weights=["uniform", "distance"], p=[1, 2, 3]
            )
        )

    def keys(self, settings: Mapping[str, Hashable]) -> SharingKeys:
        return SharingKeys(fit=sharing.without(settings, {"n_neighbors", "weights"}))

    def fit(self, group: FitGroup) -> Iterator[SharedFit]:
        candidates, data, start = group.in_order_of("n_neighbors"), group.data, perf_counter()
        largest = candidates[-1][1]
        if largest.n_neighbors + _EXTRA_NEIGHBOURS >= len(data.y) // 2:
            raise NotShared("n_neighbors is near half of the rows, which changes the algorithm")
        query = _Query(largest.fit(data.X, data.y), data)
        if group.spare_threads and query.has_tree:  # Each row's query is the same on any thread.
            largest.n_jobs = joblib.effective_n_jobs(largest.n_jobs) + group.spare_threads
        seconds = perf_counter() - start
        for number, model in candidates:
            predict = partial(query.predict, model.n_neighbors, model.weights)
            yield SharedFit(number, predict, seconds, query.seconds)


class _Query:
    def __init__(self, model: Any, data: FoldData) -> None:
        self._model, self._data, self.seconds = model, data, 0.0
        self._given_jobs = model.n_jobs
        self._found: dict[Part, tuple[np.ndarray, np.ndarray]] = {}
        self._targets = np.unique(np.asarray(data.y), return_inverse=True)[1]
        # scikit-learn's own code does the voting, in a model whose query is replaced. Only with a
        # tree does it always call `kneighbors`.
        rows = np.arange(len(self._targets))[:, None]
        self._voter = type(model)(algorithm="kd_tree", leaf_size=len(rows)).fit(rows, data.y)

    @property
    def has_tree(self) -> bool:
        model = self._model
        if model.algorithm == "auto" and model.n_features_in_ > _MAX_TREE_FEATURES:
            return False
        return not sparse.issparse(self._data.X) and model.algorithm != "brute"

    def predict(self, k: int, weights: str, method: str, part: Part) -> Any:
        distances, neighbours = self._neighbours(part)
        nearest = distances[:, :k].copy(), neighbours[:, :k].copy()
        self._voter.kneighbors = lambda X, return_distance=True: (
            nearest if return_distance else nearest[1]
        )
        self._voter.weights = weights
        predicted = getattr(self._voter, method)(distances)
        if len(rows := self._rows_to_repeat(k, weights, part)):
            own = copy.copy(self._model)
            own.set_params(n_neighbors=k, weights=weights, n_jobs=self._given_jobs)
            predicted[rows] = getattr(own, method)(_safe_indexing(self._data.features(part), rows))
        return predicted

    def _neighbours(self, part: Part) -> tuple[np.ndarray, np.ndarray]:
        if part not in self._found:
            start, count = perf_counter(), self._model.n_neighbors + _EXTRA_NEIGHBOURS
            with filters_kept_from_threads():
                self._found[part] = self._model.kneighbors(self._data.features(part), count)
            self.seconds += perf_counter() - start if part == "test" else 0
        return self._found[part]

    def _rows_to_repeat(self, k: int, weights: str, part: Part) -> np.ndarray:
        """Find the ties between neighbours with different targets, or with some that are unseen."""
        distances, neighbours = self._neighbours(part)
        targets, is_tie = self._targets[neighbours], distances[:, 1:] == distances[:, :-1]
        # The order of a tie inside the cut changes how a sum rounds, unless it only counts votes.
        cut = distances[:, [k - 1]]
        matters = distances[:, 1:] <= cut
        if is_classifier(self._model) and weights == "uniform":
            matters &= (distances[:, 1:] == cut) & is_tie[:, [k - 1]]
        is_open = (is_tie & matters & (targets[:, 1:] != targets[:, :-1])).any(axis=1)
        is_open |= distances[:, -1] == cut[:, 0]
        blocks = np.arange(len(is_open)) // self._rows_at_once()
        return np.flatnonzero(np.isin(blocks, blocks[is_open]))

    def _rows_at_once(self) -> int:
        """Euclidean distances of all pairs come from matrix products, which round by position."""
        if self.has_tree or self._model.effective_metric_ != "euclidean":
            return 1
        return int(sklearn.get_config()["pairwise_dist_chunk_size"])


STRATEGIES = [NeighboursStrategy]
