"""Cross-validation of an estimator's candidates, with the scores that scikit-learn would give."""

import copy
import logging
import math
import pickle
import random
import sys
import traceback
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self

import cloudpickle
import joblib
import numpy as np
import sklearn
from sklearn.base import clone

# What scikit-learn's own searches call for each fit. CI runs it on the oldest and newest versions.
from sklearn.model_selection._validation import _fit_and_score

from throughput.data.dataset import size_of
from throughput.errors import Failure, describe
from throughput.local.fork_server import Preload
from throughput.models.targets import NumberedClasses
from throughput.records.run import Fitted
from throughput.search import allow_list
from throughput.search.relay import CallersFilters
from throughput.search.work import FitResult, Trainer, Unit
from throughput.workloads.layout_params import own_name, parts_of, thread_settings

if TYPE_CHECKING:
    from throughput.search.sharing import SharedWork

# Parameters that a fit's time is roughly in proportion to, with the value to assume for None.
_COSTLY = {"n_estimators": 100, "max_iter": 100, "max_depth": 8, "num_parallel_tree": 1}
_MAX_CACHED_FOLDS = 32
_LIBRARIES = ("catboost", "imblearn", "lightgbm", "sklearn", "xgboost")


class Fold(NamedTuple):
    """The parameters, like `X` and `y`, are for all of the rows."""

    X: Any
    y: Any
    train: Any
    test: Any
    fit_params: Mapping[str, Any]
    score_params: Mapping[str, Any]


class Folds(Protocol):
    """A search's data. `size_bytes` is that of one fold's `X`, or 0 if it is not known."""

    @property
    def y(self) -> Any: ...
    @property
    def splits(self) -> Sequence[tuple[Any, Any]]: ...
    @property
    def fit_params(self) -> Mapping[str, Any]: ...
    @property
    def size_bytes(self) -> int: ...

    def fold(self, number: int) -> Fold: ...


class Arrays(NamedTuple):
    """Data that every fold takes as it is."""

    X: Any
    y: Any
    splits: Sequence[tuple[Any, Any]]
    fit_params: Mapping[str, Any]
    score_params: Mapping[str, Any]

    @property
    def size_bytes(self) -> int:
        with suppress(AttributeError):  # It is no frame, array or sparse matrix.
            return size_of(self.X)
        return 0

    def fold(self, number: int) -> Fold:
        return Fold(self.X, self.y, *self.splits[number], self.fit_params, self.score_params)


class Scoring(NamedTuple):
    """A scorer `is_plain` if it wants nothing of a model but its predictions."""

    scorer: Any
    error_score: Any
    is_plain: bool
    return_train_score: bool = False


