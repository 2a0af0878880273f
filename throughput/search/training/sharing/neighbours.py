"""Nearest neighbours: one query at the largest k answers for every k and both weightings.

Where neighbours tie at a candidate's cut, which of them a query keeps depends on its k. Rows for
which that could matter are predicted again by the candidate's own model.

A candidate is one combination of a search's parameters, and its cut is its k-th neighbour. A part
is a fold's "train" or "test" rows. `NotShared` sends each candidate to a plain fit of its own.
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
from throughput.state.caught_warnings import guarding_warning_filters

NEIGHBOURS = ("KNeighborsClassifier", "KNeighborsRegressor")
QUERY_PARAMS = {"algorithm", "leaf_size", "metric", "p", "n_jobs"}
METRICS = ("minkowski", "euclidean", "manhattan", "chebyshev")
# The query goes this far past the largest k, to see where a tie at that cut ends.
_EXTRA_NEIGHBOURS = 4
# With more features than this, `algorithm="auto"` compares all pairs.
_MAX_TREE_FEATURES = 15


class NeighboursStrategy(SharingStrategy):
    """Makes one query for all the candidates that differ only in `n_neighbors` and `weights`."""

    name = "neighbours"
    module = "sklearn.neighbors"
    classes = NEIGHBOURS
    saves = "the nearest of a larger query's neighbours"
    can_stop = False

    def refusal(self, estimator: Any, settings: Settings) -> str | None:
        """Return why a candidate's parameters keep it from sharing a query, or None."""
        reason = sharing.usual_refusal(settings, {*QUERY_PARAMS, "weights"}, count="n_neighbors")
        return reason or sharing.refusal_of_values(
            settings, metric=METRICS, weights=["uniform", "distance"], p=[1, 2, 3]
        )

    def keys(self, settings: Mapping[str, Hashable]) -> SharingKeys:
        """Give one fit key, and so one query, to candidates that differ only in k and weights."""
        return SharingKeys(fit=sharing.key_without(settings, {"n_neighbors", "weights"}))

    def fit(self, group: FitGroup) -> Iterator[SharedFit]:
        """Fit the candidate with the most neighbours, and let all predict from its query."""
        candidates = group.in_order_of("n_neighbors")
        data = group.data
        start = perf_counter()

        _, largest = candidates[-1]
        if largest.n_neighbors + _EXTRA_NEIGHBOURS >= len(data.y) // 2:
            raise NotShared("n_neighbors is near half of the rows, which changes the algorithm")
        largest.fit(data.X, data.y)
        query = _Query(largest, data)
        if group.spare_threads and query.has_tree:  # Each row's query is the same on any thread.
            largest.n_jobs = joblib.effective_n_jobs(largest.n_jobs) + group.spare_threads
        fit_seconds = perf_counter() - start

        for number, model in candidates:
            predict = partial(query.predict, model.n_neighbors, model.weights)
            yield SharedFit(number, predict, fit_seconds, query.seconds)


class _Query:
    """The neighbours that one fitted model finds, and the predictions of any smaller k from them.

    `seconds` is the time that finding the test rows' neighbours has taken.
    """

    def __init__(self, model: Any, data: FoldData) -> None:
        self._model = model
        self._data = data
        self._original_n_jobs = model.n_jobs
        self._neighbours_by_part: dict[Part, tuple[np.ndarray, np.ndarray]] = {}
        self.seconds = 0.0
        # A number for each training row's target, which is equal where the targets are.
        _, self._target_codes = np.unique(np.asarray(data.y), return_inverse=True)

        # scikit-learn's own code does the voting, in a model whose query is replaced. Only with a
        # tree does it always call `kneighbors`.
        dummy_X = np.arange(len(self._target_codes))[:, None]
        self._voter = type(model)(algorithm="kd_tree", leaf_size=len(dummy_X))
        self._voter.fit(dummy_X, data.y)

    @property
    def has_tree(self) -> bool:
        """Whether the model searches a tree, and does not compare all pairs of rows."""
        model = self._model
        if model.algorithm == "auto" and model.n_features_in_ > _MAX_TREE_FEATURES:
            return False
        return not sparse.issparse(self._data.X) and model.algorithm != "brute"

    def predict(self, k: int, weights: str, method: str, part: Part) -> Any:
        """Return what `method` gives for a part, in a model with this k and these `weights`."""
        distances, neighbours = self._neighbours(part)
        nearest_distances = distances[:, :k].copy()
        nearest = neighbours[:, :k].copy()

        def kneighbors(X: Any, return_distance: bool = True) -> Any:
            return (nearest_distances, nearest) if return_distance else nearest

        self._voter.kneighbors = kneighbors
        self._voter.weights = weights
        # The voter's query ignores its X, so any array with the right number of rows will do.
        predicted = getattr(self._voter, method)(distances)

        rows = self._rows_to_repeat(k, weights, part)
        if len(rows):
            candidate = copy.copy(self._model)
            candidate.set_params(n_neighbors=k, weights=weights, n_jobs=self._original_n_jobs)
            X = _safe_indexing(self._data.features(part), rows)
            predicted[rows] = getattr(candidate, method)(X)
        return predicted

    def _neighbours(self, part: Part) -> tuple[np.ndarray, np.ndarray]:
        """Return the distances and row numbers of each row's neighbours. They are found once."""
        if part not in self._neighbours_by_part:
            start = perf_counter()
            count = self._model.n_neighbors + _EXTRA_NEIGHBOURS
            # scikit-learn's threads may leave the warning filters empty, unless those are guarded.
            with guarding_warning_filters():
                X = self._data.features(part)
                self._neighbours_by_part[part] = self._model.kneighbors(X, count)
            if part == "test":
                self.seconds += perf_counter() - start
        return self._neighbours_by_part[part]

    def _rows_to_repeat(self, k: int, weights: str, part: Part) -> np.ndarray:
        """Return the rows whose prediction could depend on how a query of just k breaks a tie.

        Those have a tie between neighbours with different targets, or one that goes on past the
        neighbours that were found. Rows whose distances are worked out with theirs come too.
        """
        distances, neighbours = self._neighbours(part)
        targets = self._target_codes[neighbours]
        # Each column of these compares a neighbour with the one before it.
        is_tie = distances[:, 1:] == distances[:, :-1]
        targets_differ = targets[:, 1:] != targets[:, :-1]

        # The order of a tie inside the cut changes how a sum rounds, unless it only counts votes.
        cut = distances[:, [k - 1]]
        order_matters = distances[:, 1:] <= cut
        if is_classifier(self._model) and weights == "uniform":
            order_matters &= (distances[:, 1:] == cut) & is_tie[:, [k - 1]]

        is_doubtful = (is_tie & order_matters & targets_differ).any(axis=1)
        is_doubtful |= distances[:, -1] == cut[:, 0]

        block_of_each_row = np.arange(len(is_doubtful)) // self._rows_at_once()
        return np.flatnonzero(np.isin(block_of_each_row, block_of_each_row[is_doubtful]))

    def _rows_at_once(self) -> int:
        """Return the size of the blocks of rows that must be predicted together to be exact.

        Euclidean distances of all pairs come from matrix products, which round by position.
        """
        if self.has_tree or self._model.effective_metric_ != "euclidean":
            return 1
        return int(sklearn.get_config()["pairwise_dist_chunk_size"])


STRATEGIES = [NeighboursStrategy]
