"""A search of the drop-in classes: decides which of scikit-learn's fits are trained."""

import logging
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from itertools import chain, islice
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

import sklearn

from throughput.analysis.sharing import summarise_sharing
from throughput.errors import InputError
from throughput.records.layout import Layout
from throughput.records.run import Fitted
from throughput.search.callers.candidates import (
    every_fit,
    objects_in,
    one_of_each_kind,
    scoreboard_for,
)
from throughput.search.callers.classes import joblib_fits
from throughput.search.callers.classes.results import SearchResults
from throughput.search.callers.devices import devices_of
from throughput.search.callers.verbose import VerboseProgress
from throughput.search.engine import driver
from throughput.search.engine.choice import Choice, Needs
from throughput.search.engine.driver import Where, Work, drawn_in_order
from throughput.search.engine.joblib_config import configured_jobs, is_inside_parallel
from throughput.search.engine.sources import TaskSource, WorkLeft
from throughput.search.engine.sources.early_refits import EarlyRefits
from throughput.search.engine.sources.in_stages import InStages
from throughput.search.engine.sources.on_time import OnTime
from throughput.search.engine.sources.race import race
from throughput.search.engine.sources.scoreboard import Scoreboard
from throughput.search.engine.tasks import FitResult, FitTask
from throughput.search.training.cross_validation import Arrays, CrossValidation, Scoring
from throughput.search.training.early_stopping import (
    EarlyStopping,
    params_for_rounds,
    require_stoppable,
)
from throughput.search.training.hold_out import FoldsRule
from throughput.search.training.refit import (
    CallersRefit,
    refitting,
    take_early_refit,
    trains_on_one_cpu,
)
from throughput.search.training.sharing import split_off_final
from throughput.search.training.sharing.planner import (
    BLOCK_CANDIDATES,
    TaskPlanner,
    build,
)
from throughput.search.training.sklearn_internals import FitCall, has_callbacks, is_from_make_scorer
from throughput.state.seeds import Seeds
from throughput.units import plural

# Larger data is held for one fold at a time, so that a search needs no more memory than its fits.
MAX_CACHE_BYTES = 128_000_000
# With more data, a refit beside the fits would raise the search's peak of memory.
MAX_EARLY_REFIT_BYTES = 50_000_000
PRUNED = "its candidate was pruned"
OUT_OF_TIME = "the time ran out"
# A fit's time grows with this power of its rows, which is between a tree's and an SVM's.
_GROWTH_WITH_ROWS = 1.5
_SIMPLE_MODULES = (
    "sklearn.linear_model",
    "sklearn.naive_bayes",
    "sklearn.neighbors",
    "sklearn.tree",
)

_current: ContextVar["DropInSearch | None"] = ContextVar("search", default=None)


class Savings(NamedTuple):
    """The arguments that have a search train less than scikit-learn's would."""

    prune: bool = False
    budget_seconds: float | None = None
    cache: Path | None = None
    early_stopping_rounds: int | None = None


