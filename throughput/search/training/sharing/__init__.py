"""Work that several candidates of a search can share, with exactly the same scores.

There are three ways to share, and they combine. A Pipeline's first steps are fitted once for each
fold (`steps`). Candidates that are the same model are trained once (`duplicates`). And a
`SharingStrategy` for the final estimator lets one fit answer for several candidates, as a forest of
100 trees does for a forest of its first 50.

To add a strategy, write a module in this package with a subclass of `SharingStrategy`, and list the
class in that module's `STRATEGIES`. The planner finds it there. `forests` is a short example. Add
the strategy's examples to `tests/support/strategies.py`, so that its scores are compared with those
of plain fits.

If the estimator can't be grown a few members at a time, set `can_stop = False`, train the longest
candidate with `group.data.fit`, and predict from its first members, as `catboost` does. Subclass
`boosting.BoostingStrategy` only to give a booster screens and early stopping as well.

A search uses a strategy in four steps:

- In the caller, `refusal` is asked about each candidate. A strategy must refuse whatever it does
  not know to be exact. A refused candidate gets a plain fit.
- `keys` returns the `SharingKeys` of each candidate that was not refused. Candidates with equal fit
  keys become one task for each fold.
- In a worker, `fit` gets a task's candidates and fold as a `FitGroup`. It trains, and yields a
  `SharedFit` for each candidate.
- scikit-learn's own scorer scores each `SharedFit`, through its `predict`.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from numbers import Integral
from typing import Any, ClassVar, NamedTuple

from msgspec import Struct
from sklearn.pipeline import Pipeline

from throughput.search.training.sharing.steps import FoldData, Part

# The parameters of a candidate's final estimator that are not None, with no Pipeline's prefix.
Settings = Mapping[str, Any]
# Called as `predict("predict_proba", "test")`. It returns what that method of the candidate's own
# fitted estimator would return for that part of the fold.
Predict = Callable[[str, Part], Any]


class SharingKeys(NamedTuple):
    """Two keys that say which other candidates a candidate can share work with.

    The keys are only compared for equality, and `key_without` makes most of them. The planner
    itself keeps apart candidates of different classes, or with different earlier Pipeline steps.
    """

    # Candidates with equal `fit` keys are in one `FitGroup`, so one fit must answer for them all.
    fit: Hashable
    # Tasks with equal `data` keys, on the same fold, may get one object from `FitGroup.cached`.
    # So this key must hold every setting that the object depends on. With None, nothing is cached.
    data: Hashable | None = None


class FitGroup(Struct, frozen=True):
    """What `SharingStrategy.fit` is given: candidates with equal fit keys, and one fold's data."""

    # Each candidate's unfitted final estimator, by the candidate's number. Its threads, device and
    # seed are set. The estimators belong to this task, so a strategy may change and fit them.
    estimators: Mapping[int, Any]
    # The fold, after any earlier steps of a Pipeline. Train on `data.X`, `data.y` and
    # `data.weights`, and predict `data.features(part)`. Other tasks use these too: never write on
    # them. `data.fit(estimator)` makes a plain fit, on a copy if one is needed.
    data: FoldData
    # `may_go_on(seconds)` takes the seconds of training so far, and returns whether they are within
    # the timeout. It raises if the task has been cancelled. Call it between rounds of training.
    may_go_on: Callable[[float], bool]
    # `cached(make, size_bytes)` returns `make()`, or the object that an earlier task made for the
    # same fold and data key. `size_bytes` is a guess at that object's size. Call it at most once.
    cached: Callable[[Callable[[], Any], float], Any]
    # The memory that the worker may count on.
    memory_limit_bytes: int
    # Idle CPUs that a fit may add to the estimator's own threads, if its model does not depend on
    # their number.
    spare_threads: int = 0
    # To be called in place of `cached`, for an object that takes a GPU's memory.
    cached_on_card: Callable[[Callable[[], Any], float], Any] = lambda make, size_bytes: make()

    def in_order_of(self, param: str) -> list[tuple[int, Any]]:
        """Return each candidate's number and estimator, sorted by `param`, the smallest first."""
        return sorted(self.estimators.items(), key=lambda item: getattr(item[1], param))


class SharedFit(NamedTuple):
    """What `SharingStrategy.fit` yields for each candidate: its predictions and its times."""

    # The candidate's number, which is its key in `FitGroup.estimators`.
    candidate: int
    # `predict(method, part)` must return exactly what the candidate's own fitted estimator would
    # from `method(data.features(part))`. It is called only until the next candidate is asked for.
    predict: Predict
    # The time that a fit of this candidate alone would have taken.
    fit_seconds: float
    # Time that has already gone into its test predictions. It is added to the time of scoring.
    predict_seconds: float = 0
    # A fitted estimator that contains the candidate's model, if there is one. The scorer gets its
    # `classes_` and the same choice of methods, but the predictions always come from `predict`.
    model: Any = None


