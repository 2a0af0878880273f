"""Screens: cheap stand-ins for a search's candidates, whose scores only decide which are raced."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils import _safe_indexing  # Public and documented, despite its name.

from throughput.search.sharing import is_count, is_one_of, split_off_final
from throughput.search.sharing.forests import ForestStrategy
from throughput.search.sharing.planner import boosting_of, settings_of
from throughput.search.tasks import Fold

Params = Mapping[str, Any]

# A boosted screen has fewer rounds by this factor, at a rate that is higher by as much.
SPEED_UP, MAX_RATE, MIN_ROUNDS = 4, 0.5, 10
# A forest of fewer trees than this is so noisy that its score favours the shallow ones.
MIN_TREES = 30
# An SVM's time grows with the square of its rows. Other estimators need many rows to spare some.
MIN_ROWS_FOR_SVM, MIN_ROWS_FOR_OTHERS = 2_000, 50_000


class Screens(NamedTuple):
    """The parameters of each candidate's screen, and the fold that they are all scored on."""

    candidates: Sequence[Params]
    fold: int


def typical_fold(splits: Sequence[tuple[Any, Any]]) -> int:
    """Return the fold with the middle number of training rows, which differ in a time series."""
    sizes = [len(train) for train, _ in splits]
    return sizes.index(sorted(sizes)[len(sizes) // 2])


def screens_for(
    estimator: Any, candidates: Sequence[Params], splits: Sequence[tuple[Any, Any]]
) -> Screens | None:
    """Return None unless one kind of screen suits all. Two kinds could not be ranked together."""
    fold, described = typical_fold(splits), list(settings_of(estimator, candidates))

    def by(rule: Callable[[Any, Params], Params | None], row_step: int = 1) -> Screens | None:
        screens = []
        for params, (model, settings) in zip(candidates, described, strict=True):
            prefix, final = split_off_final(model)
            own = {k.removeprefix(prefix): v for k, v in settings.items() if k.startswith(prefix)}
            if (changes := rule(final, own)) is None:
                return None
            screens.append({**params, **{prefix + name: value for name, value in changes.items()}})
        return Screens(screens, fold + (row_step - 1) * len(splits))

    rows = len(splits[fold][0])
    return (
        by(_fewer_rounds)
        or by(_fewer_trees)
        or (by(_for_half_the_rows, row_step=2) if rows >= MIN_ROWS_FOR_SVM else None)
        or (by(lambda final, own: {}, row_step=4) if rows >= MIN_ROWS_FOR_OTHERS else None)
    )


def thinned(fold: Fold, step: int) -> Fold:
    """Keep every `step`th training row in the order of the target, so that each class has some.

    A fold's number stands for that if it is beyond the last: `step - 1` times their count is added.
    """
    rows = np.asarray(fold.train)
    if fold.y is not None and np.ndim(fold.y) == 1:
        rows = rows[np.argsort(np.asarray(_safe_indexing(fold.y, rows)), kind="stable")]
    return fold._replace(train=np.sort(rows[::step]))


def _fewer_rounds(final: Any, own: Params) -> Params | None:
    own = {name: value for name, value in own.items() if value is not None}
    if not (boosting := boosting_of(final)) or not boosting.can_trade_rounds_for_rate(own):
        return None
    name, own = boosting.rounds_params[0], {**boosting.defaults, **own}
    rounds, rate = own.get(name), own.get("learning_rate")
    if rounds is None or not is_count(rounds) or not isinstance(rate, Real):
        return {}  # It fails just as its candidate will.
    fewer = min(rounds, max(MIN_ROUNDS, round(rounds / SPEED_UP)))
    higher = min(MAX_RATE, float(rate) * int(rounds) / fewer)
    return {name: fewer, "learning_rate": max(float(rate), higher)}


def _fewer_trees(final: Any, own: Params) -> Params | None:
    if not ForestStrategy().is_for(final):
        return None
    trees = own.get("n_estimators")
    return {"n_estimators": min(own["n_estimators"], MIN_TREES)} if is_count(trees) else {}


def _for_half_the_rows(final: Any, own: Params) -> Params | None:
    """C weighs a sum over the rows, so half as many need twice the C for the same balance."""
    if not is_one_of(final, "sklearn.svm", ("SVC", "SVR")):
        return None
    return {"C": 2 * own["C"]} if isinstance(own.get("C"), Real) else {}
