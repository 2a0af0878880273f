"""LightGBM: candidates that differ only in rounds share a booster, and most share a fold's bins.

The steps are those of `LGBMModel.fit` and `predict`.

A candidate is one combination of a search's parameters, and its `settings` are those that are not
None. A part is a fold's "train" or "test" rows. `NotShared` sends each candidate to a plain fit. A
screen is a quick version of a candidate, with fewer rounds at a higher rate.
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
from throughput.search.training.sharing.steps import FitRows, FoldData, NotShared, Part

# The objectives that can share work, by the estimator's class.
OBJECTIVES = {
    "LGBMClassifier": (None, "binary", "multiclass"),
    "LGBMRegressor": (
        *(None, "regression", "regression_l1", "huber", "quantile"),
        *("poisson", "gamma", "tweedie"),
    ),
}
# With these, a raw score is the logarithm of the prediction.
_OBJECTIVES_OF_LOGARITHMS = ("poisson", "gamma", "tweedie")
# Rows are predicted by about this many trees at a time, or by more if the rows are wide.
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
    """Trains one booster for the candidates that differ only in rounds, on cached binned data."""

    name = "lightgbm"
    module = "lightgbm"
    classes = LIGHTGBM
    saves = "the first rounds of a longer model"
    reuses = "a fold's binned data"
    helps_alone = True
    scales_with_threads = True
    runs_on_threads = True
    fit_params = ("categorical_feature", "feature_name")

    def refusal(self, estimator: Any, settings: Settings) -> str | None:
        """Return why a candidate can't be taken from a longer model, or None if it can."""
        objectives = OBJECTIVES[type(estimator).__name__]
        reason = sharing.usual_refusal(
            settings, BOOSTER_PARAMS | DATASET_PARAMS, count="n_estimators"
        )
        return reason or sharing.refusal_of_values(
            settings, boosting_type=["gbdt"], objective=objectives
        )

    def keys(self, settings: Mapping[str, Hashable]) -> SharingKeys:
        """Return the keys by which candidates share one fit, and one binned `Dataset`."""
        return SharingKeys(
            fit=sharing.key_without(settings, {"n_estimators"}),
            data=sharing.key_without(settings, BOOSTER_PARAMS),
        )

    def relative_cost(self, settings: Settings) -> float:
        """Guess that the time grows as the square root of `num_leaves`."""
        leaves = settings.get("num_leaves")
        return float(settings["num_leaves"]) ** 0.5 if sharing.is_count(leaves) else 1

    def fit(self, group: FitGroup) -> Iterator[SharedFit]:
        """Train one booster round by round, and have each candidate scored as it is reached.

        The rounds can't be cut off afterwards, because a round may add no tree.
        """
        from lightgbm import Booster

        candidates = group.in_order_of("n_estimators")
        data = group.data
        start = perf_counter()

        _, longest = candidates[-1]
        params = _booster_params(longest, data)
        # Tasks on the same fold reuse the bins. The second argument is a guess at their size.
        binned = group.cached(partial(_binned_dataset, longest, data, params), data.size_bytes / 2)
        booster = Booster(params, binned)
        outputs = _Outputs(booster, params, data)

        trained_rounds = 0
        fit_seconds = 0.0
        for number, candidate in candidates:
            while trained_rounds < candidate.n_estimators:
                if not group.may_go_on(fit_seconds + perf_counter() - start):
                    return
                booster.update()
                trained_rounds += 1
            fit_seconds += perf_counter() - start

            outputs.raw_scores("test")  # Now, so that its time is known.
            predict = partial(_predict, longest, data, outputs)
            yield SharedFit(number, predict, fit_seconds, outputs.seconds)
            start = perf_counter()  # The scoring is no part of the next candidate's fit.

    def can_trade_rounds_for_rate(self, settings: Settings) -> bool:
        """Whether it is plain boosting, with no alias set that would overrule a screen's values."""
        names = _names_of("boosting", "learning_rate", "num_iterations")
        aliases = names - {"boosting_type", "learning_rate", "n_estimators"}
        return settings["boosting_type"] == "gbdt" and not settings.keys() & aliases

    def rounds_params(self, model: Any) -> list[str]:
        """Return the names, among LightGBM's aliases, under which a model has its rounds."""
        return sorted(_names_of("num_iterations") & model.get_params().keys())

    def without_own_stopping(self, model: Any) -> dict[str, Any]:
        """Return None for `early_stopping_round`, under each name by which the model sets it."""
        return dict.fromkeys(_settings_for(model, "early_stopping_round"))

    def stopping_refusal(self, model: Any, fit_params: Mapping[str, Any]) -> str | None:
        """Return why the search can't stop this model early and exactly, or None if it can."""
        if "dart" in _settings_for(model, "boosting").values():
            return boosting.DROPS_TREES
        if fit_params.get("init_model") is not None:
            return boosting.CONTINUES

        callbacks = fit_params.get("callbacks") or ()
        if any(hasattr(callback, "stopping_rounds") for callback in callbacks):
            return boosting.STOPS_ITSELF

        objectives = _settings_for(model, "objective").values()
        has_metric = _settings_for(model, "metric") or fit_params.get("eval_metric")
        if any(map(callable, objectives)) and not has_metric:
            return boosting.NO_METRIC

        is_one_against_all = any("ova" in name or "ovr" in name for name in map(str, objectives))
        if is_one_against_all and _settings_for(model, "is_unbalance", "scale_pos_weight"):
            return "each of its classes weighs the rows in another way"
        return None

    def fit_until_no_gain(self, model: Any, kept: FitRows, held_out: FitRows, patience: int) -> int:
        """Use LightGBM's own early stopping, with the held-out rows as its only evaluation set.

        It trains on the `kept` rows until `patience` rounds bring no gain, and returns the best
        round. The held-out rows are weighted as they would be in training.
        """
        from lightgbm import early_stopping

        weights = boosting.row_weights(held_out)
        if is_classifier(model):
            weights *= boosting.class_weights(model.class_weight, kept.y, held_out.y)
            weights *= _binary_weights(model, np.ravel(kept.y), np.ravel(held_out.y))

        # The user's own evaluation sets only report, and must not decide when it stops.
        fit_params = {
            name: value
            for name, value in kept.params.items()
            if not name.startswith("eval_") or name == "eval_metric"
        }
        stopping = early_stopping(patience, verbose=False)
        users_callbacks = fit_params.get("callbacks") or ()
        fit_params["callbacks"] = [*users_callbacks, stopping]
        fit_params["eval_set"] = [(held_out.X, held_out.y)]
        fit_params["eval_sample_weight"] = [weights]
        fit_params["eval_init_score"] = [held_out.params.get("init_score")]

        with warnings.catch_warnings():
            # LightGBM 4.7 asks for an `eval_y` instead, but does not number its classes.
            warnings.filterwarnings("ignore", "The argument 'eval_set' is deprecated")
            model.fit(kept.X, kept.y, **fit_params)
        return int(model.best_iteration_ or model.booster_.current_iteration())

    def before_fits(self, device: str) -> None:
        """Send LightGBM's messages on this thread to its logger, if LightGBM is loaded.

        On a thread that did not import LightGBM, they would bypass the logger.
        """
        basic = sys.modules.get("lightgbm.basic")
        if basic:
            basic._LIB.LGBM_RegisterLogCallback(basic._LIB.callback)


