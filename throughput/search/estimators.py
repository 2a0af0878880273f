"""An experiment's xgboost or scikit-learn workload as an estimator, and what that needs."""

import random
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from sklearn.base import is_classifier, is_regressor
from sklearn.pipeline import Pipeline

from throughput.errors import InputError, ParameterError
from throughput.records.experiment import WorkloadSpec, XgboostSpec
from throughput.workloads.base import Workload
from throughput.workloads.estimator import Estimator
from throughput.workloads.layout_params import own_name, parts_of

T = TypeVar("T")

_CHECKED_CANDIDATES = 8
# The characters that each library refuses in a feature's name.
_FORBIDDEN = {"xgboost": r"[\[\]<]", "lightgbm": r'[\[\]{}":,\s]'}


def some_candidates(candidates: Sequence[T]) -> list[T]:
    count = min(len(candidates), _CHECKED_CANDIDATES)
    return [candidates[n] for n in random.Random(0).sample(range(len(candidates)), count)]


def check_candidates(
    candidates: Sequence[dict[str, Any]], check: Callable[[dict[str, Any]], object]
) -> None:
    """Refuse a sweep only if a fair sample of it can't work: one bad value fails one candidate."""
    refusals = []
    for params in some_candidates(candidates):
        try:
            check(params)
        except InputError as error:
            refusals.append(error)
        else:
            return
    refusal = refusals[0]
    is_swept = isinstance(refusal, ParameterError) and refusal.name in candidates[0]
    raise InputError(f"{'sweep' if is_swept else 'workload'}.{refusal}")


def needs_classes(workload: Workload, params: dict[str, Any]) -> bool | None:
    """Whether the estimator or the objective is for classes, or None if it does not say."""
    if isinstance(workload, Estimator):
        model = workload.build(params)
        return True if is_classifier(model) else False if is_regressor(model) else None
    objective = params.get("objective")
    if str(objective).startswith("rank:"):
        raise InputError(f"params.objective: a sweep has no queries to give {objective}")
    return None if objective is None else str(objective).startswith(("binary:", "multi:"))


def estimator_of(
    workload: Workload, spec: WorkloadSpec, params: dict[str, Any], classes: int
) -> Any:
    """`params` are those of one candidate, which may supply arguments that the class requires."""
    if isinstance(workload, Estimator):
        model = workload.build(spec.params | params)
        # Unseeded, the same sweep would rank its candidates differently each time.
        settings = model.get_params().items()
        unseeded = [k for k, value in settings if own_name(k) == "random_state" and value is None]
        return model.set_params(**dict.fromkeys(unseeded, 0))
    from xgboost.sklearn import XGBClassifier, XGBRegressor

    assert isinstance(spec, XgboostSpec)
    given = {"rounds": spec.rounds, "enable_categorical": True} | spec.params
    if classes == 2 and str(given.get("objective")).startswith("multi:"):
        given.setdefault("num_class", 2)  # It works that out only for more classes.
    return (XGBClassifier if classes else XGBRegressor)(**as_params(spec, given))


def as_params(spec: WorkloadSpec, params: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(spec, XgboostSpec):
        return params
    from throughput.workloads.boosting import ALIASES

    aliases = ALIASES | {"rounds": "n_estimators"}
    return {aliases.get(name, name): value for name, value in params.items()}


def last_step(model: Any) -> tuple[str, Any]:
    """Return the prefix of the final estimator's parameters, and that estimator."""
    prefix = ""
    while isinstance(model, Pipeline):
        name, model = model.steps[-1]
        prefix += f"{name}__"
    return prefix, model


def library_of(model: Any) -> str:
    """A user's subclass counts as being of the library that it comes from."""
    modules = (kind.__module__.partition(".")[0] for kind in type(model).__mro__)
    return next((name for name in modules if name in (*_FORBIDDEN, "sklearn")), "")


def rounds_to_32_bits(model: Any) -> bool:
    """Whether an estimator, or one inside it, holds its features as 32-bit floats."""
    trees = ("sklearn.tree.", "sklearn.ensemble._forest", "sklearn.ensemble._gb", "xgboost.")
    wrappers = ("sklearn.ensemble._bagging", "sklearn.ensemble._weight_boosting")
    return any(
        kind.__module__.startswith(trees)
        or (kind.__module__ in wrappers and getattr(part, "estimator", None) is None)
        for part in parts_of(model).values()
        for kind in type(part).__mro__
    )


def forbidden_in_names(model: Any) -> str:
    return _FORBIDDEN.get(library_of(model), "")