class DropInSearch:
    """Runs the fits of one call of `fit` of a search class, which is its `owner`.

    A subclass's `_run_search` may ask for fits several times, and `results` has those of each.
    `early_refit` is the result of the best candidate's refit, if a worker made it.
    """

    def __init__(self, owner: Any, where: Where, savings: Savings, rule: FoldsRule) -> None:
        self._owner = owner
        self._where = where
        self._savings = savings
        self._folds_rule = rule
        self._started = monotonic()
        self.results: list[SearchResults] = []
        self.layout_used: Layout | None = None
        self.early_refit: FitResult | None = None
        self._noted_candidates: list[dict[str, Any]] = []
        self._models: list[Any] = []
        self._until_refit = ExitStack()
        self._for_refit: list[tuple[dict[str, Any], dict[str, Any]]] = []
        # The best candidate's own dict of parameters, and its refit.
        self._refitted: tuple[dict[str, Any], FitResult] | None = None

    @staticmethod
    def of(owner: Any) -> "DropInSearch | None":
        """Return the search that a class is running on this thread, if it is running one."""
        search = _current.get()
        return search if search and search._owner is owner else None

    @property
    def records(self) -> list[Fitted]:
        return [record for results in self.results for record in results.records()]

    @contextmanager
    def taking_over_fits(self) -> Iterator[None]:
        """The context in which to call scikit-learn's `fit`."""
        token = _current.set(self)
        try:
            with self._until_refit, joblib_fits.fits_run_by(self._run, self._before_refit):
                yield
        finally:
            _current.reset(token)

    def noting_candidates(self, evaluate: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap `evaluate_candidates`, so that not every fit's call need be made to learn them."""

        def note_and_evaluate(candidates: Iterable[dict[str, Any]], **options: Any) -> Any:
            self._noted_candidates = list(candidates)
            if len(self._noted_candidates) > BLOCK_CANDIDATES and not has_callbacks(self._owner):
                options.pop("callback_ctx", None)  # It would make a context for each fit.
            return evaluate(self._noted_candidates, **options)

        return note_and_evaluate

    def before_best_is_fitted(self, model: Any, best_params: dict[str, Any]) -> None:
        if self._refitted and self._refitted[0] is best_params:
            self.early_refit = self._refitted[1]
            take_early_refit(model, self.early_refit)

    def _run(self, unmade: Iterator[FitCall]) -> list[dict[str, Any]]:
        """Run some fits, and return their scores in their order: by candidate and fold."""
        calls = list(islice(unmade, 1))
        if not calls:
            return []
        folds = calls[0].fold_and_folds[1]
        needs_every_call = not self._noted_candidates or has_callbacks(self._owner)
        calls += islice(unmade, None if needs_every_call else folds - 1)
        candidates = self._noted_candidates or [call.candidate for call in calls[::folds]]
        seed = Seeds.of_global_state()
        trainer = self._trainer_for(calls, candidates, seed)
        if trainer.references.generators:
            calls += unmade  # Cloning some estimators draws from their generator.

        with ExitStack() as stack:
            shown = None
            if self._owner.verbose:
                shown = VerboseProgress(self._owner.verbose, candidates, folds, self._owner.refit)
                stack.callback(shown.close)
            results = SearchResults(candidates, folds, shown, self._owner.error_score)
            self.results.append(results)
            work = self._planned(trainer, calls, unmade, seed, results)
            self.layout_used = driver.train(work, self._where).layout
            results.progress.seconds_left = None  # Some fits may have been left untrained.

        self._conclude(results, candidates, trainer.estimator)
        best = work.source.best_refit if isinstance(work.source, EarlyRefits) else None
        if best and best.returned:
            self._refitted = candidates[best.record.candidate], best
        if not self._owner.refit:
            seed.move_on(trainer.references.may_use_pythons_generator)
        return results.scores()

    def _conclude(
        self, results: SearchResults, candidates: Sequence[dict[str, Any]], estimator: Any
    ) -> None:
        results.close(PRUNED if self._savings.prune else OUT_OF_TIME)
        for reason, count in summarise_sharing(results.records()).not_saved.items():
            message = "%s trained, because %s."
            logging.getLogger("throughput").info(message, plural(count, "fit"), reason)
        if results.unfinished() and not results.has_failures():
            self._until_refit.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "One or more of the .* scores are non-finite")
        for params, rounds in zip(candidates, results.mean_rounds(), strict=True):
            if rounds:
                for_rounds = params_for_rounds(build(estimator, params), round(rounds))
                self._for_refit.append((params, for_rounds))

    def _trainer_for(
        self, calls: Sequence[FitCall], candidates: Sequence[dict[str, Any]], seed: Seeds
    ) -> CrossValidation:
        first = calls[0]
        estimator, X, y = first.arguments
        folds = first.fold_and_folds[1]
        # Only scikit-learn's own scorers are known to want nothing of a model but its predictions.
        needs_only_predictions = all(
            isinstance(scorer, str | None) or is_from_make_scorer(scorer)
            for scorer in _scorers_in(self._owner.scoring)
        )
        scoring = Scoring(
            first.scorer,
            self._owner.error_score,
            needs_only_predictions,
            first.scores_training_rows,
        )
        callbacks = {
            divmod(number, folds): call.callback_options
            for number, call in enumerate(calls if has_callbacks(self._owner) else ())
        }
        data = Arrays(X, y, [call.split for call in calls[:folds]], *first.metadata)
        trainer = CrossValidation(estimator, data, scoring, seed=seed, callbacks=callbacks)
        trainer.searched_objects = objects_in(candidates)
        if not trainer.searched_objects:
            trainer.number_classes_outside()
        trainer.max_cache_bytes = MAX_CACHE_BYTES
        # With an `n_jobs`, scikit-learn's own workers would lose what a fit writes too.
        trainer.watches_variables = not self._where.asks_for_workers
        return trainer

    def _planned(
        self,
        trainer: CrossValidation,
        calls: Sequence[FitCall],
        unmade: Iterator[FitCall],
        seed: Seeds,
        results: SearchResults,
    ) -> Work:
        savings = self._savings
        machine = self._where.machine
        models = [build(trainer.estimator, own) for own in one_of_each_kind(results.candidates)]
        self._models += models
        self._require_savings_possible()
        if savings.early_stopping_rounds:
            self._stop_early(trainer, models, savings.early_stopping_rounds)
        obstacle = drawn_in_order(trainer)
        planner = trainer.planner(machine.available_bytes / machine.whole_cpus, obstacle or "")
        devices = devices_of(models, self._where.layout, calls[0].arguments)
        source = self._source(trainer, planner, calls[0], results, models)

        needs = Needs(
            is_bound_here=has_callbacks(self._owner),
            devices=devices,
            caller_only=obstacle,
            shares_work=planner.shares_work,
            has_simple_models=trainer.references.is_library_code and all(map(_is_simple, models)),
            # With an `n_jobs`, scikit-learn spares the caller from a crash of the user's code.
            needs_workers=bool(savings.budget_seconds)
            or (self._where.asks_for_workers and not trainer.references.is_library_code),
        )
        work = Work(trainer, source, results.add, results.progress, needs)
        if savings == Savings():
            all_calls = chain(calls, unmade)
            work.plain_fits = partial(self._run_plain, trainer, all_calls, seed, planner.reason)
        if results.cache:
            work.on_unlike_libraries = results.cache.folder.stop_keeping
        return work

    def _stop_early(self, trainer: CrossValidation, models: Sequence[Any], patience: int) -> None:
        folds = trainer.folds
        require_stoppable(models, folds.fit_params)
        trainer.early_stopping = EarlyStopping.on_folds(
            patience, trainer.estimator, folds.y, folds.splits, self._folds_rule
        )
        trainer.early_stopping.require_every_fold()

    def _require_savings_possible(self) -> None:
        where = self._where
        has_own_workers = where.layout or where.scheduler is not None
        is_joblibs = configured_jobs(where.n_jobs) > 1 and not is_inside_parallel()
        if self._savings != Savings() and is_joblibs and not has_own_workers:
            raise InputError(
                "prune, cache, time_budget and early_stopping_rounds can't run on a backend of "
                "joblib's; search outside its parallel_config, or give a scheduler or a layout"
            )

    def _source(
        self,
        trainer: CrossValidation,
        planner: TaskPlanner,
        call: FitCall,
        results: SearchResults,
        models: Sequence[Any],
    ) -> TaskSource:
        savings = self._savings
        candidates = results.candidates
        board = scoreboard_for(trainer, planner, candidates, savings.prune, self._owner.refit)
        known = self._from_cache(trainer, call, board, models) if savings.cache else []
        for result in known:
            board.note(result)
        is_all_known = bool(known) and all(map(board.is_finished, range(board.count)))
        source: TaskSource
        if (savings.prune or savings.budget_seconds) and not is_all_known:
            source = self._source_that_saves(board, trainer.folds.splits)
        else:
            source = every_fit(trainer, planner, candidates, known)
        if not self._can_refit_early(trainer, models, board.count):
            return source
        refit = CallersRefit.now()
        return EarlyRefits(source, board, lambda number: refit.task(number, candidates[number]))

    def _can_refit_early(self, trainer: CrossValidation, models: Sequence[Any], count: int) -> bool:
        """Whether a worker would make the very model that the caller would, and as quickly."""
        references = trainer.references
        return (
            bool(self._owner.refit)
            and not callable(self._owner.refit)
            and not has_callbacks(self._owner)
            and not self._savings.early_stopping_rounds
            and not self._savings.budget_seconds
            and not trainer.wrapper
            and not self._where.layout
            and self._where.scheduler is None
            and references.is_library_code
            and not references.generators
            and count <= BLOCK_CANDIDATES
            and trainer.data_bytes <= MAX_EARLY_REFIT_BYTES
            and all(map(trains_on_one_cpu, models))
        )

    def _from_cache(
        self, trainer: CrossValidation, call: FitCall, board: Scoreboard, models: Sequence[Any]
    ) -> list[FitResult]:
        """Open the cache for the latest results, give them what it has, and return that."""
        from throughput.search.cache.keys import deciding_seed
        from throughput.search.cache.scores import FitCache

        folder = self._savings.cache
        assert folder
        layout = self._where.layout
        common = {
            "arguments": call.arguments,
            "metadata": call.metadata,
            "scoring": (call.scorer, call.scores_training_rows),
            "configuration": sklearn.get_config(),
            "early stopping": self._savings.early_stopping_rounds,
            "seed": deciding_seed((models, call.scorer)),
            "on a GPU": bool(layout and layout.gpus),
        }
        defaults = trainer.estimator.get_params()
        splits: Sequence[Any] = trainer.folds.splits
        if trainer.early_stopping:
            pairs = zip(splits, trainer.early_stopping.hold_outs, strict=True)
            splits = [(*split, *(hold_out or ())) for split, hold_out in pairs]
        cache = FitCache(folder, common, splits, defaults, self._owner.error_score)
        results = self.results[-1]
        results.cache = cache
        known = cache.find(dict(enumerate(results.candidates)), range(board.folds))
        if board.screens:
            screens = dict(enumerate(board.screens.candidates, board.count))
            known += cache.find(screens, [board.screens.fold])
        results.add(known, with_lines=False, are_new=False)
        return known

    def _source_that_saves(self, board: Scoreboard, splits: Sequence[Any]) -> TaskSource:
        stages = race(board, self._where.likely_workers)
        if not self._savings.budget_seconds:
            return InStages(board, stages)
        most_rows = max(len(train) for train, _ in splits)
        all_rows = max(len(train) + len(test) for train, test in splits)
        refit_factor = (all_rows / most_rows) ** _GROWTH_WITH_ROWS if self._owner.refit else 0
        end = self._started + self._savings.budget_seconds
        return OnTime(board, stages if self._savings.prune else None, end, refit_factor)

    def _run_plain(
        self,
        trainer: CrossValidation,
        calls: Iterable[FitCall],
        seed: Seeds,
        reason: str,
        choice: Choice,
    ) -> None:
        """Hand the calls back to joblib. `reason` says why they could have shared no work."""
        assert choice.layout
        results = self.results[-1]
        jobs = choice.layout.workers
        results.progress.set_capacity(jobs)
        left = len(results.candidates) * results.folds
        all_scores = joblib_fits.run_with_joblib(
            calls, jobs, seed, self._owner.pre_dispatch, trainer.references
        )
        for number, scores in enumerate(all_scores):
            candidate, fold = divmod(number, results.folds)
            seconds = scores["fit_time"] + scores["score_time"]
            record = Fitted(candidate, fold, seconds, not_saved=choice.reason or reason)
            left -= 1
            results.progress.record([FitTask({})], seconds, WorkLeft(left, left))
            results.add([FitResult(record, scores)], with_lines=False)
            results.progress.report()

    def _before_refit(self, stack: ExitStack) -> None:
        self._until_refit.close()
        # scikit-learn refits with the very dict that it gave out, and makes that its best_params_.
        for params, for_rounds in self._for_refit:
            params |= for_rounds
        layout = self.layout_used
        if layout and self._where.scheduler is None:
            cpus = min(layout.cpus, int(self._where.machine.usable_cpus))
            stack.enter_context(refitting(self._models, cpus))


def _is_simple(model: Any) -> bool:
    return type(split_off_final(model)[1]).__module__.startswith(_SIMPLE_MODULES)


def _scorers_in(scoring: Any) -> Iterable[Any]:
    if isinstance(scoring, dict):
        return scoring.values()
    return scoring if isinstance(scoring, list | tuple | set) else [scoring]
