"""Makes tasks of candidates, and works out what they can share."""

import math
import pkgutil
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from importlib import import_module
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import sklearn
from sklearn.base import clone
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import has_fit_parameter

from throughput.search.engine.tasks import NOTHING_IN_COMMON, FitTask, Key, Sharing, Stage
from throughput.search.training import sharing
from throughput.search.training.sharing import OpenedModel, SharingStrategy, is_count, opened
from throughput.search.training.sharing.boosting import BoostingStrategy
from throughput.search.training.sharing.duplicates import effective_settings
from throughput.search.training.sharing.steps import is_told_not_to_copy
from throughput.search.training.sklearn_internals import has_callbacks
from throughput.state.libraries import is_library_code
from throughput.workloads.layout_params import own_name

Params = Mapping[str, Any]

# Planning this many candidates takes about a fifth of a second.
BLOCK_CANDIDATES = 1000
NUMBER_TYPES = frozenset({bool, int, float, np.int64, np.float64})
# Parameters that a fit's time is roughly in proportion to, with the value to assume for None.
_COSTLY_PARAMS = {"n_estimators": 100, "max_iter": 100, "max_depth": 8}
# scikit-learn's trees have no limit by default, and then grow about this deep.
_UNLIMITED_DEPTH = 25
_USUAL_TRANSFORM_INPUT = Pipeline([]).transform_input
# Stands for a value that is not searched, and so is the estimator's own.
_AS_GIVEN = object()


@cache
def all_strategies() -> list[SharingStrategy]:
    names = (module.name for module in pkgutil.iter_modules(sharing.__path__))
    modules = (import_module(f"{sharing.__name__}.{name}") for name in names)
    return [strategy() for module in modules for strategy in getattr(module, "STRATEGIES", ())]


def strategy_of(estimator: Any) -> SharingStrategy | None:
    return next((own for own in all_strategies() if own.is_for(estimator)), None)


def boosting_of(estimator: Any) -> BoostingStrategy | None:
    """Return the strategy of an estimator that is known to be boosted."""
    strategy = strategy_of(estimator)
    return strategy if isinstance(strategy, BoostingStrategy) else None


def build(estimator: Any, params: Params) -> Any:
    """Return a candidate as the user asked for it."""
    return clone(estimator).set_params(**clone(params, safe=False))


