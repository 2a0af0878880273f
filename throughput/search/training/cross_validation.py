"""The trainer of an estimator's candidates, with the scores that scikit-learn would give.

A candidate is one combination of parameters, and a task is one fold of one or more candidates. They
may share work: a Pipeline's first steps are fitted once, or a strategy lets one fit answer for
several, as a forest does for its first trees. A plain fit is scikit-learn's own, and shares
nothing. A card is a GPU, and its streams are the threads of one process that each train a model on
it.
"""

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
from throughput.search.engine.card import (
    may_retry_with_fewer_streams,
    raise_if_card_is_full,
    this_card,
)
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
    build_candidate,
    is_plain,
)
from throughput.search.training.sharing.shared_fits import Room, Rooms, SharedFits
from throughput.search.training.sharing.steps import FitRows, FoldData, NotShared
from throughput.search.training.sklearn_internals import (
    fit_and_score,
    has_several_metrics,
    strict_scorer,
)
from throughput.search.training.task_settings import TaskSettings, settings_for
from throughput.state import pickling
from throughput.state.caught_warnings import forget_caught
from throughput.state.libraries import is_library_code
from throughput.state.seeds import Seeds
from throughput.state.settings import without_autologging
from throughput.workloads.gpu_threads import is_out_of_memory
from throughput.workloads.layout_params import THREAD_PARAMS, library_modules, own_name

# For reports: why a duplicate needed no fit of its own.
DUPLICATE = "the same model as another candidate"
# Caches may take this share of a worker's memory.
_CACHE_SHARE = 0.25
# A cached fold holds about this many times the data.
_FOLD_COPIES = 3
# What a fit's record keeps of its scores, beside the test score.
_STORED_RESULTS = ("fit_time", "score_time", "rounds")
# The parameters that a task may set on its models.
_TASK_PARAMS = {*THREAD_PARAMS, "device", "random_state"}


class Folds(Protocol):
    """A search's data and its splits, from which `fold` makes each fold by its number.

    `size_bytes` is that of one fold's `X`, or 0 if it is not known.
    """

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
    """The `Folds` of data that every fold takes as it is."""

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
        train, test = self.splits[number]
        return Fold(self.X, self.y, train, test, self.fit_params, self.score_params)


def no_score(model: Any, X: Any, y: Any = None) -> float:
    """Return 0. This is the scorer when only the predictions are wanted."""
    return 0.0


class Scoring(NamedTuple):
    """How fits are scored, and what else their results hold."""

    scorer: Any
    # As in scikit-learn: the score of a fit that fails, or "raise".
    error_score: Any
    # Whether the scorer asks a model for nothing else. Only then can work be shared.
    needs_only_predictions: bool
    return_train_score: bool = False
    # If it is set, each result has the test rows' predictions by this method.
    method: str | None = None
    # Whether each result has its fitted model.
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
        """Return the same scoring, but with every error raised."""
        return self._replace(scorer=strict_scorer(self.scorer), error_score="raise")