class CrossValidation(Trainer):
    """`wrapper` goes round each model. Unseeded models get `seed` plus the number of their fold."""

    arrays: Folds

    def __init__(
        self,
        estimator: Any,
        candidates: Sequence[Mapping[str, Any]],
        arrays: Folds,
        scoring: Scoring,
        wrapper: type | None = None,
        seed: int = 0,
    ) -> None:
        self.arrays, self.data_bytes = arrays, arrays.size_bytes
        self._estimator, self._candidates, self._scoring = estimator, candidates, scoring
        self._wrapper, self._seed = wrapper, seed
        self._config = sklearn.get_config()
        xgboost = sys.modules.get("xgboost")
        self._verbosity = xgboost.get_config()["verbosity"] if xgboost else None
        self._filters: CallersFilters | None = CallersFilters()
        self._scoring_lock: AbstractContextManager[Any] = nullcontext()
        self._folds: dict[int, Fold] | None = None
        self._shared: SharedWork | None = None

    def units(self, done: Collection[tuple[int, int]] = ()) -> Iterator[Unit]:
        """Group candidates that differ only in rounds. `done` holds candidate and fold."""
        arrays = self.arrays
        may_share = (
            self._scoring.is_plain
            and self._wrapper in (None, NumberedClasses)
            and allow_list.search_may_share(arrays.fit_params, arrays.y)
        )
        groups: dict[object, list[int]] = defaultdict(list)
        matrices: dict[object, int] = {}
        facts = []
        for at, (model, settings) in enumerate(self.settings()):
            params, keys = self._candidates[at], None
            if may_share:
                keys = allow_list.sharing_keys(model, settings, params, arrays.fit_params)
            groups[keys.booster if keys else at].append(at)
            matrix = matrices.setdefault(keys.matrix, len(matrices)) if keys else None
            facts.append((_cost(settings), matrix))
        for group in groups.values():
            for fold in range(len(arrays.splits)):
                if left := tuple(at for at in group if (at, fold) not in done):
                    yield Unit(left, fold, max(facts[at][0] for at in left), facts[left[0]][1])

    def settings(self) -> Iterator[tuple[Any, dict[str, Any]]]:
        """Yield a model of each candidate's build, and the candidate's own deep parameters.

        Making a model takes a millisecond. So candidates that set the same parameters to plain
        values share one, which also shows that those parameters exist.
        """
        known: dict[tuple[str, ...], tuple[Any, dict[str, Any]]] = {}
        for at, params in enumerate(self._candidates):
            is_plain = all(
                isinstance(value, int | float | np.number | None)
                or (isinstance(value, str) and value not in ("passthrough", "drop"))
                for value in params.values()
            )
            if is_plain and (found := known.get(tuple(params))):
                yield found[0], found[1] | dict(params)
                continue
            model = self.model(at)
            yield model, (settings := model.get_params())
            if is_plain and None not in params.values():
                known[tuple(params)] = model, settings

    def runs_only_xgboost(self, units: Iterable[Unit]) -> bool:
        """Whether all of it is shared boosting, with no step of a Pipeline before it."""
        return (
            all(unit.matrix is not None for unit in units)
            and allow_list.split_off_booster(self._estimator)[1] is self._estimator
            and np.ndim(self.arrays.y) == 1
        )

    def twin(self, scoring_lock: AbstractContextManager[Any]) -> Self:
        """Return one for a thread of the caller, whose warnings are the caller's own.

        It has its own data, since pandas and scipy may write to what they are given.
        """
        twin = copy.copy(self)
        twin.arrays = pickle.loads(pickle.dumps(self.arrays))
        twin._filters, twin._scoring_lock = None, scoring_lock
        return twin

    def preload(self) -> Preload:
        """Name the installed libraries that the estimator is made of."""
        modules = {type(part).__module__ for part in parts_of(self._estimator).values()}
        known = {name for name in modules if name.partition(".")[0] in _LIBRARIES}
        sharing = ["throughput.search.sharing"] * any(name.startswith("xgboost") for name in known)
        return Preload(modules=(__name__, type(self.arrays).__module__, *sorted(known), *sharing))

    def model(self, candidate: int) -> Any:
        """Return a candidate as the user asked for it."""
        return clone(self._estimator).set_params(**clone(self._candidates[candidate], safe=False))

    def train(self, unit: Unit) -> list[FitResult]:
        with ExitStack() as stack:
            if self._verbosity is not None and "xgboost" in sys.modules:
                from throughput.workloads.boosting import require_usable_gpu, warning_in_python

                stack.enter_context(warning_in_python(self._verbosity))
                if self.device == "cuda":
                    require_usable_gpu()
            caught = stack.enter_context(self._filters.in_force()) if self._filters else []
            stack.enter_context(sklearn.config_context(**self._config))
            # The layout's threads are threads: an `n_jobs` of a step must not start processes.
            stack.enter_context(joblib.parallel_config(backend="threading"))
            first, *others = self._train(unit, caught)
        return [first._replace(warnings=tuple(caught)), *others]

    def _train(self, unit: Unit, caught: list[Any]) -> list[FitResult]:
        if unit.matrix is not None:
            try:
                return self._train_together(unit)
            except Exception:
                # Each now gets a fit of its own, which succeeds or gives its own error.
                logging.getLogger("throughput").debug("Work could not be shared.", exc_info=True)
                caught.clear()
        return [self._train_alone(candidate, unit.fold) for candidate in unit.candidates]

    def _cache_size(self) -> int:
        """A cached fold holds up to 8 times the data, and the cache a quarter of the memory."""
        return min(max(1, self.room_bytes // (32 * max(1, self.data_bytes))), _MAX_CACHED_FOLDS)

    def _fold(self, number: int) -> Fold:
        folds = self._folds = self._folds or {}
        if number not in folds:
            if len(folds) >= self._cache_size():
                folds.popitem()  # Folds come round in turn, so the newest is needed last.
            folds[number] = self.arrays.fold(number)
        return folds[number]

    def _placed(self, candidate: int, fold: int) -> Any:
        # Each time that xgboost gives its parameters, it draws from a generator that is its seed.
        model, twin = self.model(candidate), self.model(candidate)
        chosen: dict[str, Any] = thread_settings(twin, self.threads)
        if self.device == "cuda":
            chosen |= {key: "cuda" for key in twin.get_params() if own_name(key) == "device"}
        seed = (self._seed + fold) % 2**32
        for prefix, part in parts_of(twin).items():
            # scikit-learn's own would draw from NumPy's generator, which threads share.
            is_own = type(part).__module__.startswith("sklearn.")
            if is_own and part.get_params(deep=False).get("random_state", 0) is None:
                chosen[f"{prefix}random_state"] = seed
        if self.owns_process:
            np.random.seed(seed)
            random.seed(seed)
        return model.set_params(**chosen)

    def _train_alone(self, candidate: int, number: int) -> FitResult:
        self.stop_if_abandoned()
        start = perf_counter()
        try:
            model = self._placed(candidate, number)
            model = self._wrapper(model) if self._wrapper else model
            scores = self._fit_and_score(model, self._fold(number))
        except BaseException as error:  # A model's `sys.exit` too.
            record = Fitted(
                candidate,
                number,
                perf_counter() - start,
                error=describe(error),
                cause=Failure.of(error).cause,
            )
            return FitResult(record, exception=_portable(error))
        return _result(candidate, number, perf_counter() - start, scores)

    def _train_together(self, unit: Unit) -> list[FitResult]:
        from throughput.search.sharing import SharedWork

        self._shared = self._shared or SharedWork(self._cache_size(), self._wrapper is not None)
        fold = self._fold(unit.fold)
        models = {candidate: self._placed(candidate, unit.fold) for candidate in unit.candidates}
        deadline = perf_counter() + (self.timeout_seconds or math.inf)

        def goes_on() -> bool:
            self.stop_if_abandoned()
            return perf_counter() < deadline

        results = {}
        by_row_number = fold._replace(X=np.arange(len(fold.y))[:, None])
        for candidate, stand_in, fit_seconds in self._shared.prefixes(models, unit, fold, goes_on):
            start = perf_counter()
            scores = self._fit_and_score(stand_in, by_row_number)
            scores |= {
                "fit_time": fit_seconds,
                "score_time": scores["score_time"] + stand_in.seconds,
            }
            seconds = fit_seconds + stand_in.seconds + perf_counter() - start
            results[candidate] = _result(candidate, unit.fold, seconds, scores)
        late = Unit(tuple(each for each in unit.candidates if each not in results), unit.fold)
        return [*results.values(), *late.failed("it ran past its timeout")]

    def _fit_and_score(self, model: Any, fold: Fold) -> dict[str, Any]:
        scorer, error_score, _, return_train_score = self._scoring
        with self._scoring_lock:
            scores: dict[str, Any] = _fit_and_score(
                model,
                fold.X,
                fold.y,
                scorer=scorer,
                train=fold.train,
                test=fold.test,
                verbose=0,
                parameters=None,
                fit_params=fold.fit_params,
                score_params=fold.score_params,
                return_train_score=return_train_score,
                return_n_test_samples=True,
                return_times=True,
                error_score=error_score,
            )
        return scores


def _result(candidate: int, fold: int, seconds: float, scores: dict[str, Any]) -> FitResult:
    stored = {name: scores[name] for name in ("fit_time", "score_time")}
    if isinstance(score := scores["test_scores"], int | float):
        stored["test_score"] = score if math.isfinite(score) else None
    return FitResult(Fitted(candidate, fold, seconds, stored), scores=scores)


def _portable(error: BaseException) -> bytes | None:
    """Pickle an exception with its traceback as a note, if it can be read back."""
    with suppress(Exception):
        error.add_note("".join(["In the fit:\n", *traceback.format_tb(error.__traceback__)]))
        pickle.loads(pickled := bytes(cloudpickle.dumps(error)))
        return pickled
    return None


def _cost(settings: Mapping[str, Any]) -> float:
    values = (
        value if isinstance(value, int) and value > 0 else _COSTLY[name]
        for key, value in settings.items()
        if (name := own_name(key)) in _COSTLY
    )
    return float(math.prod(values))
