"""The trainer of an estimator's candidates, with the scores that scikit-learn would give."""

import copy
import logging
import math
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple, Protocol, Self

import joblib
import numpy as np
from msgspec.structs import replace

from throughput.data.dataset import size_of
from throughput.data.strings import with_equal_strings_merged
from throughput.errors import NeedsCaller, describe
from throughput.local.preload import Preload
from throughput.models.targets import NumberedClasses
from throughput.records.run import Fitted
from throughput.search.engine.card import give_way_if_full, may_give_way, this_card
from throughput.search.engine.tasks import (
    TIMED_OUT,
    Cancelled,
    FitResult,
    FitTask,
    Fold,
    Sharing,
    Trainer,
)
from throughput.search.training.early_stopping import (
    EarlyStopped,
    EarlyStopping,
    held_out_rows,
    is_boosted,
    rounds_of,
)
from throughput.search.training.predictions import predict_fold
from throughput.search.training.refit import REFIT, refit_early
from throughput.search.training.sharing import split_off_final
from throughput.search.training.sharing.fold_cache import FoldCache
from throughput.search.training.sharing.kept_work import KeptWork
from throughput.search.training.sharing.planner import (
    SearchFacts,
    TaskPlanner,
    all_strategies,
    build,
    is_plain,
)
from throughput.search.training.sharing.shared_fits import Room, Rooms, SharedFits
from throughput.search.training.sharing.steps import FoldData, NotShared, Rows
from throughput.search.training.sklearn_internals import fit_and_score, has_several_metrics, raising
from throughput.search.training.task_settings import TaskSettings, settings_for
from throughput.state import pickling
from throughput.state.caught_warnings import forget_caught
from throughput.state.libraries import is_library_code
from throughput.state.seeds import Seeds
from throughput.state.settings import without_autologging
from throughput.workloads.gpu_threads import is_out_of_memory
from throughput.workloads.layout_params import (
    THREAD_PARAMS,
    library_modules,
    own_name,
)

DUPLICATE = "the same model as another candidate"
# Caches may take this share of a worker's memory. A cached fold holds about 3 times the data.
_CACHE_SHARE, _FOLD_COPIES = 0.25, 3
_STORED = ("fit_time", "score_time", "rounds")
_SET_HERE = {*THREAD_PARAMS, "device", "random_state"}


class Folds(Protocol):
    """A search's data. `size_bytes` is that of one fold's `X`, or 0 if it is not known."""

    @property
    def X(self) -> Any: ...
    @property
    def y(self) -> Any: ...
    @property
    def splits(self) -> Sequence[tuple[Any, Any]]: ...
    @property
    def fit_params(self) -> Mapping[str, Any]: ...
    @property
    def score_params(self) -> Mapping[str, Any]: ...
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


def no_score(model: Any, X: Any, y: Any = None) -> float:
    """The scorer of fits of which only the predictions are wanted."""
    return 0.0


class Scoring(NamedTuple):
    """How fits are scored. Work can be shared only if the scorer `needs_only_predictions`.

    A result also has the test rows' predictions by `method`, if that is set, and the fitted model
    if it `returns_models`.
    """

    scorer: Any
    error_score: Any
    needs_only_predictions: bool
    return_train_score: bool = False
    method: str | None = None
    returns_models: bool = False

    @property
    def keeps_predictions(self) -> bool:
        """Whether there are both scores and predictions."""
        return bool(self.method) and self.scorer is not no_score

    @property
    def predicts_rows_again(self) -> bool:
        """Whether a Pipeline's steps may be given the very same rows more than once."""
        return self.return_train_score or has_several_metrics(self.scorer) or self.keeps_predictions

    def strict(self) -> "Scoring":
        """Return the same, but with every error raised."""
        return self._replace(scorer=raising(self.scorer), error_score="raise")


