"""Random forests and extra trees: a forest of n trees is the first n trees of a larger one.

scikit-learn seeds each tree by its position, so a forest that is grown further with `warm_start`
has the trees that a single fit would give it. Candidates with 50, 100 and 200 trees thus need only
one forest, which is scored as it reaches each of those sizes.

This module is also the example to follow for a new strategy. The package's docstring has the steps.
"""

import warnings
from collections.abc import Hashable, Iterator, Mapping
from time import perf_counter
from typing import Any

import joblib
import numpy as np
from sklearn.base import is_classifier
from sklearn.utils import check_array

from throughput.search.training import sharing
from throughput.search.training.sharing import (
    FitGroup,
    Settings,
    SharedFit,
    SharingKeys,
    SharingStrategy,
)
from throughput.search.training.sharing.steps import FoldData, Part
from throughput.search.training.sklearn_internals import trees_made_quickly
from throughput.state.caught_warnings import guarding_warning_filters

FORESTS = (
    *("ExtraTreesClassifier", "ExtraTreesRegressor"),
    *("RandomForestClassifier", "RandomForestRegressor"),
)
# The allow-list. With these set, a small forest is still the start of a larger one.
TREE_PARAMS = {
    *("criterion", "max_depth", "max_features", "max_leaf_nodes", "ccp_alpha", "monotonic_cst"),
    *("min_samples_split", "min_samples_leaf", "min_weight_fraction_leaf", "min_impurity_decrease"),
    *("bootstrap", "max_samples", "class_weight", "warm_start", "n_jobs", "random_state"),
}
# These must be off: they describe the whole forest, and would be repeated at each step.
_OFF_PARAMS = ("oob_score", "verbose")
# The forest first grows by this many, so that few threads wait for the last tree.
_FIRST_TREES_PER_THREAD = 16


class ForestStrategy(SharingStrategy):
    """Grows one forest for all the candidates that differ only in `n_estimators`."""

    name = "forests"
    module = "sklearn.ensemble"
    classes = FORESTS
    saves = "the first trees of a larger forest"
    # Even a single candidate gains, since each tree predicts only once for all the metrics.
    helps_alone = True
    scales_with_threads = True

    def refusal(self, estimator: Any, settings: Settings) -> str | None:
        """Refuse a parameter that is not on the allow-list, and an invalid number of trees."""
        return sharing.usual_refusal(
            settings, allowed=TREE_PARAMS, count="n_estimators", off=_OFF_PARAMS
        )

    def keys(self, settings: Mapping[str, Hashable]) -> SharingKeys:
        """Leave `n_estimators` out of the fit key, so that forests of all sizes are one group."""
        return SharingKeys(fit=sharing.key_without(settings, {"n_estimators"}))

    def fit(self, group: FitGroup) -> Iterator[SharedFit]:
        """Grow one forest to each candidate's size in turn, and have it scored at each."""
        candidates = group.in_order_of("n_estimators")
        # Read the sizes first, because the largest candidate's estimator is about to be changed.
        sizes = {number: estimator.n_estimators for number, estimator in candidates}
        _, forest = candidates[-1]

        # `spare_threads` are idle CPUs, which are safe to use since threads don't change a forest.
        threads = joblib.effective_n_jobs(forest.n_jobs) + group.spare_threads
        forest.set_params(warm_start=True, n_jobs=threads)
        votes = _Votes(forest, group.data)

        trees = 0
        fit_seconds = 0.0
        for number, size in sizes.items():
            while trees < size and group.may_go_on(fit_seconds):
                start = perf_counter()
                # Doubling lets a timeout or a cancellation be seen, at the cost of few extra calls.
                new_trees = max(trees, _FIRST_TREES_PER_THREAD * threads)
                trees = min(size, trees + new_trees)
                _grow(forest, trees, group.data)
                fit_seconds += perf_counter() - start

            if not group.may_go_on(fit_seconds):
                return  # This candidate and all larger ones have run past the timeout.

            # The candidate is scored during this yield, while the forest has just its trees.
            yield SharedFit(
                candidate=number,
                predict=votes.predict,
                fit_seconds=fit_seconds,
                predict_seconds=votes.seconds,
                model=forest,
            )


def _grow(forest: Any, trees: int, data: FoldData) -> None:
    """Train a forest that has `warm_start` further, until it has so many trees in all."""
    forest.n_estimators = trees
    # scikit-learn's threads may leave the warning filters empty, unless those are guarded.
    # `trees_made_quickly` copies the first unfitted tree, where scikit-learn would clone each.
    with guarding_warning_filters(), trees_made_quickly(forest):
        # scikit-learn warns in case the data changes between warm starts.
        warnings.filterwarnings("ignore", "class_weight presets")
        forest.fit(data.X, data.y, data.weights)


class _Votes:
    """A growing forest's predictions, to which each tree is added once.

    The trees are added in their order, as by one thread. Another order would round differently.
    `seconds` is the time that predicting the test rows has taken so far.
    """

    def __init__(self, forest: Any, data: FoldData) -> None:
        self._forest = forest
        self._data = data
        # For each part: how many trees have predicted it, and the sum of their predictions.
        self._sums: dict[Part, tuple[int, Any]] = {}
        self.seconds = 0.0

    def predict(self, method: str, part: Part) -> Any:
        """Return what the forest's own `method` would for a part of the fold, at its size now."""
        mean = self._mean(part)
        if method == "predict" and is_classifier(self._forest):
            return self._forest.classes_.take(mean.argmax(axis=1))
        if method == "predict_log_proba":
            return np.log(mean)
        return mean

    def _mean(self, part: Part) -> Any:
        """Return the mean of all the trees' probabilities or values. Only new trees predict."""
        start = perf_counter()
        forest = self._forest
        counted, total = self._sums.get(part, (0, 0))

        new_trees = forest.estimators_[counted:]
        if new_trees:
            features = self._data.features(part)
            X = check_array(features, "csr", dtype=np.float32, ensure_all_finite=False)
            method = "predict_proba" if is_classifier(forest) else "predict"
            # All the trees get the same rows, so only the first need check them.
            calls = (
                joblib.delayed(getattr(tree, method))(X, check_input=tree is new_trees[0])
                for tree in new_trees
            )
            parallel = joblib.Parallel(forest.n_jobs, require="sharedmem", return_as="generator")
            for predicted in parallel(calls):
                total = total + predicted

            self._sums[part] = len(forest.estimators_), total
            if part == "test":
                self.seconds += perf_counter() - start
        return total / len(forest.estimators_)


# The planner looks for this name in each module of the package.
STRATEGIES = [ForestStrategy]
