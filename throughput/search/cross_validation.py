"""The trainer of an estimator's candidates, with the scores that scikit-learn would give."""

import copy
import logging
import math
import pickle
import random
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from time import perf_counter
from typing import Any, NamedTuple, NoReturn, Protocol, Self

import cloudpickle
import joblib
import numpy as np
import sklearn
import tblib

# What scikit-learn's own searches call for each fit. CI runs it on the oldest and newest versions.
from sklearn.model_selection._validation import _fit_and_score

from throughput.data.dataset import size_of
from throughput.errors import Failure
from throughput.local.fork_server import Preload
from throughput.machine.environment import ESTIMATOR_LIBRARIES
from throughput.models.targets import NumberedClasses
from throughput.records.run import Fitted
from throughput.search.caught_warnings import CallersFilters, CaughtWarning
from throughput.search.sharing import FitGroup, split_off_final
from throughput.search.sharing.planner import TaskPlanner, all_strategies, build, refusal_for_data
from throughput.search.tasks import TIMED_OUT, Cancelled, FitResult, FitTask, Fold, Sharing, Trainer
from throughput.workloads.layout_params import own_name, parts_of, thread_settings

_MAX_CACHED_FOLDS = 32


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
    """How fits are scored. Work can be shared only if the scorer `needs_only_predictions`."""

    scorer: Any
    error_score: Any
    needs_only_predictions: bool
    return_train_score: bool = False


