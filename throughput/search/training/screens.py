"""Screens: cheap stand-ins for a search's candidates, whose scores only decide which are raced.

A search that prunes scores each candidate's screen on one fold. The best go on to a race, in which
they get real fits and the losers are dropped. A candidate's settings are all its parameters.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from numbers import Real
from typing import Any

from throughput.search.engine.sources.scoreboard import Screens
from throughput.search.training.sharing import is_count, open_model
from throughput.search.training.sharing.forests import ForestStrategy
from throughput.search.training.sharing.planner import boosting_of, settings_of

Params = Mapping[str, Any]

# A boosted screen has fewer rounds by this factor, at a rate that is higher by as much.
SPEED_UP = 4
# Its rate is raised no higher than this, and its rounds are cut no lower than this.
MAX_RATE = 0.5
MIN_ROUNDS = 10
# A forest of fewer trees than this is so noisy that its score favours the shallow ones.
MIN_TREES = 30


def typical_fold(splits: Sequence[tuple[Any, Any]]) -> int:
    """Return the number of the fold of median training size. The sizes differ in a time series."""
    sizes = [len(train) for train, _ in splits]
    return sizes.index(sorted(sizes)[len(sizes) // 2])


def screens_for(
    estimator: Any,
    candidates: Sequence[Params],
    splits: Sequence[tuple[Any, Any]],
    max_rate: float = MAX_RATE,
) -> Screens | None:
    """Return a screen for each candidate: the same model with fewer rounds, or with fewer trees.

    Return None unless one kind of screen suits them all, since two kinds could not be ranked
    together. `max_rate` is the highest that a screen's learning rate is raised to.
    """
    fold = typical_fold(splits)
    described = list(settings_of(estimator, candidates))

    def screens_by(rule: Callable[[Any, Params], Params | None]) -> Screens | None:
        """Apply a rule to each candidate's final estimator. Return None if it does not suit one."""
        screens = []
        for params, (model, settings) in zip(candidates, described, strict=True):
            opened_model = open_model(model)
            prefix = opened_model.final_prefix
            final_settings = {
                key.removeprefix(prefix): value
                for key, value in settings.items()
                if key.startswith(prefix)
            }
            changes = rule(opened_model.final, final_settings)
            if changes is None:
                return None
            prefixed_changes = {prefix + name: value for name, value in changes.items()}
            screens.append({**params, **prefixed_changes})
        return Screens(screens, fold)

    # Fewer rows make no good screen: on half of them, an SVM search lost 0.04 of its R².
    return screens_by(partial(_fewer_rounds, max_rate)) or screens_by(_fewer_trees)


def _fewer_rounds(max_rate: float, final: Any, settings: Params) -> Params | None:
    """Return the changes that give a boosted model fewer rounds at a higher rate.

    Return None if the model is not one that can make that trade.
    """
    settings = {name: value for name, value in settings.items() if value is not None}
    boosting = boosting_of(final)
    if not boosting or not boosting.can_trade_rounds_for_rate(settings):
        return None

    rounds_param = boosting.rounds_params(final)[0]
    rounds: Any = settings.get(rounds_param, boosting.defaults.get(rounds_param))
    rate = settings.get("learning_rate", boosting.defaults.get("learning_rate"))
    if not is_count(rounds) or not isinstance(rate, Real):
        return {}  # The screen fails just as its candidate will.

    fewer_rounds = min(rounds, max(MIN_ROUNDS, round(rounds / SPEED_UP)))
    if boosting.raises_own_rate(settings):
        return {rounds_param: fewer_rounds}
    higher_rate = min(max_rate, float(rate) * int(rounds) / fewer_rounds)
    return {rounds_param: fewer_rounds, "learning_rate": max(float(rate), higher_rate)}


def _fewer_trees(final: Any, settings: Params) -> Params | None:
    """Return the changes that cut a forest down to `MIN_TREES`, or None if it is no forest."""
    if not ForestStrategy().is_for(final):
        return None
    if not is_count(settings.get("n_estimators")):
        return {}  # The screen fails just as its candidate will.
    return {"n_estimators": min(settings["n_estimators"], MIN_TREES)}
