"""LightGBM: candidates that differ only in rounds share a booster, and most share a fold's bins.

The steps are those of `LGBMModel.fit` and `predict`.
"""

import sys
import warnings
from collections.abc import Hashable, Iterator, Mapping
from functools import partial
from time import perf_counter
from typing import Any

import joblib
import numpy as np
from scipy.special import expit, softmax
from sklearn.base import is_classifier
from sklearn.utils import check_array
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.multiclass import check_classification_targets

from throughput.search.training import sharing
from throughput.search.training.sharing import FitGroup, Settings, SharedFit, SharingKeys, boosting
from throughput.search.training.sharing.steps import FoldData, NotShared, Part, Rows

OBJECTIVES = {
    "LGBMClassifier": (None, "binary", "multiclass"),
    "LGBMRegressor": (
        *(None, "regression", "regression_l1", "huber", "quantile"),
        *("poisson", "gamma", "tweedie"),
    ),
}
_OBJECTIVES_OF_LOGARITHMS = ("poisson", "gamma", "tweedie")
_TREES_AT_ONCE = 20
LIGHTGBM = tuple(OBJECTIVES)
BAGGING_ALIASES = {"bagging_fraction", "bagging_freq"}
# These change the trees, but not the bins, and not what the first n of more rounds are.
BOOSTER_PARAMS = BAGGING_ALIASES | {
    *("n_estimators", "learning_rate", "num_leaves", "max_depth", "boosting_type", "objective"),
    *("min_split_gain", "min_child_weight", "reg_alpha", "reg_lambda", "lambda_l1", "lambda_l2"),
    *("subsample", "subsample_freq", "colsample_bytree", "feature_fraction"),
    *("is_unbalance", "scale_pos_weight", "alpha", "metric"),
    *("n_jobs", "verbose", "verbosity", "importance_type"),
}
# These change the binned data too. A leaf's least size decides which features are dropped from it.
DATASET_PARAMS = {
    *("max_bin", "subsample_for_bin", "min_child_samples", "min_data_in_leaf", "random_state"),
    *("class_weight", "force_col_wise", "force_row_wise", "deterministic"),
}


