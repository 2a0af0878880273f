"""Makes tasks of candidates, and groups those that a sharing strategy can train as one."""

import math
import pkgutil
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from importlib import import_module
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
import sklearn
from sklearn.base import clone

from throughput.search import sharing
from throughput.search.sharing import SharingStrategy, split_off_final
from throughput.search.tasks import FitTask, Sharing
from throughput.workloads.layout_params import own_name

Params = Mapping[str, Any]

# Parameters that a fit's time is roughly in proportion to, with the value to assume for None.
_COSTLY_PARAMS = {"n_estimators": 100, "max_iter": 100, "max_depth": 8}


def all_strategies() -> list[SharingStrategy]:
    names = (module.name for module in pkgutil.iter_modules(sharing.__path__))
    modules = (import_module(f"{sharing.__name__}.{name}") for name in names)
    return [module.STRATEGY() for module in modules if hasattr(module, "STRATEGY")]


def refusal_for_data(y: Any, fit_params: Params) -> str | None:
    """Say why no strategy can share work on this data. A plain fit knows what to do with it."""
    weights = fit_params.get("sample_weight")
    if y is None or np.ndim(y) != 1:
        return "the target is not a single column"
    if sklearn.get_config()["enable_metadata_routing"]:
        return "metadata routing is on"
    if others := fit_params.keys() - {"sample_weight"}:
        return f"the fit is given {min(others)}"
    if weights is not None and np.shape(weights) != np.shape(y):
        return "the weights are not one for each row"
    return None


def build(estimator: Any, params: Params) -> Any:
    """Return a candidate as the user asked for it."""
    return clone(estimator).set_params(**clone(params, safe=False))


def settings_of(
    estimator: Any, candidates: Iterable[Params]
) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yield a model with each candidate's steps, and all of the candidate's own deep parameters.

    Making a model takes a millisecond. So candidates that set the same parameters to scalars
    share one, which also shows that those parameters exist.
    """
    known: dict[tuple[str, ...], tuple[Any, dict[str, Any]]] = {}
    for params in candidates:
        are_scalars = all(map(_is_scalar, params.values()))
        if are_scalars and (found := known.get(tuple(params))):
            yield found[0], found[1] | dict(params)
            continue
        model = build(estimator, params)
        yield model, (settings := model.get_params())
        if are_scalars and None not in params.values():
            known[tuple(params)] = model, settings


def _is_scalar(value: Any) -> bool:
    """Whether a parameter's value is a number, a word or None, and so not a Pipeline's step."""
    if isinstance(value, str):
        return value not in ("passthrough", "drop")
    return isinstance(value, Real | np.bool_ | None)


class _Group(NamedTuple):
    """Candidates with equal groups are trained as one."""

    key: Hashable
    sharing: Sharing | None = None


class TaskPlanner:
    """Groups a search's candidates into tasks. With a `refusal` for the search, none is shared.

    `refusals` counts, by their reason, the candidates that a strategy is for and could not take.
    """

    def __init__(
        self,
        estimator: Any,
        strategies: Collection[SharingStrategy],
        refusal: str | None,
        has_fit_params: bool,
    ) -> None:
        self._estimator, self._strategies = estimator, strategies
        self._refusal, self._has_fit_params = refusal, has_fit_params
        self._costly = dict(_COSTLY_PARAMS)
        for strategy in strategies:
            self._costly |= strategy.costly_params
        self._data_keys: dict[Hashable, int] = {}
        self._values_by_id: dict[int, Any] = {}
        self.refusals = Counter[str]()

    def tasks(
        self,
        candidates: Mapping[int, Params],
        folds: Sequence[int],
        done: Collection[tuple[int, int]] = (),
    ) -> list[FitTask]:
        """Return tasks for these candidates and folds, less the pairs that are `done`."""
        groups, costs = defaultdict(list), {}
        described = settings_of(self._estimator, candidates.values())
        for (number, params), (model, settings) in zip(candidates.items(), described, strict=True):
            groups[self._group(model, settings, params) or _Group(number)].append(number)
            costs[number] = self._cost(settings)
        tasks = []
        for (_, shared), numbers in groups.items():
            for fold in folds:
                if left := {n: candidates[n] for n in numbers if (n, fold) not in done}:
                    is_alone = len(left) == 1 and shared and shared.data_key is None
                    cost = max(costs[number] for number in left)
                    tasks.append(
                        FitTask(left, fold, cost=cost, sharing=None if is_alone else shared)
                    )
        return tasks

    def _group(self, model: Any, settings: Params, params: Params) -> _Group | None:
        _, prefix, final = split_off_final(model)
        if not (strategy := next((s for s in self._strategies if s.is_for(final)), None)):
            return None
        own_settings = {
            key.removeprefix(prefix): value
            for key, value in settings.items()
            if value is not None and key.startswith(prefix)
        }
        refusal = self._refusal or strategy.refusal(final, own_settings)
        if prefix and self._has_fit_params:
            refusal = refusal or "a Pipeline is given fit parameters"
        if refusal:
            self.refusals[refusal] += 1
            return None

        searched, of_other_steps = {}, set()
        for key, value in params.items():
            if key.startswith(prefix):
                searched[key.removeprefix(prefix)] = self._identity(value)
            else:
                of_other_steps.add((key, self._identity(value)))
        keys, common = strategy.keys(searched), (strategy.name, frozenset(of_other_steps))
        data_key = None
        if keys.data is not None:
            data_key = self._data_keys.setdefault((common, keys.data), len(self._data_keys))
        return _Group((common, keys.fit), Sharing(strategy.name, data_key))

    def _identity(self, value: Any) -> Hashable:
        """Key a scalar by itself, and any other by its id: a grid reuses the same object."""
        if _is_scalar(value) or isinstance(value, str):
            return repr(value)
        self._values_by_id[id(value)] = value  # So that no later value can get the same id.
        return id(value)

    def _cost(self, settings: Params) -> float:
        factors = (
            int(value) if isinstance(value, Integral) and int(value) > 0 else self._costly[name]
            for key, value in settings.items()
            if (name := own_name(key)) in self._costly
        )
        return float(math.prod(factors))
