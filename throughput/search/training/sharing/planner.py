"""Makes tasks of candidates, and works out what they can share.

A candidate is one combination of a search's parameters, and a task is one fold of the candidates
that one fit can answer for. A strategy knows how for one kind of estimator, as a forest answers for
its first trees. Tasks on a fold may also reuse cached work: a stage, which is a run of a Pipeline's
fitted first steps, or a strategy's data, such as binned rows. Equal keys mark what can be shared.
"""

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
from throughput.search.training.sharing import OpenedModel, SharingStrategy, is_count, open_model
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
    """Return an instance of each class that a module of this package lists in `STRATEGIES`."""
    strategies = []
    for module_info in pkgutil.iter_modules(sharing.__path__):
        module = import_module(f"{sharing.__name__}.{module_info.name}")
        for strategy_class in getattr(module, "STRATEGIES", ()):
            strategies.append(strategy_class())
    return strategies


def strategy_of(estimator: Any) -> SharingStrategy | None:
    """Return the strategy for a final estimator, or None if there is none."""
    return _first_strategy_for(estimator, all_strategies())


def _first_strategy_for(
    estimator: Any, strategies: Iterable[SharingStrategy]
) -> SharingStrategy | None:
    return next((strategy for strategy in strategies if strategy.is_for(estimator)), None)


def boosting_of(estimator: Any) -> BoostingStrategy | None:
    """Return the strategy of a final estimator that is known to be boosted, or else None."""
    strategy = strategy_of(estimator)
    return strategy if isinstance(strategy, BoostingStrategy) else None


def build_candidate(estimator: Any, params: Params) -> Any:
    """Return an unfitted copy of an estimator, with copies of a candidate's parameters set."""
    return clone(estimator).set_params(**clone(params, safe=False))


