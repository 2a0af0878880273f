"""Parameters without effect, which make candidates that look different the same model.

Only a valid value is ever set aside, since an invalid one must still fail.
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
# No tree is deep enough for a limit on its leaves to matter beyond this.
_MAX_DEPTH = 30
_MAX_LIGHTGBM_LEAVES = 131_072
# No user gives this value. Leaving a parameter out would make it equal to an invalid None.
_NO_EFFECT = ("no effect",)


def effective_settings(estimator: Any, settings: Settings) -> Settings:
    """Return settings that are equal for any two candidates that are known to be the same model."""
    for module, classes, rule in _RULES:
        if is_one_of(estimator, module, classes):
            effective = dict(settings)
            rule(effective)
            return effective
    return settings


def _is_between(value: Any, low: float, high: float) -> bool:
    """Whether it is a number above `low` and below `high`."""
    return isinstance(value, Real) and low < float(value) < high


def _is_word(value: Any, *words: str) -> bool:
    return isinstance(value, str) and value in words


def _svm(settings: dict[str, Any]) -> None:
    kernel, gamma = settings.get("kernel"), settings.get("gamma")
    if _is_word(kernel, "linear", "precomputed") and (
        _is_word(gamma, "scale", "auto") or _is_between(gamma, 0, inf)
    ):
        settings["gamma"] = _NO_EFFECT
    if _is_word(kernel, "linear", "precomputed", "rbf", "sigmoid") and (
        is_count(settings.get("degree"), 0) and settings["degree"] < 2**31
    ):
        settings["degree"] = _NO_EFFECT
    if _is_word(kernel, "linear", "precomputed", "rbf") and (
        _is_between(settings.get("coef0"), -inf, inf)
    ):
        settings["coef0"] = _NO_EFFECT


def _tree(settings: dict[str, Any]) -> None:
    split, leaf = settings.get("min_samples_split"), settings.get("min_samples_leaf")
    if is_count(split, 2) and is_count(leaf):  # A node is split only if both halves can be leaves.
        settings["min_samples_split"] = max(
            settings["min_samples_split"], 2 * settings["min_samples_leaf"]
        )
    if _is_word(settings.get("criterion"), "log_loss"):
        settings["criterion"] = "entropy"


def _cap_leaves(settings: dict[str, Any], name: str) -> None:
    """A tree of depth d has at most 2 to the d leaves."""
    depth = settings.get("max_depth")
    if is_count(depth) and settings["max_depth"] <= _MAX_DEPTH and is_count(settings.get(name), 2):
        settings[name] = min(settings[name], 2 ** int(settings["max_depth"]))


def _histogram_boosting(settings: dict[str, Any]) -> None:
    _cap_leaves(settings, "max_leaf_nodes")


def _lightgbm(settings: dict[str, Any]) -> None:
    # Any other parameter may be another name for one that these rules rest on, as bagging_freq is.
    others = settings.keys() - (BOOSTER_PARAMS - BAGGING_ALIASES) - DATASET_PARAMS
    if others or not _is_word(settings.get("boosting_type"), "gbdt"):
        return
    subsample = settings.get("subsample")
    if settings.get("subsample_freq") == 0 and (subsample == 1 or _is_between(subsample, 0, 1)):
        settings["subsample"] = _NO_EFFECT
    if _is_between(settings.get("num_leaves"), 0, _MAX_LIGHTGBM_LEAVES):
        _cap_leaves(settings, "num_leaves")


def _neighbours(settings: dict[str, Any]) -> None:
    metric, power = settings.get("metric"), settings.get("p")
    if "metric_params" in settings or not _is_between(power, 0, inf):
        return
    if _is_word(metric, "minkowski") and power in (1, 2):
        settings["metric"] = "manhattan" if power == 1 else "euclidean"
    if _is_word(settings.get("metric"), "manhattan", "euclidean", "chebyshev"):
        settings["p"] = _NO_EFFECT


def _network(settings: dict[str, Any]) -> None:
    if _is_word(settings.get("solver"), "adam", "lbfgs"):
        if _is_word(settings.get("learning_rate"), "constant", "invscaling", "adaptive"):
            settings["learning_rate"] = _NO_EFFECT
        if _is_between(settings.get("momentum"), 0, 1):
            settings["momentum"] = _NO_EFFECT


_RULES: list[tuple[str, tuple[str, ...], Callable[[dict[str, Any]], None]]] = [
    ("sklearn.svm", SVMS, _svm),
    ("sklearn.tree", TREES, _tree),
    ("sklearn.ensemble", (*FORESTS, *GRADIENT_BOOSTING), _tree),
    ("sklearn.ensemble", HISTOGRAM_BOOSTING, _histogram_boosting),
    ("lightgbm", LIGHTGBM, _lightgbm),
    ("sklearn.neighbors", NEIGHBOURS, _neighbours),
    ("sklearn.neural_network", NETWORKS, _network),
]
