"""Random forests and extra trees: a forest of n trees is the first n trees of a larger one.

scikit-learn seeds each tree by its position, so a forest that is grown further with `warm_start`
has the trees that a single fit would give it.
"""

import warnings
from collections.abc import Hashable, Iterator, Mapping
from numbers import Integral
from time import perf_counter
from typing import Any

import numpy as np

from throughput.search import sharing
from throughput.search.sharing import FitGroup, SharedFit, SharingKeys, SharingStrategy

FORESTS = (
    *("ExtraTreesClassifier", "ExtraTreesRegressor"),
    *("RandomForestClassifier", "RandomForestRegressor"),
)
# These may have any value.
TREE_PARAMS = {
    *("criterion", "max_depth", "max_features", "max_leaf_nodes", "ccp_alpha", "monotonic_cst"),
    *("min_samples_split", "min_samples_leaf", "min_weight_fraction_leaf", "min_impurity_decrease"),
    *("bootstrap", "max_samples", "class_weight", "warm_start", "n_jobs"),
}
# These must be off: they describe the whole forest, and would be repeated at each step.
_OFF_PARAMS = ("oob_score", "verbose")
# The first step has this many trees for each thread, so that few threads wait for the last tree.
_FIRST_TREES = 8


class ForestStrategy(SharingStrategy):
    """`suits_threads` stays False, as scikit-learn resets the warning filters for each tree."""

    name, module, classes = "forests", "sklearn.ensemble", FORESTS

    def refusal(self, estimator: Any, settings: Mapping[str, Any]) -> str | None:
        unknown = settings.keys() - {*TREE_PARAMS, *_OFF_PARAMS, "n_estimators", "random_state"}
        if others := unknown | {name for name in _OFF_PARAMS if settings.get(name)}:
            return f"{min(others)} is set"
        if not isinstance(settings.get("random_state", 0), Integral):
            return "random_state is not a whole number"
        trees = settings.get("n_estimators")
        if not isinstance(trees, Integral) or int(trees) < 1:
            return "n_estimators is not a whole number above zero"
        return None

    def keys(self, searched: Mapping[str, Hashable]) -> SharingKeys:
        return SharingKeys(fit=sharing.without(searched, {"n_estimators"}))

    def fit(self, group: FitGroup) -> Iterator[SharedFit]:
        """Grow one forest to each candidate's size in turn, and have it scored at each."""
        sizes = {number: model.n_estimators for number, model in group.estimators.items()}
        forest, start = next(iter(group.estimators.values())), perf_counter()
        X, y, weights, classes, features = group.training_data()
        test_rows, seconds = np.asarray(group.fold.test), perf_counter() - start
        test = features(test_rows)

        def predict_rows(method: str, rows: np.ndarray) -> Any:
            return getattr(forest, method)(
                test if np.array_equal(rows, test_rows) else features(rows)
            )

        grown = 0
        for number in sorted(sizes, key=sizes.__getitem__):
            while grown < sizes[number] and group.may_go_on(seconds):
                # It doubles, so that a timeout or a cancellation is seen after few extra calls.
                step = max(grown, _FIRST_TREES * max(1, forest.n_jobs or 1))
                start, grown = perf_counter(), min(sizes[number], grown + step)
                with warnings.catch_warnings():
                    # scikit-learn warns in case the data changes between warm starts.
                    warnings.filterwarnings("ignore", "class_weight presets")
                    forest.set_params(n_estimators=grown, warm_start=True).fit(X, y, weights)
                seconds += perf_counter() - start
            if not group.may_go_on(seconds):
                return
            yield SharedFit(number, sharing.stand_in_for(forest, classes, predict_rows), seconds)


STRATEGY = ForestStrategy