class LightgbmStrategy(boosting.BoostingStrategy):
    name, module, classes = "lightgbm", "lightgbm", LIGHTGBM
    saves, reuses = "the first rounds of a longer model", "a fold's binned data"
    helps_alone = scales_with_threads = runs_on_threads = True
    fit_params = ("categorical_feature", "feature_name")

    def refusal(self, estimator: Any, settings: Settings) -> str | None:
        allowed, objectives = BOOSTER_PARAMS | DATASET_PARAMS, OBJECTIVES[type(estimator).__name__]
        return sharing.usual_refusal(settings, allowed, "n_estimators") or (
            sharing.refusal_of_values(settings, boosting_type=["gbdt"], objective=objectives)
        )

    def keys(self, settings: Mapping[str, Hashable]) -> SharingKeys:
        fit = sharing.without(settings, {"n_estimators"})
        return SharingKeys(fit, data=sharing.without(settings, BOOSTER_PARAMS))

    def relative_cost(self, settings: Settings) -> float:
        leaves = settings.get("num_leaves")
        return float(settings["num_leaves"]) ** 0.5 if sharing.is_count(leaves) else 1

    def fit(self, group: FitGroup) -> Iterator[SharedFit]:
        """Score each candidate on the way: a round may add no tree, so rounds can't be cut off."""
        from lightgbm import Booster

        candidates, data, start = group.in_order_of("n_estimators"), group.data, perf_counter()
        model = candidates[-1][1]
        params = _booster_params(model, data)
        binned = group.cached(partial(_binned, model, data, params), data.size_bytes / 2)
        booster, trained, seconds = Booster(params, binned), 0, 0.0
        outputs = _Outputs(booster, params, data)
        for number, candidate in candidates:
            while trained < candidate.n_estimators:
                if not group.may_go_on(seconds + perf_counter() - start):
                    return
                booster.update()
                trained += 1
            seconds += perf_counter() - start
            outputs.raw_scores("test")  # Now, so that its time is known.
            yield SharedFit(
                number, partial(_answer, model, data, outputs), seconds, outputs.seconds
            )
            start = perf_counter()

    def can_trade_rounds_for_rate(self, settings: Settings) -> bool:
        names = _names_of("boosting", "learning_rate", "num_iterations")
        aliases = names - {"boosting_type", "learning_rate", "n_estimators"}
        return settings["boosting_type"] == "gbdt" and not settings.keys() & aliases

    def rounds_params(self, model: Any) -> list[str]:
        return sorted(_names_of("num_iterations") & model.get_params().keys())

    def without_own_stopping(self, model: Any) -> dict[str, Any]:
        return dict.fromkeys(_settings_for(model, "early_stopping_round"))

    def stopping_refusal(self, model: Any, fit_params: Mapping[str, Any]) -> str | None:
        objectives = _settings_for(model, "objective").values()
        has_metric = _settings_for(model, "metric") or fit_params.get("eval_metric")
        is_one_against_all = any("ova" in str(own) or "ovr" in str(own) for own in objectives)
        if "dart" in _settings_for(model, "boosting").values():
            return boosting.DROPS_TREES
        if fit_params.get("init_model") is not None:
            return boosting.CONTINUES
        if any(hasattr(own, "stopping_rounds") for own in fit_params.get("callbacks") or ()):
            return boosting.STOPS_ITSELF
        if any(map(callable, objectives)) and not has_metric:
            return boosting.NO_METRIC
        if is_one_against_all and _settings_for(model, "is_unbalance", "scale_pos_weight"):
            return "each of its classes weighs the rows in another way"
        return None

    def fit_until_no_gain(self, model: Any, kept: Rows, held_out: Rows, patience: int) -> int:
        from lightgbm import early_stopping

        weights = boosting.row_weights(held_out)
        if is_classifier(model):
            weights *= boosting.class_weights(model.class_weight, kept.y, held_out.y)
            weights *= _binary_weights(model, np.ravel(kept.y), np.ravel(held_out.y))
        # The user's own evaluation sets only report, and must not decide when it stops.
        options = {
            name: value
            for name, value in kept.params.items()
            if not name.startswith("eval_") or name == "eval_metric"
        }
        stopping = early_stopping(patience, verbose=False)
        options["callbacks"] = [*(options.get("callbacks") or ()), stopping]
        options["eval_set"] = [(held_out.X, held_out.y)]
        options["eval_sample_weight"] = [weights]
        options["eval_init_score"] = [held_out.params.get("init_score")]
        with warnings.catch_warnings():
            # LightGBM 4.7 asks for an `eval_y` instead, but does not number its classes.
            warnings.filterwarnings("ignore", "The argument 'eval_set' is deprecated")
            model.fit(kept.X, kept.y, **options)
        return int(model.best_iteration_ or model.booster_.current_iteration())

    def before_fits(self, device: str) -> None:
        if basic := sys.modules.get("lightgbm.basic"):
            # On a thread that did not import LightGBM, its messages would bypass its logger.
            basic._LIB.LGBM_RegisterLogCallback(basic._LIB.callback)


def _names_of(*params: str) -> set[str]:
    """Return all that LightGBM calls some parameters, from its own table."""
    from lightgbm.basic import _ConfigAliases

    return _ConfigAliases.get(*params)


def _settings_for(model: Any, *params: str) -> dict[str, Any]:
    """Return what a model sets for some parameters, under any of their names."""
    names = _names_of(*params)
    return {name: value for name, value in model.get_params().items() if name in names and value}


