"""CatBoost: a model of n iterations is the first n trees of a longer one, at the same rate.

CatBoost picks other defaults for a short model, so a short one is never taken from a long one.

The strategy uses that to score several of a search's candidates from one fit. Its base class also
asks what early stopping needs to know, and how to make a screen: a quick version of a candidate,
with fewer rounds at a higher rate. `settings` are a candidate's parameters that are not None.
"""

from collections.abc import Hashable, Iterator, Mapping
from functools import partial
from time import perf_counter
from typing import Any, ClassVar

import numpy as np

from throughput.search.training import sharing
from throughput.search.training.sharing import FitGroup, Settings, SharedFit, SharingKeys, boosting
from throughput.search.training.sharing.steps import FitRows, FoldData, Part

# CatBoost takes its number of iterations under any of these names.
_ROUNDS_NAMES = ("iterations", "n_estimators", "num_boost_round", "num_trees")
# With fewer iterations than this, `leaf_estimation_iterations` and `max_ctr_complexity` may be 1.
_LONG_ROUNDS = 200
_USUAL_CTR_COMPLEXITY = 4
# The steps of leaf estimation that a long model takes on a CPU, by its loss. Any other takes 1.
_LEAF_STEPS = {"Logloss": 10, "CrossEntropy": 10, "Poisson": 10}
# The losses whose steps are known.
_LOSSES = (None, "RMSE", "MAE", "MultiClass", *_LEAF_STEPS)
# These do not change what the first n of more trees are.
TREE_PARAMS = {
    *_ROUNDS_NAMES,
    *("learning_rate", "depth", "max_depth", "l2_leaf_reg", "reg_lambda", "random_strength"),
    *("grow_policy", "max_leaves", "num_leaves", "min_data_in_leaf", "min_child_samples"),
    *("bootstrap_type", "bagging_temperature", "subsample", "rsm", "colsample_bylevel"),
    *("border_count", "max_bin", "nan_mode", "one_hot_max_size", "cat_features", "has_time"),
    *("boosting_type", "leaf_estimation_iterations", "leaf_estimation_method"),
    *("max_ctr_complexity", "class_weights", "auto_class_weights", "scale_pos_weight"),
    *("loss_function", "eval_metric", "random_seed", "random_state", "thread_count"),
    *("verbose", "silent", "logging_level", "allow_writing_files", "train_dir", "task_type"),
}
# With any of these, each iteration shrinks the trees before it.
_SHRINKING_PARAMS = ("model_shrink_rate", "langevin", "posterior_sampling", "monotone_constraints")
# With any of these, CatBoost's rate no longer follows from the iterations, and is 0.03.
_FIXING_THE_RATE = {
    *("l2_leaf_reg", "reg_lambda", "leaf_estimation_iterations", "leaf_estimation_method")
}
# These say what kind each column is, so a `Pool` of held-out rows needs them too.
_COLUMN_PARAMS = ("cat_features", "text_features", "embedding_features")


