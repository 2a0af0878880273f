"""xgboost: candidates that differ only in rounds share a booster, and most share a fold's matrix.

This module has the allow-list, and `rounds` does the training.
"""

import sys
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, ClassVar

from throughput.search.training import sharing
from throughput.search.training.sharing import FitGroup, Settings, SharedFit, SharingKeys
from throughput.search.training.sharing.boosting import BoostingStrategy, Rows, hold_out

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
OBJECTIVES = {
    "XGBClassifier": ("binary:logistic", "multi:softprob"),
    "XGBRegressor": (
        *("reg:squarederror", "reg:squaredlogerror", "reg:pseudohubererror", "reg:absoluteerror"),
        *("reg:logistic", "reg:gamma", "reg:tweedie", "count:poisson"),
    ),
}


class XgboostStrategy(BoostingStrategy):
    name, module, classes = "xgboost", "xgboost", tuple(OBJECTIVES)
    saves, reuses = "the first rounds of a longer model", "a fold's binned data"
    helps_alone = True
    defaults: ClassVar = {"n_estimators": 100, "learning_rate": 0.3}
    own_stopping: ClassVar = {"early_stopping_rounds": None}

    def refusal(self, estimator: Any, settings: Settings) -> str | None:
        allowed, with_rounds = BOOSTER_PARAMS | MATRIX_PARAMS, {**self.defaults, **settings}
        return sharing.usual_refusal(with_rounds, allowed, "n_estimators") or (
            sharing.refusal_of_values(
                settings,
                objective=OBJECTIVES[type(estimator).__name__],
                booster=("gbtree", None),
                tree_method=("hist", "auto", None),
            )
        )

    def keys(self, settings: Mapping[str, Hashable]) -> SharingKeys:
        fit = sharing.without(settings, {"n_estimators"})
        return SharingKeys(fit, data=sharing.without(settings, BOOSTER_PARAMS))

    def relative_cost(self, settings: Settings) -> float:
        trees = settings.get("num_parallel_tree")
        return float(settings["num_parallel_tree"]) if sharing.is_count(trees) else 1

    def fit(self, group: FitGroup) -> Iterator[SharedFit]:
        from throughput.search.training.sharing.xgboost.rounds import fit_longest

        return fit_longest(group)

    def can_trade_rounds_for_rate(self, settings: Settings) -> bool:
        return settings.get("booster", "gbtree") == "gbtree" and "eta" not in settings

    def fit_until_no_gain(self, model: Any, rows: Rows, patience: int) -> int:
        kept, held_out = hold_out(model, rows)
        options = {"verbose": False} | kept.params | {"eval_set": [(held_out.X, held_out.y)]}
        if (weights := held_out.params.get("sample_weight")) is not None:
            options["sample_weight_eval_set"] = [weights]
        model.set_params(early_stopping_rounds=patience).fit(kept.X, kept.y, **options)
        return int(model.best_iteration) + 1

    def before_fits(self, device: str) -> None:
        if "xgboost" in sys.modules:
            from throughput.search.training.sharing.xgboost.rounds import prepare_thread

            prepare_thread(device)


STRATEGIES = [XgboostStrategy]
