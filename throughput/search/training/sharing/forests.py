"""Random forests and extra trees: a forest of n trees is the first n trees of a larger one.

scikit-learn seeds each tree by its position, so a forest that is grown further with `warm_start`
has the trees that a single fit would give it.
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
from throughput.state.caught_warnings import filters_kept_from_threads

FORESTS = (
    *("ExtraTreesClassifier", "ExtraTreesRegressor"),
    *("RandomForestClassifier", "RandomForestRegressor"),
)
# These may have any value.
TREE_PARAMS = {
    *("criterion", "max_depth", "max_features", "max_leaf_nodes", "ccp_alpha", "monotonic_cst"),
    *("min_samples_split", "min_samples_leaf", "min_weight_fraction_leaf", "min_impurity_decrease"),
    *("bootstrap", "max_samples", "class_weight", "warm_start", "n_jobs", "random_state"),
}
# These must be off: they describe the whole forest, and would be repeated at each step.
_OFF_PARAMS = ("oob_score", "verbose")
# The first step has this many trees for each thread, so that few threads wait for the last tree.
_FIRST_TREES = 16


class ForestStrategy(SharingStrategy):
    name, module, classes = "forests", "sklearn.ensemble", FORESTS
    saves, helps_alone = "the first trees of a larger forest", True
    scales_with_threads = True

    def refusal(self, estimator: Any, settings: Settings) -> str | None:
        return sharing.usual_refusal(settings, TREE_PARAMS, "n_estimators", _OFF_PARAMS)

    def keys(self, settings: Mapping[str, Hashable]) -> SharingKeys:
        return SharingKeys(fit=sharing.without(settings, {"n_estimators"}))

    def fit(self, group: FitGroup) -> Iterator[SharedFit]:
        """Grow one forest to each candidate's size in turn, and have it scored at each."""
        candidates, data = group.in_order_of("n_estimators"), group.data
        sizes, forest = [model.n_estimators for _, model in candidates], candidates[-1][1]
        threads = joblib.effective_n_jobs(forest.n_jobs) + group.spare_threads
        forest.set_params(warm_start=True, n_jobs=threads)
        votes, grown, seconds = _Votes(forest, data), 0, 0.0
        for (number, _), size in zip(candidates, sizes, strict=True):
            while grown < size and group.may_go_on(seconds):
                # It doubles, so that a timeout or a cancellation is seen after few extra calls.
                start, grown = perf_counter(), min(size, grown + max(grown, _FIRST_TREES * threads))
                forest.n_estimators = grown
                with filters_kept_from_threads(), trees_made_quickly(forest):
                    # scikit-learn warns in case the data changes between warm starts.
                    warnings.filterwarnings("ignore", "class_weight presets")
                    forest.fit(data.X, data.y, data.weights)
                seconds += perf_counter() - start
            if not group.may_go_on(seconds):
                return
            yield SharedFit(number, votes.predict, seconds, votes.seconds, forest)


class _Votes:
    """A growing forest's predictions, to which each tree is added once.

    The trees are added in their order, as by one thread. Another order would round differently.
    """

    def __init__(self, forest: Any, data: FoldData) -> None:
        self._forest, self._data, self.seconds = forest, data, 0.0
        self._sums: dict[Part, tuple[int, Any]] = {}

    def predict(self, method: str, part: Part) -> Any:
        mean = self._mean(part)
        if method == "predict" and is_classifier(self._forest):
            return self._forest.classes_.take(mean.argmax(axis=1))
        return np.log(mean) if method == "predict_log_proba" else mean

    def _mean(self, part: Part) -> Any:
        forest, (counted, total), start = self._forest, self._sums.get(part, (0, 0)), perf_counter()
        if trees := forest.estimators_[counted:]:
            X = check_array(
                self._data.features(part), "csr", dtype=np.float32, ensure_all_finite=False
            )
            method = "predict_proba" if is_classifier(forest) else "predict"
            parallel = joblib.Parallel(forest.n_jobs, require="sharedmem", return_as="generator")
            for predicted in parallel(
                joblib.delayed(getattr(tree, method))(X, check_input=tree is trees[0])
                for tree in trees
            ):
                total = total + predicted
            self._sums[part] = len(forest.estimators_), total
            self.seconds += perf_counter() - start if part == "test" else 0
        return total / len(forest.estimators_)


STRATEGIES = [ForestStrategy]
