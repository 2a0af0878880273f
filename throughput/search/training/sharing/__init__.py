"""Work that several candidates can share, with the very same scores.

The ways compose. A Pipeline's first steps are fitted once for each fold (`steps`), and candidates
that are the same model are trained once (`duplicates`). A strategy for the final
estimator then lets one fit answer for several others.

Each module of this package that has `STRATEGIES` is used, so a new one needs no other change.
Whatever a strategy does not know to be exact, it refuses.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from numbers import Integral
from typing import Any, ClassVar, NamedTuple

from msgspec import Struct
from sklearn.pipeline import Pipeline

from throughput.search.training.sharing.steps import FoldData, Part

# A candidate's parameters that are not None.
Settings = Mapping[str, Any]
# Takes the name of a method, such as "predict_proba", and returns what that would for those rows.
Predict = Callable[[str, Part], Any]


class SharingKeys(NamedTuple):
    """Candidates with equal `fit` keys are trained as one.

    Those with equal `data` keys can reuse what `FitGroup.cached` holds for a fold.
    """

    fit: Hashable
    data: Hashable | None = None


class FitGroup(Struct, frozen=True):
    """The candidates of one task, each as a final estimator that has its threads and device.

    `may_go_on` takes the seconds of training so far, and says whether they are within the timeout.
    It raises if the task has been cancelled. `cached` takes a function and the size of its result
    in bytes, and calls it only if no earlier task had the same fold and data key.
    """

    estimators: Mapping[int, Any]
    data: FoldData
    may_go_on: Callable[[float], bool]
    cached: Callable[[Callable[[], Any], float], Any]
    memory_limit_bytes: int
    # Threads beyond the estimator's own, for a fit whose model does not depend on their number.
    spare_threads: int = 0
    # As `cached`, for what takes a GPU's memory.
    cached_on_card: Callable[[Callable[[], Any], float], Any] = lambda make, size_bytes: make()

    def in_order_of(self, param: str) -> list[tuple[int, Any]]:
        """Return each candidate's number and estimator, from the smallest value to the largest."""
        return sorted(self.estimators.items(), key=lambda item: getattr(item[1], param))


class SharedFit(NamedTuple):
    """A candidate that is ready to be scored, with the time that its own fit would have taken.

    `model` is a fitted estimator that contains the candidate's, if there is one.
    """

    candidate: int
    predict: Predict
    fit_seconds: float
    predict_seconds: float = 0
    model: Any = None


class SharingStrategy(ABC):
    """A strategy is for a final estimator, which may stand alone or end a Pipeline.

    It is made in the caller, and pickled to the workers. Its module must not import a library
    that the user may lack, or may not have loaded.
    """

    # The estimators that it is for: the public module that has them, and their names.
    module: ClassVar[str]
    classes: ClassVar[Collection[str]]
    name: ClassVar[str]
    # For reports: what a candidate gets in place of a fit of its own, and what `cached` holds.
    saves: ClassVar[str] = ""
    reuses: ClassVar[str] = ""
    # Whether that takes so long to build that the tasks which use it should stay on one worker.
    has_costly_data: ClassVar[bool] = False
    # Whether it is quicker than a plain fit even for one candidate, as by predicting only once.
    helps_alone: ClassVar[bool] = False
    # Whether it asks `may_go_on` during a fit, and so can hold each candidate to a timeout.
    can_stop: ClassVar[bool] = True
    # The parameters of `fit` that it follows, apart from a `sample_weight` that `fit` names.
    fit_params: ClassVar[Collection[str]] = ()
    # Whether the model is the same on any number of threads, and is trained sooner on more.
    scales_with_threads: ClassVar[bool] = False
    # Whether it trains outside the GIL, and several threads of one process may do so at once.
    runs_on_threads: ClassVar[bool] = False

    def is_for(self, estimator: Any) -> bool:
        return is_one_of(estimator, self.module, self.classes)

    @abstractmethod
    def refusal(self, estimator: Any, settings: Settings) -> str | None:
        """Say why a candidate can't share work."""

    @abstractmethod
    def keys(self, settings: Mapping[str, Hashable]) -> SharingKeys:
        """Key a candidate, given a key for each of its settings that may differ from another's."""

    @abstractmethod
    def fit(self, group: FitGroup) -> Iterator[SharedFit]:
        """Train, and yield each candidate, the longest last. It is scored before this goes on.

        Candidates that are left out have run past their timeout. After an exception, each
        candidate gets a fit of its own, which succeeds or gives its own error.
        """

    def derived_settings(self, settings: Settings) -> Settings:
        """Return what its library works out from some settings, and `keys` must be given too."""
        return {}

    def relative_cost(self, settings: Settings) -> float:
        """Guess a factor of a fit's time, beyond its depth and its number of trees or rounds."""
        return 1

    def before_fits(self, device: str) -> None:  # noqa: B027 (it is optional)
        """Do what its library needs before every task, shared or not."""


