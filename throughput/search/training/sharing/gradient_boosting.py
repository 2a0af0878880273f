"""scikit-learn's boosting: a model of n rounds is the first n stages of a longer one.

That holds with early stopping too, since it decides from the rounds so far on a seeded split.
"""

from collections.abc import Hashable, Iterator, Mapping
from functools import partial
from itertools import islice
from time import perf_counter
from typing import Any, ClassVar

import numpy as np

from throughput.search.training import sharing
from throughput.search.training.sharing import FitGroup, Settings, SharedFit, SharingKeys
from throughput.search.training.sharing.boosting import HELD_OUT_SHARE, BoostingStrategy, Rows
from throughput.search.training.sharing.steps import FoldData, Part

GRADIENT_BOOSTING = ("GradientBoostingClassifier", "GradientBoostingRegressor")
HISTOGRAM_BOOSTING = ("HistGradientBoostingClassifier", "HistGradientBoostingRegressor")
_COMMON_PARAMS = {
    *("loss", "learning_rate", "max_depth", "max_leaf_nodes", "max_features", "min_samples_leaf"),
    *("n_iter_no_change", "validation_fraction", "tol", "random_state", "warm_start"),
}
GRADIENT_PARAMS = _COMMON_PARAMS | {
    *("subsample", "criterion", "alpha", "ccp_alpha"),
    *("min_samples_split", "min_weight_fraction_leaf", "min_impurity_decrease"),
}
HISTOGRAM_PARAMS = _COMMON_PARAMS | {
    *("l2_regularization", "max_bins", "quantile", "class_weight", "early_stopping", "scoring"),
    *("categorical_features", "monotonic_cst", "interaction_cst"),
}


class GradientBoostingStrategy(BoostingStrategy):
    name, module, classes = "gradient boosting", "sklearn.ensemble", GRADIENT_BOOSTING
    saves = "the first rounds of a longer model"
    own_stopping: ClassVar = {"n_iter_no_change": None}

    def refusal(self, estimator: Any, settings: Settings) -> str | None:
        return sharing.usual_refusal(settings, GRADIENT_PARAMS, "n_estimators", ["verbose"])

    def keys(self, settings: Mapping[str, Hashable]) -> SharingKeys:
        return SharingKeys(fit=sharing.without(settings, {"n_estimators"}))

    def fit(self, group: FitGroup) -> Iterator[SharedFit]:
        candidates, data, start = group.in_order_of("n_estimators"), group.data, perf_counter()
        longest, rounds_in_time = candidates[-1][1], candidates[-1][1].n_estimators

        def is_late(stage: int, *_: Any) -> bool:
            nonlocal rounds_in_time
            if not group.may_go_on(perf_counter() - start):
                rounds_in_time = stage
            return bool(rounds_in_time == stage)

        longest.fit(data.X, data.y, data.weights, monitor=is_late)
        rounds = {n: m.n_estimators for n, m in candidates if m.n_estimators <= rounds_in_time}
        return _first_stages(longest, longest.n_estimators_, rounds, data, perf_counter() - start)

    def fit_until_no_gain(self, model: Any, rows: Rows, patience: int) -> int:
        model.set_params(n_iter_no_change=patience, validation_fraction=HELD_OUT_SHARE)
        return int(model.fit(rows.X, rows.y, **rows.params).n_estimators_)


class HistogramBoostingStrategy(BoostingStrategy):
    name, module, classes = "histogram boosting", "sklearn.ensemble", HISTOGRAM_BOOSTING
    saves, can_stop, rounds_params = GradientBoostingStrategy.saves, False, ("max_iter",)
    own_stopping: ClassVar = {"early_stopping": False}

    def refusal(self, estimator: Any, settings: Settings) -> str | None:
        return sharing.usual_refusal(settings, HISTOGRAM_PARAMS, "max_iter", ["verbose"])

    def keys(self, settings: Mapping[str, Hashable]) -> SharingKeys:
        return SharingKeys(fit=sharing.without(settings, {"max_iter"}))

    def fit(self, group: FitGroup) -> Iterator[SharedFit]:
        candidates, data, start = group.in_order_of("max_iter"), group.data, perf_counter()
        longest = candidates[-1][1].fit(data.X, data.y, data.weights)
        rounds = {number: model.max_iter for number, model in candidates}
        return _first_stages(longest, longest.n_iter_, rounds, data, perf_counter() - start)

    def fit_until_no_gain(self, model: Any, rows: Rows, patience: int) -> int:
        model.set_params(n_iter_no_change=patience, validation_fraction=HELD_OUT_SHARE)
        return int(model.set_params(early_stopping=True).fit(rows.X, rows.y, **rows.params).n_iter_)


def _first_stages(
    model: Any, trained: int, rounds: Mapping[int, int], data: FoldData, seconds: float
) -> Iterator[SharedFit]:
    stages = _Stages(model, data)
    for number, asked in rounds.items():
        own = min(asked, trained)  # It may have stopped early.
        predict = partial(stages.predict, own)
        yield SharedFit(number, predict, seconds * own / trained, stages.seconds, model)


class _Stages:
    """A model's predictions after ever more rounds, to which each round is added once."""

    def __init__(self, model: Any, data: FoldData) -> None:
        self._model, self._data, self.seconds = model, data, 0.0
        # For each method and part: its staged predictions, the latest of them, and their rounds.
        self._staged: dict[tuple[str, Part], tuple[Iterator[Any], Any, int]] = {}

    def predict(self, rounds: int, method: str, part: Part) -> Any:
        if method == "predict_log_proba":
            return np.log(self.predict(rounds, "predict_proba", part))
        if (method, part) not in self._staged:
            staged = getattr(self._model, f"staged_{method}")(self._data.features(part))
            self._staged[method, part] = staged, None, 0
        (staged, latest, reached), start = self._staged[method, part], perf_counter()
        if rounds > reached:
            # The class of a single row comes as a scalar.
            latest = np.atleast_1d(next(islice(staged, rounds - reached - 1, None)))
            self._staged[method, part] = staged, latest, rounds
        self.seconds += perf_counter() - start if part == "test" else 0
        # A staged decision keeps a single column, and is overwritten by the next stage.
        return latest.flatten() if latest.shape[1:] == (1,) else latest.copy()


STRATEGIES = [GradientBoostingStrategy, HistogramBoostingStrategy]