class CrossValidation(Trainer):
    """The trainer that fits and scores an estimator's candidates on folds.

    `wrapper` is a class that goes round each model to change its target, as `NumberedClasses` does.
    Unseeded models get `seed` plus the number of their fold. `callbacks` has, by candidate and
    fold, what scikit-learn gives a fit for its callbacks.
    """

    # The most that is cached of the folds that are not in use, if the memory has room for that.
    max_cache_bytes = math.inf
    # The part of its process's memory, on the host and on a card, that this search may count on.
    memory_share = 1.0
    # Those of the candidates' values that are objects, and so may hold code.
    searched_objects: Sequence[Any] = ()
    watched_roots = ("the scorer",)
    early_stopping: EarlyStopping | None = None
    # The fitted steps and binned rows that pass between cross-validation calls on the same data.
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
        self.estimator = estimator
        self.folds = folds
        self.data_bytes = folds.size_bytes
        self.strategies = {strategy.name: strategy for strategy in all_strategies()}
        self.scoring = scoring
        self.wrapper = wrapper
        self._seed = seed
        self._callbacks = callbacks or {}
        self._reset_caches()

    def roots(self) -> dict[str, Any]:
        """Return the user's objects whose code a fit depends on, by their names in messages."""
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
        """Move a `NumberedClasses` from the last step to `wrapper`, so that work can be shared.

        The earlier steps then see the classes' numbers too. That could matter to the user's own
        code, so a model that has any is left as it is.

        `NumberedClasses` wraps a classifier to give it classes from 0, and hides it from its
        strategy.
        """
        prefix, final = split_off_final(self.estimator)
        if not isinstance(final, NumberedClasses):
            return
        if not all(map(is_library_code, self.estimator.get_params().values())):
            return

        if prefix:
            last_name = prefix.removesuffix("__")
            self.estimator = build_candidate(self.estimator, {last_name: final.estimator})
        else:
            self.estimator = final.estimator
        self.wrapper = NumberedClasses

    def planner(self, memory_limit_bytes: float = math.inf, refusal: str = "") -> TaskPlanner:
        """Return the planner of this trainer's tasks, for workers with about this memory each.

        With a `refusal`, the tasks share no work, and give that as their reason.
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
        """Make X's equal strings one object, since a forked worker copies each that it reads."""
        if isinstance(self.folds, Arrays):
            self.folds = self.folds._replace(X=with_equal_strings_merged(self.folds.X))

    def preload(self) -> Preload:
        """Name the modules to import ahead: this one, the folds', and the estimator's libraries."""
        folds_module = type(self.folds).__module__
        return Preload(modules=(__name__, folds_module, *library_modules(self.estimator)))

    def copy(self) -> Self:
        """Return a trainer for another thread, with the same data and empty caches."""
        other = copy.copy(self)
        other._reset_caches()
        return other

    def train(self, task: FitTask, is_cancelled: Callable[[], bool]) -> list[FitResult]:
        """Return a result for each of a task's candidates, in their order, or run an early refit.

        An early refit trains a likely winner on all rows, before the search has ended. In the first
        result's `details`, a worker also sends back the Pipeline steps that later calls may reuse.
        """
        with ExitStack() as stack:
            stack.enter_context(without_autologging())
            for strategy in self.strategies.values():
                strategy.before_fits(task.device)
            if task.threads:  # They are threads: an `n_jobs` of a step must not start processes.
                stack.enter_context(joblib.parallel_config(backend="threading"))
            if task.fold == REFIT:
                return [refit_early(self.estimator, self.folds, task)]
            results = self._train_candidates(task, is_cancelled)

        first, *others = (results[number] for number in task.candidates)
        if self.in_worker and self.owns_process:
            first = first._replace(details=self.kept.new_steps())
        return [first, *others]

    def _reset_caches(self) -> None:
        self._cache = FoldCache()
        self._card_cache = FoldCache()
        self._usual_settings: dict[Hashable, TaskSettings] = {}

    def _train_candidates(
        self, task: FitTask, is_cancelled: Callable[[], bool]
    ) -> dict[int, FitResult]:
        """Return each candidate's result by its number: from shared work, or else a plain fit."""
        duplicates = (task.sharing or Sharing()).duplicates
        results, reason = self._try_sharing(task, is_cancelled)

        # Duplicates go last, so that their originals have results by then.
        untrained = task.candidates.keys() - results.keys()
        for number in sorted(untrained, key=lambda number: number in duplicates):
            original = results.get(duplicates[number]) if number in duplicates else None
            if original and (_has_scores(original) or original.record.error == TIMED_OUT.reason):
                results[number] = _as_result_of(number, original, DUPLICATE)
            elif is_cancelled():
                raise Cancelled
            else:
                results[number] = self._train_alone(task, number, reason)
        return results

    def _try_sharing(
        self, task: FitTask, is_cancelled: Callable[[], bool]
    ) -> tuple[dict[int, FitResult], str]:
        """Train a task's distinct candidates with shared work, if it has any.

        Return their results, of which there are none if that failed, and the reason why no more
        was shared.
        """
        shared = task.sharing or Sharing()
        distinct = [number for number in task.candidates if number not in shared.duplicates]

        # Where the strategy declines the data, the steps may still be shared with no strategy.
        strategy_names: list[str | None] = [shared.strategy] if shared.strategy else []
        # `stages` are a Pipeline's shared steps. With `predicts_once`, the predictions that the
        # user asked for also serve for the score.
        if shared.stages or shared.predicts_once:
            strategy_names.append(None)

        reason = task.reason
        for name in strategy_names:
            try:
                return self._train_together(task, distinct, name, reason, is_cancelled), reason
            except NotShared as refusal:
                reason = str(refusal)
                forget_caught()  # The next try will give its own warnings.
            except Exception as error:
                self._free_gpu_memory_after(error)
                logging.getLogger("throughput").debug("Work could not be shared.", exc_info=True)
                reason = f"the shared fit raised {type(error).__name__}"
                forget_caught()
                break
        return {}, reason

    def _train_alone(self, task: FitTask, candidate: int, reason: str) -> FitResult:
        """Give one candidate a plain fit, and return its scores or its error as a result.

        `reason` is recorded as why it shared no work.
        """
        start = perf_counter()
        callback_options = self._callbacks.get((candidate, task.fold), {})
        try:
            model = self._model_for(task, candidate)
            fold = self._fold_for(model, task.fold)
            if fold.held_out is not None:
                model = self._stopped_early(model, held_out_rows(fold, self.wrapper))
            wrapped = self.wrapper(model) if self.wrapper else model
            scores = self._plain_scores(wrapped, fold, callback_options)
        except BaseException as error:
            self._free_gpu_memory_after(error)
            failure = self.failed_result(candidate, task.fold, error, perf_counter() - start)
            return failure._replace(exception=error)

        self._note_rounds(scores, wrapped)
        result = _fit_result(candidate, task.fold, perf_counter() - start, scores, not_saved=reason)
        if self.scoring.returns_models:
            return result._replace(model=self._model_to_return(wrapped, task, candidate))
        return result

    def _model_to_return(self, fitted: Any, task: FitTask, candidate: int) -> Any:
        """Return a fitted model with the threads, device and seeds that the user gave it.

        In a worker, return it pickled.
        """
        if isinstance(fitted, EarlyStopped):
            fitted = getattr(fitted, "estimator_", fitted.estimator)

        asked_for = build_candidate(self.estimator, task.candidates[candidate])
        users_params = asked_for.get_params()
        set_by_task = settings_for(asked_for, task).params(seed=0)
        for key in set_by_task.keys() & users_params.keys():
            with suppress(Exception):  # A fitted CatBoost model takes no new parameter.
                fitted.set_params(**{key: users_params[key]})

        try:
            return pickling.dumps(fitted) if self.in_worker else fitted
        except Exception as error:
            # If it can, the driver then trains in the calling process, which needs no pickle.
            raise NeedsCaller(f"a fitted model can't be pickled ({describe(error)})") from None

    def _plain_scores(self, model: Any, fold: Fold, options: dict[str, Any]) -> dict[str, Any]:
        """Fit and score a model as scikit-learn would, and return its dictionary of scores.

        On a GPU that other fits share, a lack of memory must be raised, so that the fit can be
        tried again. So the first try there raises every error, and any other error gets a second
        try.
        """
        if may_retry_with_fewer_streams.get():
            # scikit-learn would turn a lack of GPU memory into a score of NaN.
            try:
                return self._fit_and_score(model, fold, self.scoring.strict(), **options)
            except Exception as error:
                if is_out_of_memory(error) or self.scoring.error_score == "raise":
                    raise
            forget_caught()
        return self._fit_and_score(model, fold, self.scoring, **options)

    def _free_gpu_memory_after(self, error: BaseException) -> None:
        """If an error is a lack of GPU memory, cache less there, and give way to other streams."""
        card = this_card.get()
        if card and is_out_of_memory(error):
            self._card_cache.clear()
            card.kept_bytes /= 2
            raise_if_card_is_full(error)

    def _train_together(
        self,
        task: FitTask,
        candidates: Sequence[int],
        strategy_name: str | None,
        reason: str,
        is_cancelled: Callable[[], bool],
    ) -> dict[int, FitResult]:
        """Train and score some of a task's candidates with shared work, and raise any error.

        With no `strategy_name`, only a Pipeline's first steps are shared. `reason` is recorded as
        why no more was. A candidate that the strategy leaves out has timed out.
        """

        def may_go_on(seconds: float) -> bool:
            """Whether a candidate that has trained for `seconds` is still within the timeout."""
            if is_cancelled():
                raise Cancelled
            return seconds < (self.timeout_seconds or math.inf)

        strategy = self.strategies.get(strategy_name) if strategy_name else None
        models = {number: self._model_for(task, number) for number in candidates}
        fold = self._fold_for(models[candidates[0]], task.fold)
        stop_early = None if fold.held_out is None else self._stopped_early
        make_rows = partial(
            FoldData,
            fold,
            encodes_labels=self.wrapper is not None,
            predicts_rows_again=self.scoring.predicts_rows_again,
        )
        fits = SharedFits(self._rooms(), task, fold, make_rows, stop_early)

        # A plain fit may well be able to score, and otherwise gives scikit-learn's own warning.
        strict = self.scoring.strict()
        results: dict[int, FitResult] = {}
        # A stand-in is an estimator that fits nothing, and gives the scorer the shared predictions.
        # Its X is the rows' numbers, which tell it whether the test or the training rows are meant.
        for fit, stand_in in fits.train(models, strategy, may_go_on, self.memory_limit_bytes):
            start = perf_counter()
            by_row_number = fold._replace(X=stand_in.data.row_numbers, fit_params={})
            scores = self._fit_and_score(stand_in, by_row_number, strict)

            # The times are those that the candidate would have taken alone.
            scores["fit_time"] = fit.fit_seconds + stand_in.data.seconds
            scores["score_time"] += fit.predict_seconds
            self._note_rounds(scores, fit.model)
            seconds = scores["fit_time"] + fit.predict_seconds + perf_counter() - start

            result = _fit_result(fit.candidate, task.fold, seconds, scores, not_saved=reason)
            # `reused` names what came from a cache, such as a Pipeline's fitted steps.
            record = replace(result.record, reused=fits.reused)
            results[fit.candidate] = result._replace(record=record)

        # One fit served them all. It counts for the last, which a strategy makes the largest.
        if strategy:
            for number in list(results)[:-1]:
                results[number] = _as_result_of(number, results[number], strategy.saves)
        return {
            number: results.get(number) or FitResult.failed(number, task.fold, TIMED_OUT)
            for number in candidates
        }

    def _rooms(self) -> Rooms:
        """Return each cache with its limit in bytes. With no GPU, the card's is the host's."""
        on_host = Room(self._cache, self._cache_bytes())
        on_card = on_host
        card = this_card.get()
        if card:
            # A matrix on a card has a copy on the host.
            card_bytes = min(self.memory_share * card.kept_bytes, on_host.limit_bytes)
            on_card = Room(self._card_cache, card_bytes)
        return Rooms(on_host, on_card, self.kept)

    def _note_rounds(self, scores: dict[str, Any], fitted: Any) -> None:
        """Add "rounds" to a fit's scores, if the fitted model was stopped early."""
        if not self.early_stopping or fitted is None:
            return
        rounds = rounds_of(fitted)
        if rounds:
            scores["rounds"] = rounds

    def _model_for(self, task: FitTask, candidate: int) -> Any:
        """Return a candidate's unfitted model, with the task's threads and device, and any seeds.

        If nothing else runs in this process, the global random generators are seeded too.
        """
        params = task.candidates[candidate]
        seed = self._seed.plus(task.fold)
        settings = self._task_settings(task, params)

        model = build_candidate(self.estimator, params)
        if self.owns_process:
            seed.set_globally()
        task_params = settings.params(seed.numpy)
        return model.set_params(**task_params) if task_params else model

    def _task_settings(self, task: FitTask, params: Mapping[str, Any]) -> TaskSettings:
        """Return what a task must set on the candidate that has these parameters.

        Asking a model for its parameters is slow. So the answer is cached for the usual candidates,
        whose values can't change it.
        """
        is_usual = all(
            is_plain(value) and value is not None and own_name(name) not in _TASK_PARAMS
            for name, value in params.items()
        )
        key = tuple(params), task.threads, task.device
        settings = self._usual_settings.get(key) if is_usual else None
        if settings is None:
            # Some estimators draw from a generator that is their seed whenever they are asked for
            # their parameters. So the questions go to a second copy.
            settings = settings_for(build_candidate(self.estimator, params), task)
            if is_usual:
                self._usual_settings[key] = settings
        return settings

    def _stopped_early(self, model: Any, held_out: FitRows) -> EarlyStopped:
        """Wrap an unfitted model, so that its fit stops when the `held_out` rows no longer gain."""
        assert self.early_stopping
        return EarlyStopped(model, self.early_stopping.patience, held_out)

    def _cache_bytes(self, memory_limit_bytes: float | None = None) -> float:
        """Return the limit of the cache of folds, for this memory or else the trainer's own."""
        limit_bytes = self.memory_limit_bytes if memory_limit_bytes is None else memory_limit_bytes
        share_bytes = _CACHE_SHARE * self.memory_share * limit_bytes
        # A card has only one process, whose streams may each be on another fold.
        return share_bytes if self.gpu else min(self.max_cache_bytes, share_bytes)

    def _fold_for(self, model: Any, number: int) -> Fold:
        """Return a fold by its number, with some rows held out if this model is to stop early."""
        # The folds of `Arrays` only refer to the data. Others each have a copy.
        fold_bytes = 0 if isinstance(self.folds, Arrays) else self.data_bytes
        fold: Fold = self._cache.get(
            path=(number,),
            make=lambda: self.folds.fold(number),
            size_of=lambda _: fold_bytes,
            limit_bytes=self._cache_bytes(),
        )
        if self.early_stopping and is_boosted(model):
            return self.early_stopping.divided(fold, number)
        return fold

    def _fit_and_score(
        self, model: Any, fold: Fold, scoring: Scoring, **options: Any
    ) -> dict[str, Any]:
        """Return what scikit-learn's own `_fit_and_score` does, with any "predictions" added."""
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
            scores["predictions"] = _test_predictions(model, fold, scoring)
        return scores


