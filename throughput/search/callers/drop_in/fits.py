"""The fits that one of scikit-learn's `Parallel`s was asked for, as work for the driver.

The driver picks a backend, such as worker processes or joblib, and runs a source's tasks there with
a trainer, which holds the model and the data. The planner makes those tasks, and has candidates
share work where one fit, or one fold's prepared data, can serve several. A scoreboard has the
scores so far. A screen is a cheap stand-in for a candidate, such as the same model with fewer
trees.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import sklearn

from throughput.errors import InputError
from throughput.records.layout import Layout
from throughput.records.run import Fitted
from throughput.search.callers.candidates import objects_in, one_of_each_kind, scoreboard_for
from throughput.search.callers.devices import devices_of
from throughput.search.callers.drop_in import joblib_fits
from throughput.search.callers.drop_in.results import SearchResults
from throughput.search.callers.verbose import VerboseProgress
from throughput.search.engine import driver
from throughput.search.engine.choice import Choice, Needs
from throughput.search.engine.driver import Where, Work, shared_generator_reason
from throughput.search.engine.joblib_config import configured_jobs, is_inside_parallel
from throughput.search.engine.sources import TaskSource, WorkLeft
from throughput.search.engine.sources.scoreboard import Scoreboard
from throughput.search.engine.tasks import FitResult, FitTask
from throughput.search.training.cross_validation import Arrays, CrossValidation, Scoring, no_score
from throughput.search.training.early_stopping import EarlyStopping, require_stoppable
from throughput.search.training.hold_out import FoldsRule
from throughput.search.training.predictions import order_of_rows, require_method
from throughput.search.training.screens import MAX_RATE
from throughput.search.training.sharing import split_off_final
from throughput.search.training.sharing.planner import build_candidate
from throughput.search.training.sklearn_internals import FitCall, is_from_make_scorer
from throughput.state.seeds import Seeds

# Larger data is held for one fold at a time, so that a search needs no more memory than its fits.
MAX_CACHE_BYTES = 128_000_000
# The modules whose models are quick to fit.
_SIMPLE_MODULES = (
    "sklearn.linear_model",
    "sklearn.naive_bayes",
    "sklearn.neighbors",
    "sklearn.tree",
)


class Options(NamedTuple):
    """The user's arguments that scikit-learn does not pass on to each fit, and our own.

    Of several scores, `metric` names the one to follow. `method` is the one to predict with.
    """

    scoring: Any
    error_score: Any
    verbose: int
    pre_dispatch: Any
    folds_rule: FoldsRule
    metric: Any = None
    has_callbacks: bool = False
    method: str | None = None
    returns_models: bool = False
    prune: bool = False
    budget_seconds: float | None = None
    cache: Path | None = None
    early_stopping_rounds: int | None = None

    @property
    def trains_less(self) -> bool:
        """Whether any option may train fewer fits or rounds than scikit-learn would."""
        return bool(self.prune or self.budget_seconds or self.cache or self.early_stopping_rounds)


class Fits:
    """The fits of each of some candidates on each of some folds, and the means to train them.

    `calls` are scikit-learn's calls of `_fit_and_score`: those of the first candidate, or with
    callbacks those of all. `folds` is the number of folds. `models` has an unfitted model for each
    set of candidates that differ only in numbers. If predictions are wanted beside the scores,
    `row_order` puts the folds' predictions back in the order of the rows.
    """

    def __init__(
        self,
        calls: Sequence[FitCall],
        candidates: Sequence[dict[str, Any]],
        folds: int,
        options: Options,
        where: Where,
    ) -> None:
        self._first_call = calls[0]
        self._options = options
        self._where = where
        self._seed = Seeds.of_global_state()

        trainer = self._make_trainer(calls, candidates, folds)
        self.trainer = trainer
        self.results = SearchResults(candidates, folds, options.error_score)
        self.models = [
            build_candidate(trainer.estimator, params) for params in one_of_each_kind(candidates)
        ]

        self.row_order = None
        if trainer.scoring.keeps_predictions:
            require_method(self.models, trainer.scoring.method)
            self.row_order = order_of_rows(trainer.folds.X, trainer.folds.splits)

        # Plain fits are just those that scikit-learn would make, so joblib can run them.
        self._is_plain = not options.trains_less and not trainer.scoring.keeps_predictions
        if not self._is_plain:
            self._require_own_backend()
        if options.early_stopping_rounds:
            self._set_up_early_stopping(options.early_stopping_rounds)

        # Fits that share a random generator must run in order in this process, and share no work.
        self._why_caller_only = shared_generator_reason(trainer)
        worker_bytes = where.machine.available_bytes / where.machine.whole_cpus
        self.planner = trainer.planner(worker_bytes, refusal=self._why_caller_only or "")
        self._devices = devices_of(self.models, where.layout, self._first_call.arguments)

    def scoreboard(self, max_screen_rate: float = MAX_RATE) -> tuple[Scoreboard, list[FitResult]]:
        """Return a new scoreboard that has the cache's results on it, and a list of those results.

        `max_screen_rate` limits the learning rate of screens, the quick fits that begin pruning.
        """
        options = self._options
        candidates = self.results.candidates
        board = scoreboard_for(
            self.trainer, self.planner, candidates, options.prune, options.metric, max_screen_rate
        )

        cached_results = self._load_cache(options.cache, board) if options.cache else []
        for result in cached_results:
            board.note(result)
        return board, cached_results

    def needs(self) -> Needs:
        """Return what the choice of a backend must know of these fits.

        Call this after the first tasks are planned: only then is it known whether they share work.
        """
        is_library_code = self.trainer.references.is_library_code
        # With an `n_jobs`, scikit-learn spares the caller from a crash of the user's code.
        must_survive_crash = self._where.asks_for_workers and not is_library_code
        return Needs(
            # This is a preference, which a layout overrules. `caller_only_reason` is a necessity.
            stays_in_caller=self._options.has_callbacks,
            devices=self._devices,
            caller_only_reason=self._why_caller_only,
            shares_work=self.planner.shares_work,
            has_simple_models=is_library_code and all(_is_simple(model) for model in self.models),
            # A time budget may have to stop a fit, and only a fit on a worker can be stopped.
            needs_workers=bool(self._options.budget_seconds) or must_survive_crash,
        )

    def train(self, source: TaskSource, needs: Needs, all_calls: Iterable[FitCall]) -> Layout:
        """Train the source's tasks, collect their `results`, and return the layout that was used.

        `all_calls` are scikit-learn's calls for every fit. They are read only if joblib runs them.
        """
        options = self._options
        results = self.results
        with ExitStack() as stack:
            if options.verbose:
                display = VerboseProgress(
                    options.verbose, results.candidates, results.folds, options.metric
                )
                stack.callback(display.close)
                results.show_in(display)

            work = Work(self.trainer, source, results.add, results.progress, needs)
            if self._is_plain:
                work.plain_fits = partial(self._run_with_joblib, all_calls)
            if results.cache:
                work.on_unlike_libraries = results.cache.folder.stop_keeping

            outcome = driver.train(work, self._where)
            results.progress.seconds_left = None  # Some fits may have been left untrained.
        return outcome.layout

    def advance_global_generators(self) -> None:
        """Advance the global generators, so that the next call's unseeded models draw anew."""
        self._seed.advance_global_generators(self.trainer.references.may_use_pythons_generator)

    def _make_trainer(
        self, calls: Sequence[FitCall], candidates: Sequence[dict[str, Any]], folds: int
    ) -> CrossValidation:
        """Make a trainer from the estimator, data, splits and scorer in scikit-learn's calls."""
        options = self._options
        first_call = calls[0]
        estimator, X, y = first_call.arguments

        # Only scikit-learn's own scorers are known to want nothing of a model but its predictions.
        needs_only_predictions = all(
            isinstance(scorer, str | None) or is_from_make_scorer(scorer)
            for scorer in _scorers_in(options.scoring)
        )
        scoring = Scoring(
            first_call.scorer,
            options.error_score,
            needs_only_predictions,
            first_call.scores_training_rows,
            options.method,
            options.returns_models,
        )

        callbacks = {}
        if options.has_callbacks:
            for number, call in enumerate(calls):
                candidate, fold = divmod(number, folds)
                callbacks[candidate, fold] = call.callback_options

        splits = [call.split for call in calls[:folds]]
        fit_params, score_params = first_call.metadata
        data = Arrays(X, y, splits, fit_params, score_params)

        trainer = CrossValidation(estimator, data, scoring, seed=self._seed, callbacks=callbacks)
        trainer.searched_objects = objects_in(candidates)
        # A `NumberedClasses` round the last step would hide that estimator from the planner, so it
        # goes round the whole model instead, unless a searched object or the user could see that.
        if not trainer.searched_objects and not options.returns_models:
            trainer.number_classes_outside()
        trainer.max_cache_bytes = MAX_CACHE_BYTES
        # With an `n_jobs`, scikit-learn's own workers would also lose a fit's writes to variables.
        trainer.watches_variables = not self._where.asks_for_workers
        return trainer

    def _set_up_early_stopping(self, patience: int) -> None:
        """Have each fit stop after `patience` rounds with no gain. Raise if a model can't."""
        trainer = self.trainer
        folds = trainer.folds
        require_stoppable(self.models, folds.fit_params)
        trainer.early_stopping = EarlyStopping.on_folds(
            patience, trainer.estimator, folds.y, folds.splits, self._options.folds_rule
        )
        trainer.early_stopping.require_every_fold()

    def _require_own_backend(self) -> None:
        """Raise if the user has set joblib to run these fits, which only our own backends can."""
        where = self._where
        has_own_workers = where.layout or where.scheduler is not None
        is_meant_for_joblib = configured_jobs(where.n_jobs) > 1 and not is_inside_parallel()
        if is_meant_for_joblib and not has_own_workers:
            raise InputError(
                "prune, trial, cache, time_budget, early_stopping_rounds and return_predictions "
                "can't run on a backend of joblib's; call this outside its parallel_config, or "
                "give a scheduler or a layout"
            )

    def _load_cache(self, folder: Path, board: Scoreboard) -> list[FitResult]:
        """Open the cache in `folder`, and return what it has of the board's fits and screens.

        Those are also added to `results`, which writes new fits to the cache from now on.
        """
        from throughput.search.cache.keys import deciding_seed
        from throughput.search.cache.scores import FitCache

        call = self._first_call
        trainer = self.trainer
        layout = self._where.layout
        scorer = None if call.scorer is no_score else call.scorer
        # What every fit depends on, apart from its own parameters and rows.
        common_inputs = {
            "arguments": call.arguments,
            "metadata": call.metadata,
            "scoring": (scorer, call.scores_training_rows),
            "configuration": sklearn.get_config(),
            "early stopping": self._options.early_stopping_rounds,
            "seed": deciding_seed((self.models, scorer)),
            "on a GPU": bool(layout and layout.gpus),
        }
        splits = self._rows_of_each_fold()
        base_params = trainer.estimator.get_params()
        cache = FitCache(folder, common_inputs, splits, base_params, trainer.scoring)
        self.results.cache = cache

        candidates = dict(enumerate(self.results.candidates))
        cached_results = cache.find(candidates, range(board.folds))
        if board.screens:
            # The screens' numbers follow those of the candidates.
            screens = dict(enumerate(board.screens.candidates, start=board.count))
            cached_results += cache.find(screens, [board.screens.fold])

        self.results.add(cached_results, with_lines=False, are_new=False)
        return cached_results

    def _rows_of_each_fold(self) -> Sequence[Any]:
        """Return each fold's train and test rows, followed by how early stopping divides them."""
        splits = self.trainer.folds.splits
        early_stopping = self.trainer.early_stopping
        if not early_stopping:
            return splits
        return [
            (*split, *hold_out) if hold_out else tuple(split)
            for split, hold_out in zip(splits, early_stopping.hold_outs, strict=True)
        ]

    def _run_with_joblib(self, calls: Iterable[FitCall], choice: Choice) -> None:
        """Have joblib make scikit-learn's own calls, and add what each returns to `results`."""
        assert choice.layout
        results = self.results
        jobs = choice.layout.workers
        results.progress.set_capacity(jobs)
        fits_left = len(results.candidates) * results.folds

        returned_values = joblib_fits.run_with_joblib(
            self._with_seeds(calls), jobs, self._options.pre_dispatch, self.trainer.references
        )
        for number, returned in enumerate(returned_values):
            scores: dict[str, Any]
            if self._options.method:  # `cross_val_predict`'s calls return only predictions.
                predictions = returned
                scores = {"test_scores": 0.0, "fit_error": None, "fit_time": 0, "score_time": 0}
            else:
                predictions = None
                scores = returned

            candidate, fold = divmod(number, results.folds)
            seconds = scores["fit_time"] + scores["score_time"]
            why_not_shared = choice.reason or self.planner.reason
            record = Fitted(candidate, fold, seconds, not_saved=why_not_shared)
            model = scores.pop("estimator", None)
            result = FitResult(record, scores, predictions=predictions, model=model)

            # For the forecast, each fit counts as an empty task, whose cost is 1.
            fits_left -= 1
            results.progress.record([FitTask({})], seconds, WorkLeft(fits_left, fits_left))
            results.add([result], with_lines=False)
            results.progress.report()

    def _with_seeds(self, calls: Iterable[FitCall]) -> Iterator[tuple[FitCall, Seeds]]:
        """Yield each call with its fold's seeds for the global random generators."""
        for number, call in enumerate(calls):
            fold = number % self.results.folds
            yield call, self._seed.plus(fold)


def _is_simple(model: Any) -> bool:
    """Whether a model, or a Pipeline's last step, is of a kind that is quick to fit."""
    _, final = split_off_final(model)
    return type(final).__module__.startswith(_SIMPLE_MODULES)


def _scorers_in(scoring: Any) -> Iterable[Any]:
    """Return each scorer in a scikit-learn `scoring` argument: a name, a callable or None."""
    if isinstance(scoring, dict):
        return scoring.values()
    if isinstance(scoring, list | tuple | set):
        return scoring
    return [scoring]