class SharingStrategy(ABC):
    """A way for one fit of a final estimator to answer for several candidates.

    The estimator may stand alone or end a Pipeline. A subclass must set `name`, `module` and
    `classes`, and write `refusal`, `keys` and `fit`. The rest is optional. A boosting library
    should subclass `boosting.BoostingStrategy`, which adds screens and early stopping.

    One instance is made in the caller, with no arguments, and is pickled to the workers. It serves
    every search, so it should hold no state. Every search imports its module, so import a library
    that the user may lack, or may not have loaded, only inside the methods.
    """

    # A name that no other strategy has. A task names its strategy by it.
    name: ClassVar[str]
    # The estimators that it is for: the public module that has them, such as "sklearn.ensemble",
    # and the names of their classes.
    module: ClassVar[str]
    classes: ClassVar[Collection[str]]

    # For reports: what a candidate gets in place of a fit of its own, such as "the first trees of a
    # larger forest". Set it if several candidates can have the same fit key.
    saves: ClassVar[str] = ""
    # For reports: what `FitGroup.cached` holds, such as "a fold's binned data".
    reuses: ClassVar[str] = ""

    # Whether the cached object is so slow to build that its tasks should all stay on one worker.
    has_costly_data: ClassVar[bool] = False
    # Whether `fit` is quicker than a plain fit even for one candidate, as by predicting only once.
    # If not, a candidate with nothing to share gets a plain fit.
    helps_alone: ClassVar[bool] = False
    # Whether `fit` calls `FitGroup.may_go_on` as it trains, and so can hold each candidate to a
    # timeout. If not, the strategy is not used in a search that has a timeout.
    can_stop: ClassVar[bool] = True
    # The parameters of the estimator's `fit` that the strategy follows, from `data.fit_params`. It
    # is not used in a search that gives any other. If the estimator's `fit` names `sample_weight`,
    # that counts as listed, so the strategy must pass `data.weights` on.
    fit_params: ClassVar[Collection[str]] = ()

    # These two help to choose the workers and threads of a cross-validation.
    # Whether the model is the same on any number of threads, and is trained sooner on more.
    scales_with_threads: ClassVar[bool] = False
    # Whether it trains outside the GIL, and several threads of one process may do so at once. What
    # such a strategy caches may also be kept for later cross-validations of the same data.
    runs_on_threads: ClassVar[bool] = False

    def is_for(self, estimator: Any) -> bool:
        """Whether an estimator's class is exactly one of `classes`."""
        return is_one_of(estimator, self.module, self.classes)

    @abstractmethod
    def refusal(self, estimator: Any, settings: Settings) -> str | None:
        """Return why a candidate can't share work, such as "oob_score is set", or None if it can.

        The reason is shown in reports. Allow only the parameters that are known to be safe, as
        `usual_refusal` does, so that one which a later version of the library adds is refused.

        Read the candidate's values from `settings`. `estimator` has the candidate's class and inner
        estimators, but its numbers and strings may be those of another candidate.
        """

    @abstractmethod
    def keys(self, settings: Mapping[str, Hashable]) -> SharingKeys:
        """Return a candidate's keys, which decide the candidates that it is trained with.

        The values of `settings` are only tokens that are equal where the real values are. So choose
        among the settings by name, and assume no name is there: the planner also calls this with a
        single setting. The usual fit key is `key_without(settings, names)`, with the names of the
        parameters in which one fit's candidates may differ.
        """

    @abstractmethod
    def fit(self, group: FitGroup) -> Iterator[SharedFit]:
        """Train a group's candidates as one, and yield a `SharedFit` for each, the longest last.

        Each is scored before the next is asked for, so one model may go on growing between them.
        Reports count the last as trained, and the others as saved. A candidate that is not yielded
        is taken to have run past its timeout.

        Raise `steps.NotShared`, with a reason, if the data shows that the work can't be shared.
        After that or any other exception, each candidate gets a fit of its own, which succeeds or
        gives its own error.
        """

    def derived_settings(self, settings: Settings) -> Settings:
        """Return hashable facts that follow from a candidate's real values, for `keys` to get too.

        For example, CatBoost has other defaults below 200 iterations, so its strategy returns
        whether the model is that long.
        """
        return {}

    def relative_cost(self, settings: Settings) -> float:
        """Guess a factor of a candidate's time to fit, so that the longest tasks can start first.

        The planner already multiplies by `n_estimators`, `max_iter` and `max_depth`. This is asked
        of refused candidates too, so it must not raise on an invalid value.
        """
        return 1

    def before_fits(self, device: str) -> None:  # noqa: B027 (it is optional)
        """Prepare the library on the thread that is about to run a task on "cpu" or "cuda".

        It is called before every task, even one that shares nothing or is of another library.
        """