def _test_predictions(model: Any, fold: Fold, scoring: Scoring) -> Any:
    """Predict a fold's test rows with a fitted model.

    A failure is treated as a scorer's would be: it is raised, or else gives a warning and None.
    """
    assert scoring.method
    try:
        return predict_fold(model, fold, scoring.method)
    except Exception as error:
        if scoring.error_score == "raise":
            raise
        warnings.warn(f"A fold could not be predicted: {describe(error)}", stacklevel=1)
        return None


def _shape_of(y: Any) -> tuple[int, ...]:
    """Return a target's shape, or an empty tuple if NumPy can't tell it."""
    with suppress(Exception):  # It may be ragged, or of any type that the estimator takes.
        return tuple(np.shape(y))
    return ()


def _fit_result(
    candidate: int, fold: int, seconds: float, scores: dict[str, Any], not_saved: str
) -> FitResult:
    """Make a result of the dictionary from `_fit_and_score`, whose "predictions" are taken out.

    `not_saved` is the reason why the candidate needed a fit of its own.
    """
    stored = {name: value for name, value in scores.items() if name in _STORED_RESULTS}
    score = scores["test_scores"]
    if isinstance(score, int | float):  # With several metrics it is a dictionary.
        stored["test_score"] = score if math.isfinite(score) else None

    reason = None if scores["fit_error"] else not_saved
    record = Fitted(candidate, fold, seconds, stored, not_saved=reason)
    predictions = scores.pop("predictions", None)
    return FitResult(record, scores, predictions=predictions)


def _has_scores(result: FitResult) -> bool:
    return result.scores is not None and not result.has_failed


def _as_result_of(candidate: int, result: FitResult, saved_by: str) -> FitResult:
    """Return a copy of a result for a candidate that needed no fit. `saved_by` says why not."""
    record = replace(
        result.record, candidate=candidate, saved_by=saved_by, not_saved=None, reused=()
    )
    return FitResult(record, copy.deepcopy(result.scores), predictions=result.predictions)
