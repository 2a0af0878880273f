"""Screens: cheap stand-ins for a search's candidates, whose scores only decide which are raced."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from numbers import Real
from typing import Any

from throughput.search.engine.sources.scoreboard import Screens
from throughput.search.training.sharing import is_count, opened
from throughput.search.training.sharing.forests import ForestStrategy
from throughput.search.training.sharing.planner import boosting_of, settings_of

Params = Mapping[str, Any]

# A boosted screen has fewer rounds by this factor, at a rate that is higher by as much.
SPEED_UP, MAX_RATE, MIN_ROUNDS = 4, 0.5, 10
# A forest of fewer trees than this is so noisy that its score favours the shallow ones.
MIN_TREES = 30


def typical_fold(splits: Sequence[tuple[Any, Any]]) -> int:
    """Return the fold with the middle number of training rows, which differ in a time series."""
    sizes = [len(train) for train, _ in splits]
    return sizes.index(sorted(sizes)[len(sizes) // 2])


def screens_for(
    estimator: Any,
    candidates: Sequence[Params],
    splits: Sequence[tuple[Any, Any]],
    max_rate: float = MAX_RATE,
) -> Screens | None:
    """Return None unless one kind of screen suits all. Two kinds could not be ranked together."""
    fold, described = typical_fold(splits), list(settings_of(estimator, candidates))

    def by(rule: Callable[[Any, Params], Params | None]) -> Screens | None:
        screens = []
        for params, (model, settings) in zip(candidates, described, strict=True):
            inside = opened(model)
            prefix = inside.final_prefix
            own = {k.removeprefix(prefix): v for k, v in settings.items() if k.startswith(prefix)}
            if (changes := rule(inside.final, own)) is None:
                return None
            screens.append({**params, **{prefix + name: value for name, value in changes.items()}})
        return Screens(screens, fold)

    # Fewer rows make no good screen: on half of them, an SVM search lost 0.04 of its R².
    return by(partial(_fewer_rounds, max_rate)) or by(_fewer_trees)


def _fewer_rounds(max_rate: float, final: Any, own: Params) -> Params | None:
    own = {name: value for name, value in own.items() if value is not None}
    if not (boosting := boosting_of(final)) or not boosting.can_trade_rounds_for_rate(own):
        return None
    name = boosting.rounds_params(final)[0]
    rounds: Any = own.get(name, boosting.defaults.get(name))
    rate = own.get("learning_rate", boosting.defaults.get("learning_rate"))
    if not is_count(rounds) or not isinstance(rate, Real):
        return {}  # It fails just as its candidate will.
    fewer = min(rounds, max(MIN_ROUNDS, round(rounds / SPEED_UP)))
    if boosting.raises_own_rate(own):
        return {name: fewer}
    higher = min(max_rate, float(rate) * int(rounds) / fewer)
    return {name: fewer, "learning_rate": max(float(rate), higher)}


def _fewer_trees(final: Any, own: Params) -> Params | None:
    if not ForestStrategy().is_for(final):
        return None
    trees = own.get("n_estimators")
    return {"n_estimators": min(own["n_estimators"], MIN_TREES)} if is_count(trees) else {}