class CatboostStrategy(boosting.BoostingStrategy):
    """Trains one CatBoost model for the candidates that differ only in their iterations."""

    name = "catboost"
    module = "catboost"
    classes = ("CatBoostClassifier", "CatBoostRegressor")
    saves = "the first rounds of a longer model"
    can_stop = False
    scales_with_threads = True
    fit_params = ("cat_features", "verbose", "silent", "logging_level")
    rounds_param = "iterations"
    defaults: ClassVar = {"iterations": 1000, "learning_rate": 0.03}

    def refusal(self, estimator: Any, settings: Settings) -> str | None:
        """Return why a candidate can't be taken from a longer model, or None if it can."""
        if "learning_rate" not in settings:
            return "learning_rate is not set, and CatBoost picks it from the iterations"
        if len(settings.keys() & _ROUNDS_NAMES) > 1:
            return "the iterations are set under two names"
        with_rounds = {**settings, "iterations": _rounds_in(settings)}
        reason = sharing.usual_refusal(with_rounds, TREE_PARAMS, count="iterations")
        return reason or sharing.refusal_of_values(
            settings, loss_function=_LOSSES, task_type=("CPU", None)
        )

    def derived_settings(self, settings: Settings) -> Settings:
        """Keep short and long models apart, since CatBoost gives them different defaults."""
        return {"is long": bool(_rounds_in(settings) >= _LONG_ROUNDS)}

    def keys(self, settings: Mapping[str, Hashable]) -> SharingKeys:
        """Give one fit key, and so one fit, to candidates that differ only in iterations."""
        return SharingKeys(fit=sharing.key_without(settings, _ROUNDS_NAMES))

    def relative_cost(self, settings: Settings) -> float:
        """Return the `iterations`, which the planner's own guess does not count."""
        rounds = settings.get("iterations")
        return float(settings["iterations"]) if sharing.is_count(rounds) else 1

    def fit(self, group: FitGroup) -> Iterator[SharedFit]:
        """Train the longest candidate, and yield each as the first trees of that one."""
        rounds = {
            number: _rounds_in(model.get_params()) for number, model in group.estimators.items()
        }
        shortest_first = sorted(rounds, key=rounds.__getitem__)
        longest = group.estimators[shortest_first[-1]]

        start = perf_counter()
        group.data.fit(longest)
        seconds = perf_counter() - start

        for number in shortest_first:
            predict = partial(_predict, longest, group.data, rounds[number])
            fit_seconds = seconds * rounds[number] / longest.tree_count_
            yield SharedFit(number, predict, fit_seconds, model=longest)

    def can_trade_rounds_for_rate(self, settings: Settings) -> bool:
        """Whether a screen, with fewer rounds at a higher `learning_rate`, gives much the same.

        It does not if iterations shrink earlier trees, or if the rate is set as `eta`.
        """
        return "eta" not in settings and not _shrinks_trees(settings)

    def raises_own_rate(self, settings: Settings) -> bool:
        """Whether CatBoost picks a higher rate by itself when a screen has fewer iterations."""
        return not settings.keys() & {"learning_rate", *_FIXING_THE_RATE}

    def rounds_params(self, model: Any) -> list[str]:
        """Return the names under which a model sets its iterations, or else the usual one."""
        return sorted(model.get_params().keys() & _ROUNDS_NAMES) or ["iterations"]

    def params_of_shorter(self, model: Any, rounds: int, y: Any) -> dict[str, Any]:
        """Set the iterations and, if a long model becomes short, pin the long one's defaults.

        The result makes `model` train just its first `rounds`, as a refit after early stopping
        must.
        """
        settings = model.get_params()
        params = super().params_of_shorter(model, rounds, y)
        if rounds < _LONG_ROUNDS <= _rounds_in(settings):
            defaults = {
                "leaf_estimation_iterations": _LEAF_STEPS.get(_loss_of(model, y), 1),
                "max_ctr_complexity": _USUAL_CTR_COMPLEXITY,
            }
            params |= {name: settings.get(name, value) for name, value in defaults.items()}
        return params

    def without_own_stopping(self, model: Any) -> dict[str, Any]:
        """Turn off `use_best_model`. The other ways to stop do nothing without an `eval_set`."""
        return {"use_best_model": False} if model.get_params().get("use_best_model") else {}

    def stopping_refusal(self, model: Any, fit_params: Mapping[str, Any]) -> str | None:
        """Return why a stop at round n would not give the model of n rounds, or None."""
        settings = model.get_params()
        if not settings.keys() & {"learning_rate", "eta"}:
            return "it picks its rate from its iterations; give it a learning_rate"
        if _shrinks_trees(settings):
            return "each of its iterations shrinks the trees before it"
        if fit_params.get("init_model") is not None:
            return boosting.CONTINUES
        if fit_params.get("callbacks") or settings.get("callback"):
            return boosting.STOPS_ITSELF

        has_usual_steps = (
            _named_loss(settings) in _LOSSES
            and settings.get("task_type") != "GPU"
            and "leaf_estimation_method" not in settings
        )
        if not has_usual_steps and "leaf_estimation_iterations" not in settings:
            return "it picks its leaf_estimation_iterations from its iterations; give it those"
        return None

    def fit_until_no_gain(self, model: Any, kept: FitRows, held_out: FitRows, patience: int) -> int:
        """Use CatBoost's own early stopping, with the held-out rows as its `eval_set`.

        They are given only their sample weights, because CatBoost weighs their classes by itself.
        """
        from catboost import Pool

        all_params = model.get_params() | kept.params
        column_params = {name: all_params.get(name) for name in _COLUMN_PARAMS}
        eval_set = Pool(
            held_out.X,
            held_out.y,
            weight=held_out.params.get("sample_weight"),
            baseline=held_out.params.get("baseline"),
            **column_params,
        )

        stopping = {"eval_set": eval_set, "early_stopping_rounds": patience, "use_best_model": True}
        fit_params = kept.params | stopping
        model.fit(kept.X, kept.y, **fit_params)
        return int(model.tree_count_)


def _rounds_in(settings: Settings) -> Any:
    """Return the iterations that some settings ask for under any name, or else the default."""
    for name in _ROUNDS_NAMES:
        if name in settings:
            return settings[name]
    return CatboostStrategy.defaults["iterations"]


def _shrinks_trees(settings: Settings) -> bool:
    """Whether each iteration shrinks the trees before it."""
    return any(settings.get(name) for name in _SHRINKING_PARAMS)


def _named_loss(settings: Settings) -> Any:
    """Return the loss that some settings ask for under either of its names, or None."""
    return settings.get("loss_function", settings.get("objective"))


def _loss_of(model: Any, y: Any) -> str:
    """Return the name of the loss that a model will train with on the target `y`."""
    loss = _named_loss(model.get_params())
    if loss is None:  # It is a classifier, since a regressor always names its own.
        return "Logloss" if len(np.unique(y)) <= 2 else "MultiClass"
    return str(loss)


def _predict(model: Any, data: FoldData, rounds: int, method: str, part: Part) -> Any:
    """Call a fitted model's `method` on a part of the fold, with only its first `rounds` trees."""
    threads = model.get_params().get("thread_count", -1)
    return getattr(model, method)(data.features(part), ntree_end=rounds, thread_count=threads)


STRATEGIES = [CatboostStrategy]
