"""xgboost: candidates that differ only in rounds share a booster, and most share a fold's matrix.

This module has the allow-list, and `rounds` does the training.

A candidate is one combination of a search's parameters, and its `settings` are those that are not
None. The strategy also stops a fit early for the search: it trains on the `kept` rows, until
`patience` rounds have not lowered the loss of the `held_out` ones.
"""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any, ClassVar

import numpy as np

from throughput.search.training import sharing
from throughput.search.training.sharing import FitGroup, Settings, SharedFit, SharingKeys, boosting
from throughput.search.training.sharing.steps import FitRows
from throughput.workloads.gpu_threads import prepare_thread

# These change the trees, but not the matrix, and not what the first n of more rounds are.
BOOSTER_PARAMS = {
    *("n_estimators", "learning_rate", "eta", "max_depth", "max_leaves", "grow_policy"),
    *("min_child_weight", "gamma", "min_split_loss", "max_delta_step", "scale_pos_weight"),
    *("reg_alpha", "alpha", "reg_lambda", "lambda", "base_score", "num_parallel_tree"),
    *("subsample", "colsample_bytree", "colsample_bylevel", "colsample_bynode"),
    *("random_state", "seed", "monotone_constraints", "interaction_constraints"),
    *("max_cat_to_onehot", "max_cat_threshold", "objective", "eval_metric", "booster"),
    *("n_jobs", "verbosity", "importance_type", "validate_parameters"),
}
# These change the matrix too.
MATRIX_PARAMS = {"max_bin", "missing", "enable_categorical", "device", "tree_method"}
# The objectives that can share work, by the estimator's class.
OBJECTIVES = {
    "XGBClassifier": ("binary:logistic", "multi:softprob"),
    "XGBRegressor": (
        *("reg:squarederror", "reg:squaredlogerror", "reg:pseudohubererror", "reg:absoluteerror"),
        *("reg:logistic", "reg:gamma", "reg:tweedie", "count:poisson"),
    ),
}
# In these, `scale_pos_weight` weighs the rows whose target is 1.
_WEIGHTED_OBJECTIVES = ("binary:logistic", "binary:logitraw", "reg:logistic", "reg:squarederror")


class XgboostStrategy(boosting.BoostingStrategy):
    """Trains one booster for the candidates that differ only in rounds, on a cached matrix."""

    name = "xgboost"
    module = "xgboost"
    classes = tuple(OBJECTIVES)
    saves = "the first rounds of a longer model"
    reuses = "a fold's binned data"
    helps_alone = True
    scales_with_threads = True
    runs_on_threads = True
    # `verbose` can be ignored: with no `eval_set`, there is nothing to print.
    fit_params = ("verbose",)
    defaults: ClassVar = {"n_estimators": 100, "learning_rate": 0.3}

    def refusal(self, estimator: Any, settings: Settings) -> str | None:
        """Return why a candidate can't be taken from a longer model, or None if it can."""
        with_defaults = {**self.defaults, **settings}
        allowed = BOOSTER_PARAMS | MATRIX_PARAMS
        reason = sharing.usual_refusal(with_defaults, allowed, count="n_estimators")
        return reason or sharing.refusal_of_values(
            settings,
            objective=OBJECTIVES[type(estimator).__name__],
            booster=("gbtree", None),
            tree_method=("hist", "auto", None),
        )

    def keys(self, settings: Mapping[str, Hashable]) -> SharingKeys:
        """Return the keys by which candidates share one fit, and one training matrix."""
        return SharingKeys(
            fit=sharing.key_without(settings, {"n_estimators"}),
            data=sharing.key_without(settings, BOOSTER_PARAMS),
        )

    def relative_cost(self, settings: Settings) -> float:
        """Return the trees that each round adds, as a factor of the guess at a fit's time."""
        trees = settings.get("num_parallel_tree")
        return float(settings["num_parallel_tree"]) if sharing.is_count(trees) else 1

    def fit(self, group: FitGroup) -> Iterator[SharedFit]:
        """Train a group's longest candidate, and yield each candidate as its first rounds."""
        # That module imports xgboost, which the user may lack.
        from throughput.search.training.sharing.xgboost.rounds import fit_longest

        return fit_longest(group)

    def can_trade_rounds_for_rate(self, settings: Settings) -> bool:
        """Whether fewer rounds at a higher `learning_rate` give a quick likeness of the model."""
        # `eta` is another name for the rate, which would clash with the higher one.
        return settings.get("booster", "gbtree") == "gbtree" and "eta" not in settings

    def without_own_stopping(self, model: Any) -> dict[str, Any]:
        """Return the parameters that turn off the model's own early stopping, if that is on."""
        return {"early_stopping_rounds": None} if model.early_stopping_rounds else {}

    def stopping_refusal(self, model: Any, fit_params: Mapping[str, Any]) -> str | None:
        """Return why the search can't stop this model early and exactly, or None if it can."""
        settings = model.get_params()
        if model.booster == "dart" or settings.get("rate_drop") or settings.get("one_drop"):
            return boosting.DROPS_TREES
        if model.booster == "gblinear":
            return "gblinear keeps only the weights of its last round"
        if fit_params.get("xgb_model") is not None:
            return boosting.CONTINUES
        # xgboost's `EarlyStopping` callback has this attribute.
        if any(hasattr(callback, "stopping_history") for callback in model.callbacks or ()):
            return boosting.STOPS_ITSELF
        if callable(model.objective) and not model.eval_metric:
            return boosting.NO_METRIC
        return None

    def fit_until_no_gain(self, model: Any, kept: FitRows, held_out: FitRows, patience: int) -> int:
        """Use xgboost's own early stopping, with the held-out rows as its only evaluation set.

        Their weights are multiplied by `scale_pos_weight`, where that weighs the training rows.
        """
        weights = boosting.row_weights(held_out)
        # With more classes than two, a classifier's objective is replaced as it is fitted.
        is_multiclass = hasattr(model, "predict_proba") and len(np.unique(kept.y)) > 2
        is_weighted = model.objective in _WEIGHTED_OBJECTIVES and not is_multiclass
        if is_weighted and model.scale_pos_weight not in (None, 1):
            if np.size(held_out.y) > len(weights):
                raise ValueError("with several targets, scale_pos_weight can't be stopped early")
            weights *= np.where(np.ravel(held_out.y) == 1, model.scale_pos_weight, 1)

        fit_params = {"verbose": False} | kept.params
        fit_params["eval_set"] = [(held_out.X, held_out.y)]
        fit_params["sample_weight_eval_set"] = [weights]
        fit_params["base_margin_eval_set"] = [held_out.params.get("base_margin")]
        model.set_params(early_stopping_rounds=patience)
        model.fit(kept.X, kept.y, **fit_params)
        return int(model.best_iteration) + 1

    def before_fits(self, device: str) -> None:
        """Make xgboost's warnings on this thread Python's, and refuse a GPU that it can't use."""
        prepare_thread(device)


STRATEGIES = [XgboostStrategy]