class CrossValidation(Trainer):
    """Fits and scores an estimator's candidates on folds.

    `wrapper` goes round each model. Unseeded models get `seed` plus the number of their fold.
    """

    def __init__(
        self,
        estimator: Any,
        folds: Folds,
        scoring: Scoring,
        wrapper: type | None = None,
        seed: int = 0,
    ) -> None:
        self.estimator, self.folds, self.data_bytes = estimator, folds, folds.size_bytes
        self.strategies = {strategy.name: strategy for strategy in all_strategies()}
        self._scoring, self._wrapper, self._seed = scoring, wrapper, seed
        self._config = sklearn.get_config()
        self._filters: CallersFilters | None = CallersFilters()
        self._scoring_lock: AbstractContextManager[Any] = nullcontext()
        self._cached_folds: dict[int, Fold] = {}
        self._cached_by_strategies: dict[Hashable, Any] = {}

    def planner(self) -> TaskPlanner:
        """Return what makes this trainer's tasks."""
        refusal = refusal_for_data(self.folds.y, self.folds.fit_params)
        if not self._scoring.needs_only_predictions:
            refusal = "a scorer is a custom callable, which may need the model itself"
        elif self._wrapper not in (None, NumberedClasses):
            refusal = "the target is shifted for each fit"
        strategies = self.strategies.values()
        return TaskPlanner(self.estimator, strategies, refusal, bool(self.folds.fit_params))

    def preload(self) -> Preload:
        """Name the installed libraries that the estimator is made of."""
        modules = {type(part).__module__ for part in parts_of(self.estimator).values()}
        known = {name for name in modules if name.partition(".")[0] in ESTIMATOR_LIBRARIES}
        return Preload(modules=(__name__, type(self.folds).__module__, *sorted(known)))

    def copy(self) -> Self:
        other = copy.copy(self)
        other._cached_folds, other._cached_by_strategies = {}, {}
        return other

    def in_caller(self, scoring_lock: AbstractContextManager[Any] | None = None) -> Self:
        """Return a copy for this process, where the warnings need not be passed on.

        With a `scoring_lock`, it is one of several threads. It then has its own data, since pandas
        and scipy may write to what they are given.
        """
        other = self.copy()
        other._filters = None
        if scoring_lock:
            other.folds, other._scoring_lock = pickle.loads(pickle.dumps(self.folds)), scoring_lock
        return other

    def train(self, task: FitTask, is_cancelled: Callable[[], bool]) -> list[FitResult]:
        with ExitStack() as stack:
            for strategy in self.strategies.values():
                stack.enter_context(strategy.around_fits(task.device))
            caught = stack.enter_context(self._filters.in_force()) if self._filters else []
            stack.enter_context(sklearn.config_context(**self._config))
            # The task's threads are threads: an `n_jobs` of a step must not start processes.
            stack.enter_context(joblib.parallel_config(backend="threading"))
            first, *others = self._train(task, is_cancelled, caught)
        return [first._replace(warnings=tuple(caught)), *others]

    def _train(
        self, task: FitTask, is_cancelled: Callable[[], bool], caught: list[CaughtWarning]
    ) -> list[FitResult]:
        if task.sharing:
            try:
                return self._train_together(task, task.sharing, is_cancelled)
            except Exception:
                logging.getLogger("throughput").debug("Work could not be shared.", exc_info=True)
                caught.clear()
        results = []
        for candidate in task.candidates:
            if is_cancelled():
                raise Cancelled
            results.append(self._train_alone(task, candidate))
        return results

    def _train_alone(self, task: FitTask, candidate: int) -> FitResult:
        start = perf_counter()
        try:
            model = self._configured(task, candidate)
            model = self._wrapper(model) if self._wrapper else model
            scores = self._fit_and_score(model, self._fold(task.fold))
        except BaseException as error:  # A model's `sys.exit` too.
            if isinstance(error, KeyboardInterrupt) and not self._filters:
                raise  # In the caller it is the user's Ctrl-C.
            failed = FitResult.failed(
                candidate, task.fold, Failure.of(error), perf_counter() - start
            )
            return failed._replace(exception=_pickled_error(error))
        return _result(candidate, task.fold, perf_counter() - start, scores)

    def _train_together(
        self, task: FitTask, sharing: Sharing, is_cancelled: Callable[[], bool]
    ) -> list[FitResult]:
        def may_go_on(seconds: float) -> bool:
            if is_cancelled():
                raise Cancelled
            return seconds < (self.timeout_seconds or math.inf)

        key = None if sharing.data_key is None else (sharing, task.fold, task.threads, task.device)
        fold = self._fold(task.fold)
        models = [
            split_off_final(self._configured(task, candidate)) for candidate in task.candidates
        ]
        group = FitGroup(
            estimators=dict(zip(task.candidates, (final for _, _, final in models), strict=True)),
            earlier_steps=models[0][0],
            fold=fold,
            numbers_classes=self._wrapper is NumberedClasses,
            may_go_on=may_go_on,
            cached=lambda make: self._cached(key, make),
        )
        by_row_number, results = fold._replace(X=np.arange(len(fold.y))[:, None]), {}
        for fit in self.strategies[sharing.strategy].fit(group):
            start = perf_counter()
            scores = self._fit_and_score(fit.stand_in, by_row_number)
            if fit.stand_in.error:  # A plain fit may well be able to predict.
                raise fit.stand_in.error
            scores["fit_time"] = fit.fit_seconds
            scores["score_time"] += fit.predict_seconds
            seconds = fit.fit_seconds + fit.predict_seconds + perf_counter() - start
            results[fit.candidate] = _result(fit.candidate, task.fold, seconds, scores)
        return [
            results.get(candidate) or FitResult.failed(candidate, task.fold, TIMED_OUT)
            for candidate in task.candidates
        ]

    def _configured(self, task: FitTask, candidate: int) -> Any:
        """Return a candidate with the task's threads and device, and a seed if it needs one."""
        # Some estimators draw from a generator that is their seed whenever they are asked for their
        # parameters. So the questions go to a second copy.
        model, to_ask = (build(self.estimator, task.candidates[candidate]) for _ in range(2))
        chosen: dict[str, Any] = thread_settings(to_ask, task.threads) if task.threads else {}
        if task.device == "cuda":
            chosen |= {key: "cuda" for key in to_ask.get_params() if own_name(key) == "device"}
        seed = seed_for_fold(self._seed, task.fold, globally=self.owns_process)
        for prefix, part in parts_of(to_ask).items():
            # scikit-learn's own would draw from NumPy's generator, which threads share.
            is_own = type(part).__module__.startswith("sklearn.")
            if is_own and part.get_params(deep=False).get("random_state", 0) is None:
                chosen[f"{prefix}random_state"] = seed
        return model.set_params(**chosen)

    def _cache_size(self) -> int:
        """A cached fold holds up to 8 times the data, and the cache a quarter of the memory."""
        return min(
            max(1, self.memory_limit_bytes // (32 * max(1, self.data_bytes))), _MAX_CACHED_FOLDS
        )

    def _fold(self, number: int) -> Fold:
        if number not in (cache := self._cached_folds):
            if len(cache) >= self._cache_size():
                cache.popitem()  # Folds come round in turn, so the newest is needed last.
            cache[number] = self.folds.fold(number)
        return cache[number]

    def _cached(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key is None:
            return make()
        cache = self._cached_by_strategies
        if key not in cache and len(cache) >= self._cache_size():
            del cache[next(iter(cache))]
        cache[key] = cache.pop(key) if key in cache else make()  # It is now the most recently used.
        return cache[key]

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


def seed_for_fold(search_seed: int, fold: int, globally: bool) -> int:
    """Return a fold's seed. With `globally`, also seed NumPy's generator and Python's with it."""
    seed = (search_seed + fold) % 2**32
    if globally:
        np.random.seed(seed)
        random.seed(seed)
    return seed


def raise_pickled(exception: bytes) -> NoReturn:
    """Raise a fit's exception again, with the traceback that it had."""
    error, traceback = pickle.loads(exception)
    raise error.with_traceback(traceback.as_traceback())


def _pickled_error(error: BaseException) -> bytes | None:
    """Pickle an exception with its traceback, unless it could not be read back."""
    with suppress(Exception):
        pickled = bytes(cloudpickle.dumps((error, tblib.Traceback(error.__traceback__))))
        pickle.loads(pickled)
        return pickled
    return None


def _result(candidate: int, fold: int, seconds: float, scores: dict[str, Any]) -> FitResult:
    stored = {name: scores[name] for name in ("fit_time", "score_time")}
    if isinstance(score := scores["test_scores"], int | float):
        stored["test_score"] = score if math.isfinite(score) else None
    return FitResult(Fitted(candidate, fold, seconds, stored), scores=scores)