class CrossValidation(Trainer):
    """Fits and scores an estimator's candidates on folds.

    `wrapper` goes round each model. Unseeded models get `seed` plus the number of their fold.
    `callbacks` has, by candidate and fold, what scikit-learn gives a fit for its callbacks.
    """

    # What is kept of the folds that are not in use, if the memory has room for that much.
    max_cache_bytes = math.inf
    # The part of its process's memory, on the host and on a card, that this search may count on.
    memory_share = 1.0
    # Those of the candidates' values that are objects, and so may hold code.
    searched_objects: Sequence[Any] = ()
    watched_roots = ("the scorer",)
    early_stopping: EarlyStopping | None = None
    kept = KeptWork()

    def __init__(
        self,
        estimator: Any,
        folds: Folds,
        scoring: Scoring,
        wrapper: type | None = None,
        seed: Seeds = Seeds(),  # noqa: B008 (it is immutable)
        callbacks: Mapping[tuple[int, int], dict[str, Any]] | None = None,
    ) -> None:
        self.estimator, self.folds, self.data_bytes = estimator, folds, folds.size_bytes
        self.strategies = {strategy.name: strategy for strategy in all_strategies()}
        self.scoring = scoring
        self.wrapper = wrapper
        self._seed = seed
        self._callbacks = callbacks or {}
        self._forget()

    def roots(self) -> dict[str, Any]:
        folds = self.folds
        return {
            "the estimator": self.estimator,
            "a searched value": self.searched_objects,
            "the scorer": self.scoring.scorer,
            "a parameter of fit": (folds.fit_params, folds.score_params),
            "the data": (folds.X, folds.y),
            "a callback": self._callbacks,
        }

    def number_classes_outside(self) -> None:
        """Take a `NumberedClasses` off the last step, so that its model can share work.

        The earlier steps then see the numbers too, which matters only to the user's own.
        """
        prefix, final = split_off_final(self.estimator)
        if not isinstance(final, NumberedClasses):
            return
        if all(map(is_library_code, self.estimator.get_params().values())):
            step = {prefix.removesuffix("__"): final.estimator}
            self.estimator = build(self.estimator, step) if prefix else final.estimator
            self.wrapper = NumberedClasses

    def planner(self, memory_limit_bytes: float = math.inf, refusal: str = "") -> TaskPlanner:
        """Return what makes this trainer's tasks, for workers that each have about this memory.

        With a `refusal`, they share no work for that reason.
        """
        folds = self.folds
        if self._callbacks:
            refusal = "callbacks follow each fit"
        elif self.scoring.returns_models:
            refusal = "each fitted model is asked for"
        elif not self.scoring.needs_only_predictions:
            refusal = "a scorer is a custom callable, which may need the model itself"
        elif self.wrapper not in (None, NumberedClasses):
            refusal = "the target is shifted for each fit"
        all_folds_bytes = _FOLD_COPIES * len(folds.splits) * self.data_bytes
        facts = SearchFacts(
            y_shape=_shape_of(folds.y),
            fit_params=folds.fit_params,
            has_score_params=bool(folds.score_params),
            predicts_rows_again=self.scoring.predicts_rows_again,
            has_timeout=bool(self.timeout_seconds),
            has_large_folds=all_folds_bytes > self._cache_bytes(memory_limit_bytes),
            refusal=refusal,
            stops_early=bool(self.early_stopping),
            keeps_predictions=self.scoring.keeps_predictions,
        )
        return TaskPlanner(self.estimator, self.strategies.values(), facts)

    def before_workers(self) -> None:
        if isinstance(self.folds, Arrays):
            self.folds = self.folds._replace(X=with_equal_strings_merged(self.folds.X))

    def preload(self) -> Preload:
        """Name the installed libraries that the estimator is made of."""
        own = __name__, type(self.folds).__module__
        return Preload(modules=(*own, *library_modules(self.estimator)))

    def copy(self) -> Self:
        other = copy.copy(self)
        other._forget()
        return other

    def train(self, task: FitTask, is_cancelled: Callable[[], bool]) -> list[FitResult]:
        with ExitStack() as stack:
            stack.enter_context(without_autologging())
            for strategy in self.strategies.values():
                strategy.before_fits(task.device)
            if task.threads:  # They are threads: an `n_jobs` of a step must not start processes.
                stack.enter_context(joblib.parallel_config(backend="threading"))
            if task.fold == REFIT:
                return [refit_early(self.estimator, self.folds, task)]
            results = self._train(task, is_cancelled)
        first, *others = (results[number] for number in task.candidates)
        if self.in_worker and self.owns_process:
            first = first._replace(details=self.kept.new_steps())
        return [first, *others]

    def _forget(self) -> None:
        self._cache = FoldCache()
        self._card_cache = FoldCache()
        self._usual_settings: dict[Hashable, TaskSettings] = {}

    def _train(self, task: FitTask, is_cancelled: Callable[[], bool]) -> dict[int, FitResult]:
        shared, reason = task.sharing or Sharing(), task.reason
        results: dict[int, FitResult] = {}
        wanted = [number for number in task.candidates if number not in shared.duplicates]
        # Where the strategy declines the data, the steps may still be shared.
        strategies: list[str | None] = [shared.strategy] if shared.strategy else []
        if shared.stages or shared.predicts_once:
            strategies.append(None)
        for strategy in strategies:
            try:
                results |= self._train_together(task, wanted, strategy, reason, is_cancelled)
                break
            except NotShared as refusal:
                reason = str(refusal)
                forget_caught()
            except Exception as error:
                self._make_room_after(error)
                logging.getLogger("throughput").debug("Work could not be shared.", exc_info=True)
                reason = f"the shared fit raised {type(error).__name__}"
                forget_caught()
                break
        for number in sorted(
            task.candidates.keys() - results.keys(), key=shared.duplicates.__contains__
        ):
            original = results.get(shared.duplicates.get(number, number))
            if original and (_has_scores(original) or original.record.error == TIMED_OUT.reason):
                results[number] = _as_result_of(number, original, DUPLICATE)
            elif is_cancelled():
                raise Cancelled
            else:
                results[number] = self._train_alone(task, number, reason)
        return results

    def _train_alone(self, task: FitTask, candidate: int, reason: str) -> FitResult:
        start, options = perf_counter(), self._callbacks.get((candidate, task.fold), {})
        try:
            model = self._configured(task, candidate)
            fold = self._fold_for(model, task.fold)
            if fold.held_out is not None:
                model = self._stopped_early(model, held_out_rows(fold, self.wrapper))
            wrapped = self.wrapper(model) if self.wrapper else model
            scores = self._plain_scores(wrapped, fold, options)
        except BaseException as error:
            self._make_room_after(error)
            failure = self.failure(candidate, task.fold, error, perf_counter() - start)
            return failure._replace(exception=error)
        self._note_rounds(scores, wrapped)
        result = _result(candidate, task.fold, perf_counter() - start, scores, not_saved=reason)
        if self.scoring.returns_models:
            return result._replace(model=self._model_to_return(wrapped, task, candidate))
        return result

    def _model_to_return(self, fitted: Any, task: FitTask, candidate: int) -> Any:
        """Give a fitted model back the threads and the seeds that the user gave it."""
        if isinstance(fitted, EarlyStopped):
            fitted = getattr(fitted, "estimator_", fitted.estimator)
        asked_for = build(self.estimator, task.candidates[candidate])
        given = asked_for.get_params()
        for key in settings_for(asked_for, task).params(seed=0).keys() & given.keys():
            with suppress(Exception):  # A fitted CatBoost model takes no new parameter.
                fitted.set_params(**{key: given[key]})
        try:
            return pickling.dumps(fitted) if self.in_worker else fitted
        except Exception as error:
            raise NeedsCaller(f"a fitted model can't be pickled ({describe(error)})") from None

    def _plain_scores(self, model: Any, fold: Fold, options: dict[str, Any]) -> dict[str, Any]:
        if may_give_way.get():
            # scikit-learn would turn a lack of GPU memory into a score of NaN.
            try:
                return self._fit_and_score(model, fold, self.scoring.strict(), **options)
            except Exception as error:
                if is_out_of_memory(error) or self.scoring.error_score == "raise":
                    raise
            forget_caught()
        return self._fit_and_score(model, fold, self.scoring, **options)

    def _make_room_after(self, error: BaseException) -> None:
        """If the GPU's memory has run out, keep less there, and give way to the other streams."""
        if (card := this_card.get()) and is_out_of_memory(error):
            self._card_cache.clear()
            card.kept_bytes /= 2
            give_way_if_full(error)

    def _train_together(
        self,
        task: FitTask,
        candidates: Sequence[int],
        strategy_name: str | None,
        reason: str,
        is_cancelled: Callable[[], bool],
    ) -> dict[int, FitResult]:
        def may_go_on(seconds: float) -> bool:
            if is_cancelled():
                raise Cancelled
            return seconds < (self.timeout_seconds or math.inf)

        strategy = self.strategies.get(strategy_name or "")
        models = {number: self._configured(task, number) for number in candidates}
        fold = self._fold_for(models[candidates[0]], task.fold)
        stop_early = None if fold.held_out is None else self._stopped_early
        rows = partial(FoldData, fold, self.wrapper is not None, self.scoring.predicts_rows_again)
        on_host = on_card = Room(self._cache, self._cache_bytes())
        if card := this_card.get():
            # A matrix on a card has a copy on the host.
            card_bytes = min(self.memory_share * card.kept_bytes, on_host.limit_bytes)
            on_card = Room(self._card_cache, card_bytes)
        fits = SharedFits(Rooms(on_host, on_card, self.kept), task, fold, rows, stop_early)
        # A plain fit may well be able to score, and otherwise gives scikit-learn's own warning.
        strict = self.scoring.strict()
        results: dict[int, FitResult] = {}
        for fit, stand_in in fits.of(models, strategy, may_go_on, self.memory_limit_bytes):
            start = perf_counter()
            by_row_number = fold._replace(X=stand_in.data.row_numbers, fit_params={})
            scores = self._fit_and_score(stand_in, by_row_number, strict)
            scores["fit_time"] = fit.fit_seconds + stand_in.data.seconds
            scores["score_time"] += fit.predict_seconds
            self._note_rounds(scores, fit.model)
            seconds = scores["fit_time"] + fit.predict_seconds + perf_counter() - start
            result = _result(fit.candidate, task.fold, seconds, scores, not_saved=reason)
            results[fit.candidate] = result._replace(
                record=replace(result.record, reused=fits.reused)
            )
        if strategy:
            for number in list(results)[:-1]:
                results[number] = _as_result_of(number, results[number], strategy.saves)
        return {n: results.get(n) or FitResult.failed(n, task.fold, TIMED_OUT) for n in candidates}

    def _note_rounds(self, scores: dict[str, Any], fitted: Any) -> None:
        if self.early_stopping and fitted is not None and (rounds := rounds_of(fitted)):
            scores["rounds"] = rounds

    def _configured(self, task: FitTask, candidate: int) -> Any:
        """Return a candidate with the task's threads and device, and a seed if it needs one."""
        params = task.candidates[candidate]
        seed = self._seed.plus(task.fold)
        # Asking a model for its parameters is slow, and the answer is the same for most.
        is_usual = all(
            is_plain(value) and value is not None and own_name(key) not in _SET_HERE
            for key, value in params.items()
        )
        key = tuple(params), task.threads, task.device
        settings = self._usual_settings.get(key) if is_usual else None
        if settings is None:
            # Some estimators draw from a generator that is their seed whenever they are asked for
            # their parameters. So the questions go to a second copy.
            settings = settings_for(build(self.estimator, params), task)
            if is_usual:
                self._usual_settings[key] = settings
        model = build(self.estimator, params)
        if self.owns_process:
            seed.set_globally()
        chosen = settings.params(seed.numpy)
        return model.set_params(**chosen) if chosen else model

    def _stopped_early(self, model: Any, held_out: Rows) -> EarlyStopped:
        assert self.early_stopping
        return EarlyStopped(model, self.early_stopping.patience, held_out)

    def _cache_bytes(self, memory_limit_bytes: float | None = None) -> float:
        limit_bytes = self.memory_limit_bytes if memory_limit_bytes is None else memory_limit_bytes
        share_bytes = _CACHE_SHARE * self.memory_share * limit_bytes
        # A card has only one process, whose streams may each be on another fold.
        return share_bytes if self.gpu else min(self.max_cache_bytes, share_bytes)

    def _fold_for(self, model: Any, number: int) -> Fold:
        own_bytes = 0 if isinstance(self.folds, Arrays) else self.data_bytes
        fold: Fold = self._cache.get(
            (number,), lambda: self.folds.fold(number), lambda _: own_bytes, self._cache_bytes()
        )
        if self.early_stopping and is_boosted(model):
            return self.early_stopping.divided(fold, number)
        return fold

    def _fit_and_score(
        self, model: Any, fold: Fold, scoring: Scoring, **options: Any
    ) -> dict[str, Any]:
        scores: dict[str, Any] = fit_and_score(
            model,
            fold.X,
            fold.y,
            scorer=scoring.scorer,
            train=fold.train,
            test=fold.test,
            verbose=0,
            parameters=None,
            fit_params=fold.fit_params,
            score_params=fold.score_params,
            return_train_score=scoring.return_train_score,
            return_n_test_samples=True,
            return_times=True,
            error_score=scoring.error_score,
            **options,
        )
        if scoring.method and not scores["fit_error"]:
            scores["predictions"] = _predictions(model, fold, scoring)
        return scores