def settings_of(
    estimator: Any, candidates: Iterable[Params]
) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yield, for each candidate, a model that has its steps, and all its deep parameters.

    Making a model takes a millisecond. So candidates that set the same parameters to plain values
    share one, which also shows that those parameters exist. Such a model has the first candidate's
    values, so read values only from the dictionary.

    Most parameters that are None are left out, since going through them would take longer than all
    the rest.
    """
    built_by_names: dict[tuple[str, ...], tuple[Any, dict[str, Any]]] = {}
    for params in candidates:
        names = tuple(params)
        are_plain = all(map(is_plain, params.values()))
        if are_plain and names in built_by_names:
            model, settings = built_by_names[names]
            yield model, settings | dict(params)
            continue

        model = build_candidate(estimator, params)
        settings = {
            key: value
            for key, value in model.get_params().items()
            if value is not None or own_name(key) in _COSTLY_PARAMS
        }
        yield model, settings
        if are_plain and None not in params.values():
            built_by_names[names] = model, settings


def is_plain(value: Any) -> bool:
    """Whether a value is a number, a string, None or a tuple of those, and so not a step.

    "passthrough" and "drop" stand for steps, so they are not plain.
    """
    if isinstance(value, str):
        return value not in ("passthrough", "drop")
    if type(value) is tuple:
        return all(map(is_plain, value))
    return value is None or isinstance(value, float | int | Real | np.bool_)


class SearchFacts(NamedTuple):
    """The facts about a whole search that decide which work can be shared."""

    y_shape: tuple[int, ...]
    fit_params: Params
    has_score_params: bool = False
    # Whether the same rows may be predicted twice, as for several metrics or training scores.
    predicts_rows_again: bool = False
    has_timeout: bool = False
    # Whether a worker can't keep all the folds in memory, and so should stay on one.
    has_large_folds: bool = False
    # Why no work at all can be shared, if that is so.
    refusal: str = ""
    stops_early: bool = False
    # Whether the test rows' predictions are returned beside the scores.
    keeps_predictions: bool = False


class _Plan(NamedTuple):
    """What one candidate can share with others."""

    cost: float
    # Why no strategy trains it, if none does.
    reason: str | None
    # Candidates with equal model keys are duplicates, and those with equal fit keys are one task.
    model_key: int
    fit_key: int
    strategy: SharingStrategy | None = None
    data_key: int | None = None
    stages: tuple[Stage, ...] = ()
    # False if it can share nothing at all, not even a Pipeline's steps.
    may_share: bool = True


class TaskPlanner:
    """Groups a search's candidates into tasks.

    Three attributes sum up the tasks so far. `shares_work` says whether any of them does.
    `may_share` says whether all of them are allowed to. `reason` says why the first shares no more.
    """

    def __init__(
        self, estimator: Any, strategies: Collection[SharingStrategy], facts: SearchFacts
    ) -> None:
        self._estimator = estimator
        self._strategies = strategies
        self._facts = facts
        self._key_numbers: dict[Hashable, int] = {}
        self._values_by_id: dict[int, Any] = {}
        self.shares_work = False
        self.may_share = True
        self.reason = ""

    def blocks(self, candidates: Sequence[Params]) -> list[list[int]]:
        """Divide the candidates' numbers into blocks that can be planned apart.

        Training can then start before a large grid has all been planned. Candidates that differ
        only in what one fit can answer for, such as rounds, stay together.
        """
        if len(candidates) <= BLOCK_CANDIDATES:
            return [list(range(len(candidates)))]

        @cache
        def names_that_separate(names: tuple[str, ...]) -> list[str]:
            return [name for name in names if not self._may_differ_in_one_fit(name)]

        numbers_by_values = defaultdict(list)
        for number, params in enumerate(candidates):
            values = [params[name] for name in names_that_separate(tuple(params))]
            key = tuple([value if type(value) in NUMBER_TYPES else id(value) for value in values])
            numbers_by_values[key].append(number)

        blocks: list[list[int]] = [[]]
        for numbers in numbers_by_values.values():
            if len(blocks[-1]) >= BLOCK_CANDIDATES:
                blocks.append([])
            blocks[-1] += numbers
        return blocks

    def _may_differ_in_one_fit(self, key: str) -> bool:
        """Whether some strategy gives two values of this parameter the same fit key."""
        name = own_name(key)
        return any(
            strategy.keys({name: 1}).fit == strategy.keys({name: 2}).fit
            for strategy in self._strategies
        )

    def tasks(
        self,
        candidates: Mapping[int, Params],
        folds: Sequence[int],
        done: Collection[tuple[int, int]] = (),
    ) -> list[FitTask]:
        """Return tasks for these candidates, by their numbers, on these folds.

        The pairs of a candidate and a fold that are in `done` are left out.
        """
        plans = self._plans(candidates)
        groups = defaultdict(list)
        for number, plan in plans.items():
            groups[plan.fit_key].append(number)

        # How many groups have each key, since one that a single group has is of no use.
        key_uses = Counter(
            key
            for numbers in groups.values()
            for key in _cache_keys([plans[number] for number in numbers])
        )

        tasks = []
        for numbers in groups.values():
            for fold in folds:
                to_do = {number: plans[number] for number in numbers if (number, fold) not in done}
                if to_do:
                    params = {number: candidates[number] for number in to_do}
                    tasks.append(self._task(params, fold, to_do, key_uses))

        self.shares_work |= any(task.shares_work for task in tasks)
        if tasks and not self.reason:
            self.reason = tasks[0].reason
        return tasks

    def _plans(self, candidates: Mapping[int, Params]) -> dict[int, _Plan]:
        """Plan each candidate. Those that are the same model all get the plan of the first."""
        described = settings_of(self._estimator, candidates.values())
        first_by_model: dict[int, _Plan] = {}
        plans = {}
        for (number, params), (model, settings) in zip(candidates.items(), described, strict=True):
            plan = self._plan(number, params, model, settings)
            plans[number] = first_by_model.setdefault(plan.model_key, plan)
        return plans

    def _task(
        self, params: dict[int, Params], fold: int, plans: dict[int, _Plan], key_uses: Counter[Key]
    ) -> FitTask:
        """Return the task of one fold of some candidates that have the same fit key.

        `key_uses` counts the groups of candidates that have each data key or stage key.
        """
        first = next(iter(plans.values()))
        duplicates = _duplicates_among(plans)
        has_several_models = len(plans) - len(duplicates) > 1
        shares_data = first.data_key is not None and key_uses[first.data_key] > 1
        shares_steps = bool(first.stages) and key_uses[first.stages[0].key] > 1

        strategy = first.strategy
        if strategy and not (shares_data or has_several_models or strategy.helps_alone):
            strategy = None
        # The predictions that the user asked for then serve for the score too.
        predicts_once = self._facts.keeps_predictions and first.may_share
        self.may_share &= first.may_share
        shared = Sharing(
            strategy=strategy.name if strategy else None,
            data_key=first.data_key if shares_data else None,
            stages=first.stages if strategy or shares_steps or predicts_once else (),
            duplicates=duplicates,
            predicts_once=predicts_once,
        )

        # Tasks with equal affinity go to one worker where possible, since its cache has their data.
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
        """Work out a candidate's cost, and the keys of all that it can share.

        `params` are the searched values. `model` and `settings` are from `settings_of`.
        """
        opened_model = open_model(model)
        prefix = opened_model.final_prefix
        final = opened_model.final
        strategy = _first_strategy_for(final, self._strategies)
        final_settings = {
            key.removeprefix(prefix): value
            for key, value in settings.items()
            if value is not None and key.startswith(prefix)
        }
        cost = _guess_cost(settings, final)
        if strategy:
            cost *= strategy.relative_cost(final_settings)

        objects = [model, *(value for value in settings.values() if not is_plain(value))]
        reason = self._refusal(opened_model, settings, objects)
        if reason:
            unique_key = self._number_of("alone", number)
            return _Plan(cost, reason, model_key=unique_key, fit_key=unique_key, may_share=False)

        stages = self._stages(opened_model, params)
        # The model has copies of the values. One that is not searched is the same in every model.
        final_keys = {
            name: self._identity(value if is_plain(value) else params.get(prefix + name, _AS_GIVEN))
            for name, value in effective_settings(final, final_settings).items()
        }
        other_keys = {
            key: self._identity(value)
            for key, value in params.items()
            if not key.startswith(prefix)
        }
        # To share anything, final estimators must be of one class, and follow the same steps.
        context = id(type(final)), frozenset(other_keys.items())

        # Only library code is known to give the same model for the same settings.
        is_known = is_library_code(final) and all(map(is_library_code, final_settings.values()))
        model_identity = frozenset(final_keys.items()) if is_known else number
        model_key = self._number_of("model", context, model_identity)
        plan = _Plan(cost, reason=None, model_key=model_key, fit_key=model_key, stages=stages)

        if not strategy:
            return plan._replace(reason=f"no part of one {type(final).__name__} can serve another")
        reason = self._strategy_refusal(strategy, opened_model)
        reason = reason or strategy.refusal(final, final_settings)
        if reason:
            return plan._replace(reason=reason)

        keys = strategy.keys({**final_keys, **strategy.derived_settings(final_settings)})
        data_key = None if keys.data is None else self._number_of("data", context, keys.data)
        fit_key = self._number_of("fit", context, keys.fit)
        return plan._replace(fit_key=fit_key, strategy=strategy, data_key=data_key)

    def _refusal(
        self, model: OpenedModel, settings: Params, objects: Collection[Any]
    ) -> str | None:
        """Return why a candidate can share nothing at all, or None if it can share something.

        `objects` are the model and those of its settings that are not plain values.
        """
        facts = self._facts
        pipeline = model.pipeline
        if facts.refusal:
            return facts.refusal
        if any(map(has_callbacks, objects)):
            return "callbacks follow each fit"
        if pipeline and not hasattr(model.final, "fit"):
            return "the Pipeline has no final estimator"
        if pipeline and len(dict(pipeline.steps)) < len(pipeline.steps):
            return "two steps have the same name"
        # A step with `copy=False` may change its input.
        if facts.predicts_rows_again and is_told_not_to_copy(settings):
            return "a step may write on rows that are predicted again"

        has_metadata = facts.fit_params or facts.has_score_params
        is_routed = has_metadata and sklearn.get_config()["enable_metadata_routing"]
        if pipeline and (is_routed or pipeline.transform_input != _USUAL_TRANSFORM_INPUT):
            return "metadata is routed through a Pipeline"
        if model.inner_target and is_routed:
            return "metadata is routed through a TransformedTargetRegressor"
        return None

    def _strategy_refusal(self, strategy: SharingStrategy, model: OpenedModel) -> str | None:
        """Return why a strategy can't take this search's data or options, or None if it can."""
        shape = self._facts.y_shape
        if self._facts.stops_early and isinstance(strategy, BoostingStrategy):
            return "each fit stops early by itself"
        if len(shape) != 1:
            return "the target is not a single column"

        final_fit_params = {
            key.removeprefix(model.fit_prefix): value
            for key, value in self._facts.fit_params.items()
            if key.startswith(model.fit_prefix)
        }
        not_followed = final_fit_params.keys() - strategy.fit_params
        if not_followed and has_fit_parameter(model.final, "sample_weight"):
            not_followed.discard("sample_weight")
        if not_followed:
            return f"the fit is given {min(not_followed)}"

        weights = final_fit_params.get("sample_weight")
        if weights is not None and np.shape(weights) != shape:
            return "the weights are not one for each row"
        if self._facts.has_timeout and not strategy.can_stop:
            return "a timeout is set"
        return None

    def _stages(self, model: OpenedModel, params: Params) -> tuple[Stage, ...]:
        """Cut a Pipeline into stages: before each step that is searched, and before its last.

        Each stage is keyed by the candidate's searched values in all the steps before its end.
        """
        if not model.pipeline:
            return ()

        step_names = [name for name, _ in model.pipeline.steps]
        positions = {key: _step_position(key, model.pipeline_prefix, step_names) for key in params}
        ends = {*positions.values(), len(step_names) - 1} - {0}

        stages = []
        for end in sorted(ends):
            values_before = frozenset(
                (key, self._identity(params[key])) for key in params if positions[key] < end
            )
            stages.append(Stage(end, self._number_of("stage", end, values_before)))
        return tuple(stages)

    def _number_of(self, *key: Hashable) -> int:
        """Return a small number that stands for a key in this search. Equal keys get the same."""
        return self._key_numbers.setdefault(key, len(self._key_numbers))

    def _identity(self, value: Any) -> Hashable:
        """Return a hashable token for a value: the `repr` of a plain one, or else its id.

        An id is enough, because a grid gives all its candidates the same object.
        """
        if isinstance(value, np.integer | np.float64 | np.str_):
            value = value.item()
        if is_plain(value) or isinstance(value, str):
            return repr(value)
        self._values_by_id[id(value)] = value  # So that no later value can get the same id.
        return id(value)


def _step_position(key: str, pipeline_prefix: str, step_names: list[str]) -> int:
    """Return the position of the step that a parameter belongs to, or 0 if it belongs to none."""
    name = key.removeprefix(pipeline_prefix).partition("__")[0]
    is_of_a_step = key.startswith(pipeline_prefix) and name in step_names
    return step_names.index(name) if is_of_a_step else 0


def _duplicates_among(plans: Mapping[int, _Plan]) -> dict[int, int]:
    """Map each candidate that is the same model as an earlier one to the first of those."""
    first_by_model: dict[int, int] = {}
    duplicates = {}
    for number, plan in plans.items():
        original = first_by_model.setdefault(plan.model_key, number)
        if original != number:
            duplicates[number] = original
    return duplicates


def _cache_keys(plans: Collection[_Plan]) -> set[Key]:
    """Return the keys of all that these candidates would cache: their stages and their data."""
    stage_keys = {stage.key for plan in plans for stage in plan.stages}
    data_keys = {plan.data_key for plan in plans if plan.data_key is not None}
    return stage_keys | data_keys


def _guess_cost(settings: Params, final: Any) -> float:
    """Guess a fit's relative time, as the product of its trees, rounds and depths at any level."""
    assumed = _COSTLY_PARAMS
    if type(final).__module__.startswith("sklearn."):
        assumed = assumed | {"max_depth": _UNLIMITED_DEPTH}

    factors = []
    for key, value in settings.items():
        name = own_name(key)
        if name in assumed:
            factors.append(int(value) if is_count(value) else assumed[name])
    return float(math.prod(factors))
