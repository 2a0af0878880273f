"""Limits that were never reached: such a fit is also the fit of any limit that it stayed within."""

from collections.abc import Callable
from math import inf
from typing import Any, NamedTuple

import numpy as np

from throughput.search.sharing import Settings, is_count, is_one_of
from throughput.search.sharing.duplicates import NETWORKS, TREES
from throughput.search.sharing.forests import FORESTS
from throughput.search.sharing.gradient_boosting import GRADIENT_BOOSTING, HISTOGRAM_BOOSTING
from throughput.search.sklearn_internals import deepest_histogram_tree

_SOLVERS = ("LogisticRegression", "Lasso", "ElasticNet", "SGDClassifier", "SGDRegressor")


class LimitRule(NamedTuple):
    """`least_needed` takes a fitted model, and returns the least limit that would not affect it."""

    module: str
    classes: tuple[str, ...]
    param: str
    least_needed: Callable[[Any], int]


def rule_for(estimator: Any) -> LimitRule | None:
    return next((rule for rule in _RULES if is_one_of(estimator, rule.module, rule.classes)), None)


def limit_in(settings: Settings, rule: LimitRule) -> float | None:
    """Return a candidate's limit, or None if it is invalid or its fit would not show its use."""
    # Pruning hides how deep a tree grew, and this solver may count only some of its iterations.
    if settings.get("ccp_alpha", 0) != 0 or settings.get("solver") == "newton-cholesky":
        return None
    if rule.param not in settings:
        return inf if rule.param == "max_depth" else None
    return int(settings[rule.param]) if is_count(settings[rule.param]) else None


def _depth(model: Any) -> int:
    # A leaf at the limit is left untried. Trying it draws random numbers, which moves later splits.
    trees = np.ravel(getattr(model, "estimators_", [model]))
    return 1 + int(max(tree.get_depth() for tree in trees))


def _iterations(model: Any) -> int:
    # Solvers differ by one in how they count, and some treat their last iteration specially.
    return 2 + int(np.max(model.n_iter_))


_RULES = [
    LimitRule("sklearn.tree", TREES, "max_depth", _depth),
    LimitRule("sklearn.ensemble", (*FORESTS, *GRADIENT_BOOSTING), "max_depth", _depth),
    LimitRule(
        "sklearn.ensemble",
        HISTOGRAM_BOOSTING,
        "max_depth",
        lambda model: 1 + deepest_histogram_tree(model),
    ),
    LimitRule("sklearn.linear_model", _SOLVERS, "max_iter", _iterations),
    LimitRule("sklearn.svm", ("LinearSVC", "LinearSVR"), "max_iter", _iterations),
    LimitRule("sklearn.neural_network", NETWORKS, "max_iter", _iterations),
]