def _predictions(model: Any, fold: Fold, scoring: Scoring) -> Any:
    """A failure is treated as a scorer's would be."""
    assert scoring.method
    try:
        return predict_fold(model, fold, scoring.method)
    except Exception as error:
        if scoring.error_score == "raise":
            raise
        warnings.warn(f"A fold could not be predicted: {describe(error)}", stacklevel=1)
        return None


def _shape_of(y: Any) -> tuple[int, ...]:
    with suppress(Exception):  # It may be ragged, or of any type that the estimator takes.
        return tuple(np.shape(y))
    return ()


def _result(
    candidate: int, fold: int, seconds: float, scores: dict[str, Any], not_saved: str
) -> FitResult:
    stored = {name: value for name, value in scores.items() if name in _STORED}
    if isinstance(score := scores["test_scores"], int | float):
        stored["test_score"] = score if math.isfinite(score) else None
    reason = None if scores["fit_error"] else not_saved
    record = Fitted(candidate, fold, seconds, stored, not_saved=reason)
    predictions = scores.pop("predictions", None)
    return FitResult(record, scores, predictions=predictions)


def _has_scores(result: FitResult) -> bool:
    return result.scores is not None and not result.has_failed


def _as_result_of(candidate: int, result: FitResult, saved_by: str) -> FitResult:
    record = replace(
        result.record, candidate=candidate, saved_by=saved_by, not_saved=None, reused=()
    )
    return FitResult(record, copy.deepcopy(result.scores), predictions=result.predictions)