def is_one_of(estimator: Any, module: str, classes: Collection[str]) -> bool:
    """Whether it is of one of a module's classes. A subclass is not: it could change any step."""
    name = type(estimator).__name__
    return name in classes and type(estimator) is getattr(sys.modules.get(module), name, None)


def is_count(value: Any, least: int = 1) -> bool:
    return isinstance(value, Integral) and int(value) >= least


def usual_refusal(
    settings: Settings, allowed: Collection[str], count: str, off: Collection[str] = ()
) -> str | None:
    """Refuse all but the `allowed` parameters, a `count` above 0, and those that are `off`."""
    if others := [
        name
        for name, value in settings.items()
        if name not in allowed and name != count and (name not in off or value)
    ]:
        return f"{min(others)} is set"
    if functions := [name for name, value in settings.items() if callable(value)]:
        return f"{functions[0]} is a function"
    if not isinstance(settings.get("random_state", 0), Integral):
        return "random_state is not a whole number"
    if not is_count(settings.get(count)):
        return f"{count} is not a whole number above zero"
    return None


def refusal_of_values(settings: Settings, **allowed: Collection[Any]) -> str | None:
    """Refuse a parameter that has none of the values listed for it."""
    for name, values in allowed.items():
        if settings.get(name) not in tuple(values):
            return f"{name} is {settings.get(name)}"
    return None


def split_off_final(model: Any) -> tuple[str, Any]:
    """Return the prefix of the parameters of a Pipeline's last step, and that step.

    It opens only one Pipeline, and no subclass, which could change any step.
    """
    if type(model) is not Pipeline or not model.steps:
        return "", model
    name, final = model.steps[-1]
    return f"{name}__", final


class OpenedModel(NamedTuple):
    """The parts of a model that can share work, and the prefixes of their parameters.

    A `TransformedTargetRegressor` may go round the whole `pipeline`, or round its `final` step.
    `fit_prefix` leads the parameters of `fit` that the final step gets.
    """

    outer_target: Any
    pipeline: Pipeline | None
    inner_target: Any
    final: Any
    pipeline_prefix: str
    final_prefix: str
    fit_prefix: str


def opened(model: Any) -> OpenedModel:
    outer_target = None
    if _transforms_target(model) and _has_first_steps(model.regressor):
        outer_target = model
        model = model.regressor
    fit_prefix, final = split_off_final(model)
    pipeline_prefix = "regressor__" if outer_target else ""
    final_prefix = pipeline_prefix + fit_prefix
    inner_target = None
    if _transforms_target(final):
        inner_target = final
        final = final.regressor
        final_prefix += "regressor__"
    pipeline = model if fit_prefix else None
    return OpenedModel(
        outer_target, pipeline, inner_target, final, pipeline_prefix, final_prefix, fit_prefix
    )


def _transforms_target(model: Any) -> bool:
    is_wrapper = is_one_of(model, "sklearn.compose", ["TransformedTargetRegressor"])
    return is_wrapper and hasattr(model.regressor, "predict")


def _has_first_steps(model: Any) -> bool:
    return type(model) is Pipeline and len(model.steps) > 1


def without(params: Mapping[str, Hashable], names: Collection[str]) -> Hashable:
    """Return a key that is made of all the parameters but some."""
    return frozenset((name, value) for name, value in params.items() if name not in names)