def _binary_weights(model: Any, trained_labels: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the weight that the binary objective's own parameters give each of some labels."""

    def setting(param: str) -> Any:
        return next(iter(_settings_for(model, param).values()), None)

    classes, counts = np.unique(trained_labels, return_counts=True)
    if len(classes) != 2 or setting("objective") not in (None, "binary"):
        return np.ones(len(labels))
    is_unbalanced = str(setting("is_unbalance")).lower() in ("true", "1", "+")
    weights = counts.max() / counts if is_unbalanced else np.ones(2)
    weights[1] *= setting("scale_pos_weight") or 1
    if setting("bagging_freq"):
        weights *= [setting("neg_bagging_fraction") or 1, setting("pos_bagging_fraction") or 1]
    return np.asarray(weights[np.searchsorted(classes, labels)])


def _booster_params(model: Any, data: FoldData) -> dict[str, Any]:
    only_for_python = ("n_estimators", "class_weight", "importance_type")
    params = {key: value for key, value in model.get_params().items() if key not in only_for_python}
    classes = len(data.classes) if is_classifier(model) else 0
    usual = {0: "regression", 2: "binary"}.get(classes, "multiclass")
    if classes == 1 or (classes and model.objective not in (None, usual)):
        raise NotShared("the objective does not suit the number of classes")
    if classes > 2:
        params["num_class"] = classes
    params["objective"] = model.objective or usual
    # Nothing is evaluated during the fit, but LightGBM checks the labels against a metric.
    params.setdefault("metric", params["objective"])
    threads = model.n_jobs or joblib.cpu_count(only_physical_cores=True)
    params["n_jobs"] = threads if threads > 0 else max(1, joblib.cpu_count() + 1 + threads)
    return params


def _binned(model: Any, data: FoldData, params: dict[str, Any]) -> Any:
    from lightgbm import Dataset

    y, weights = np.asarray(data.y), data.weights
    check_array(y, ensure_2d=False, dtype=None, ensure_min_samples=2)
    if weights is not None:
        weights = check_array(weights, ensure_2d=False)
    if model.class_weight is not None:
        weights = compute_sample_weight(model.class_weight, y) * (1 if weights is None else weights)
    if is_classifier(model):
        check_classification_targets(y)
        y = np.searchsorted(data.classes, y)
    columns = {name: data.fit_params.get(name, "auto") for name in LightgbmStrategy.fit_params}
    return Dataset(_checked(data.X), y, weight=weights, params=params, **columns).construct()


def _checked(X: Any) -> Any:
    if hasattr(X, "iloc"):
        return X
    if hasattr(X, "columns"):
        raise NotShared("the data frame is not from pandas")
    return check_array(X, accept_sparse=True, ensure_all_finite=False)


class _Outputs:
    """A growing booster's outputs, to which each tree is added once, in LightGBM's own order.

    LightGBM takes each row through all its trees. Taking all rows through a few trees at a time is
    twice as quick.
    """

    def __init__(self, booster: Any, params: dict[str, Any], data: FoldData) -> None:
        self._booster, self._params, self._data, self.seconds = booster, params, data, 0.0
        # For each part: the rounds that have been added, and a sum for each row and class.
        self._sums: dict[Part, tuple[int, np.ndarray]] = {}

    def raw_scores(self, part: Part) -> np.ndarray:
        booster, X, start = self._booster, _checked(self._data.features(part)), perf_counter()
        columns, rounds = booster.num_model_per_iteration(), booster.current_iteration()
        added, sums = self._sums.get(part) or (0, np.zeros((X.shape[0], columns)))
        # Each call reads every row anew, so wide rows are taken through more trees.
        step = max(1, max(_TREES_AT_ONCE, X.shape[1]) // columns)
        for first in range(added, rounds, step):
            span = {"start_iteration": first, "num_iteration": step}
            leaves = booster.predict(X, pred_leaf=True, num_threads=self._params["n_jobs"], **span)
            for tree, own in enumerate(leaves.reshape(len(sums), -1).T, first * columns):
                values = [booster.get_leaf_output(tree, leaf) for leaf in range(own.max() + 1)]
                sums[:, tree % columns] += np.array(values)[own]
        self._sums[part] = rounds, sums
        self.seconds += perf_counter() - start if part == "test" else 0
        return sums.flatten() if columns == 1 else sums.copy()

    def values(self, part: Part) -> np.ndarray:
        """Return probabilities, or a regression's predictions."""
        objective, raw = self._params["objective"], self.raw_scores(part)
        if objective == "binary":
            return np.asarray(expit(raw))
        if objective == "multiclass":
            return np.asarray(softmax(raw, axis=1))
        return np.exp(raw) if objective in _OBJECTIVES_OF_LOGARITHMS else raw


def _answer(model: Any, data: FoldData, outputs: _Outputs, method: str, part: Part) -> Any:
    if method == "decision_function":
        return outputs.raw_scores(part)
    values = outputs.values(part)
    if not is_classifier(model):
        return values
    chances = values if values.ndim == 2 else np.vstack((1.0 - values, values)).T
    return chances if method == "predict_proba" else data.classes[chances.argmax(axis=1)]


STRATEGIES = [LightgbmStrategy]