def _names_of(*params: str) -> set[str]:
    """Return every name and alias of some parameters, from LightGBM's own table."""
    from lightgbm.basic import _ConfigAliases

    return _ConfigAliases.get(*params)


def _settings_for(model: Any, *params: str) -> dict[str, Any]:
    """Return a model's truthy values of some parameters, by whichever aliases it sets them."""
    names = _names_of(*params)
    return {name: value for name, value in model.get_params().items() if name in names and value}


def _binary_weights(model: Any, trained_labels: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the weight that the binary objective's own parameters give each of the `labels`.

    The model is trained on `trained_labels`. With any other objective, all the weights are 1.
    """

    def setting(param: str) -> Any:
        return next(iter(_settings_for(model, param).values()), None)

    classes, counts = np.unique(trained_labels, return_counts=True)
    if len(classes) != 2 or setting("objective") not in (None, "binary"):
        return np.ones(len(labels))

    # `weights` has that of the negative class, and then that of the positive one.
    is_unbalanced = str(setting("is_unbalance")).lower() in ("true", "1", "+")
    weights = counts.max() / counts if is_unbalanced else np.ones(2)
    weights[1] *= setting("scale_pos_weight") or 1
    if setting("bagging_freq"):
        weights *= [setting("neg_bagging_fraction") or 1, setting("pos_bagging_fraction") or 1]
    return np.asarray(weights[np.searchsorted(classes, labels)])


def _booster_params(model: Any, data: FoldData) -> dict[str, Any]:
    """Return the parameters that the estimator's own `fit` would give to its booster."""
    only_for_python = ("n_estimators", "class_weight", "importance_type")
    params = {key: value for key, value in model.get_params().items() if key not in only_for_python}

    default_objective = "regression"
    class_count = len(data.classes) if is_classifier(model) else 0
    if class_count:
        default_objective = "binary" if class_count == 2 else "multiclass"
        if class_count == 1 or model.objective not in (None, default_objective):
            raise NotShared("the objective does not suit the number of classes")
    if class_count > 2:
        params["num_class"] = class_count
    params["objective"] = model.objective or default_objective
    # Nothing is evaluated during the fit, but LightGBM checks the labels against a metric.
    params.setdefault("metric", params["objective"])

    threads = model.n_jobs or joblib.cpu_count(only_physical_cores=True)
    # As in joblib, -1 is all the CPUs, and -2 all but one.
    params["n_jobs"] = threads if threads > 0 else max(1, joblib.cpu_count() + 1 + threads)
    return params


def _binned_dataset(model: Any, data: FoldData, params: dict[str, Any]) -> Any:
    """Return the training rows as LightGBM's `Dataset`, after the checks of the model's `fit`."""
    from lightgbm import Dataset

    y = np.asarray(data.y)
    check_array(y, ensure_2d=False, dtype=None, ensure_min_samples=2)

    weights = data.weights
    if weights is not None:
        weights = check_array(weights, ensure_2d=False)
    if model.class_weight is not None:
        class_weights = compute_sample_weight(model.class_weight, y)
        weights = class_weights if weights is None else class_weights * weights

    if is_classifier(model):
        check_classification_targets(y)
        y = np.searchsorted(data.classes, y)

    column_params = {
        name: data.fit_params.get(name, "auto") for name in LightgbmStrategy.fit_params
    }
    dataset = Dataset(_checked_features(data.X), y, weight=weights, params=params, **column_params)
    return dataset.construct()


def _checked_features(X: Any) -> Any:
    """Return a pandas frame as it is, and other rows as a checked array. Refuse any other frame."""
    if hasattr(X, "iloc"):
        return X
    if hasattr(X, "columns"):
        raise NotShared("the data frame is not from pandas")
    return check_array(X, accept_sparse=True, ensure_all_finite=False)


class _Outputs:
    """A growing booster's outputs, to which each tree is added once, in LightGBM's own order.

    LightGBM takes each row through all its trees. Taking all rows through a few trees at a time is
    twice as quick. `seconds` is the time that the test rows have taken so far.
    """

    def __init__(self, booster: Any, params: dict[str, Any], data: FoldData) -> None:
        self._booster = booster
        self._params = params
        self._data = data
        self.seconds = 0.0
        # For each part: the rounds that have been added, and a sum for each row and class.
        self._sums: dict[Part, tuple[int, np.ndarray]] = {}

    def raw_scores(self, part: Part) -> np.ndarray:
        """Return a part's sums of leaf values over all the trees so far, by class if multiclass."""
        booster = self._booster
        X = _checked_features(self._data.features(part))
        start = perf_counter()

        trees_per_round = booster.num_model_per_iteration()
        rounds = booster.current_iteration()
        added_rounds, sums = self._sums.get(part) or (0, np.zeros((X.shape[0], trees_per_round)))

        # Each call reads every row anew, so wide rows are taken through more trees.
        trees_at_once = max(_TREES_AT_ONCE, X.shape[1])
        rounds_at_once = max(1, trees_at_once // trees_per_round)
        for first_round in range(added_rounds, rounds, rounds_at_once):
            leaves = booster.predict(
                X,
                pred_leaf=True,
                num_threads=self._params["n_jobs"],
                start_iteration=first_round,
                num_iteration=rounds_at_once,
            )
            leaves_by_tree = leaves.reshape(len(sums), -1).T
            for tree, leaf_of_each_row in enumerate(leaves_by_tree, first_round * trees_per_round):
                leaf_count = leaf_of_each_row.max() + 1
                leaf_values = [booster.get_leaf_output(tree, leaf) for leaf in range(leaf_count)]
                sums[:, tree % trees_per_round] += np.array(leaf_values)[leaf_of_each_row]

        self._sums[part] = rounds, sums
        if part == "test":
            self.seconds += perf_counter() - start
        return sums.flatten() if trees_per_round == 1 else sums.copy()

    def values(self, part: Part) -> np.ndarray:
        """Return probabilities, or a regression's predictions."""
        objective = self._params["objective"]
        raw = self.raw_scores(part)
        if objective == "binary":
            return np.asarray(expit(raw))
        if objective == "multiclass":
            return np.asarray(softmax(raw, axis=1))
        return np.exp(raw) if objective in _OBJECTIVES_OF_LOGARITHMS else raw


def _predict(model: Any, data: FoldData, outputs: _Outputs, method: str, part: Part) -> Any:
    """Return what the estimator's own `method` would for a part, from its booster's outputs."""
    if method == "decision_function":
        return outputs.raw_scores(part)
    values = outputs.values(part)
    if not is_classifier(model):
        return values

    # With two classes, the values are only the second one's probabilities.
    probabilities = values if values.ndim == 2 else np.vstack((1.0 - values, values)).T
    if method == "predict_proba":
        return probabilities
    return data.classes[probabilities.argmax(axis=1)]


STRATEGIES = [LightgbmStrategy]