def is_one_of(estimator: Any, module: str, classes: Collection[str]) -> bool:
    """Whether an estimator's class is exactly one of the named classes of a module.

    A subclass does not count, since it could change any step. The module is never imported here.
    """
    name = type(estimator).__name__
    return name in classes and type(estimator) is getattr(sys.modules.get(module), name, None)


def is_count(value: Any, least: int = 1) -> bool:
    """Whether a value is a whole number that is at least `least`."""
    return isinstance(value, Integral) and int(value) >= least


def usual_refusal(
    settings: Settings, allowed: Collection[str], count: str, off: Collection[str] = ()
) -> str | None:
    """Return the reason to refuse a candidate on the grounds that most strategies have, or None.

    The `allowed` parameters may have any value but a function. The parameter that `count` names
    must be a whole number above zero, and those in `off` must be false. No other may be set.
    `random_state` must be a whole number, if it is set.
    """
    not_allowed = [
        name
        for name, value in settings.items()
        if name not in allowed and name != count and (name not in off or value)
    ]
    if not_allowed:
        return f"{min(not_allowed)} is set"

    functions = [name for name, value in settings.items() if callable(value)]
    if functions:
        return f"{functions[0]} is a function"
    if not isinstance(settings.get("random_state", 0), Integral):
        return "random_state is not a whole number"
    if not is_count(settings.get(count)):
        return f"{count} is not a whole number above zero"
    return None


def refusal_of_values(settings: Settings, **allowed: Collection[Any]) -> str | None:
    """Return the reason to refuse a parameter that has none of its allowed values, or None.

    Each keyword is a parameter with its values, as in `kernel=["linear", "rbf"]`. List None to
    allow the parameter to be unset.
    """
    for name, values in allowed.items():
        if settings.get(name) not in tuple(values):
            return f"{name} is {settings.get(name)}"
    return None


def split_off_final(model: Any) -> tuple[str, Any]:
    """Return the parameter prefix of a Pipeline's last step, such as "svc__", and that step.

    Any other model is returned as it is, with an empty prefix. Only one Pipeline is opened, and no
    subclass, which could change any step.
    """
    if type(model) is not Pipeline or not model.steps:
        return "", model
    name, final = model.steps[-1]
    return f"{name}__", final


class OpenedModel(NamedTuple):
    """The parts of a model that can share work, and the prefixes of their parameters."""

    # A `TransformedTargetRegressor` that goes round the whole Pipeline, or None.
    outer_target: Any
    pipeline: Pipeline | None
    # A `TransformedTargetRegressor` that goes round the final estimator alone, or None.
    inner_target: Any
    # The estimator inside all of those. A plain estimator is its own.
    final: Any
    # What leads the names of the Pipeline's and the final estimator's parameters in `set_params`.
    pipeline_prefix: str
    final_prefix: str
    # What leads the names of the parameters of `fit` that the last step gets.
    fit_prefix: str


def open_model(model: Any) -> OpenedModel:
    """Take a model apart into its final estimator and the Pipeline and wrappers round that."""
    outer_target = None
    if _transforms_target(model) and _has_first_steps(model.regressor):
        outer_target = model
        model = model.regressor

    fit_prefix, final = split_off_final(model)
    pipeline = model if fit_prefix else None
    pipeline_prefix = "regressor__" if outer_target else ""
    final_prefix = pipeline_prefix + fit_prefix

    inner_target = None
    if _transforms_target(final):
        inner_target = final
        final = final.regressor
        final_prefix += "regressor__"

    return OpenedModel(
        outer_target, pipeline, inner_target, final, pipeline_prefix, final_prefix, fit_prefix
    )


def _transforms_target(model: Any) -> bool:
    """Whether a model is a `TransformedTargetRegressor` that has been given a regressor."""
    is_wrapper = is_one_of(model, "sklearn.compose", ["TransformedTargetRegressor"])
    return is_wrapper and hasattr(model.regressor, "predict")


def _has_first_steps(model: Any) -> bool:
    """Whether a model is a plain Pipeline with at least one step before its last."""
    return type(model) is Pipeline and len(model.steps) > 1


def key_without(params: Mapping[str, Hashable], names: Collection[str]) -> Hashable:
    """Return a hashable key of all the `params` except those in `names`, for `SharingKeys`."""
    return frozenset((name, value) for name, value in params.items() if name not in names)
