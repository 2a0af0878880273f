"""Parameters without effect, which make candidates that look different the same model.

A search trains only one of such candidates. Each `_normalise` rule rewrites a candidate's settings
(its parameters that are not None) for that comparison alone, and never for a fit. To set a value
aside is to replace it by `_NO_EFFECT`. Only a valid one is, since an invalid one must still fail.
"""

from collections.abc import Callable
from math import inf
from numbers import Real
from typing import Any

from throughput.search.training.sharing import Settings, is_count, is_one_of
from throughput.search.training.sharing.forests import FORESTS
from throughput.search.training.sharing.gradient_boosting import (
    GRADIENT_BOOSTING,
    HISTOGRAM_BOOSTING,
)
from throughput.search.training.sharing.lightgbm import (
    BAGGING_ALIASES,
    BOOSTER_PARAMS,
    DATASET_PARAMS,
    LIGHTGBM,
)
from throughput.search.training.sharing.neighbours import NEIGHBOURS

TREES = (
    *("DecisionTreeClassifier", "DecisionTreeRegressor"),
    *("ExtraTreeClassifier", "ExtraTreeRegressor"),
)
SVMS = ("SVC", "SVR", "NuSVC", "NuSVR", "OneClassSVM")
NETWORKS = ("MLPClassifier", "MLPRegressor")
# Beyond this depth, a tree could have more leaves than any limit on them.
_MAX_DEPTH = 30
# Values beyond these are invalid.
_MAX_LIGHTGBM_LEAVES = 131_072
_MAX_SVM_DEGREE = 2**31 - 1
# Replaces a value that has no effect. No user gives this one. Leaving the parameter out would make
# it equal to an invalid None.
_NO_EFFECT = ("no effect",)


def effective_settings(estimator: Any, settings: Settings) -> Settings:
    """Return an estimator's settings in a form that is equal for candidates of the same model.

    An estimator with no rule keeps its settings. A rule changes a copy of them in place.
    """
    for module, classes, rule in _RULES:
        if is_one_of(estimator, module, classes):
            effective = dict(settings)
            rule(effective)
            return effective
    return settings


def _is_between(value: Any, low: float, high: float) -> bool:
    """Whether a value is a number above `low` and below `high`."""
    return isinstance(value, Real) and low < float(value) < high


def _is_word(value: Any, *words: str) -> bool:
    """Whether a value is one of some strings. It may be of any type, even an array."""
    return isinstance(value, str) and value in words


def _normalise_svm(settings: dict[str, Any]) -> None:
    """Set aside `gamma`, `degree` and `coef0` where the kernel does not use them."""
    kernel = settings.get("kernel")

    if _is_word(kernel, "linear", "precomputed"):
        gamma = settings.get("gamma")
        if _is_word(gamma, "scale", "auto") or _is_between(gamma, 0, inf):
            settings["gamma"] = _NO_EFFECT

    ignores_degree = _is_word(kernel, "linear", "precomputed", "rbf", "sigmoid")
    if (
        ignores_degree
        and is_count(settings.get("degree"), 0)
        and settings["degree"] <= _MAX_SVM_DEGREE
    ):
        settings["degree"] = _NO_EFFECT

    ignores_coef0 = _is_word(kernel, "linear", "precomputed", "rbf")
    if ignores_coef0 and _is_between(settings.get("coef0"), -inf, inf):
        settings["coef0"] = _NO_EFFECT


def _normalise_tree(settings: dict[str, Any]) -> None:
    """Raise `min_samples_split` to the value in effect, and give "entropy" only one name."""
    split_limit: Any = settings.get("min_samples_split")
    leaf_limit: Any = settings.get("min_samples_leaf")
    if is_count(split_limit, 2) and is_count(leaf_limit):
        # A node is split only if both halves can be leaves.
        settings["min_samples_split"] = max(split_limit, 2 * leaf_limit)
    if _is_word(settings.get("criterion"), "log_loss"):
        settings["criterion"] = "entropy"


def _cap_leaves(settings: dict[str, Any], name: str) -> None:
    """Lower the limit on leaves, called `name`, to the 2 ** `max_depth` that a tree can have."""
    is_shallow = is_count(settings.get("max_depth")) and settings["max_depth"] <= _MAX_DEPTH
    if is_shallow and is_count(settings.get(name), 2):
        settings[name] = min(settings[name], 2 ** int(settings["max_depth"]))


def _normalise_histogram_boosting(settings: dict[str, Any]) -> None:
    _cap_leaves(settings, "max_leaf_nodes")


def _normalise_lightgbm(settings: dict[str, Any]) -> None:
    """Set aside `subsample` where bagging is off, and cap `num_leaves` by the depth."""
    # Any other parameter may be another name for one that these rules rest on, as bagging_freq is.
    unknown_params = settings.keys() - (BOOSTER_PARAMS - BAGGING_ALIASES) - DATASET_PARAMS
    if unknown_params or not _is_word(settings.get("boosting_type"), "gbdt"):
        return

    subsample = settings.get("subsample")
    if settings.get("subsample_freq") == 0 and (subsample == 1 or _is_between(subsample, 0, 1)):
        settings["subsample"] = _NO_EFFECT
    if _is_between(settings.get("num_leaves"), 0, _MAX_LIGHTGBM_LEAVES):
        _cap_leaves(settings, "num_leaves")


def _normalise_neighbours(settings: dict[str, Any]) -> None:
    """Call a Minkowski metric by its usual name, and set aside `p` where the metric ignores it."""
    metric = settings.get("metric")
    power = settings.get("p")
    if "metric_params" in settings or not _is_between(power, 0, inf):
        return
    if _is_word(metric, "minkowski") and power in (1, 2):
        settings["metric"] = "manhattan" if power == 1 else "euclidean"
    if _is_word(settings.get("metric"), "manhattan", "euclidean", "chebyshev"):
        settings["p"] = _NO_EFFECT


def _normalise_network(settings: dict[str, Any]) -> None:
    """Set aside `learning_rate` and `momentum`, which only the "sgd" solver uses."""
    if _is_word(settings.get("solver"), "adam", "lbfgs"):
        if _is_word(settings.get("learning_rate"), "constant", "invscaling", "adaptive"):
            settings["learning_rate"] = _NO_EFFECT
        if _is_between(settings.get("momentum"), 0, 1):
            settings["momentum"] = _NO_EFFECT


# Each is a module, the names of some of its classes, and the rule for their settings.
_RULES: list[tuple[str, tuple[str, ...], Callable[[dict[str, Any]], None]]] = [
    ("sklearn.svm", SVMS, _normalise_svm),
    ("sklearn.tree", TREES, _normalise_tree),
    ("sklearn.ensemble", (*FORESTS, *GRADIENT_BOOSTING), _normalise_tree),
    ("sklearn.ensemble", HISTOGRAM_BOOSTING, _normalise_histogram_boosting),
    ("lightgbm", LIGHTGBM, _normalise_lightgbm),
    ("sklearn.neighbors", NEIGHBOURS, _normalise_neighbours),
    ("sklearn.neural_network", NETWORKS, _normalise_network),
]