def settings_of(
    estimator: Any, candidates: Iterable[Params]
) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yield a model with each candidate's steps, and the candidate's own deep parameters.

    Making a model takes a millisecond. So candidates that set the same parameters to plain values
    share one, which also shows that those parameters exist. Most parameters that are None are left
    out, since going through them would take longer than all the rest.
    """
    known: dict[tuple[str, ...], tuple[Any, dict[str, Any]]] = {}
    for params in candidates:
        are_plain = all(map(is_plain, params.values()))
        if are_plain and (found := known.get(tuple(params))):
            yield found[0], found[1] | dict(params)
            continue
        model = build(estimator, params)
        settings = {
            key: value
            for key, value in model.get_params().items()
            if value is not None or own_name(key) in _COSTLY_PARAMS
        }
        yield model, settings
        if are_plain and None not in params.values():
            known[tuple(params)] = model, settings


def is_plain(value: Any) -> bool:
    """Whether a value is a number, a word, None or a tuple of those, and so not a step."""
    if isinstance(value, str):
        return value not in ("passthrough", "drop")
    if type(value) is tuple:
        return all(map(is_plain, value))
    return value is None or isinstance(value, float | int | Real | np.bool_)


class SearchFacts(NamedTuple):
    """What decides, for a whole search, which work can be shared. With a `refusal`, none can.

    With `has_large_folds`, a worker can't keep all the folds, and so should stay on one. A search
    `predicts_rows_again` if it has several metrics, or scores the training rows. One that
    `keeps_predictions` returns them beside the scores.
    """

    y_shape: tuple[int, ...]
    fit_params: Params
    has_score_params: bool = False
    predicts_rows_again: bool = False
    has_timeout: bool = False
    has_large_folds: bool = False
    refusal: str = ""
    stops_early: bool = False
    keeps_predictions: bool = False


class _Plan(NamedTuple):
    """One candidate. Those with equal model keys are duplicates, and equal fit keys one task."""

    cost: float
    reason: str | None
    model_key: int
    fit_key: int
    strategy: SharingStrategy | None = None
    data_key: int | None = None
    stages: tuple[Stage, ...] = ()
    may_share: bool = True


class TaskPlanner:
    """Groups a search's candidates into tasks.

    It notes whether any task so far `shares_work`, whether all of them `may_share` some, and the
    `reason` why the first shares no more.
    """

    def __init__(
        self, estimator: Any, strategies: Collection[SharingStrategy], facts: SearchFacts
    ) -> None:
        self._estimator, self._strategies, self._facts = estimator, strategies, facts
        self._numbers: dict[Hashable, int] = {}
        self._values_by_id: dict[int, Any] = {}
        self.shares_work = False
        self.may_share = True
        self.reason = ""

    def blocks(self, candidates: Sequence[Params]) -> list[list[int]]:
        """Divide the candidates' numbers into blocks that can be planned apart.

        Those that differ only in what one fit can answer for, such as rounds, stay together.
        """
        if len(candidates) <= BLOCK_CANDIDATES:
            return [list(range(len(candidates)))]
        deciding = cache(lambda names: [name for name in names if not self._may_differ(name)])
        alike = defaultdict(list)
        for number, params in enumerate(candidates):
            values = [params[name] for name in deciding(tuple(params))]
            key = tuple([own if type(own) in NUMBER_TYPES else id(own) for own in values])
            alike[key].append(number)
        blocks: list[list[int]] = [[]]
        for numbers in alike.values():
            if len(blocks[-1]) >= BLOCK_CANDIDATES:
                blocks.append([])
            blocks[-1] += numbers
        return blocks

    def _may_differ(self, key: str) -> bool:
        """Whether some strategy trains candidates as one that differ in this parameter."""
        one, other = ({own_name(key): value} for value in (1, 2))
        return any(own.keys(one).fit == own.keys(other).fit for own in self._strategies)

    def tasks(
        self,
        candidates: Mapping[int, Params],
        folds: Sequence[int],
        done: Collection[tuple[int, int]] = (),
    ) -> list[FitTask]:
        """Return tasks for these candidates and folds, less the pairs that are `done`."""
        described = settings_of(self._estimator, candidates.values())
        plans = {
            number: self._plan(number, params, model, settings)
            for (number, params), (model, settings) in zip(
                candidates.items(), described, strict=True
            )
        }
        groups, originals = defaultdict(list), dict[int, _Plan]()
        for number, plan in plans.items():
            plans[number] = originals.setdefault(plan.model_key, plan)
            groups[plans[number].fit_key].append(number)
        # How many groups have each key, since one that a single group has is of no use.
        uses = Counter(
            key for numbers in groups.values() for key in _keys([plans[n] for n in numbers])
        )
        tasks = []
        for numbers in groups.values():
            for fold in folds:
                if left := {n: plans[n] for n in numbers if (n, fold) not in done}:
                    tasks.append(self._task({n: candidates[n] for n in left}, fold, left, uses))
        self.shares_work |= any(task.shares_work for task in tasks)
        self.reason = self.reason or (tasks[0].reason if tasks else "")
        return tasks

    def _task(
        self, params: dict[int, Params], fold: int, plans: dict[int, _Plan], uses: Counter[Key]
    ) -> FitTask:
        first, originals = next(iter(plans.values())), dict[int, int]()
        duplicates = {
            number: original
            for number, plan in plans.items()
            if (original := originals.setdefault(plan.model_key, number)) != number
        }
        shares_data = first.data_key is not None and uses[first.data_key] > 1
        shares_steps = bool(first.stages) and uses[first.stages[0].key] > 1
        strategy = first.strategy
        if strategy and not (shares_data or len(originals) > 1 or strategy.helps_alone):
            strategy = None
        predicts_once = self._facts.keeps_predictions and first.may_share
        self.may_share &= first.may_share
        shared = Sharing(
            strategy=strategy.name if strategy else None,
            data_key=first.data_key if shares_data else None,
            stages=first.stages if strategy or shares_steps or predicts_once else (),
            duplicates=duplicates,
            predicts_once=predicts_once,
        )
        affinity: Hashable | None = None
        if shares_steps:
            affinity = fold, first.stages[0].key
        elif self._facts.has_large_folds:
            affinity = fold
        elif strategy and strategy.has_costly_data:
            affinity = fold, first.data_key
        return FitTask(
            params,
            fold,
            cost=max(plan.cost for plan in plans.values()),
            sharing=None if shared == Sharing() else shared,
            affinity=affinity,
            reason=first.reason or NOTHING_IN_COMMON,
        )

    def _plan(self, number: int, params: Params, model: Any, settings: Params) -> _Plan:
        inside = opened(model)
        prefix = inside.final_prefix
        final = inside.final
        parts = [model, *(value for value in settings.values() if not is_plain(value))]
        strategy = next((known for known in self._strategies if known.is_for(final)), None)
        own = {
            key.removeprefix(prefix): value
            for key, value in settings.items()
            if value is not None and key.startswith(prefix)
        }
        cost = _cost(settings, final) * (strategy.relative_cost(own) if strategy else 1)
        if reason := self._refusal(inside, settings, parts):
            alone = self._number("alone", number)
            return _Plan(cost, reason, alone, alone, may_share=False)

        stages = self._stages(inside, params)
        # The model has copies of the values. One that is not searched is the same in every model.
        keyed = {
            name: self._identity(value if is_plain(value) else params.get(prefix + name, _AS_GIVEN))
            for name, value in effective_settings(final, own).items()
        }
        others = {key: self._identity(params[key]) for key in params if not key.startswith(prefix)}
        common = id(type(final)), frozenset(others.items())
        is_known = is_library_code(final) and all(map(is_library_code, own.values()))
        same = self._number("model", common, frozenset(keyed.items()) if is_known else number)
        plan = _Plan(cost, None, same, same, stages=stages)
        if not strategy:
            return plan._replace(reason=f"no part of one {type(final).__name__} can serve another")
        if reason := self._refusal_of(strategy, inside) or strategy.refusal(final, own):
            return plan._replace(reason=reason)
        keys = strategy.keys({**keyed, **strategy.derived_settings(own)})
        data_key = None if keys.data is None else self._number("data", common, keys.data)
        fit = self._number("fit", common, keys.fit)
        return plan._replace(fit_key=fit, strategy=strategy, data_key=data_key)

    def _refusal(self, model: OpenedModel, settings: Params, parts: Collection[Any]) -> str | None:
        """Say why a candidate can share nothing at all."""
        facts = self._facts
        pipeline = model.pipeline
        if facts.refusal:
            return facts.refusal
        if any(map(has_callbacks, parts)):
            return "callbacks follow each fit"
        if pipeline and not hasattr(model.final, "fit"):
            return "the Pipeline has no final estimator"
        if pipeline and len(dict(pipeline.steps)) < len(pipeline.steps):
            return "two steps have the same name"
        if facts.predicts_rows_again and is_told_not_to_copy(settings):
            return "a step may write on rows that are predicted again"
        has_metadata = facts.fit_params or facts.has_score_params
        is_routed = has_metadata and sklearn.get_config()["enable_metadata_routing"]
        if pipeline and (is_routed or pipeline.transform_input != _USUAL_TRANSFORM_INPUT):
            return "metadata is routed through a Pipeline"
        if model.inner_target and is_routed:
            return "metadata is routed through a TransformedTargetRegressor"
        return None

    def _refusal_of(self, strategy: SharingStrategy, model: OpenedModel) -> str | None:
        """Say why a strategy can't take this data. A plain fit knows what to do with it."""
        shape = self._facts.y_shape
        if self._facts.stops_early and isinstance(strategy, BoostingStrategy):
            return "each fit stops early by itself"
        if len(shape) != 1:
            return "the target is not a single column"
        own = {
            key.removeprefix(model.fit_prefix): value
            for key, value in self._facts.fit_params.items()
            if key.startswith(model.fit_prefix)
        }
        others = own.keys() - strategy.fit_params
        if others and has_fit_parameter(model.final, "sample_weight"):
            others.discard("sample_weight")
        if others:
            return f"the fit is given {min(others)}"
        if own.get("sample_weight") is not None and np.shape(own["sample_weight"]) != shape:
            return "the weights are not one for each row"
        if self._facts.has_timeout and not strategy.can_stop:
            return "a timeout is set"
        return None

    def _stages(self, model: OpenedModel, params: Params) -> tuple[Stage, ...]:
        """Cut a Pipeline before each step that is searched, and before its last."""
        if not model.pipeline:
            return ()
        names = [name for name, _ in model.pipeline.steps]
        searched = {key: _place_of(key, model.pipeline_prefix, names) for key in params}
        stages = []
        for end in sorted({*searched.values(), len(names) - 1} - {0}):
            before = ((key, self._identity(params[key])) for key in params if searched[key] < end)
            stages.append(Stage(end, self._number("stage", end, frozenset(before))))
        return tuple(stages)

    def _number(self, *key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _identity(self, value: Any) -> Hashable:
        """Key a plain value by itself, and any other by its id: a grid reuses the same object."""
        if isinstance(value, np.integer | np.float64 | np.str_):
            value = value.item()
        if is_plain(value) or isinstance(value, str):
            return repr(value)
        self._values_by_id[id(value)] = value  # So that no later value can get the same id.
        return id(value)


def _place_of(key: str, pipeline_prefix: str, step_names: list[str]) -> int:
    """Return the place of the step that has a parameter. One of no step comes before them all."""
    name = key.removeprefix(pipeline_prefix).partition("__")[0]
    is_of_a_step = key.startswith(pipeline_prefix) and name in step_names
    return step_names.index(name) if is_of_a_step else 0


def _keys(plans: Collection[_Plan]) -> set[Key]:
    keys = {stage.key for plan in plans for stage in plan.stages}
    return keys | {plan.data_key for plan in plans if plan.data_key is not None}


def _cost(settings: Params, final: Any) -> float:
    unset = _COSTLY_PARAMS
    if type(final).__module__.startswith("sklearn."):
        unset = unset | {"max_depth": _UNLIMITED_DEPTH}
    factors = (
        int(value) if is_count(value) else unset[name]
        for key, value in settings.items()
        if (name := own_name(key)) in unset
    )
    return float(math.prod(factors))
